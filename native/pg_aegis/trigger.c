/*
 * The dual-write trigger's set-up. write_rules.c decides what each write does.
 *
 * One column is the source, which holds every committed write, and the other is
 * its copy. Going forward the source is the legacy column. During a rebuild it
 * is the new one.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "utils/acl.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "pg_aegis.h"
#include "dual_write.h"

static void
report_misuse(void)
{
	ereport(ERROR,
			(errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
			 errmsg("aegis_dual_write is not set up as aegis-migrate sets it up"),
			 errhint("\"aegis-migrate doctor\" shows what has changed.")));
}

static void
describe_column(Column *column, Relation relation, const Var *var, const char *sequence)
{
	Form_pg_attribute attribute;

	if (var->varattno <= 0)
		report_misuse();
	attribute = TupleDescAttr(RelationGetDescr(relation), var->varattno - 1);

	column->number = var->varattno;
	column->name = NameStr(attribute->attname);
	column->type = attribute->atttypid;
	column->typmod = attribute->atttypmod;
	column->base_type = getBaseTypeAndTypmod(column->type, &column->typmod);
	column->sequence = sequence;
}

/* The columns come from the WHEN clause, which follows renames and each partition's own order. */
static DualWrite *
set_up(const TriggerData *data, MemoryContext context)
{
	const Trigger *trigger = data->tg_trigger;
	DualWrite  *state = MemoryContextAllocZero(context, sizeof(DualWrite));
	List	   *vars = trigger->tgqual != NULL ? pull_var_clause(stringToNode(trigger->tgqual), 0) : NIL;
	bool		forward;

	if (trigger->tgnargs != 4 || list_length(vars) < 2 || list_length(vars) > 3)
		report_misuse();
	forward = strcmp(trigger->tgargs[1], "forward") == 0;
	if (!forward && strcmp(trigger->tgargs[1], "rebuild") != 0)
		report_misuse();

	state->relation = data->tg_relation;
	state->record_name = trigger->tgargs[0];
	describe_column(&state->legacy, state->relation, linitial(vars), trigger->tgargs[2]);
	describe_column(&state->sealed, state->relation, lsecond(vars), trigger->tgargs[3]);
	if (state->sealed.base_type != BYTEAOID || state->sealed.number == state->legacy.number)
		report_misuse();

	if (list_length(vars) == 3 && (state->tenant = ((Var *) lthird(vars))->varattno) <= 0)
		report_misuse();

	state->source = forward ? &state->legacy : &state->sealed;
	state->copy = forward ? &state->sealed : &state->legacy;
	state->closed_flag = MemoryContextStrdup(context, psprintf("%s_closed", state->sealed.sequence));
	state->is_closed = !forward || OidIsValid(state_relation(state->closed_flag));
	state->keyring = keyring_create(context);
	return state;
}

static bool
is_worker(Relation relation)
{
	const char *setting = GetConfigOption("aegis_migrate.worker", true, false);

	return setting != NULL && strcmp(setting, "on") == 0 &&
		has_privs_of_role(GetUserId(), relation->rd_rel->relowner);
}

PG_FUNCTION_INFO_V1(aegis_dual_write);
Datum
aegis_dual_write(PG_FUNCTION_ARGS)
{
	TriggerData *data = (TriggerData *) fcinfo->context;
	FmgrInfo   *call_site = fcinfo->flinfo;
	HeapTuple	before;
	HeapTuple	row;

	if (!CALLED_AS_TRIGGER(fcinfo) || !TRIGGER_FIRED_BEFORE(data->tg_event) ||
		!TRIGGER_FIRED_FOR_ROW(data->tg_event) || TRIGGER_FIRED_BY_DELETE(data->tg_event))
		report_misuse();

	before = TRIGGER_FIRED_BY_UPDATE(data->tg_event) ? data->tg_trigtuple : NULL;
	row = before != NULL ? data->tg_newtuple : data->tg_trigtuple;
	if (is_worker(data->tg_relation))
		return PointerGetDatum(row);

	if (call_site->fn_extra == NULL)
		call_site->fn_extra = set_up(data, call_site->fn_mcxt);
	return PointerGetDatum(keep_in_step(data, call_site->fn_extra, before, row));
}
