/*
 * Traces an expression through the plan, to learn where its value may come from
 * and whether it depends on one column. What can't be followed counts as
 * reading that column.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/partition.h"
#include "catalog/pg_proc.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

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

/* A value that is computed from another depends on the same things. */
static Origin
computed_from(Origin origin)
{
	return (origin & ~FROM_ANYWHERE) | FROM_ELSEWHERE;
}

/* What a value inherits from one that is looked at, and that may be NULL. */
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

static bool
has_prefix(const char *string, const char *prefix)
{
	return strncmp(string, prefix, strlen(prefix)) == 0;
}

/* The C function that a call runs, if it is in that library, and otherwise "". A SQL name proves nothing. */
static const char *
symbol_in(const char *library, const void *node)
{
	char	   *path = NULL;
	char	   *symbol;

	if (node != NULL && IsA(node, FuncExpr))
		fmgr_symbol(((const FuncExpr *) node)->funcid, &path, &symbol);
	if (path == NULL)
		return "";
	return strcmp(last_dir_separator(path) != NULL ? last_dir_separator(path) + 1 : path, library) == 0 ? symbol : "";
}

static bool
encrypts(Node *node, const TracedColumn *column)
{
	return strstr(symbol_in(column->is_legacy ? "pgcrypto" : "pg_aegis", node), "_encrypt") != NULL;
}

static bool
decrypts(Node *node, const TracedColumn *column)
{
	if (!column->is_legacy)
		return has_prefix(symbol_in("pg_aegis", node), "aegis_decrypt");
	return strstr(symbol_in("pgcrypto", node), "_decrypt") != NULL ||
		has_prefix(symbol_in("pg_aegis", node), "aegis_legacy_decrypt");
}

/* Built-in and C functions that run queries are not marked parallel safe. Of any other, nothing is known. */
static bool
may_run_a_query(Oid function, void *unused)
{
	char	   *library;
	char	   *symbol;

	fmgr_symbol(function, &library, &symbol);
	return (function >= FirstNormalObjectId && library == NULL) || func_parallel(function) != PROPARALLEL_SAFE;
}

/* Whether a NULL argument gives NULL. */
static bool
passes_null_on(Node *node)
{
	if (IsA(node, FuncExpr))
		return func_strict(((FuncExpr *) node)->funcid) || *symbol_in("pg_aegis", node) != '\0';
	if (IsA(node, OpExpr))
		return func_strict(((OpExpr *) node)->opfuncid);
	return IsA(node, CoerceViaIO);
}

static Oid
root_of(Oid relation)
{
	return get_rel_relispartition(relation) ? llast_oid(get_partition_ancestors(relation)) : relation;
}

static Origin
of_table_column(const Var *var, Oid table, const TracedColumn *column)
{
	const Statement *statement = column->statement;

	/* Partitions number their columns in their own order, but share the names. */
	if ((var->varattno != 0 && var->varattno != get_attnum(table, column->name)) ||
		root_of(table) != root_of(RelationGetRelid(statement->target->ri_RelationDesc)))
		return FROM_ELSEWHERE;
	if (var->varattno == 0)
		return UNTRACEABLE;
	if (list_member_int(statement->node->resultRelations, var->varno))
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

		if (each == NULL)		/* the planner found that it never runs */
			continue;
		all |= origin_of(each->expression != NULL ? each->expression : (Node *) each->plan->targetlist,
						 each->plan, column);
		if (each->is_subquery && conditions_read(each->plan, column))
			all |= UNTRACEABLE;
	}
	return all;
}

static Origin
of_var(const Var *var, Plan *plan, const TracedColumn *column)
{
	EState	   *estate = column->statement->estate;
	RangeTblEntry *entry = IS_SPECIAL_VARNO(var->varno) ? NULL : exec_rt_fetch(var->varno, estate);

	if (entry != NULL && (entry->rtekind == RTE_RELATION || entry->rtekind == RTE_NAMEDTUPLESTORE))
		return OidIsValid(entry->relid) ? of_table_column(var, entry->relid, column) : FROM_ELSEWHERE;
	/* A recursive query's earlier rows were traced at its union. A remote join gives other tables' columns. */
	if (IsA(plan, WorkTableScan) || IsA(plan, ForeignScan))
		return FROM_ELSEWHERE;
	return of_definitions(plan_define_column(estate->es_plannedstmt, plan, var), column);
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

/* After the flip, the reader is inlined as CASE WHEN new IS NULL THEN <open legacy> ELSE <open new> END. */
static bool
is_reader(const CaseExpr *choice)
{
	CaseWhen   *when = linitial(choice->args);
	NullTest   *test = (NullTest *) when->expr;

	return list_length(choice->args) == 1 && IsA(test, NullTest) && test->nulltesttype == IS_NULL &&
		has_prefix(symbol_in("pg_aegis", when->result), "aegis_legacy_decrypt") &&
		has_prefix(symbol_in("pg_aegis", choice->defresult), "aegis_decrypt") &&
		equal(test->arg, linitial(((FuncExpr *) choice->defresult)->args));
}

static Origin
of_case(const CaseExpr *choice, Plan *plan, const TracedColumn *column)
{
	Origin		all;
	ListCell   *cell;

	if (is_reader(choice))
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
	Origin		origin;

	expression_tree_walker(node, add_argument, &arguments);
	origin = computed_from(passes_null_on(node) ? arguments.all : tested(arguments.all));
	if (decrypts(node, column) || check_functions_in_node(node, may_run_a_query, NULL))
		return origin | MAY_READ_COLUMN;

	/* A wrapper such as armor() or encode() is NULL when the ciphertext is. */
	if (encrypts(node, column) || (passes_null_on(node) && (arguments.variable & FROM_ANYWHERE) == FROM_ENCRYPTION))
		return (origin & ~FROM_ANYWHERE) | FROM_ENCRYPTION;
	return origin;
}

Origin
origin_of(Node *node, Plan *plan, const TracedColumn *column)
{
	const PlannedStmt *planned = column->statement->estate->es_plannedstmt;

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
			return indirect(of_definitions(plan_define_parameter(planned, ((Param *) node)->paramid), column));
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

/* Whether the column has a say in which rows a plan gives. */
bool
conditions_read(Plan *plan, const TracedColumn *column)
{
	ListCell   *cell;

	if (origin_of((Node *) plan_conditions(plan), plan, column) & READS_COLUMN)
		return true;
	foreach(cell, plan_inputs(column->statement->estate->es_plannedstmt, plan))
		if (conditions_read(lfirst(cell), column))
			return true;
	return false;
}
