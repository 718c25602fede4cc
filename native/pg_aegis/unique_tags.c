/*
 * Keeps a unique index on lookup tags true while the lookup key is replaced.
 *
 * Equal values then have different tags. The new key was put to use under a
 * lock that outwaited every writer, so rows with a former tag only become
 * fewer. If one holds the value that is being written, we lock it and give the
 * new row that tag too. The index then decides, for an upsert as well.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/sysattr.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "catalog/pg_am.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "pg_aegis.h"

struct UniqueTags
{
	Relation	relation;
	AttrNumber	number;			/* of the sealed column */
	List	   *indexes;		/* of oids */
	List	   *columns;		/* the numbers of all that those indexes have */
};

static bool
is_on_tags(Relation index, AttrNumber number)
{
	Bitmapset  *columns = NULL;

	if (!index->rd_index->indisunique || index->rd_rel->relam != BTREE_AM_OID || !index->rd_index->indisready)
		return false;
	pull_varattnos((Node *) RelationGetIndexExpressions(index), 1, &columns);
	return bms_is_member(number - FirstLowInvalidHeapAttributeNumber, columns) && RelationGetIndexPredicate(index) == NIL;
}

/* NULL if the column has no such index. */
UniqueTags *
unique_tags_of(Relation relation, AttrNumber number, MemoryContext context)
{
	MemoryContext outer = MemoryContextSwitchTo(context);
	UniqueTags *unique = palloc(sizeof(UniqueTags));
	ListCell   *cell;

	*unique = (UniqueTags) {relation, number, NIL, list_make1_int(number)};
	foreach(cell, RelationGetIndexList(relation))
	{
		Relation	index = index_open(lfirst_oid(cell), RowExclusiveLock);

		if (is_on_tags(index, number))
		{
			unique->indexes = lappend_oid(unique->indexes, lfirst_oid(cell));
			for (int i = 0; i < index->rd_index->indnkeyatts; i++)
				if (index->rd_index->indkey.values[i] > 0)
					unique->columns = lappend_int(unique->columns, index->rd_index->indkey.values[i]);
		}
		index_close(index, NoLock);
	}
	MemoryContextSwitchTo(outer);
	return unique->indexes != NIL ? unique : NULL;
}

/* Whether this write gives the row a new place in such an index. */
bool
unique_tags_are_at_stake(const UniqueTags *unique, HeapTuple before, HeapTuple row)
{
	ListCell   *cell;

	if (unique == NULL || heap_attisnull(row, unique->number, RelationGetDescr(unique->relation)))
		return false;
	foreach(cell, unique->columns)
		if (row_changes(unique->relation, lfirst_int(cell), before, row))
			return true;
	return false;
}

/* False if the row's key has a NULL, which equals nothing. */
static bool
key_of_row(ScanKey keys, Relation index, EState *executor)
{
	Datum		values[INDEX_MAX_KEYS];
	bool		nulls[INDEX_MAX_KEYS];

	FormIndexDatum(BuildIndexInfo(index), GetPerTupleExprContext(executor)->ecxt_scantuple, executor, values, nulls);
	for (int i = 0; i < IndexRelationGetNumberOfKeyAttributes(index); i++)
	{
		Oid			type = index->rd_opcintype[i];
		Oid			equals = get_opfamily_member(index->rd_opfamily[i], type, type, BTEqualStrategyNumber);

		if (nulls[i])
			return false;
		ScanKeyEntryInitialize(&keys[i], 0, i + 1, BTEqualStrategyNumber, InvalidOid, index->rd_indcollation[i],
							   get_opcode(equals), values[i]);
	}
	return true;
}

/* Reads the index itself, so row security hides nothing. TM_Invisible stands for no such row. */
static TM_Result
lock_match(Relation relation, Relation index, ScanKey keys, ItemPointer own)
{
	int			count = IndexRelationGetNumberOfKeyAttributes(index);
	Snapshot	snapshot = RegisterSnapshot(GetLatestSnapshot());
	TupleTableSlot *slot = table_slot_create(relation, NULL);
	TM_Result	result = TM_Invisible;
	TM_FailureData failure;
	IndexScanDesc scan;

#if PG_VERSION_NUM >= 190000
	scan = index_beginscan(relation, index, snapshot, NULL, count, 0, SO_NONE);
#elif PG_VERSION_NUM >= 180000
	scan = index_beginscan(relation, index, snapshot, NULL, count, 0);
#else
	scan = index_beginscan(relation, index, snapshot, count, 0);
#endif
	index_rescan(scan, keys, count, NULL, 0);
	while (result == TM_Invisible && index_getnext_slot(scan, ForwardScanDirection, slot))
	{
		ItemPointerData found = slot->tts_tid;

		/* A weaker lock would let the row's tag change, or two upserts deadlock. */
		if (own == NULL || !ItemPointerEquals(&found, own))
			result = table_tuple_lock(relation, &found, snapshot, slot, GetCurrentCommandId(false),
									  LockTupleNoKeyExclusive, LockWaitBlock, 0, &failure);
	}
	index_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	UnregisterSnapshot(snapshot);
	return result;
}

/* Whether another row has this row's key. If so, it keeps that key until we commit. */
static bool
lock_rival(const UniqueTags *unique, HeapTuple row, ItemPointer own)
{
	EState	   *executor = CreateExecutorState();
	TupleTableSlot *slot = MakeSingleTupleTableSlot(RelationGetDescr(unique->relation), &TTSOpsHeapTuple);
	TM_Result	result = TM_Invisible;
	ListCell   *cell;

	GetPerTupleExprContext(executor)->ecxt_scantuple = ExecStoreHeapTuple(row, slot, false);
	CommandCounterIncrement();	/* so that we see what this statement has done to earlier rows */
	foreach(cell, unique->indexes)
	{
		Relation	index = index_open(lfirst_oid(cell), NoLock);
		ScanKeyData keys[INDEX_MAX_KEYS];

		if (result != TM_Ok && key_of_row(keys, index, executor))
			do
			{
				CHECK_FOR_INTERRUPTS();
				result = lock_match(unique->relation, index, keys, own);
			} while (result == TM_Updated || result == TM_Deleted);
		index_close(index, NoLock);
	}
	ExecDropSingleTupleTableSlot(slot);
	FreeExecutorState(executor);
	return result == TM_Ok;
}

/* The row, with the tag under which the index can judge it. The caller is entitled to have its value opened. */
HeapTuple
unique_tags_settle(const UniqueTags *unique, Keyring *keyring, am_bytes key_name, const TriggerData *data, HeapTuple row)
{
	List	   *keys = keyring_lookup_keys(keyring, key_name);
	ItemPointer own = TRIGGER_FIRED_BY_UPDATE(data->tg_event) ? &data->tg_trigslot->tts_tid : NULL;
	const KeyRow *key;
	am_bytes	sealed;
	am_bytes	plain;
	bool		is_null;

	if (list_length(keys) == 1)
		return row;
	sealed = bytes_of(DatumGetByteaPP(heap_getattr(row, unique->number, RelationGetDescr(unique->relation), &is_null)));
	if (sealed.len == MARKER_LEN || is_kept(sealed))
		return row;

	plain = bytes_of(open_for_trigger(keyring, key_name, sealed, &key));
	for (int i = 1; i < list_length(keys); i++)
	{
		HeapTuple	former = row_with(unique->relation, row, unique->number,
									  PointerGetDatum(seal_with_row(list_nth(keys, i), plain, NO_BYTES)), false);

		if (lock_rival(unique, former, own))
			return former;
	}
	if (bytes_equal(key->lookup_key, ((KeyRow *) linitial(keys))->lookup_key))
		return row;
	return row_with(unique->relation, row, unique->number, PointerGetDatum(seal_with_row(linitial(keys), plain, NO_BYTES)), false);
}
