/*
 * The dual-write trigger's set-up. write_rules.c decides what each write does.
 *
 * One column is the source, which holds every committed write, and the other is
 * its copy. Going forward the source is the legacy column. During a rebuild it
 * is the new one.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "replication/logicalworker.h"
#include "utils/rel.h"

#include "pg_aegis.h"
#include "dual_write.h"

static Column
column_at(Relation relation, AttrNumber number, const char *sequence, MemoryContext context)
{
	Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(relation), number - 1);

	return (Column) {number, NameStr(attribute->attname), plain_type_of(attribute, context), sequence};
}

static DualWrite *
set_up(const TriggerData *data, MemoryContext context)
{
	const Trigger *trigger = data->tg_trigger;
	DualWrite  *state = MemoryContextAllocZero(context, sizeof(DualWrite));
	List	   *columns = trigger_columns(data);
	bool		forward;

	if (trigger->tgnargs != 4 || list_length(columns) < 2 || list_length(columns) > 3)
		trigger_report_misuse();
	forward = strcmp(trigger->tgargs[1], "forward") == 0;
	if (!forward && strcmp(trigger->tgargs[1], "rebuild") != 0)
		trigger_report_misuse();

	state->relation = data->tg_relation;
	state->record_name = trigger->tgargs[0];
	state->legacy = column_at(state->relation, linitial_int(columns), trigger->tgargs[2], context);
	state->sealed = column_at(state->relation, lsecond_int(columns), trigger->tgargs[3], context);
	if (state->sealed.type.base_type != BYTEAOID || state->sealed.number == state->legacy.number)
		trigger_report_misuse();
	if (list_length(columns) == 3)
		state->tenant = lthird_int(columns);

	state->source = forward ? &state->legacy : &state->sealed;
	state->copy = forward ? &state->sealed : &state->legacy;
	state->closed_flag = MemoryContextStrdup(context, psprintf("%s_closed", state->sealed.sequence));
	state->is_closed = !forward || OidIsValid(state_relation(state->closed_flag));
	state->keyring = keyring_create(context);
	state->unique = unique_tags_of(state->relation, state->sealed.number, context);
	return state;
}

PG_FUNCTION_INFO_V1(aegis_dual_write);
Datum
aegis_dual_write(PG_FUNCTION_ARGS)
{
	HeapTuple	before;
	HeapTuple	row;
	const TriggerData *data = trigger_rows(fcinfo, &before, &row);
	DualWrite  *state = fcinfo->flinfo->fn_extra;

	if (state == NULL)
		state = fcinfo->flinfo->fn_extra = set_up(data, fcinfo->flinfo->fn_mcxt);
	if (!is_worker(state->relation))
		row = keep_in_step(data, state, before, row);

	/* A closed column's index is still being built, and no write may fail for its sake. A rebuild has the guard. */
	if (!state->is_closed && !IsLogicalWorker() && unique_tags_are_at_stake(state->unique, before, row))
		row = unique_tags_settle(state->unique, state->keyring, require_record(state)->key_name, data, row);
	return PointerGetDatum(row);
}
