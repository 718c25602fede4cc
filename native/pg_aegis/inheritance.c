/* A table's ancestors, whether it is a partition or an INHERITS child. */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_inherits.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "pg_aegis.h"

static List *
parents_of(Oid relation)
{
	Relation	catalog = table_open(InheritsRelationId, AccessShareLock);
	List	   *parents = NIL;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple	row;

	ScanKeyInit(&key, Anum_pg_inherits_inhrelid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(relation));
	scan = systable_beginscan(catalog, InheritsRelidSeqnoIndexId, true, NULL, 1, &key);
	while (HeapTupleIsValid(row = systable_getnext(scan)))
		parents = lappend_oid(parents, ((Form_pg_inherits) GETSTRUCT(row))->inhparent);
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return parents;
}

/* Only the owner of a table can give it a child. */
bool
is_or_inherits(Oid relation, Oid table)
{
	ListCell   *cell;

	if (relation == table)
		return true;
	foreach(cell, parents_of(relation))
		if (is_or_inherits(lfirst_oid(cell), table))
			return true;
	return false;
}

/* The topmost table that this one has the column from. */
Oid
column_root(Oid relation, const char *column)
{
	ListCell   *cell;

	foreach(cell, parents_of(relation))
		if (get_attnum(lfirst_oid(cell), column) != InvalidAttrNumber)
			return column_root(lfirst_oid(cell), column);
	return relation;
}
