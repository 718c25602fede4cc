/*
 * An INSERT does not show its trigger which columns it left out. So where the
 * legacy column has a DEFAULT, the trigger compares the row's value with it.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/partition.h"
#include "executor/executor.h"
#include "optimizer/optimizer.h"
#include "rewrite/rewriteHandler.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "pg_aegis.h"
#include "dual_write.h"

typedef struct
{
	DualWrite  *state;
	Expr	   *expression;
	Datum		legacy;
	Likeness	likeness;		/* what is known so far, should the next step fail */
} Comparison;

/* A row that is inserted through a parent gets that parent's DEFAULT. */
static List *
defaults_of(const DualWrite *state)
{
	Oid			own = RelationGetRelid(state->relation);
	List	   *tables = lcons_oid(own, state->relation->rd_rel->relispartition ? get_partition_ancestors(own) : NIL);
	List	   *found = NIL;
	ListCell   *cell;

	foreach(cell, tables)
	{
		Relation	table = table_open(lfirst_oid(cell), AccessShareLock);
		Node	   *expression = build_column_default(table, get_attnum(lfirst_oid(cell), state->legacy.name));

		if (expression != NULL)
			found = list_append_unique(found, expression);
		table_close(table, NoLock);
	}
	return found;
}

/* Plaintexts are compared last, since pgcrypto encrypts even a constant differently each time. */
static Likeness
compare_values(Comparison *comparison, Datum first, Datum second)
{
	DualWrite  *state = comparison->state;
	Form_pg_attribute column = TupleDescAttr(RelationGetDescr(state->relation), state->legacy.number - 1);
	am_bytes	plain;

	if (datum_image_eq(first, comparison->legacy, column->attbyval, column->attlen))
		return IS_DEFAULT;
	if (datum_image_eq(first, second, column->attbyval, column->attlen))
		return IS_NOT_DEFAULT;

	plain = bytes_of(plaintext_of(state, &state->legacy, first));
	if (bytes_equal(plain, bytes_of(plaintext_of(state, &state->legacy, second))))
		comparison->likeness = IS_NOT_DEFAULT;
	return bytes_equal(plain, bytes_of(plaintext_of(state, &state->legacy, comparison->legacy))) ?
		IS_DEFAULT : comparison->likeness;
}

/* The default is evaluated twice, to see whether it varies. */
static void
compare(void *arg)
{
	Comparison *comparison = arg;
	EState	   *executor = CreateExecutorState();
	ExprState  *expression = ExecPrepareExpr(comparison->expression, executor);
	ExprContext *context = GetPerTupleExprContext(executor);
	bool		is_null[2];
	Datum		first = ExecEvalExprSwitchContext(expression, context, &is_null[0]);
	Datum		second = ExecEvalExprSwitchContext(expression, context, &is_null[1]);

	if (is_null[0] && is_null[1])
		comparison->likeness = IS_NOT_DEFAULT;
	else if (!is_null[0] && !is_null[1])
		comparison->likeness = compare_values(comparison, first, second);
	FreeExecutorState(executor);
}

Likeness
likeness_to_default(DualWrite *state, Datum legacy)
{
	Likeness	likeness = IS_NOT_DEFAULT;
	ListCell   *cell;

	foreach(cell, defaults_of(state))
	{
		Comparison	comparison = {state, lfirst(cell), legacy, MAY_BE_DEFAULT};

		try_in_subtransaction(compare, &comparison);
		if (comparison.likeness == IS_DEFAULT)
			return IS_DEFAULT;
		if (comparison.likeness == MAY_BE_DEFAULT)
			likeness = MAY_BE_DEFAULT;
	}
	return likeness;
}

/* What an UPDATE that sets the legacy column to DEFAULT would give it. */
Cell
legacy_default(DualWrite *state)
{
	List	   *defaults = defaults_of(state);
	Cell		cell = {.is_null = true, .changed = true};

	if (defaults != NIL)
		cell.value = ExecEvalExpr(ExecInitExpr(expression_planner(linitial(defaults)), NULL), CreateStandaloneExprContext(), &cell.is_null);
	return cell;
}
