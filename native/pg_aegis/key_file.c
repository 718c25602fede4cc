/* Reads pg_aegis.key_file, and refuses a file that others may read or that is in the data directory. */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "miscadmin.h"
#include "storage/fd.h"

#include "pg_aegis.h"

static bool
is_in_data_directory(const char *path)
{
	char	   *file = realpath(path, NULL);
	char	   *directory = realpath(DataDir, NULL);
	bool		inside = file != NULL && directory != NULL && path_is_prefix_of_path(directory, file);

	free(file);
	free(directory);
	return inside;
}

/* As for ssl_key_file, a file that root owns may be read through its group. */
static bool
is_private(const struct stat *status)
{
	mode_t		forbidden = S_IRWXO | (status->st_uid == 0 ? S_IWGRP : S_IRWXG);

	return (status->st_mode & forbidden) == 0;
}

static char *
read_open_file(int fd, const char *path, char *buffer, size_t size, size_t *len)
{
	struct stat status;
	ssize_t		count;

	if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode))
		return psprintf("key file \"%s\" is not a regular file", path);
	if (!is_private(&status))
		return psprintf("key file \"%s\" is open to other users (mode %04o): give it mode 0600",
						path, (unsigned) (status.st_mode & 0777));

	while ((count = read(fd, buffer + *len, size - *len)) != 0)
	{
		if (count > 0)
			*len += count;
		else if (errno != EINTR)
			return psprintf("could not read key file \"%s\": %m", path);
	}
	return NULL;
}

char *
key_file_read(const char *path, char *buffer, size_t size, size_t *len)
{
	char	   *problem;
	int			fd;

	if (is_in_data_directory(path))
		return psprintf("key file \"%s\" is inside the data directory, where backups would copy it: move it out",
						path);

	/* O_NONBLOCK, or opening a named pipe would hang. */
	fd = OpenTransientFile(path, O_RDONLY | O_NONBLOCK | PG_BINARY);
	if (fd < 0)
		return psprintf("could not open key file \"%s\": %m", path);

	problem = read_open_file(fd, path, buffer, size, len);
	CloseTransientFile(fd);
	return problem;
}
