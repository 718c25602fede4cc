/* Finds where a finished plan computes a column or a parameter. */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "parser/parsetree.h"

#include "pg_aegis.h"
#include "statement.h"

typedef struct
{
	const PlannedStmt *planned;
	int			id;
	Plan	   *plan;
	List	   *found;
} ParameterSearch;

List *
plan_inputs(const PlannedStmt *planned, Plan *plan)
{
	switch (nodeTag(plan))
	{
		case T_Append:
			return ((Append *) plan)->appendplans;
		case T_MergeAppend:
			return ((MergeAppend *) plan)->mergeplans;
		case T_CustomScan:
			return list_concat_copy(((CustomScan *) plan)->custom_plans,
									outerPlan(plan) != NULL ? list_make1(outerPlan(plan)) : NIL);
		case T_SubqueryScan:
			return list_make1(((SubqueryScan *) plan)->subplan);
		case T_CteScan:
			return list_make1(list_nth(planned->subplans, ((CteScan *) plan)->ctePlanId - 1));
		default:
			if (outerPlan(plan) == NULL)
				return NIL;
			return innerPlan(plan) == NULL ? list_make1(outerPlan(plan)) : list_make2(outerPlan(plan), innerPlan(plan));
	}
}

/* The expressions by which this node chooses rows. */
List *
plan_conditions(Plan *plan)
{
	List	   *more = NIL;
	ListCell   *actions;
	ListCell   *action;

	switch (nodeTag(plan))
	{
		case T_Result:
			return list_make2(plan->qual, ((Result *) plan)->resconstantqual);
		case T_IndexScan:
			return list_make2(plan->qual, ((IndexScan *) plan)->indexqualorig);
		case T_IndexOnlyScan:
			return list_make2(plan->qual, ((IndexOnlyScan *) plan)->recheckqual);
		case T_BitmapHeapScan:
			return list_make2(plan->qual, ((BitmapHeapScan *) plan)->bitmapqualorig);
		case T_NestLoop:
			return list_make2(plan->qual, ((Join *) plan)->joinqual);
		case T_MergeJoin:
			return list_make3(plan->qual, ((Join *) plan)->joinqual, ((MergeJoin *) plan)->mergeclauses);
		case T_HashJoin:
			return list_make3(plan->qual, ((Join *) plan)->joinqual, ((HashJoin *) plan)->hashclauses);
		case T_ModifyTable:
			foreach(actions, ((ModifyTable *) plan)->mergeActionLists)
				foreach(action, (List *) lfirst(actions))
					more = lappend(more, lfirst_node(MergeAction, action)->qual);
			return lappend(more, ((ModifyTable *) plan)->onConflictWhere);
		default:
			return plan->qual;
	}
}

static Definition *
define(void *expression, Plan *plan, bool is_subquery)
{
	Definition *definition = palloc(sizeof(Definition));

	*definition = (Definition) {expression, plan, is_subquery};
	return definition;
}

/* A whole row, or an entry that is not there, stands for every column. */
static Definition *
define_entry(List *targets, int number, Plan *plan, bool is_subquery)
{
	TargetEntry *entry = get_tle_by_resno(targets, number);

	return define(entry != NULL ? entry->expr : NULL, plan, is_subquery);
}

/* One output column of a subquery, or all of them if `column` is 0. NULL if the subquery never runs. */
Definition *
plan_define_subquery(const PlannedStmt *planned, const SubPlan *subquery, int column)
{
	Plan	   *plan = list_nth(planned->subplans, subquery->plan_id - 1);

	return plan != NULL ? define_entry(plan->targetlist, column, plan, true) : NULL;
}

/* Each expression that `var` can stand for in `plan`, unless it is a table's column. NIL if that is not known. */
List *
plan_define_column(const PlannedStmt *planned, Plan *plan, const Var *var)
{
	List	   *inputs = plan_inputs(planned, plan);
	List	   *found = NIL;
	ListCell   *cell;

	if (IsA(plan, IndexOnlyScan) && var->varno == INDEX_VAR)
		return list_make1(define_entry(((IndexOnlyScan *) plan)->indextlist, var->varattno, plan, false));
	if (IsA(plan, CustomScan) && var->varno == INDEX_VAR)
		return list_make1(define_entry(((CustomScan *) plan)->custom_scan_tlist, var->varattno, plan, false));
	if (IsA(plan, FunctionScan))
		return list_make1(define(((FunctionScan *) plan)->functions, plan, false));
	if (IsA(plan, TableFuncScan))
		return list_make1(define(((TableFuncScan *) plan)->tablefunc, plan, false));
	if (IsA(plan, ValuesScan))
	{
		foreach(cell, ((ValuesScan *) plan)->values_lists)
		{
			List	   *row = lfirst(cell);

			found = lappend(found, define(var->varattno > 0 ? list_nth(row, var->varattno - 1) : row, plan, false));
		}
		return found;
	}

	if ((IsA(plan, NestLoop) || IsA(plan, MergeJoin) || IsA(plan, HashJoin)) && list_length(inputs) == 2)
		inputs = list_make1(var->varno == OUTER_VAR ? outerPlan(plan) : innerPlan(plan));
	foreach(cell, inputs)
	{
		Plan	   *input = lfirst(cell);

		/* These nodes compare whole rows, or move values between columns. */
		int			number = IsA(plan, SetOp) || IsA(plan, RecursiveUnion) ? 0 : var->varattno;

		found = lappend(found, define_entry(input->targetlist, number, input, IsA(plan, SubqueryScan) || IsA(plan, CteScan)));
	}
	return found;
}

static bool
search_expression(Node *node, void *context)
{
	ParameterSearch *search = context;
	SubPlan    *subquery = (SubPlan *) node;
	ListCell   *cell;

	if (node == NULL)
		return false;
	if (IsA(node, SubPlan))
	{
		/* Other kinds give a comparison or an array, not the column itself. */
		bool		gives_columns = subquery->subLinkType == EXPR_SUBLINK || subquery->subLinkType == MULTIEXPR_SUBLINK;

		foreach(cell, subquery->parParam)
			if (lfirst_int(cell) == search->id)
				search->found = lappend(search->found,
										define(list_nth(subquery->args, foreach_current_index(cell)), search->plan, false));
		foreach(cell, list_concat_copy(subquery->setParam, subquery->paramIds))
			if (lfirst_int(cell) == search->id)
				search->found = lappend(search->found,
										plan_define_subquery(search->planned, subquery,
															 gives_columns ? foreach_current_index(cell) + 1 : 0));
	}
	return expression_tree_walker(node, search_expression, context);
}

static void
search_plan(Plan *plan, ParameterSearch *search)
{
	List	   *expressions = list_make3(plan->initPlan, plan->targetlist, plan_conditions(plan));
	ListCell   *cell;

	if (IsA(plan, ModifyTable))
		expressions = lappend(lappend(expressions, ((ModifyTable *) plan)->onConflictSet),
							  ((ModifyTable *) plan)->mergeActionLists);
	if (IsA(plan, ValuesScan))
		expressions = lappend(expressions, ((ValuesScan *) plan)->values_lists);
	if (IsA(plan, FunctionScan))
		expressions = lappend(expressions, ((FunctionScan *) plan)->functions);
	search->plan = plan;
	search_expression((Node *) expressions, search);

	if (IsA(plan, NestLoop))
		foreach(cell, ((NestLoop *) plan)->nestParams)
			if (lfirst_node(NestLoopParam, cell)->paramno == search->id)
				search->found = lappend(search->found, define(lfirst_node(NestLoopParam, cell)->paramval, plan, false));

	/* A CTE is among the statement's subplans, which are all searched. */
	if (!IsA(plan, CteScan))
		foreach(cell, plan_inputs(search->planned, plan))
			search_plan(lfirst(cell), search);
}

/* Each expression that sets one of the executor's own parameters. NIL if that is not known. */
List *
plan_define_parameter(const PlannedStmt *planned, int id)
{
	ParameterSearch search = {planned, id};
	ListCell   *cell;

	foreach(cell, lcons(planned->planTree, list_copy(planned->subplans)))
		if (lfirst(cell) != NULL)
			search_plan(lfirst(cell), &search);
	return search.found;
}
