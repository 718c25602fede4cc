/*
 * The guard: the trigger that stays on a sealed column for good.
 *
 * It opens each value that is written, holds it to the column's rules, and
 * stores it in the one spelling, under the key's newest version.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "replication/logicalworker.h"
#include "utils/builtins.h"
#include "utils/rel.h"

#include "pg_aegis.h"

/* Lasts for one statement on one table. */
typedef struct
{
	MemoryContext context;
	Relation	relation;
	AttrNumber	number;
	const char *record_name;
	am_bytes	key_name;
	const char *rules_name;		/* "text", "bytea", or a table in schema aegis */
	Rules	   *rules;			/* if it is a table, once a value needs it */
	Keyring    *keyring;
	UniqueTags *unique;
	bool		is_entitled;
	bool		may_apply_rules;
} Guard;

static Guard *
set_up(const TriggerData *data, MemoryContext context)
{
	const Trigger *trigger = data->tg_trigger;
	Guard	   *guard = MemoryContextAllocZero(context, sizeof(Guard));
	List	   *columns = trigger_columns(data);

	if (trigger->tgnargs != 3 || list_length(columns) != 1 ||
		TupleDescAttr(RelationGetDescr(data->tg_relation), linitial_int(columns) - 1)->atttypid != BYTEAOID)
		trigger_report_misuse();

	guard->context = context;
	guard->relation = data->tg_relation;
	guard->number = linitial_int(columns);
	guard->record_name = trigger->tgargs[0];
	guard->key_name = bytes_of_string(trigger->tgargs[1]);
	guard->rules_name = trigger->tgargs[2];
	guard->keyring = keyring_create(context);
	guard->unique = unique_tags_of(guard->relation, guard->number, context);
	return guard;
}

/*
 * A role without the key may copy sealed values, and the guard opens them for
 * it. Anyone can put this trigger on a table, with rules that show what they
 * are given. So such a role is served only as the guard's record says.
 */
static void
require_entitlement(Guard *guard)
{
	const LegacyRecord *record;

	if (guard->is_entitled || keyring_newest(guard->keyring, guard->key_name)->granted)
		return;
	record = keyring_guard_record(guard->keyring, bytes_of_string(guard->record_name));
	guard->is_entitled = record != NULL && bytes_equal(record->key_name, guard->key_name) &&
		strcmp(record->rules, guard->rules_name) == 0 && legacy_record_covers(record, guard->relation);
	if (!guard->is_entitled)
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("the guard is not recorded for table \"%s\", so only a role with its key may write there",
						RelationGetRelationName(guard->relation)),
				 errhint("If the table was renamed and restored, run \"aegis-migrate doctor --repair\".")));
}

/* Nor may such a role have a value passed to a function that it could make show it. */
static void
require_safe_rules(Guard *guard)
{
	if (!guard->may_apply_rules && !keyring_newest(guard->keyring, guard->key_name)->granted && rules_run_users_code(guard->rules))
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("only a role with the column's key may write a sealed value to table \"%s\"",
						RelationGetRelationName(guard->relation)),
				 errdetail("A CHECK on that value calls a function that is not built in, which could show it to the writer.")));
	guard->may_apply_rules = true;
}

/* NULL for a column that pgcrypto's values came from, which takes any text or any bytes. */
static Rules *
rules_of(Guard *guard)
{
	if (guard->rules == NULL && strcmp(guard->rules_name, "text") != 0 && strcmp(guard->rules_name, "bytea") != 0)
		guard->rules = rules_load(guard->rules_name, guard->context);
	return guard->rules;
}

static HeapTuple
with_plaintext(Guard *guard, HeapTuple row, bytea *plain)
{
	const KeyRow *key = keyring_newest(guard->keyring, guard->key_name);
	bytea	   *sealed = plain != NULL ? seal_with_row(key, bytes_of(plain), NO_BYTES) : NULL;

	return row_with(guard->relation, row, guard->number, PointerGetDatum(sealed), sealed == NULL);
}

static HeapTuple
conformed(Guard *guard, HeapTuple row)
{
	bool		is_null;
	Datum		value = heap_getattr(row, guard->number, RelationGetDescr(guard->relation), &is_null);
	Rules	   *rules = rules_of(guard);
	const KeyRow *key;
	am_bytes	sealed;
	bytea	   *given;
	bytea	   *plain;
	bool		is_as_stored;

	if (is_null)
	{
		if (rules != NULL)
			rules_apply(rules, NULL, guard->relation, guard->number);
		return row;
	}

	require_entitlement(guard);
	check_length(value_length(value), MAX_SEALED_LEN);
	sealed = bytes_of(DatumGetByteaPP(value));
	if (rules != NULL && is_blank_marker(sealed))
		return with_plaintext(guard, row, rules_apply(rules, rules_default(rules), guard->relation, guard->number));

	/* A kept value may be copied. A plain column has none, so there has_right_tag refuses it. */
	plain = given = open_for_trigger(guard->keyring, guard->key_name, sealed, &key);
	if (rules == NULL && is_kept(sealed))
		return row;
	is_as_stored = has_right_tag(key, sealed, given) && key->id == keyring_newest(guard->keyring, guard->key_name)->id;

	if (rules != NULL)
	{
		require_safe_rules(guard);
		plain = rules_apply(rules, given, guard->relation, guard->number);
	}
	else if (strcmp(guard->rules_name, "text") == 0)
		text_from_utf8(given);
	return is_as_stored && bytes_equal(bytes_of(plain), bytes_of(given)) ? row : with_plaintext(guard, row, plain);
}

PG_FUNCTION_INFO_V1(aegis_guard);
Datum
aegis_guard(PG_FUNCTION_ARGS)
{
	HeapTuple	before;
	HeapTuple	row;
	const TriggerData *data = trigger_rows(fcinfo, &before, &row);
	Guard	   *guard = fcinfo->flinfo->fn_extra;

	/* The publisher's guard has seen the value, and a subscriber may have no keys. */
	if (IsLogicalWorker())
		return PointerGetDatum(row);
	if (guard == NULL)
		guard = fcinfo->flinfo->fn_extra = set_up(data, fcinfo->flinfo->fn_mcxt);

	/* Our workers move values that are stored already, also those that the rules would refuse. */
	if (row_changes(guard->relation, guard->number, before, row) && !is_worker(guard->relation))
		row = conformed(guard, row);
	if (unique_tags_are_at_stake(guard->unique, before, row))
	{
		require_entitlement(guard);
		row = unique_tags_settle(guard->unique, guard->keyring, guard->key_name, data, row);
	}
	return PointerGetDatum(row);
}

/* The column's DEFAULT. A role that can't seal it gets the blank marker, which the guard replaces. */
PG_FUNCTION_INFO_V1(aegis_default);
Datum
aegis_default(PG_FUNCTION_ARGS)
{
	const KeyRow *key = keyring_newest(keyring_of_call(fcinfo), bytes_of(PG_GETARG_TEXT_PP(1)));
	bytea	   *plain;

	if (!key->granted)
		PG_RETURN_BYTEA_P(blank_marker());
	plain = rules_default(rules_load(text_to_cstring(PG_GETARG_TEXT_PP(0)), CurrentMemoryContext));
	if (plain == NULL)
		PG_RETURN_NULL();
	PG_RETURN_BYTEA_P(seal_with_row(key, bytes_of(plain), NO_BYTES));
}
