/*
 * The keys that one call site has unwrapped for the current statement.
 *
 * Unwrapping costs less than the look at aegis.keys that each statement needs
 * anyway, so only root keys outlive a statement. What a function here returns
 * is usable, and good until the statement or the user changes.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "pg_aegis.h"

#define TICK_US (100 * 1000)

/* Each new read of aegis.keys costs memory, and in a rebuild every row can have an unknown key id. */
#define MAX_REREADS 64

/*
 * What tells one statement from the next, so that keys are read again. Most
 * statements get a new keyring anyway. A cursor keeps its keyring, but each
 * FETCH has its own start time. PL/pgSQL's plain expressions keep theirs too,
 * but take a new snapshot, which differs once anyone has committed. If the
 * whole transaction has one snapshot, the keys expire by the clock.
 */
typedef struct
{
	TimestampTz statement_start;
	Oid			user;
	TransactionId xmax;
	uint32		running;
	CommandId	command;
	int64		tick;
} Moment;

typedef struct
{
	am_bytes	name;
	List	   *rows;
	LegacyRecord *record;
} Entry;

struct Keyring
{
	MemoryContext context;
	Moment		moment;
	List	   *entries;
	int			rereads;
};

Keyring *
keyring_create(MemoryContext parent)
{
	Keyring    *keyring = MemoryContextAllocZero(parent, sizeof(Keyring));

	keyring->context = AllocSetContextCreate(parent, "pg_aegis keyring", ALLOCSET_DEFAULT_SIZES);
	return keyring;
}

/* Every procedural language sets an error context callback while its function runs. */
static bool
is_inside_a_function(void)
{
	return error_context_stack != NULL;
}

static void
forget_if_stale(Keyring *keyring)
{
	Moment		now = {GetCurrentStatementStartTimestamp(), GetUserId(), InvalidTransactionId, 0, 0, 0};
	Moment	   *then = &keyring->moment;

	if (ActiveSnapshotSet())
	{
		Snapshot	snapshot = GetActiveSnapshot();

		now.xmax = snapshot->xmax;
		now.running = snapshot->xcnt + snapshot->subxcnt;
		now.command = snapshot->curcid;
	}
	if (IsolationUsesXactSnapshot() && is_inside_a_function())
		now.tick = GetCurrentTimestamp() / TICK_US;

	if (now.statement_start == then->statement_start && now.user == then->user && now.tick == then->tick &&
		now.xmax == then->xmax && now.running == then->running && now.command == then->command)
		return;

	MemoryContextReset(keyring->context);
	keyring->entries = NIL;
	keyring->rereads = 0;
	*then = now;
}

Keyring *
keyring_of_call(FunctionCallInfo fcinfo)
{
	if (fcinfo->flinfo->fn_extra == NULL)
		fcinfo->flinfo->fn_extra = keyring_create(fcinfo->flinfo->fn_mcxt);
	forget_if_stale(fcinfo->flinfo->fn_extra);
	return fcinfo->flinfo->fn_extra;
}

/* The new entry goes in front, where it hides an older one of that name. */
static Entry *
read_entry(Keyring *keyring, am_bytes name)
{
	MemoryContext outer = MemoryContextSwitchTo(keyring->context);
	Entry	   *entry = palloc0(sizeof(Entry));

	entry->name = bytes_of(bytea_from(name));
	entry->rows = key_table_read(name);
	keyring->entries = lcons(entry, keyring->entries);
	MemoryContextSwitchTo(outer);
	return entry;
}

static Entry *
find_entry(Keyring *keyring, am_bytes name)
{
	ListCell   *cell;

	foreach(cell, keyring->entries)
	{
		Entry	   *entry = lfirst(cell);

		if (bytes_equal(entry->name, name))
			return entry;
	}
	return read_entry(keyring, name);
}

static bool
is_preferred(const KeyRow *row, const KeyRow *other)
{
	if ((row->state == KEY_RETIRED) != (other->state == KEY_RETIRED))
		return other->state == KEY_RETIRED;
	return row->version > other->version;
}

static const KeyRow *
newest_data_key(const Entry *entry)
{
	const KeyRow *newest = NULL;
	ListCell   *cell;

	foreach(cell, entry->rows)
	{
		const KeyRow *row = lfirst(cell);

		if (!IS_RECORD(row) && (newest == NULL || is_preferred(row, newest)))
			newest = row;
	}

	/* The name may be a passphrase, left over from a call to pgcrypto: keep it out of the log. */
	if (newest == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("no data key has the given name"),
				 errhint("Pass a key's name, not a passphrase. \"aegis-migrate keys list\" shows the names."),
				 errhidestmt(true), errhidecontext(true)));
	return newest;
}

static const KeyRow *
data_key_by_id(const Entry *entry, uint32 id)
{
	ListCell   *cell;

	foreach(cell, entry->rows)
	{
		const KeyRow *row = lfirst(cell);

		if (row->id == id && !IS_RECORD(row))
			return row;
	}
	return NULL;
}

const KeyRow *
keyring_newest(Keyring *keyring, am_bytes name)
{
	const KeyRow *row = newest_data_key(find_entry(keyring, name));

	key_row_require_usable(row);
	return row;
}

static bool
has_lookup_key_of(List *keys, const KeyRow *row)
{
	ListCell   *cell;

	foreach(cell, keys)
		if (bytes_equal(((KeyRow *) lfirst(cell))->lookup_key, row->lookup_key))
			return true;
	return false;
}

/* A version for each lookup key that is in use, the newest first. One that can't be used raises: it may hide rows. */
List *
keyring_lookup_keys(Keyring *keyring, am_bytes name)
{
	List	   *keys = list_make1((KeyRow *) keyring_newest(keyring, name));
	ListCell   *cell;

	foreach(cell, find_entry(keyring, name)->rows)
	{
		KeyRow	   *row = lfirst(cell);

		if (IS_RECORD(row) || row->state == KEY_RETIRED)
			continue;
		key_row_require_usable(row);
		if (row->lookup_key.len > 0 && !has_lookup_key_of(keys, row))
			keys = lappend(keys, row);
	}
	return keys;
}

const KeyRow *
keyring_version(Keyring *keyring, am_bytes name, uint32 id)
{
	const Entry *entry = find_entry(keyring, name);
	const KeyRow *row = data_key_by_id(entry, id);

	/* An UPDATE can meet a value that was sealed after it began. */
	if (row == NULL && keyring->rereads < MAX_REREADS)
	{
		keyring->rereads++;
		entry = read_entry(keyring, name);
		row = data_key_by_id(entry, id);
	}
	if (row == NULL)
	{
		const KeyRow *newest = newest_data_key(entry);

		ereport(ERROR,
				(errcode(ERRCODE_DOES_NOT_OPEN),
				 errmsg("the value was not sealed under key \"%s\"", newest->name),
				 errhint("Look for its key id, %u, in aegis.keys. Id 0 is a caller's own key.", id)));
	}
	key_row_require_usable(row);
	return row;
}

const LegacyRecord *
keyring_record(Keyring *keyring, am_bytes name)
{
	Entry	   *entry = find_entry(keyring, name);
	const KeyRow *row = entry->rows != NIL ? linitial(entry->rows) : NULL;
	MemoryContext outer;

	if (entry->record != NULL)
		return entry->record;

	if (row == NULL || !IS_LEGACY_RECORD(row))
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("no legacy record has the given name"),
				 errhint("\"aegis-migrate add-columns\" stores a column's record, and \"keys forget-legacy\" deletes it."),
				 errhidestmt(true), errhidecontext(true)));
	if (row->state == KEY_RETIRED)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("the column of \"%s\" was dropped, so its secrets open nothing", row->name),
				 errhint("Read the new column, or undo the drop with \"aegis-migrate rollback\".")));
	key_row_require_usable(row);

	outer = MemoryContextSwitchTo(keyring->context);
	entry->record = legacy_record_parse(row);
	MemoryContextSwitchTo(outer);
	return entry->record;
}

/* NULL if there is none that can be used. */
const LegacyRecord *
keyring_guard_record(Keyring *keyring, am_bytes name)
{
	List	   *rows = find_entry(keyring, name)->rows;
	const KeyRow *row = rows != NIL ? linitial(rows) : NULL;

	return row != NULL && row->format == FORMAT_GUARD_RECORD && row->state == KEY_USABLE ? legacy_record_parse(row) : NULL;
}
