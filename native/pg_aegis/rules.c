/*
 * A sealed column's rules: the type, the CHECKs and the DEFAULT of the plain
 * column that it replaced. An empty table in schema aegis has that column.
 */
#include "postgres.h"

#include "access/relation.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "optimizer/optimizer.h"
#include "rewrite/rewriteHandler.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "pg_aegis.h"

typedef struct
{
	char	   *name;
	Node	   *as_stored;
	ExprState  *test;
} Check;

struct Rules
{
	PlainType	type;
	List	   *checks;
	Expr	   *default_value;
	ExprContext *executor;		/* its scan tuple is a row of the table */
};

static Relation
open_rules(const char *name)
{
	Oid			relid = get_relname_relid(name, get_namespace_oid("aegis", false));
	Relation	table = OidIsValid(relid) ? try_relation_open(relid, AccessShareLock) : NULL;

	if (table == NULL || table->rd_rel->relkind != RELKIND_RELATION || RelationGetDescr(table)->natts != 1 ||
		TupleDescAttr(RelationGetDescr(table), 0)->attisdropped)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("table %s, which has the column's rules, is missing or has other columns",
						quote_qualified_identifier("aegis", name)),
				 errhint("Restore it from a backup, or drop it and run \"aegis-migrate doctor --repair\".")));
	return table;
}

Rules *
rules_load(const char *name, MemoryContext context)
{
	MemoryContext outer = MemoryContextSwitchTo(context);
	Relation	table = open_rules(name);
	TupleDesc	descriptor = RelationGetDescr(table);
	Rules	   *rules = palloc0(sizeof(Rules));

	rules->type = plain_type_of(TupleDescAttr(descriptor, 0), context);
	for (int i = 0; descriptor->constr != NULL && i < descriptor->constr->num_check; i++)
	{
		const ConstrCheck *stored = &descriptor->constr->check[i];
		Check	   *check = palloc(sizeof(Check));

#if PG_VERSION_NUM >= 180000
		if (!stored->ccenforced)
			continue;
#endif
		check->name = pstrdup(stored->ccname);
		check->as_stored = stringToNode(stored->ccbin);
		check->test = ExecInitExpr(expression_planner((Expr *) check->as_stored), NULL);
		rules->checks = lappend(rules->checks, check);
	}
	if (TupleDescAttr(descriptor, 0)->atthasdef)
		rules->default_value = (Expr *) build_column_default(table, 1);
	if (rules->checks != NIL || rules->default_value != NULL)
	{
		rules->executor = CreateStandaloneExprContext();
		rules->executor->ecxt_scantuple = MakeSingleTupleTableSlot(CreateTupleDescCopy(descriptor), &TTSOpsVirtual);
	}
	relation_close(table, NoLock);
	MemoryContextSwitchTo(outer);
	return rules;
}

bool
rules_run_users_code(const Rules *rules)
{
	ListCell   *cell;

	foreach(cell, rules->checks)
		if (expression_runs_users_code(((Check *) lfirst(cell))->as_stored, NULL))
			return true;
	return type_runs_users_code(rules->type.type);
}

/* The plaintext of the DEFAULT, or NULL. */
bytea *
rules_default(Rules *rules)
{
	bool		is_null = true;
	Datum		value = 0;

	if (rules->default_value != NULL)
		value = ExecEvalExpr(ExecInitExpr(expression_planner(rules->default_value), NULL), rules->executor, &is_null);
	return is_null ? NULL : plain_bytes(&rules->type, value);
}

static bool
passes(Rules *rules, const Check *check, Datum value, bool is_null)
{
	MemoryContext context = CurrentMemoryContext;
	TupleTableSlot *row = ExecClearTuple(rules->executor->ecxt_scantuple);
	volatile bool result = false;

	row->tts_values[0] = value;
	row->tts_isnull[0] = is_null;
	ExecStoreVirtualTuple(row);
	PG_TRY();
	{
		bool		is_unknown;
		bool		holds = DatumGetBool(ExecEvalExpr(check->test, rules->executor, &is_unknown));

		result = holds || is_unknown;
	}
	PG_CATCH();
	{
		int			code = plain_take_error(context)->sqlerrcode;

		ereport(ERROR,
				(errcode(code),
				 errmsg("check constraint \"%s\" raised an error for the plaintext", check->name),
				 errhint("That error is not shown, since it may quote the value."),
				 errhidestmt(true), errhidecontext(true)));
	}
	PG_END_TRY();
	return result;
}

/* The plaintext as the plain column would hold it, or that column's error. NULL stands for itself. */
bytea *
rules_apply(Rules *rules, bytea *plain, Relation relation, AttrNumber number)
{
	Datum		value = plain != NULL ? plain_value(&rules->type, plain) : 0;
	ListCell   *cell;

	/* PostgreSQL asks the domain first, then NOT NULL, and then the CHECKs. */
	if (plain == NULL && rules->type.type != rules->type.base_type)
		domain_check(0, true, rules->type.type, &rules->type.domain_cache, rules->type.context);
	if (plain == NULL && TupleDescAttr(RelationGetDescr(relation), number - 1)->attnotnull)
		return NULL;
	foreach(cell, rules->checks)
	{
		const Check *check = lfirst(cell);

		if (!passes(rules, check, value, plain == NULL))
			ereport(ERROR,
					(errcode(ERRCODE_CHECK_VIOLATION),
					 errmsg("new row for relation \"%s\" violates check constraint \"%s\"",
							RelationGetRelationName(relation), check->name),
					 errtableconstraint(relation, check->name), errhidestmt(true), errhidecontext(true)));
	}
	return plain != NULL ? plain_bytes(&rules->type, value) : NULL;
}
