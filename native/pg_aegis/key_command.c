/* Runs pg_aegis.key_command. popen() would give no way to end one that hangs. */
#include "postgres.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "miscadmin.h"
#include "storage/ipc.h"
#include "utils/timestamp.h"

#include "pg_aegis.h"

#define POLL_MS 20

extern char **environ;

typedef struct
{
	pid_t		pid;			/* 0 once it has been waited for */
	int			output;
} Child;

/* Returns an errno value. Standard error is dropped: it would carry whatever it says to the log. */
static int
spawn_shell(pid_t *pid, const char *command, int output)
{
	char	   *argv[] = {"sh", "-c", unconstify(char *, command), NULL};
	posix_spawn_file_actions_t files;
	posix_spawnattr_t attributes;
	sigset_t	signals;
	int			error;

	posix_spawn_file_actions_init(&files);
	posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
	posix_spawn_file_actions_addopen(&files, STDIN_FILENO, DEVNULL, O_RDONLY, 0);
	posix_spawn_file_actions_addopen(&files, STDERR_FILENO, DEVNULL, O_WRONLY, 0);

	posix_spawnattr_init(&attributes);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
	sigemptyset(&signals);
	posix_spawnattr_setsigmask(&attributes, &signals);
	sigaddset(&signals, SIGPIPE);
	posix_spawnattr_setsigdefault(&attributes, &signals);

	error = posix_spawn(pid, "/bin/sh", &files, &attributes, argv, environ);
	posix_spawnattr_destroy(&attributes);
	posix_spawn_file_actions_destroy(&files);
	return error;
}

static int
start_child(Child *child, const char *command)
{
	int			ends[2];
	int			error;

	if (pipe(ends) != 0)
		return errno;
	fcntl(ends[0], F_SETFD, FD_CLOEXEC);
	fcntl(ends[1], F_SETFD, FD_CLOEXEC);
	fcntl(ends[0], F_SETFL, O_NONBLOCK);

	error = spawn_shell(&child->pid, command, ends[1]);
	close(ends[1]);
	if (error != 0)
		close(ends[0]);
	child->output = ends[0];
	return error;
}

static void
end_child(int code, Datum arg)
{
	Child	   *child = (Child *) DatumGetPointer(arg);

	close(child->output);
	if (child->pid == 0)
		return;
	kill(-child->pid, SIGKILL);
	while (waitpid(child->pid, NULL, 0) < 0 && errno == EINTR)
		continue;
}

/* Waits for the exit, not for the pipe's end: a daemon that the command starts may keep that open. */
static char *
collect_output(Child *child, int timeout_ms, char *buffer, size_t size, size_t *len)
{
	TimestampTz start = GetCurrentTimestamp();

	while (!TimestampDifferenceExceeds(start, GetCurrentTimestamp(), timeout_ms))
	{
		struct pollfd readable = {.fd = child->output, .events = POLLIN};
		int			status;
		bool		exited = waitpid(child->pid, &status, WNOHANG) == child->pid;
		ssize_t		count;

		while ((count = read(child->output, buffer + *len, size - *len)) > 0)
			*len += count;

		if (exited)
		{
			child->pid = 0;
			return status == 0 ? NULL : psprintf("pg_aegis.key_command failed: %s", wait_result_to_str(status));
		}
		if (*len == size)
			return NULL;

		if (count == 0)
			pg_usleep(1000);
		else
			poll(&readable, 1, POLL_MS);
		CHECK_FOR_INTERRUPTS();
	}
	return psprintf("pg_aegis.key_command did not finish within %d ms", timeout_ms);
}

char *
key_command_run(const char *command, int timeout_ms, char *buffer, size_t size, size_t *len)
{
	Child		child;
	char	   *volatile problem = NULL;
	int			error = start_child(&child, command);

	if (error != 0)
		return psprintf("could not start pg_aegis.key_command: %s", strerror(error));

	PG_ENSURE_ERROR_CLEANUP(end_child, PointerGetDatum(&child));
	{
		problem = collect_output(&child, timeout_ms, buffer, size, len);
	}
	PG_END_ENSURE_ERROR_CLEANUP(end_child, PointerGetDatum(&child));
	end_child(0, PointerGetDatum(&child));
	return problem;
}
