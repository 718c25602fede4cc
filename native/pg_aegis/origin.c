/*
 * Traces an expression through the plan, to learn where its value may come from
 * and whether it depends on one column. What can't be followed counts as
 * reading that column.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/lsyscache.h"

#include "pg_aegis.h"
#include "statement.h"

#define UNTRACEABLE (FROM_ELSEWHERE | READS_INDIRECTLY | MAY_REPLACE_NULL)

typedef struct
{
	Plan	   *plan;
	const TracedColumn *column;
	Origin		all;			/* of the arguments together */
	Origin		variable;		/* of those that are not constants */
} Arguments;

static Origin origin_of(Node *node, Plan *plan, const TracedColumn *column);

/* A value that is computed from another depends on the same things. */
static Origin
computed_from(Origin origin)
{
	return (origin & ~FROM_ANYWHERE) | FROM_ELSEWHERE;
}

/* What a result inherits from a value that it may test for NULL, as CASE and coalesce do. */
static Origin
tested(Origin origin)
{
	return (origin & ~FROM_ANYWHERE) | (origin & READS_COLUMN ? MAY_REPLACE_NULL : 0);
}

/* A subquery may return no row, so it never proves that a value is the old one. */
static Origin
indirect(Origin origin)
{
	return origin & FROM_OLD_VALUE ? (origin & ~FROM_OLD_VALUE) | FROM_OTHER_SCAN : origin;
}

static Origin
of_table_column(const Var *var, Oid table, const TracedColumn *column)
{
	/* Partitions number their columns in their own order, but share the names. */
	if ((var->varattno != 0 && var->varattno != get_attnum(table, column->name)) ||
		column_root(table, column->name) != column->root)
		return FROM_ELSEWHERE;
	if (var->varattno == 0)
		return UNTRACEABLE;
	if (list_member_int(column->node->resultRelations, var->varno))
		return FROM_OLD_VALUE | READS_OLD_VALUE;
	return FROM_OTHER_SCAN | READS_INDIRECTLY;
}

static Origin
of_definitions(List *definitions, const TracedColumn *column)
{
	Origin		all = definitions == NIL ? UNTRACEABLE : 0;
	ListCell   *cell;

	foreach(cell, definitions)
	{
		Definition *each = lfirst(cell);
		Origin		conditions;

		if (each == NULL)		/* the planner found that it never runs */
			continue;
		all |= origin_of_expression(each->expression != NULL ? each->expression : (Node *) each->plan->targetlist,
									each->plan, column);
		conditions = each->is_subquery ? origin_of_conditions(each->plan, column) : 0;
		if (conditions & READS_COLUMN)
			all |= UNTRACEABLE;
		if (conditions & READS_IN_FUNCTION)
			all |= READS_IN_FUNCTION | MAY_REPLACE_NULL;
	}
	return all;
}

static Origin
of_var(const Var *var, Plan *plan, const TracedColumn *column)
{
	EState	   *estate = column->estate;
	RangeTblEntry *entry = IS_SPECIAL_VARNO(var->varno) ? NULL : exec_rt_fetch(var->varno, estate);

	if (entry != NULL && (entry->rtekind == RTE_RELATION || entry->rtekind == RTE_NAMEDTUPLESTORE))
		return OidIsValid(entry->relid) ? of_table_column(var, entry->relid, column) : FROM_ELSEWHERE;
	/* A recursive query's earlier rows were traced at its union. A remote join gives other tables' columns. */
	if (IsA(plan, WorkTableScan) || IsA(plan, ForeignScan))
		return FROM_ELSEWHERE;
	return of_definitions(plan_define_column(estate->es_plannedstmt, plan, var), column);
}

static Origin
of_parameter(int id, const TracedColumn *column)
{
	TraceKey	key = {.kind = TRACED_PARAMETER, .id = id};
	Origin		origin;

	if (trace_lookup(column, key, &origin))
		return origin;
	origin = of_definitions(plan_define_parameter(column->estate->es_plannedstmt, id), column);
	return trace_store(column, key, indirect(origin));
}

/* pgcrypto's functions are strict, so the planner turns the decryption of a NULL variable into a plain NULL. */
static Origin
folded_away(const TracedColumn *column)
{
	return column->is_legacy ? MAY_READ_COLUMN : 0;
}

static Origin
of_coalesce(const CoalesceExpr *coalesce, Plan *plan, const TracedColumn *column)
{
	Origin		earlier = 0;
	ListCell   *cell;

	foreach(cell, coalesce->args)
	{
		Origin		next = origin_of(lfirst(cell), plan, column);

		if ((next & FROM_ANYWHERE) != FROM_OLD_VALUE)
			earlier |= next | tested(earlier);
		else if (earlier & READS_COLUMN)
			earlier |= FROM_ELSEWHERE | (next & MAY_REPLACE_NULL ? next : 0);
		else
			/* If the result is NULL, so were the earlier arguments, and they would be on any row. */
			return next | (earlier & ~FROM_ANYWHERE) | (lnext(coalesce->args, cell) != NULL ? MAY_REPLACE_NULL : 0);
	}

	/* The planner drops an argument that it knows to be NULL, such as a variable that was read from the row. */
	return earlier & FROM_ENCRYPTION ? earlier | FROM_ELSEWHERE : earlier | folded_away(column);
}

static Origin
of_case(const CaseExpr *choice, Plan *plan, const TracedColumn *column)
{
	Origin		all;
	ListCell   *cell;

	if (is_inlined_reader(choice))
		return origin_of((Node *) linitial_node(CaseWhen, choice->args)->result, plan, column);

	all = tested(origin_of((Node *) choice->arg, plan, column)) | origin_of((Node *) choice->defresult, plan, column);
	foreach(cell, choice->args)
	{
		CaseWhen   *when = lfirst(cell);

		all |= tested(origin_of((Node *) when->expr, plan, column)) | origin_of((Node *) when->result, plan, column);
	}
	return all;
}

static bool
add_argument(Node *node, void *context)
{
	Arguments  *arguments = context;
	Origin		origin;

	if (node != NULL && IsA(node, List))
		return expression_tree_walker(node, add_argument, context);
	origin = origin_of(node, arguments->plan, arguments->column);
	arguments->all |= origin;
	if (node != NULL && !IsA(node, Const))
		arguments->variable |= origin;
	return false;
}

static Origin
of_computation(Node *node, Plan *plan, const TracedColumn *column)
{
	Arguments	arguments = {plan, column};
	bool		passes_null_on = call_passes_null_on(node);
	Origin		hidden_reads = call_decrypts(node, column) ? MAY_READ_COLUMN : call_queries(node, column);
	Origin		origin;

	expression_tree_walker(node, add_argument, &arguments);
	origin = computed_from(passes_null_on ? arguments.all : tested(arguments.all));
	if (hidden_reads != 0)
		return origin | hidden_reads;

	/* A wrapper such as armor() or encode() is NULL when the ciphertext is. */
	if (call_encrypts(node, column) || (passes_null_on && (arguments.variable & FROM_ANYWHERE) == FROM_ENCRYPTION))
		return (origin & ~FROM_ANYWHERE) | FROM_ENCRYPTION;
	return origin;
}

static Origin
origin_of(Node *node, Plan *plan, const TracedColumn *column)
{
	const PlannedStmt *planned = column->estate->es_plannedstmt;

	check_stack_depth();
	CHECK_FOR_INTERRUPTS();
	if (node == NULL)
		return 0;

	switch (nodeTag(node))
	{
		case T_Var:
			return of_var((Var *) node, plan, column);
		case T_Const:
			return FROM_ELSEWHERE | (((Const *) node)->constisnull ? folded_away(column) : 0);
		case T_Param:
			if (((Param *) node)->paramkind != PARAM_EXEC)
				return FROM_ELSEWHERE;
			return of_parameter(((Param *) node)->paramid, column);
		case T_SubPlan:
			{
				SubPlan    *subquery = (SubPlan *) node;
				Definition *result = plan_define_subquery(planned, subquery, subquery->subLinkType == EXPR_SUBLINK);

				return indirect(of_definitions(list_make1(result), column)) |
					tested(origin_of(subquery->testexpr, plan, column));
			}
		case T_RelabelType:
			return origin_of((Node *) ((RelabelType *) node)->arg, plan, column);
		case T_CoerceToDomain:
			return origin_of((Node *) ((CoerceToDomain *) node)->arg, plan, column);
		case T_CoalesceExpr:
			return of_coalesce((CoalesceExpr *) node, plan, column);
		case T_CaseExpr:
			return of_case((CaseExpr *) node, plan, column);
		default:
			return of_computation(node, plan, column);
	}
}

/* The expression must belong to the plan: its address is the key in the cache. */
Origin
origin_of_expression(Node *expression, Plan *plan, const TracedColumn *column)
{
	TraceKey	key = {.kind = TRACED_EXPRESSION, .expression = expression, .plan = plan};
	Origin		origin;

	return trace_lookup(column, key, &origin) ? origin : trace_store(column, key, origin_of(expression, plan, column));
}

/* How the conditions of a plan and of its inputs read the column. 0 if they do not. */
Origin
origin_of_conditions(Plan *plan, const TracedColumn *column)
{
	TraceKey	key = {.kind = TRACED_CONDITIONS, .plan = plan};
	Origin		origin;
	ListCell   *cell;

	if (trace_lookup(column, key, &origin))
		return origin;
	origin = origin_of((Node *) plan_conditions(plan), plan, column) & (READS_COLUMN | READS_IN_FUNCTION);
	foreach(cell, plan_inputs(column->estate->es_plannedstmt, plan))
		origin |= origin_of_conditions(lfirst(cell), column);
	return trace_store(column, key, origin);
}
