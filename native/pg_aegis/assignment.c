/*
 * What does an UPDATE mean when it leaves the source column alone and its copy
 * NULL?
 *
 * The columns that the statement names nearly tell. But for MERGE they are the
 * union of all its actions, and on a row that has no copy yet, "copy = NULL"
 * gives the same row as "copy = coalesce($1, copy)". Only one of them may
 * erase, so this file reads the assignment in the running plan.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "parser/parsetree.h"
#include "replication/logicalworker.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "pg_aegis.h"

/* Far more than a memory context's own headers, and far less than its first block. */
#define EXECUTOR_SEARCH_BYTES 512

typedef struct
{
	Index		relation;		/* in the range table */
	List	   *columns;		/* that relation's attribute numbers */
	List	   *targets;		/* one for each column, first */
	Plan	   *plan;			/* whose inputs the targets refer to, if any */
} SetClause;

/* Ordered: of several parts, the strongest counts. */
typedef enum
{
	IGNORES_OLD_VALUE,
	USES_OLD_VALUE,
	KEEPS_OLD_VALUE,			/* NULL only if the old value is */
} OldValueUse;

typedef struct
{
	Index		relation;
	AttrNumber	column;
	Plan	   *plan;
} OldValue;

/*
 * A trigger is not given its executor, and a hook would miss the statement that
 * loads this library. But the executor's state is the first thing in its own
 * memory context, and points back at it.
 */
static EState *
find_executor(MemoryContext context)
{
	if (!IsA(context, AllocSetContext) || strcmp(context->name, "ExecutorState") != 0)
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

/* NULL if that can't be told. */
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
	/* These releases keep no note of it, so the conditions are tested again, if that is safe. */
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

static bool
read_set_clause(ModifyTable *node, int position, ResultRelInfo *target, SetClause *set)
{
	if (node->operation == CMD_MERGE)
	{
		MergeAction *action = running_merge_action(target);

		if (action == NULL)
			return false;
		set->columns = action->updateColnos;
		set->targets = action->targetList;
	}
	else if (node->operation == CMD_INSERT)
	{
		set->columns = node->onConflictCols;
		set->targets = node->onConflictSet;
	}
	else
	{
		set->columns = list_nth(node->updateColnosLists, position);
		set->plan = outerPlan(node);
		set->targets = set->plan->targetlist;
	}
	return true;
}

static bool
find_set_clause(EState *estate, const Trigger *trigger, SetClause *set)
{
	ResultRelInfo *target = find_target(estate->es_opened_result_relations, trigger);
	PlannedStmt *statement = estate->es_plannedstmt;
	List	   *plans;
	ListCell   *cell;

	if (target == NULL)
		target = find_target(estate->es_tuple_routing_result_relations, trigger);
	if (target == NULL || statement == NULL)
		return false;

	/* An upsert's partition is not in the plan: the clause is written for the root. */
	set->relation = target->ri_RangeTableIndex != 0 ?
		target->ri_RangeTableIndex : target->ri_RootResultRelInfo->ri_RangeTableIndex;

	plans = lcons(statement->planTree, list_copy(statement->subplans));
	foreach(cell, plans)
	{
		ModifyTable *node = lfirst(cell);
		ListCell   *relation;

		if (node == NULL || !IsA(node, ModifyTable))
			continue;
		foreach(relation, node->resultRelations)
			if ((Index) lfirst_int(relation) == set->relation)
				return read_set_clause(node, foreach_current_index(relation), target, set);
	}
	return false;
}

static OldValueUse old_value_use(Node *expression, OldValue *old);

static bool
mentions_old_value(Node *expression, void *old)
{
	return old_value_use(expression, old) != IGNORES_OLD_VALUE;
}

/* Follows a column of a plan node's input down to where it is computed. */
static OldValueUse
input_use(const Var *var, const OldValue *old)
{
	OldValueUse use = IGNORES_OLD_VALUE;
	List	   *inputs;
	ListCell   *cell;

	if (IsA(old->plan, Append))
		inputs = ((Append *) old->plan)->appendplans;
	else if (IsA(old->plan, MergeAppend))
		inputs = ((MergeAppend *) old->plan)->mergeplans;
	else
		inputs = list_make1(var->varno == OUTER_VAR ? outerPlan(old->plan) : innerPlan(old->plan));

	foreach(cell, inputs)
	{
		OldValue	below = {old->relation, old->column, lfirst(cell)};
		TargetEntry *entry = below.plan != NULL ? get_tle_by_resno(below.plan->targetlist, var->varattno) : NULL;
		OldValueUse found = entry != NULL ? old_value_use((Node *) entry->expr, &below) : IGNORES_OLD_VALUE;

		use = Max(use, found);
	}
	return use;
}

static OldValueUse
old_value_use(Node *expression, OldValue *old)
{
	ListCell   *cell;

	if (expression == NULL)
		return IGNORES_OLD_VALUE;
	if (IsA(expression, Var))
	{
		Var		   *var = (Var *) expression;

		if (old->plan != NULL && (var->varno == OUTER_VAR || var->varno == INNER_VAR))
			return input_use(var, old);
		return (Index) var->varno == old->relation && var->varattno == old->column ?
			KEEPS_OLD_VALUE : IGNORES_OLD_VALUE;
	}
	/* A subquery's result, or a LATERAL reference: it may carry the old value. */
	if (IsA(expression, Param) && ((Param *) expression)->paramkind == PARAM_EXEC)
		return USES_OLD_VALUE;
	if (IsA(expression, RelabelType))
		return old_value_use((Node *) ((RelabelType *) expression)->arg, old);
	if (IsA(expression, CoalesceExpr))
	{
		foreach(cell, ((CoalesceExpr *) expression)->args)
			if (old_value_use(lfirst(cell), old) == KEEPS_OLD_VALUE)
				return KEEPS_OLD_VALUE;
	}
	return expression_tree_walker(expression, mentions_old_value, old) ? USES_OLD_VALUE : IGNORES_OLD_VALUE;
}

/* Partitions number their columns in their own order, but share the names. */
static AttrNumber
column_in_plan(EState *estate, const SetClause *set, Relation relation, AttrNumber column)
{
	return get_attnum(exec_rt_fetch(set->relation, estate)->relid,
					  NameStr(TupleDescAttr(RelationGetDescr(relation), column - 1)->attname));
}

static NullIntent
intent_of_clause(const SetClause *set, AttrNumber source, AttrNumber copy, bool was_null)
{
	OldValue	old = {set->relation, copy, set->plan};
	ListCell   *cell;

	if (was_null && !list_member_int(set->columns, copy))
		return NULL_CARRIED_OVER;
	if (list_member_int(set->columns, source))
		return NULL_SAVED_BACK;
	if (!was_null)
		return NULL_ERASES;

	foreach(cell, set->columns)
	{
		if (lfirst_int(cell) == copy)
		{
			TargetEntry *entry = list_nth(set->targets, foreach_current_index(cell));
			OldValueUse use = old_value_use((Node *) entry->expr, &old);

			if (use != IGNORES_OLD_VALUE)
				return use == KEEPS_OLD_VALUE ? NULL_CARRIED_OVER : NULL_UNCLEAR;
		}
	}
	return NULL_ERASES;
}

static bool
is_named(const TriggerData *data, AttrNumber column)
{
	return bms_is_member(column - FirstLowInvalidHeapAttributeNumber, data->tg_updatedcols);
}

NullIntent
null_intent(FunctionCallInfo fcinfo, AttrNumber source, AttrNumber copy, bool was_null)
{
	TriggerData *data = (TriggerData *) fcinfo->context;
	SetClause	set = {0};
	EState	   *estate;

	if (was_null && !is_named(data, copy))
		return NULL_CARRIED_OVER;

	/*
	 * A publisher names every column but an unchanged large one, and its own
	 * erasures change the source column.
	 */
	if (IsLogicalWorker())
	{
		if (!was_null && !is_named(data, source))
			ereport(WARNING,
					(errmsg("a replicated NULL was not taken as an erasure in \"%s\"",
							RelationGetRelationName(data->tg_relation)),
					 errhint("Keep the publisher and the subscriber in the same phase of the migration.")));
		return was_null ? NULL_CARRIED_OVER : NULL_SAVED_BACK;
	}

	if (!was_null && !is_named(data, source))
		return NULL_ERASES;

	estate = find_executor(fcinfo->flinfo->fn_mcxt);
	if (estate == NULL || !find_set_clause(estate, data->tg_trigger, &set))
		return NULL_UNCLEAR;
	return intent_of_clause(&set, column_in_plan(estate, &set, data->tg_relation, source),
							column_in_plan(estate, &set, data->tg_relation, copy), was_null);
}
