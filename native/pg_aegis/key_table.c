/*
 * Reads and unwraps rows of aegis.keys.
 *
 * The table's owner is not trusted. So it is scanned directly, which runs no
 * rule, policy or operator of theirs, and a row counts only if its key unwraps
 * with the row's own columns as associated data.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/tableam.h"
#include "catalog/namespace.h"
#include "catalog/pg_type.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "pg_aegis.h"

typedef enum
{
	COLUMN_ID,
	COLUMN_NAME,
	COLUMN_VERSION,
	COLUMN_FORMAT,
	COLUMN_ROLES,
	COLUMN_FINGERPRINT,
	COLUMN_WRAPPED,
	COLUMN_RETIRED_AT,
	COLUMN_COUNT,
} Column;

static const struct
{
	const char *name;
	Oid			type;
}			columns[COLUMN_COUNT] = {
	{"id", INT8OID},
	{"name", TEXTOID},
	{"version", INT4OID},
	{"format", INT2OID},
	{"roles", TEXTARRAYOID},
	{"root_fingerprint", TEXTOID},
	{"wrapped", BYTEAOID},
	{"retired_at", TIMESTAMPTZOID},
};

#define RESTORE_HINT "Restore aegis.keys from a backup, and change it only with \"aegis-migrate keys\"."

static Relation
open_key_table(void)
{
	Oid			schema = get_namespace_oid("aegis", true);
	Oid			relid = OidIsValid(schema) ? get_relname_relid("keys", schema) : InvalidOid;
	Relation	table = OidIsValid(relid) ? try_relation_open(relid, AccessShareLock) : NULL;

	if (table == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_OBJECT),
				 errmsg("this database has no keys: table aegis.keys does not exist"),
				 errhint("Make a key with \"aegis-migrate keys create\", or restore schema aegis."),
				 errhidestmt(true)));
	if (table->rd_rel->relkind != RELKIND_RELATION)
		ereport(ERROR,
				(errcode(ERRCODE_WRONG_OBJECT_TYPE),
				 errmsg("aegis.keys is not a plain table"),
				 errhint(RESTORE_HINT)));
	return table;
}

static AttrNumber
find_column(TupleDesc descriptor, Column column)
{
	for (int i = 0; i < descriptor->natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(descriptor, i);

		if (attribute->atttypid == columns[column].type && !attribute->attisdropped &&
			strcmp(NameStr(attribute->attname), columns[column].name) == 0)
			return attribute->attnum;
	}
	ereport(ERROR,
			(errcode(ERRCODE_WRONG_OBJECT_TYPE),
			 errmsg("aegis.keys has no column \"%s\" of type %s",
					columns[column].name, format_type_be(columns[column].type)),
			 errhint(RESTORE_HINT)));
}

static void
append_field(StringInfo aad, am_bytes field)
{
	pq_sendint32(aad, field.len);
	appendBinaryStringInfo(aad, (const char *) field.data, field.len);
}

static void
append_number(StringInfo aad, uint32 number, int width)
{
	pq_sendint32(aad, width);
	pq_sendint(aad, number, width);
}

static void
append_name(StringInfo aad, const char *name)
{
	append_field(aad, bytes_of(text_to_utf8(cstring_to_text(name))));
}

am_bytes
key_row_associated_data(const KeyRow *row)
{
	StringInfo	aad = makeStringInfo();
	ListCell   *cell;

	append_number(aad, row->id, 4);
	append_name(aad, row->name);
	append_number(aad, row->version, 4);
	append_number(aad, row->format, 1);
	foreach(cell, row->roles)
		append_name(aad, lfirst(cell));
	return (am_bytes) {(const uint8_t *) aad->data, aad->len};
}

static KeyState
unwrap(KeyRow *row, am_bytes wrapped)
{
	const am_format *format = am_format_by_id(row->format);
	am_envelope envelope;
	const uint8 *root;
	uint8	   *payload;

	if (am_envelope_parse(&envelope, wrapped) != AM_ENVELOPE_OK ||
		envelope.format->id != AM_FORMAT_256 || envelope.key_id != 0)
		return KEY_DAMAGED;
	if (!IS_RECORD(row) &&
		(format == NULL || envelope.plain_len < format->key_len ||
		 (envelope.plain_len > format->key_len) != format->has_lookup))
		return KEY_DAMAGED;

	root = root_key_find(row->fingerprint);
	if (root == NULL)
		return KEY_NO_ROOT;

	payload = secret_alloc(envelope.plain_len);
	if (!am_envelope_open(payload, &envelope, root, key_row_associated_data(row)))
		return KEY_DAMAGED;
	row->payload = (am_bytes) {payload, envelope.plain_len};
	if (format == NULL || !format->has_lookup)
		return KEY_USABLE;

	row->payload.len = format->key_len;
	row->lookup_key = (am_bytes) {payload + format->key_len, envelope.plain_len - format->key_len};
	return am_lookup_key_is_valid(row->lookup_key) ? KEY_USABLE : KEY_DAMAGED;
}

static bool
is_granted(const KeyRow *row)
{
	ListCell   *cell;

	foreach(cell, row->roles)
	{
		Oid			role = get_role_oid(lfirst(cell), true);

		if (OidIsValid(role) && has_privs_of_role(GetUserId(), role))
			return true;
	}
	return superuser();
}

bool
key_row_read_roles(KeyRow *row, Datum array)
{
	Datum	   *names;
	bool	   *nulls;
	int			count;

	deconstruct_array(DatumGetArrayTypeP(array), TEXTOID, -1, false, TYPALIGN_INT, &names, &nulls, &count);
	for (int i = 0; i < count; i++)
	{
		if (nulls[i])
			return false;
		row->roles = lappend(row->roles, TextDatumGetCString(names[i]));
	}
	return true;
}

static bool
is_fingerprint(const char *text)
{
	return strlen(text) == FINGERPRINT_LEN && strspn(text, "0123456789abcdef") == FINGERPRINT_LEN;
}

/* The row is not unwrapped yet: its payload is the wrapped key. */
static KeyRow *
read_row(TupleTableSlot *slot, const AttrNumber *attnums)
{
	KeyRow	   *row = palloc0(sizeof(KeyRow));
	Datum		values[COLUMN_COUNT];
	bool		nulls[COLUMN_COUNT];

	for (int i = 0; i < COLUMN_COUNT; i++)
		values[i] = slot_getattr(slot, attnums[i], &nulls[i]);

	row->name = TextDatumGetCString(values[COLUMN_NAME]);
	row->state = KEY_DAMAGED;
	for (int i = 0; i < COLUMN_COUNT; i++)
		if (nulls[i] && i != COLUMN_RETIRED_AT)
			return row;

	row->id = (uint32) DatumGetInt64(values[COLUMN_ID]);
	row->version = DatumGetInt32(values[COLUMN_VERSION]);
	row->format = DatumGetInt16(values[COLUMN_FORMAT]);
	row->fingerprint = TextDatumGetCString(values[COLUMN_FINGERPRINT]);
	row->payload = bytes_of(DatumGetByteaPCopy(values[COLUMN_WRAPPED]));

	if (row->id == DatumGetInt64(values[COLUMN_ID]) && is_fingerprint(row->fingerprint) &&
		key_row_read_roles(row, values[COLUMN_ROLES]))
		row->state = nulls[COLUMN_RETIRED_AT] ? KEY_USABLE : KEY_RETIRED;
	return row;
}

static List *
scan_for_name(am_bytes name)
{
	Relation	table = open_key_table();
	AttrNumber	attnums[COLUMN_COUNT];
	List	   *rows = NIL;
	Snapshot	snapshot;
	TableScanDesc scan;
	TupleTableSlot *slot;

	for (int i = 0; i < COLUMN_COUNT; i++)
		attnums[i] = find_column(RelationGetDescr(table), i);

	/*
	 * For a table with no system cache this is always a new snapshot, and
	 * unlike GetLatestSnapshot() it is allowed in a parallel query.
	 */
	snapshot = RegisterSnapshot(GetCatalogSnapshot(RelationGetRelid(table)));
	slot = table_slot_create(table, NULL);
#if PG_VERSION_NUM >= 190000
	scan = table_beginscan(table, snapshot, 0, NULL, SO_NONE);
#else
	scan = table_beginscan(table, snapshot, 0, NULL);
#endif
	while (table_scan_getnextslot(scan, ForwardScanDirection, slot))
	{
		bool		is_null;
		Datum		row_name = slot_getattr(slot, attnums[COLUMN_NAME], &is_null);

		if (!is_null && bytes_equal(bytes_of(DatumGetTextPP(row_name)), name))
			rows = lappend(rows, read_row(slot, attnums));
	}
	table_endscan(scan);
	ExecDropSingleTupleTableSlot(slot);
	UnregisterSnapshot(snapshot);
	relation_close(table, AccessShareLock);
	return rows;
}

/* Every row of that name, as last committed. One that is not usable raises only when it is needed. */
List *
key_table_read(am_bytes name)
{
	List	   *rows = scan_for_name(name);
	ListCell   *cell;

	foreach(cell, rows)
	{
		KeyRow	   *row = lfirst(cell);
		am_bytes	wrapped = row->payload;

		row->payload = NO_BYTES;
		if (row->state == KEY_USABLE)
			row->state = unwrap(row, wrapped);
		row->granted = row->state == KEY_USABLE && is_granted(row);
	}
	return rows;
}

void
key_row_require_usable(const KeyRow *row)
{
	if (row->state == KEY_NO_ROOT)
		root_key_report_missing(row->fingerprint, row->name);
	if (row->state == KEY_RETIRED)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("version %d of key \"%s\" is retired", row->version, row->name),
				 errhint("Bring it back with \"aegis-migrate keys retire %s %d --undo\".", row->name, row->version)));
	if (row->state == KEY_DAMAGED)
		ereport(ERROR,
				(errcode(ERRCODE_DATA_CORRUPTED),
				 errmsg("version %d of key \"%s\" was altered or damaged in aegis.keys", row->version, row->name),
				 errhint(RESTORE_HINT)));
}

void
key_row_require_grant(const KeyRow *row)
{
	if (!row->granted)
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("permission denied for key \"%s\"", row->name),
				 errhint("Give it to role \"%s\" with \"aegis-migrate keys grant\".",
						 GetUserNameFromId(GetUserId(), false))));
}
