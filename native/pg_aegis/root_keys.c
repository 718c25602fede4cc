/* This process's root keys: where they come from, and finding one by its fingerprint. */
#include "postgres.h"

#include "common/cryptohash.h"
#include "common/sha2.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "pg_aegis.h"

#define KEY_VARIABLE "PG_AEGIS_KEY"
#define FINGERPRINT_LABEL "aegis-migrate root key"
#define MAX_ROOT_KEYS 64
#define MAX_SOURCE_BYTES 65536

/* A command that did not give the key is not run again for this long, or every statement would wait for it. */
#define COMMAND_REST_MS 5000

typedef struct
{
	int			count;
	struct
	{
		uint8		bytes[ROOT_KEY_LEN];
		char		fingerprint[FINGERPRINT_LEN + 1];
	}			keys[MAX_ROOT_KEYS];
} RootKeys;

typedef enum
{
	SOURCE_NONE,
	SOURCE_FILE,
	SOURCE_COMMAND,
	SOURCE_ENV,
} Source;

static char *key_file;
static char *key_command;
static int	key_command_timeout = 10000;

static RootKeys held;
static char problem[MAXPGPATH + 256];
static TimestampTz last_miss;
static char last_missed[FINGERPRINT_LEN + 1];

static void
forget_keys(void)
{
	am_wipe(&held, sizeof(held));
	problem[0] = '\0';
	last_miss = 0;
}

static void
forget_keys_at_exit(int code, Datum arg)
{
	forget_keys();
}

/* A reload assigns every setting again, changed or not. */
static void
forget_keys_if_changed(const char *before, const char *after)
{
	if (before != NULL && strcmp(before, after) != 0)
		forget_keys();
}

static void
assign_key_file(const char *value, void *extra)
{
	forget_keys_if_changed(key_file, value);
}

static void
assign_key_command(const char *value, void *extra)
{
	forget_keys_if_changed(key_command, value);
}

/* PostgreSQL checks a value that was set before this library loaded against the role that set it. */
void
root_keys_define_settings(void)
{
	DefineCustomStringVariable("pg_aegis.key_file", "File that holds the root keys.", NULL,
							   &key_file, "", PGC_SUSET, 0, NULL, assign_key_file, NULL);
	DefineCustomStringVariable("pg_aegis.key_command", "Shell command that prints the root keys.", NULL,
							   &key_command, "", PGC_SUSET, 0, NULL, assign_key_command, NULL);
	DefineCustomIntVariable("pg_aegis.key_command_timeout", "Time allowed for pg_aegis.key_command.", NULL,
							&key_command_timeout, 10000, 1, INT_MAX, PGC_SUSET, GUC_UNIT_MS, NULL, NULL, NULL);
	MarkGUCPrefixReserved("pg_aegis");
}

static Source
current_source(void)
{
	const char *variable = getenv(KEY_VARIABLE);

	if (key_file[0] != '\0')
		return SOURCE_FILE;
	if (key_command[0] != '\0')
		return SOURCE_COMMAND;
	return variable != NULL && variable[0] != '\0' ? SOURCE_ENV : SOURCE_NONE;
}

static const char *
describe_source(void)
{
	switch (current_source())
	{
		case SOURCE_FILE:
			return psprintf("key file \"%s\"", key_file);
		case SOURCE_COMMAND:
			return "the output of pg_aegis.key_command";
		default:
			return "the variable " KEY_VARIABLE;
	}
}

static void
compute_fingerprint(const uint8 *key, char *fingerprint)
{
	pg_cryptohash_ctx *hash = pg_cryptohash_create(PG_SHA256);
	uint8		digest[PG_SHA256_DIGEST_LENGTH];

	if (pg_cryptohash_init(hash) < 0 ||
		pg_cryptohash_update(hash, (const uint8 *) FINGERPRINT_LABEL, strlen(FINGERPRINT_LABEL)) < 0 ||
		pg_cryptohash_update(hash, key, ROOT_KEY_LEN) < 0 ||
		pg_cryptohash_final(hash, digest, sizeof(digest)) < 0)
		elog(ERROR, "could not compute a root key's fingerprint: %s", pg_cryptohash_error(hash));
	pg_cryptohash_free(hash);

	hex_encode((const char *) digest, FINGERPRINT_LEN / 2, fingerprint);
	fingerprint[FINGERPRINT_LEN] = '\0';
}

/* Returns an error message, which never quotes the input, or NULL on success. */
static char *
parse_keys(const char *text, RootKeys *into)
{
	const char *const blanks = " \t\r";

	if (strncmp(text, "\xEF\xBB\xBF", 3) == 0)
		text += 3;

	for (int line = 1; *text != '\0'; line++)
	{
		const char *start = text + strspn(text, blanks);
		size_t		digits = strspn(start, "0123456789abcdefABCDEF");
		const char *rest = start + digits + strspn(start + digits, blanks);

		if ((digits != 0 && digits != 2 * ROOT_KEY_LEN) || (*rest != '\0' && *rest != '\n' && *rest != '#'))
			return psprintf("line %d of %s is not a key of 64 hex digits", line, describe_source());
		if (digits != 0)
		{
			if (into->count == MAX_ROOT_KEYS)
				return psprintf("%s holds more than %d keys", describe_source(), MAX_ROOT_KEYS);
			hex_decode(start, digits, (char *) into->keys[into->count].bytes);
			compute_fingerprint(into->keys[into->count].bytes, into->keys[into->count].fingerprint);
			into->count++;
		}
		text = rest + strcspn(rest, "\n");
		text += *text == '\n';
	}
	return into->count > 0 ? NULL : psprintf("%s holds no key", describe_source());
}

/* Give up before statement_timeout does: that would fail a legacy write, which needs no key. */
static int
command_time_limit(void)
{
	return StatementTimeout > 0 ? Min(key_command_timeout, Max(1, StatementTimeout / 2)) : key_command_timeout;
}

static const char *
read_keys(RootKeys *into)
{
	char	   *text = secret_alloc(MAX_SOURCE_BYTES);
	const char *failure = NULL;
	size_t		len = 0;

	switch (current_source())
	{
		case SOURCE_NONE:
			return "none of pg_aegis.key_file, pg_aegis.key_command and the variable " KEY_VARIABLE " is set";
		case SOURCE_FILE:
			failure = key_file_read(key_file, text, MAX_SOURCE_BYTES, &len);
			break;
		case SOURCE_COMMAND:
			failure = key_command_run(key_command, command_time_limit(), text, MAX_SOURCE_BYTES, &len);
			break;
		case SOURCE_ENV:
			len = strlcpy(text, getenv(KEY_VARIABLE), MAX_SOURCE_BYTES);
			break;
	}
	if (failure != NULL)
		return failure;
	if (len >= MAX_SOURCE_BYTES)
		return psprintf("%s is longer than %d bytes", describe_source(), MAX_SOURCE_BYTES - 1);
	if (memchr(text, '\0', len) != NULL)
		return psprintf("%s is not plain text: save it as ASCII or UTF-8", describe_source());

	text[len] = '\0';
	return parse_keys(text, into);
}

/* If the source fails, the keys already held go on working. */
static void
load_keys(void)
{
	static bool wiped_at_exit = false;
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "pg_aegis root keys", ALLOCSET_SMALL_SIZES);
	MemoryContext outer = MemoryContextSwitchTo(scratch);
	RootKeys   *fresh = secret_alloc(sizeof(RootKeys));
	const char *failure;

	if (!wiped_at_exit)
		on_proc_exit(forget_keys_at_exit, 0);
	wiped_at_exit = true;

	memset(fresh, 0, sizeof(RootKeys));
	failure = read_keys(fresh);
	if (failure == NULL)
		held = *fresh;
	strlcpy(problem, failure == NULL ? "" : failure, sizeof(problem));

	MemoryContextSwitchTo(outer);
	MemoryContextDelete(scratch);
}

static bool
command_is_resting(void)
{
	return current_source() == SOURCE_COMMAND && last_miss != 0 &&
		!TimestampDifferenceExceeds(last_miss, GetCurrentTimestamp(), COMMAND_REST_MS);
}

static const uint8 *
find_held(const char *fingerprint)
{
	for (int i = 0; i < held.count; i++)
		if (strcmp(held.keys[i].fingerprint, fingerprint) == 0)
			return held.keys[i].bytes;
	return NULL;
}

/* NULL if the source, read again, does not have it. Good until the next call into this file. */
const uint8 *
root_key_find(const char *fingerprint)
{
	const uint8 *key = find_held(fingerprint);

	if (key != NULL)
		return key;
	if (command_is_resting() && (problem[0] != '\0' || strcmp(fingerprint, last_missed) == 0))
		return NULL;

	load_keys();
	key = find_held(fingerprint);
	if (key == NULL)
	{
		last_miss = GetCurrentTimestamp();
		strlcpy(last_missed, fingerprint, sizeof(last_missed));
	}
	return key;
}

/* Any role may ask for this, so a command that has given keys is not run again. */
void
root_keys_refresh(void)
{
	if (command_is_resting() || (current_source() == SOURCE_COMMAND && held.count > 0))
		return;

	load_keys();
	if (held.count == 0)
		last_miss = GetCurrentTimestamp();
}

void
root_key_report_missing(const char *fingerprint, const char *key_name)
{
	StringInfo	reason = makeStringInfo();

	if (problem[0] != '\0')
		appendStringInfoString(reason, problem);
	else
	{
		appendStringInfo(reason, "%s holds only", describe_source());
		for (int i = 0; i < held.count; i++)
			appendStringInfo(reason, "%s %s", i > 0 ? "," : "", held.keys[i].fingerprint);
	}

	ereport(ERROR,
			(errcode(ERRCODE_CONFIG_FILE_ERROR),
			 errmsg("key \"%s\" needs root key %s, which this server does not have: %s",
					key_name, fingerprint, reason->data),
			 errhint("Write that root key to this host with \"aegis-migrate keys export\", "
					 "and point pg_aegis.key_file at the file.")));
}

const char *
root_keys_source(void)
{
	static const char *const names[] = {
		[SOURCE_NONE] = NULL, [SOURCE_FILE] = "file", [SOURCE_COMMAND] = "command", [SOURCE_ENV] = "env"
	};

	return names[current_source()];
}

const char *
root_keys_problem(void)
{
	return problem[0] != '\0' ? problem : NULL;
}

List *
root_keys_fingerprints(void)
{
	List	   *fingerprints = NIL;

	for (int i = 0; i < held.count; i++)
		fingerprints = lappend(fingerprints, pstrdup(held.keys[i].fingerprint));
	return fingerprints;
}
