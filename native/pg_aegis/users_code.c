/*
 * Whether rules would hand a plaintext to a function that the user wrote.
 *
 * Such a function runs under its caller's settings and search_path, so the
 * caller can make it show its argument. Functions in C are not like that.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/transam.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_language.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "pg_aegis.h"

static bool
is_users(Oid function, void *unused)
{
	HeapTuple	tuple;
	Oid			language;

	if (function < FirstNormalObjectId)
		return false;
	tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	if (!HeapTupleIsValid(tuple))
		return true;
	language = ((Form_pg_proc) GETSTRUCT(tuple))->prolang;
	ReleaseSysCache(tuple);
	return language != ClanguageId && language != INTERNALlanguageId;
}

bool
expression_runs_users_code(Node *node, void *unused)
{
	if (node == NULL)
		return false;
	if ((IsA(node, CoerceToDomain) || IsA(node, CoerceViaIO)) && type_runs_users_code(exprType(node)))
		return true;
	return check_functions_in_node(node, is_users, NULL) || expression_tree_walker(node, expression_runs_users_code, NULL);
}

static bool
own_checks_run_users_code(Oid domain)
{
	Relation	catalog = table_open(ConstraintRelationId, AccessShareLock);
	bool		found = false;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple	tuple;

	ScanKeyInit(&key, Anum_pg_constraint_contypid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(domain));
	scan = systable_beginscan(catalog, ConstraintTypidIndexId, true, NULL, 1, &key);
	while (!found && HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		bool		is_null;
		Datum		test = heap_getattr(tuple, Anum_pg_constraint_conbin, RelationGetDescr(catalog), &is_null);

		found = !is_null && expression_runs_users_code(stringToNode(TextDatumGetCString(test)), NULL);
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return found;
}

/* A user's range or composite type counts without a look inside. */
bool
type_runs_users_code(Oid type)
{
	HeapTuple	tuple;
	FormData_pg_type facts;

	if (type < FirstNormalObjectId)
		return false;
	tuple = SearchSysCache1(TYPEOID, ObjectIdGetDatum(type));
	if (!HeapTupleIsValid(tuple))
		return true;
	facts = *(Form_pg_type) GETSTRUCT(tuple);
	ReleaseSysCache(tuple);
	if (facts.typtype == TYPTYPE_DOMAIN)
		return own_checks_run_users_code(type) || type_runs_users_code(facts.typbasetype);
	return (facts.typtype != TYPTYPE_BASE && facts.typtype != TYPTYPE_ENUM) || type_runs_users_code(facts.typelem);
}
