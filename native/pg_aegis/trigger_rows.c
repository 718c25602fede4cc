/* What our two triggers share: how they are called, and how they read and change a row. */
#include "postgres.h"

#include "access/htup_details.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "utils/acl.h"
#include "utils/datum.h"
#include "utils/guc.h"
#include "utils/rel.h"

#include "pg_aegis.h"

void
trigger_report_misuse(void)
{
	ereport(ERROR,
			(errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
			 errmsg("a trigger of pg_aegis is not set up as aegis-migrate sets it up"),
			 errhint("\"aegis-migrate doctor\" shows what has changed.")));
}

/* `before` is NULL for an INSERT. */
const TriggerData *
trigger_rows(FunctionCallInfo fcinfo, HeapTuple *before, HeapTuple *row)
{
	const TriggerData *data = (TriggerData *) fcinfo->context;

	if (!CALLED_AS_TRIGGER(fcinfo) || !TRIGGER_FIRED_BEFORE(data->tg_event) ||
		!TRIGGER_FIRED_FOR_ROW(data->tg_event) || TRIGGER_FIRED_BY_DELETE(data->tg_event))
		trigger_report_misuse();

	*before = TRIGGER_FIRED_BY_UPDATE(data->tg_event) ? data->tg_trigtuple : NULL;
	*row = *before != NULL ? data->tg_newtuple : data->tg_trigtuple;
	return data;
}

/* The numbers of the columns in the WHEN clause, which follows renames and each partition's own order. */
List *
trigger_columns(const TriggerData *data)
{
	char	   *when = data->tg_trigger->tgqual;
	List	   *numbers = NIL;
	ListCell   *cell;

	foreach(cell, when != NULL ? pull_var_clause(stringToNode(when), 0) : NIL)
	{
		if (((Var *) lfirst(cell))->varattno <= 0)
			trigger_report_misuse();
		numbers = lappend_int(numbers, ((Var *) lfirst(cell))->varattno);
	}
	return numbers;
}

bool
is_worker(Relation relation)
{
	const char *setting = GetConfigOption("aegis_migrate.worker", true, false);

	return setting != NULL && strcmp(setting, "on") == 0 &&
		has_privs_of_role(GetUserId(), relation->rd_rel->relowner);
}

/* Always true for an INSERT. A large value that was left alone has the same TOAST pointer, and is never fetched. */
bool
row_changes(Relation relation, AttrNumber number, HeapTuple before, HeapTuple row)
{
	TupleDesc	descriptor = RelationGetDescr(relation);
	Form_pg_attribute column = TupleDescAttr(descriptor, number - 1);
	bool		was_null;
	bool		is_null;
	Datum		old;
	Datum		new;

	if (before == NULL)
		return true;
	old = heap_getattr(before, number, descriptor, &was_null);
	new = heap_getattr(row, number, descriptor, &is_null);
	if (was_null || is_null)
		return was_null != is_null;
	return !datumIsEqual(old, new, column->attbyval, column->attlen) &&
		!datum_image_eq(old, new, column->attbyval, column->attlen);
}

HeapTuple
row_with(Relation relation, HeapTuple row, int number, Datum value, bool is_null)
{
	return heap_modify_tuple_by_cols(row, RelationGetDescr(relation), 1, &number, &value, &is_null);
}
