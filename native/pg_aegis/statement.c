/*
 * Finds the statement that fired the trigger, and the SET clause that it runs.
 *
 * PostgreSQL tells a trigger which columns an UPDATE names, but not what it
 * assigns to them. For MERGE it gives only the union over all actions.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "utils/memutils.h"

#include "pg_aegis.h"
#include "statement.h"

/* How far to search a memory context: well past its own headers, and well within its first block. */
#define EXECUTOR_SEARCH_BYTES 512

/*
 * No supported interface leads from a trigger to its executor: a hook misses
 * the statement that loads this library. But the executor's state is the first
 * thing in its own memory context, and points back at it. The caller also
 * checks that it owns the running trigger.
 */
static EState *
find_executor(MemoryContext context)
{
	if (context == NULL || !IsA(context, AllocSetContext) || strcmp(context->name, "ExecutorState") != 0)
		return NULL;

	for (size_t offset = 0; offset < EXECUTOR_SEARCH_BYTES; offset += MAXIMUM_ALIGNOF)
	{
		EState	   *estate = (EState *) ((char *) context + offset);

		if (IsA(estate, EState) && estate->es_query_cxt == context)
			return estate;
	}
	return NULL;
}

static ResultRelInfo *
find_target(List *candidates, const Trigger *trigger)
{
	ListCell   *cell;

	foreach(cell, candidates)
	{
		ResultRelInfo *target = lfirst(cell);

		for (int i = 0; target->ri_TrigDesc != NULL && i < target->ri_TrigDesc->numtriggers; i++)
			if (&target->ri_TrigDesc->triggers[i] == trigger)
				return target;
	}
	return NULL;
}

static void
find_node(Statement *statement, const PlannedStmt *planned)
{
	ListCell   *cell;

	foreach(cell, lcons(planned->planTree, list_copy(planned->subplans)))
	{
		ModifyTable *node = lfirst(cell);
		ListCell   *relation;

		if (node == NULL || !IsA(node, ModifyTable))
			continue;
		foreach(relation, node->resultRelations)
		{
			if ((Index) lfirst_int(relation) == statement->relation)
			{
				statement->node = node;
				statement->position = foreach_current_index(relation);
			}
		}
	}
}

/* Call it in the context that the trigger was called in, which is a child of the executor's. */
bool
statement_find(Statement *statement, const Trigger *trigger)
{
	EState	   *estate;
	ResultRelInfo *target;

	if (statement->target != NULL)
		return true;
	if ((estate = find_executor(MemoryContextGetParent(CurrentMemoryContext))) == NULL)
		return false;
	if ((target = find_target(estate->es_opened_result_relations, trigger)) == NULL &&
		(target = find_target(estate->es_tuple_routing_result_relations, trigger)) == NULL)
		return false;

	statement->estate = estate;
	statement->target = target;
	/* A partition that a row was routed to is not in the plan, which is written for the root. */
	statement->relation = target->ri_RangeTableIndex != 0 ?
		target->ri_RangeTableIndex : target->ri_RootResultRelInfo->ri_RangeTableIndex;
	if (estate->es_plannedstmt != NULL)
		find_node(statement, estate->es_plannedstmt);
	return true;
}

/* The MERGE action that is updating the current row, or NULL if that can't be told. */
static MergeAction *
running_merge_action(ResultRelInfo *target)
{
#if PG_VERSION_NUM >= 170000
	List	   *actions = list_concat_copy(target->ri_MergeActions[MERGE_WHEN_MATCHED],
										   target->ri_MergeActions[MERGE_WHEN_NOT_MATCHED_BY_SOURCE]);
#else
	List	   *actions = target->ri_matchedMergeAction;
#endif
	List	   *updates = NIL;
	MergeActionState *first;
	ListCell   *cell;

	foreach(cell, actions)
		if (lfirst_node(MergeActionState, cell)->mas_action->commandType == CMD_UPDATE)
			updates = lappend(updates, lfirst(cell));
	if (updates == NIL)
		return NULL;
	first = linitial(updates);

#if PG_VERSION_NUM >= 170000
	return castNode(ModifyTableState, first->mas_proj->pi_state.parent)->mt_merge_action->mas_action;
#else
	/* PostgreSQL 15 and 16 do not record the running action, so test the conditions again if that is safe. */
	foreach(cell, updates)
	{
		MergeActionState *action = lfirst(cell);
		Node	   *condition = action->mas_action->qual;

		if (lnext(updates, cell) == NULL)
			return action->mas_action;
		if (contain_volatile_functions(condition) || contain_subplans(condition))
			break;
		if (ExecQual(action->mas_whenqual, first->mas_proj->pi_exprContext))
			return action->mas_action;
	}
	return NULL;
#endif
}

/* The clause that updates the current row. */
bool
statement_set_clause(const Statement *statement, SetClause *set)
{
	ModifyTable *node = statement->node;

	if (node == NULL)
		return false;
	if (node->operation == CMD_MERGE)
	{
		MergeAction *action = running_merge_action(statement->target);

		if (action == NULL)
			return false;
		*set = (SetClause) {action->updateColnos, action->targetList, &node->plan};
	}
	else if (node->operation == CMD_INSERT)
		*set = (SetClause) {node->onConflictCols, node->onConflictSet, &node->plan};
	else if (node->operation == CMD_UPDATE)
		*set = (SetClause) {list_nth(node->updateColnosLists, statement->position),
			outerPlan(node)->targetlist, outerPlan(node)};
	else
		return false;
	return true;
}
