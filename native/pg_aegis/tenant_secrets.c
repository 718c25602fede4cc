/*
 * The secrets of a column that has one for each tenant.
 *
 * They are rows of aegis.tenant_secrets, found by its primary key, so that a
 * statement pays only for the tenants that it meets. The table's owner is not
 * trusted: a row counts only if it opens under the key in the column's record.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relation.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "pg_aegis.h"

#define COLUMN_ID 1
#define COLUMN_WRAPPED 2

static void
report_damaged(void)
{
	ereport(ERROR,
			(errcode(ERRCODE_DATA_CORRUPTED),
			 errmsg("table aegis.tenant_secrets is missing, or was altered"),
			 errhint("Restore it from a backup, together with aegis.keys.")));
}

static bool
is_bytea_column(Relation table, AttrNumber number)
{
	return number <= RelationGetDescr(table)->natts &&
		TupleDescAttr(RelationGetDescr(table), number - 1)->atttypid == BYTEAOID;
}

static bytea *
row_id(const LegacyRecord *record, text *tenant)
{
	am_bytes	name = bytes_of(text_to_utf8(tenant));
	size_t		size = VARHDRSZ + record->tenant_key.len + name.len;
	bytea	   *input = secret_alloc(size);

	SET_VARSIZE(input, size);
	memcpy(VARDATA(input), record->tenant_key.data, record->tenant_key.len);
	memcpy(VARDATA(input) + record->tenant_key.len, name.data, name.len);
	return DatumGetByteaPP(DirectFunctionCall1(sha256_bytea, PointerGetDatum(input)));
}

/* The row as last committed, or NULL. */
static bytea *
find_wrapped(bytea *id)
{
	Oid			relid = get_relname_relid("tenant_secrets", get_namespace_oid("aegis", true));
	Relation	table = OidIsValid(relid) ? try_relation_open(relid, AccessShareLock) : NULL;
	bytea	   *wrapped = NULL;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple	row;

	if (table == NULL || table->rd_rel->relkind != RELKIND_RELATION ||
		!is_bytea_column(table, COLUMN_ID) || !is_bytea_column(table, COLUMN_WRAPPED))
		report_damaged();

	/* The list fills in rd_pkindex. While a restore is under way, there is no index yet. */
	list_free(RelationGetIndexList(table));
	ScanKeyInit(&key, COLUMN_ID, BTEqualStrategyNumber, F_BYTEAEQ, PointerGetDatum(id));
	scan = systable_beginscan(table, table->rd_pkindex, OidIsValid(table->rd_pkindex), NULL, 1, &key);
	if (HeapTupleIsValid(row = systable_getnext(scan)))
	{
		bool		is_null;
		Datum		value = heap_getattr(row, COLUMN_WRAPPED, RelationGetDescr(table), &is_null);

		wrapped = is_null ? NULL : DatumGetByteaPCopy(value);
	}
	systable_endscan(scan);
	relation_close(table, AccessShareLock);
	return wrapped;
}

const LegacyRecord *
legacy_record_of_tenant(const LegacyRecord *record, text *tenant)
{
	LegacyRecord *own;
	bytea	   *id;
	bytea	   *wrapped;
	am_envelope envelope;
	uint8	   *payload;

	if (record->tenant_key.len == 0)
		return record;

	id = row_id(record, tenant);
	if ((wrapped = find_wrapped(id)) == NULL)
		return record;
	if (am_envelope_parse(&envelope, bytes_of(wrapped)) != AM_ENVELOPE_OK ||
		envelope.format->key_len != record->tenant_key.len)
		report_damaged();
	payload = secret_alloc(envelope.plain_len);
	if (!am_envelope_open(payload, &envelope, record->tenant_key.data, bytes_of(id)))
		report_damaged();

	own = memcpy(palloc(sizeof(LegacyRecord)), record, sizeof(LegacyRecord));
	own->secrets = legacy_record_parse_secrets(record, (am_bytes) {payload, envelope.plain_len});
	return own;
}
