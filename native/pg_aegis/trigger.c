/*
 * The dual-write trigger.
 *
 * One column is the source, which holds every committed write; the other is
 * its copy, which is NULL or holds the same plaintext. Going forward the source
 * is the legacy column. During a rebuild it is the new one.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "pg_aegis.h"
#include "dual_write.h"

typedef struct
{
	DualWrite  *state;
	Oid			sequence;
} Activity;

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
	state->assignment = assignment_create(context, state->relation, state->source->number, state->copy->number, !forward);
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

/* A large value that was left alone has the same TOAST pointer, and is never fetched. */
static bool
same_value(Form_pg_attribute column, Datum a, Datum b)
{
	return datumIsEqual(a, b, column->attbyval, column->attlen) || datum_image_eq(a, b, column->attbyval, column->attlen);
}

static Cell
read_cell(const DualWrite *state, const Column *column, HeapTuple before, HeapTuple after)
{
	TupleDesc	descriptor = RelationGetDescr(state->relation);
	Cell		cell = {.was_null = true};
	Datum		old = before != NULL ? heap_getattr(before, column->number, descriptor, &cell.was_null) : 0;

	cell.value = heap_getattr(after, column->number, descriptor, &cell.is_null);
	cell.changed = cell.is_null != cell.was_null ||
		(!cell.is_null && !same_value(TupleDescAttr(descriptor, column->number - 1), old, cell.value));
	return cell;
}

/* Anyone can put this trigger on a table. So the table's owner needs UPDATE on the sequence, or a record for the table. */
static void
note_if_entitled(void *arg)
{
	Activity   *activity = arg;
	Oid			owner = activity->state->relation->rd_rel->relowner;

	if (pg_class_aclcheck(activity->sequence, owner, ACL_UPDATE) != ACLCHECK_OK)
		require_record(activity->state);
	activity_note(activity->sequence);
}

static void
note_write(DualWrite *state, const Column *column)
{
	Activity	activity = {state, activity_due(column->sequence)};

	if (OidIsValid(activity.sequence))
		try_in_subtransaction(note_if_entitled, &activity);
}

/* aegis-migrate marks playbook version 2 by creating the relation <sequence>_strict. */
static bool
is_version_2(const DualWrite *state)
{
	return OidIsValid(state_relation(psprintf("%s_strict", state->sealed.sequence)));
}

/* The statement is hidden from the log, since it may hold plaintext or the application's passphrase. */
static void
report_unclear(int level, const DualWrite *state, bool is_null)
{
	const char *copy = state->copy->name;
	const char *source = state->source->name;

	ereport(level,
			(errcode(level == ERROR ? ERRCODE_TRIGGERED_ACTION_EXCEPTION : ERRCODE_WARNING),
			 errmsg("cannot tell whether this statement means to %s \"%s\" of \"%s\"%s", is_null ? "erase" : "overwrite",
					copy, RelationGetRelationName(state->relation),
					level == ERROR ? "" : ": it did so, but playbook version 2 refuses it"),
			 errdetail("Until a row is filled, \"%s\" is NULL while \"%s\" holds the value. The statement may rely on that NULL.",
					   copy, source),
			 !is_null ?
			 errhint("Read the old value through the reader function, and leave \"%s\" out of the conditions.", copy) :
			 state->copy == &state->sealed ?
			 errhint("To erase, set \"%s\" to NULL, or \"%s\" to aegis_encrypt(NULL, key_name) in a plain UPDATE. "
					 "To keep the value, leave \"%s\" out.", source, copy, copy) :
			 errhint("To erase, set \"%s\" to NULL. To keep the value, leave \"%s\" out.", source, copy),
			 errhidestmt(level != ERROR), errhidecontext(level != ERROR)));
}

/* Returns only if the statement may go ahead. */
static Intent
checked_intent(const TriggerData *data, DualWrite *state, const Cell *copy)
{
	Intent		intent = assignment_intent(state->assignment, data, copy->was_null, copy->is_null);

	if (intent == INTENT_UNCLEAR || (intent == INTENT_UNPROVED && is_version_2(state)))
		report_unclear(ERROR, state, copy->is_null);
	if (intent != INTENT_UNPROVED)
		return intent;
	if (!state->warned_of_version)
		report_unclear(WARNING, state, copy->is_null);
	state->warned_of_version = true;
	return INTENT_WRITE;
}

/* The statement wrote the copy, and an earlier trigger changed the source. If they differ, one write would be lost. */
static void
require_agreement(DualWrite *state, const Cell *source, const Cell *copy)
{
	if (source->is_null != copy->is_null ||
		(!copy->is_null && !bytes_equal(bytes_of(plaintext_of(state, state->copy, copy->value)),
										bytes_of(plaintext_of(state, state->source, source->value)))))
		ereport(ERROR,
				(errcode(ERRCODE_TRIGGERED_ACTION_EXCEPTION),
				 errmsg("the statement wrote \"%s\" of \"%s\", but another trigger gave \"%s\" a different value",
						state->copy->name, RelationGetRelationName(state->relation), state->source->name),
				 errhint("Make that trigger fire only on INSERT OR UPDATE OF %s, or write that column instead.",
						 quote_identifier(state->source->name))));
}

static HeapTuple
keep_in_step(const TriggerData *data, DualWrite *state, HeapTuple before, HeapTuple row)
{
	Cell		source = read_cell(state, state->source, before, row);
	Cell		copy = read_cell(state, state->copy, before, row);
	bool		may_write_copy = copy.changed || (copy.is_null && before != NULL && !source.is_null);
	Intent		intent = INTENT_KEEP;

	state->tenant_row = row;
	if (may_write_copy && (!source.changed || assignment_is_to_copy_alone(state->assignment, data)))
		intent = before == NULL || (copy.is_null && source.is_null) ? INTENT_WRITE : checked_intent(data, state, &copy);

	if (intent == INTENT_WRITE)
	{
		if (source.changed && before != NULL)
			require_agreement(state, &source, &copy);
		else if (source.is_null && copy.is_null)
			return row;
		else
			row = source_follows(state, row, &copy);
		note_write(state, state->copy);
		return row;
	}

	/* A NULL copy beside a new value is an ORM saving what it loaded, not a write to both. */
	if (source.changed && (!copy.changed || (copy.is_null && !source.is_null)))
		note_write(state, state->source);
	if (!source.changed && !source.is_null && changes_tenant(state, before, row))
	{
		if (state->source == &state->legacy)
			return follow_tenant(state, before, row, &source, &copy);
		/* An unfilled row is filled too, since a worker may have read it under its former tenant. */
		return copy_follows(state, row, &source);
	}
	return source.changed || intent == INTENT_RECOMPUTE ? copy_follows(state, row, &source) : row;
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
