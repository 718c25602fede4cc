/*
 * Lets a matcher use its argument more than once, and still use an index.
 *
 * PostgreSQL does not inline a SQL function that repeats a subquery or a costly
 * argument. So a matcher passes its argument once, to aegis_search(wanted, test,
 * simple test), and its tests say aegis_wanted(NULL::type) in its place. The
 * planner then puts one of the tests in place of the call.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "nodes/supportnodes.h"
#include "optimizer/optimizer.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "pg_aegis.h"

typedef struct
{
	Oid			support;
	Node	   *wanted;
} Substitution;

/* Of the two functions with our support function, aegis_wanted has one argument. */
static Node *
substituted(Node *node, void *arg)
{
	const Substitution *substitution = arg;
	const FuncExpr *call = (FuncExpr *) node;
	Node	   *result;

	if (node != NULL && IsA(node, FuncExpr) && list_length(call->args) == 1 &&
		call->funcresulttype == exprType(substitution->wanted) && get_func_support(call->funcid) == substitution->support)
		return copyObject(substitution->wanted);
	result = expression_tree_mutator(node, substituted, arg);

	/* The argument is lowered under its own collation, which the parser did not know. */
	if (node != NULL && IsA(node, FuncExpr) && call->funcid == F_LOWER_TEXT && !equal(result, node) &&
		OidIsValid(exprCollation(substitution->wanted)))
		((FuncExpr *) result)->inputcollid = exprCollation(substitution->wanted);
	return result;
}

/* An argument that may be evaluated only once gets the simple test, which has it once. */
PG_FUNCTION_INFO_V1(aegis_search_support);
Datum
aegis_search_support(PG_FUNCTION_ARGS)
{
	SupportRequestSimplify *request = (SupportRequestSimplify *) PG_GETARG_POINTER(0);
	Substitution substitution;
	List	   *args;
	bool		may_repeat;

	if (!IsA(request, SupportRequestSimplify) || list_length(args = request->fcall->args) != 3)
		PG_RETURN_POINTER(NULL);
	substitution = (Substitution) {get_func_support(request->fcall->funcid), linitial(args)};
	may_repeat = !contain_volatile_functions(substitution.wanted) && !expression_returns_set(substitution.wanted);
	PG_RETURN_POINTER(substituted(may_repeat ? lsecond(args) : lthird(args), &substitution));
}

/* The body of aegis_search and aegis_wanted. */
PG_FUNCTION_INFO_V1(aegis_not_planned);
Datum
aegis_not_planned(PG_FUNCTION_ARGS)
{
	ereport(ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("aegis_search and aegis_wanted work only as a matcher uses them"),
			 errhint("Call the column's matcher.")));
	PG_RETURN_NULL();
}

/* Its declared cost makes the planner compare tags first, so that only the rows that they find are opened. */
PG_FUNCTION_INFO_V1(aegis_confirm);
Datum
aegis_confirm(PG_FUNCTION_ARGS)
{
	return PG_GETARG_DATUM(0);
}
