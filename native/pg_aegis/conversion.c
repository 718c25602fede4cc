/* Makes one of a row's two columns follow the other. */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "pg_aegis.h"
#include "dual_write.h"

typedef struct
{
	DualWrite  *state;
	const Column *to;
	Datum		value;			/* the input, and afterwards the result */
} Conversion;

/* PostgreSQL checks a value against its column's type only before triggers run, so we check what we assign. */
void
check_fits(const Column *column, bytea *value)
{
	am_bytes	bytes = bytes_of(value);

	if (column->type.base_type != BYTEAOID && !is_server_text(bytes))
		ereport(ERROR,
				(errcode(ERRCODE_DATATYPE_MISMATCH),
				 errmsg("text column \"%s\" cannot hold a binary value", column->name),
				 errhint("Check legacy.storage in the playbook.")));
	if (column->type.base_type == VARCHAROID && column->type.typmod >= VARHDRSZ &&
		pg_mbstrlen_with_len((const char *) bytes.data, bytes.len) > column->type.typmod - VARHDRSZ)
		ereport(ERROR,
				(errcode(ERRCODE_STRING_DATA_RIGHT_TRUNCATION),
				 errmsg("value too long for legacy column \"%s\" of type character varying(%d)",
						column->name, column->type.typmod - VARHDRSZ),
				 errhint("Widen the column: it holds every write until it is dropped.")));
	if (column->type.type != column->type.base_type)
		domain_check(PointerGetDatum(value), false, column->type.type, NULL, NULL);
}

/*
 * Sealing needs no grant, except from a raw form. Opening does: a role that
 * knows the legacy secret could otherwise copy in any value under the same key,
 * and read it back.
 */
bytea *
plaintext_of(DualWrite *state, const Column *column, Datum value)
{
	const LegacyRecord *record = require_record(state);

	if (column == &state->legacy && is_plain(record))
		return plain_bytes(&column->type, value);
	if (column == &state->legacy)
	{
		/* Whether a crafted raw value converts would tell its writer whether its padding is valid. */
		if (record->needs_grant)
			key_row_require_grant(keyring_newest(state->keyring, record->key_name));
		check_length(value_length(value), storage_limit(record->storage));
		return legacy_open(record_of_row(state), DatumGetByteaPP(value));
	}
	check_length(value_length(value), MAX_SEALED_LEN);
	return open_for_column(state->keyring, record->key_name, bytes_of(DatumGetByteaPP(value)));
}

static void
convert(void *arg)
{
	Conversion *conversion = arg;
	DualWrite  *state = conversion->state;
	const LegacyRecord *record = require_record(state);
	bytea	   *to;

	if (conversion->to == &state->legacy && is_plain(record))
	{
		conversion->value = plain_value(&state->legacy.type, plaintext_of(state, &state->sealed, conversion->value));
		return;
	}
	if (conversion->to == &state->sealed)
	{
		const KeyRow *key = keyring_newest(state->keyring, record->key_name);

		to = seal_with_row(key, bytes_of(plaintext_of(state, &state->legacy, conversion->value)), NO_BYTES);
	}
	else
		to = legacy_write(record_of_row(state), plaintext_of(state, &state->sealed, conversion->value));

	check_fits(conversion->to, to);
	conversion->value = PointerGetDatum(to);
}

/* The statement is hidden from the log, since it may hold the application's passphrase. */
static void
warn_once(DualWrite *state, const ErrorData *error, bool is_left_null)
{
	if (!state->warned)
		ereport(WARNING,
				(errcode(ERRCODE_WARNING),
				 errmsg("column \"%s\" of \"%s\" was %s: %s", state->copy->name, RelationGetRelationName(state->relation),
						is_left_null ? "left NULL" : "marked as not converted", error->message),
				 errhint("The write itself succeeded. \"aegis-migrate backfill\" fills or rejects such rows."),
				 errhidestmt(true), errhidecontext(true)));
	state->warned = true;
}

/*
 * Going forward, a NULL may be left only for a back-fill that will see it. The
 * back-fill begins by dropping this sequence, so our lock makes it wait for us.
 */
static bool
may_leave_null(const DualWrite *state)
{
	Oid			sequence;

	if (!state->is_closed || state->copy == &state->legacy)
		return state->is_closed;
	sequence = state_relation(psprintf("%s_unfilled", state->sealed.sequence));
	return OidIsValid(sequence) && ConditionalLockRelationOid(sequence, AccessShareLock) &&
		SearchSysCacheExists1(RELOID, ObjectIdGetDatum(sequence));
}

/* A copy that can't be made is NULL until the back-fill begins, and then a marker. */
HeapTuple
copy_follows(DualWrite *state, HeapTuple row, const Cell *source)
{
	Conversion	conversion = {state, state->copy, source->value};
	ErrorData  *error = NULL;
	bool		is_left_null;

	if (source->is_null)
		return row_with(state->relation, row, state->copy->number, 0, true);
	if (!(state->record_failed && state->warned))
	{
		error = try_in_subtransaction(convert, &conversion);
		if (error == NULL)
			return row_with(state->relation, row, state->copy->number, conversion.value, false);
		/* A value with no tag would escape the index. */
		if (!state->is_closed && state->unique != NULL)
			ereport(ERROR,
					(errcode(error->sqlerrcode),
					 errmsg("column \"%s\" of \"%s\" is unique, and this value cannot be converted: %s",
							state->legacy.name, RelationGetRelationName(state->relation), error->message),
					 errhint("Write a value that the playbook's secrets open. \"aegis-migrate doctor\" checks the keys."),
					 errhidestmt(true), errhidecontext(true)));
	}
	is_left_null = may_leave_null(state);
	warn_once(state, error, is_left_null);
	return row_with(state->relation, row, state->copy->number, PointerGetDatum(new_marker()), is_left_null);
}

/* A date or a number has many spellings. The sealed one must be the column's own, or a lookup would miss it. */
static HeapTuple
respelled(DualWrite *state, HeapTuple row, Datum sealed, Datum value)
{
	Conversion	conversion = {state, &state->sealed, value};

	if (state->legacy.type.base_type == TEXTOID || state->legacy.type.base_type == BYTEAOID ||
		bytes_equal(bytes_of(plaintext_of(state, &state->sealed, sealed)), bytes_of(plain_bytes(&state->legacy.type, value))))
		return row;
	convert(&conversion);
	return row_with(state->relation, row, state->sealed.number, conversion.value, false);
}

HeapTuple
source_follows(DualWrite *state, HeapTuple row, const Cell *copy)
{
	Conversion	conversion = {state, state->source, copy->value};

	if (!copy->is_null)
		convert(&conversion);
	else if (state->source->type.type != state->source->type.base_type)
		domain_check(0, true, state->source->type.type, NULL, NULL);
	if (!copy->is_null && state->source == &state->legacy && is_plain(state->record))
		row = respelled(state, row, copy->value, conversion.value);
	return row_with(state->relation, row, state->source->number, conversion.value, copy->is_null);
}
