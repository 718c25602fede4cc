/*
 * Notes when the application last wrote through a column. The time goes into a
 * sequence, which writers can set without waiting for each other.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

#include "pg_aegis.h"

#define INTERVAL_MS 100
#define UNIX_TO_POSTGRES_EPOCH_MS ((int64) (POSTGRES_EPOCH_JDATE - UNIX_EPOCH_JDATE) * SECS_PER_DAY * 1000)

typedef struct
{
	Oid			sequence;
	TimestampTz noted_at;
} Note;

static Note notes[64];

/* The cache entry for that sequence, or else the oldest entry, for reuse. */
static Note *
find_note(Oid sequence)
{
	Note	   *oldest = &notes[0];

	for (size_t i = 0; i < lengthof(notes); i++)
	{
		if (notes[i].sequence == sequence)
			return &notes[i];
		if (notes[i].noted_at < oldest->noted_at)
			oldest = &notes[i];
	}
	return oldest;
}

/* The relation of that name in aegis-migrate's schema, if there is one. */
Oid
state_relation(const char *name)
{
	Oid			schema = get_namespace_oid("aegis_migrate", true);

	return OidIsValid(schema) ? get_relname_relid(name, schema) : InvalidOid;
}

/* The sequence of that name, unless there is none or this process has only just set it. */
Oid
activity_due(const char *sequence_name)
{
	Oid			sequence = state_relation(sequence_name);
	const Note *note;

	if (!OidIsValid(sequence) || get_rel_relkind(sequence) != RELKIND_SEQUENCE)
		return InvalidOid;

	note = find_note(sequence);
	if (note->sequence == sequence && !TimestampDifferenceExceeds(note->noted_at, GetCurrentTimestamp(), INTERVAL_MS))
		return InvalidOid;
	return sequence;
}

/* Call it in a subtransaction, whose abort restores the user. */
void
activity_note(Oid sequence)
{
	TimestampTz now = GetCurrentTimestamp();
	HeapTuple	entry;
	Oid			user;
	int			security;

	/* If the sequence is locked, skip it: the application must not wait. */
	if (!ConditionalLockRelationOid(sequence, RowExclusiveLock))
		return;
	entry = SearchSysCache1(RELOID, ObjectIdGetDatum(sequence));
	if (!HeapTupleIsValid(entry))
		return;
	*find_note(sequence) = (Note) {sequence, now};

	GetUserIdAndSecContext(&user, &security);
	SetUserIdAndSecContext(((Form_pg_class) GETSTRUCT(entry))->relowner, security | SECURITY_LOCAL_USERID_CHANGE);
	ReleaseSysCache(entry);
	DirectFunctionCall2(setval_oid, ObjectIdGetDatum(sequence), Int64GetDatum(now / 1000 + UNIX_TO_POSTGRES_EPOCH_MS));
	SetUserIdAndSecContext(user, security);
}
