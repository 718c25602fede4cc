/*
 * An INSERT does not show its trigger which columns it left out. So where the
 * legacy column has a DEFAULT, the trigger compares the row's value with it.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/partition.h"
#include "catalog/pg_attribute.h"
#include "executor/executor.h"
#include "rewrite/rewriteHandler.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "pg_aegis.h"
#include "dual_write.h"

/* A row that is inserted through a parent gets that parent's DEFAULT. */
static bool
an_ancestor_has_default(const DualWrite *state)
{
	Relation	relation = state->relation;
	ListCell   *cell;

	foreach(cell, relation->rd_rel->relispartition ? get_partition_ancestors(RelationGetRelid(relation)) : NIL)
	{
		HeapTuple	row = SearchSysCacheCopyAttName(lfirst_oid(cell), state->legacy.name);

		if (HeapTupleIsValid(row) && ((Form_pg_attribute) GETSTRUCT(row))->atthasdef)
			return true;
	}
	return false;
}

/* NULL if the expression gives NULL. */
static bytea *
plaintext_of_default(DualWrite *state, Expr *expression)
{
	EState	   *executor = CreateExecutorState();
	bool		is_null;
	Datum		value = ExecEvalExprSwitchContext(ExecPrepareExpr(expression, executor), GetPerTupleExprContext(executor), &is_null);
	bytea	   *plain = is_null ? NULL : bytea_from(bytes_of(plaintext_of(state, &state->legacy, value)));

	FreeExecutorState(executor);
	return plain;
}

static bool
same_plaintext(bytea *a, bytea *b)
{
	return a == b || (a != NULL && b != NULL && bytes_equal(bytes_of(a), bytes_of(b)));
}

/* Plaintexts are compared, since pgcrypto encrypts even a constant differently each time. */
Likeness
likeness_to_default(DualWrite *state, Datum legacy)
{
	Expr	   *expression = (Expr *) build_column_default(state->relation, state->legacy.number);
	bytea	   *first;

	if (expression == NULL)
		return an_ancestor_has_default(state) ? MAY_BE_DEFAULT : IS_NOT_DEFAULT;

	first = plaintext_of_default(state, expression);
	if (same_plaintext(first, plaintext_of(state, &state->legacy, legacy)))
		return IS_DEFAULT;
	return same_plaintext(first, plaintext_of_default(state, expression)) ? IS_NOT_DEFAULT : MAY_BE_DEFAULT;
}
