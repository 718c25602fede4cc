/* A legacy record: how one column was encrypted, and which table it belongs to. */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/namespace.h"
#include "catalog/partition.h"
#include "catalog/pg_trigger.h"
#include "port/pg_bswap.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "pg_aegis.h"

static const LegacyForm forms[] = {
	{"pgp_sym", FAMILY_PGP_SYM, true, "pgp_sym_encrypt_text", "pgp_sym_decrypt_text"},
	{"pgp_sym_bytea", FAMILY_PGP_SYM, false, "pgp_sym_encrypt_bytea", "pgp_sym_decrypt_bytea"},
	{"pgp_pub", FAMILY_PGP_PUB, true, "pgp_pub_encrypt_text", "pgp_pub_decrypt_text"},
	{"pgp_pub_bytea", FAMILY_PGP_PUB, false, "pgp_pub_encrypt_bytea", "pgp_pub_decrypt_bytea"},
	{"raw", FAMILY_RAW, false, "pg_encrypt", "pg_decrypt"},
	{"raw_iv", FAMILY_RAW_IV, false, "pg_encrypt_iv", "pg_decrypt_iv"},
};

/* In the order of their enums. */
static const char *const storage_names[] = {"bytea", "text", "hex", "base64", "armor", NULL};
static const char *const unencrypted_names[] = {"reject", "blank", "any", NULL};

typedef struct
{
	const char *record_name;
	am_bytes	rest;
} Reader;

static void
report_unreadable(const Reader *reader)
{
	ereport(ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg("legacy record \"%s\" is in a layout that pg_aegis %s does not know",
					reader->record_name, PG_AEGIS_VERSION),
			 errhint("Run \"aegis-migrate extension install\" with the release that wrote it.")));
}

static am_bytes
take(Reader *reader, size_t len)
{
	am_bytes	taken = {reader->rest.data, len};

	if (len > reader->rest.len)
		report_unreadable(reader);
	reader->rest.data += len;
	reader->rest.len -= len;
	return taken;
}

static am_bytes
next_field(Reader *reader)
{
	uint32		len;

	memcpy(&len, take(reader, sizeof(len)).data, sizeof(len));
	return take(reader, pg_ntoh32(len));
}

static char *
next_name(Reader *reader)
{
	return text_to_cstring(text_from_utf8(bytea_from(next_field(reader))));
}

static bytea *
next_secret(Reader *reader)
{
	am_bytes	field = next_field(reader);
	bytea	   *secret = secret_alloc(VARHDRSZ + field.len);

	SET_VARSIZE(secret, VARHDRSZ + field.len);
	memcpy(VARDATA(secret), field.data, field.len);
	return secret;
}

static int
next_choice(Reader *reader, const char *const *names)
{
	am_bytes	field = next_field(reader);

	for (int i = 0; names[i] != NULL; i++)
		if (bytes_equal(field, bytes_of_string(names[i])))
			return i;
	report_unreadable(reader);
	pg_unreachable();
}

static const LegacyForm *
next_form(Reader *reader)
{
	am_bytes	field = next_field(reader);

	for (size_t i = 0; i < lengthof(forms); i++)
		if (bytes_equal(field, bytes_of_string(forms[i].name)))
			return &forms[i];
	report_unreadable(reader);
	pg_unreachable();
}

/* pgcrypto's options are name=number pairs, in any case and spacing. */
static bool
option_is_on(text *options, const char *name)
{
	char	   *lowered = text_to_cstring(options);

	for (char *c = lowered; *c != '\0'; c++)
		*c = pg_ascii_tolower(*c);
	for (char *found = strstr(lowered, name); found != NULL; found = strstr(found, name))
	{
		found += strlen(name);
		if (atoi(found + strspn(found, " \t\n=")) != 0)
			return true;
	}
	return false;
}

LegacyRecord *
legacy_record_parse(const KeyRow *row)
{
	LegacyRecord *record = palloc0(sizeof(LegacyRecord));
	Reader		reader = {row->name, row->payload};

	record->name = row->name;
	record->key_name = bytes_of_string(next_name(&reader));
	record->schema = next_name(&reader);
	record->table = next_name(&reader);
	record->table_oid = atooid(next_name(&reader));
	record->form = next_form(&reader);
	record->storage = next_choice(&reader, storage_names);
	record->options = bytea_from(next_field(&reader));
	record->iv = next_secret(&reader);
	record->unencrypted = next_choice(&reader, unencrypted_names);
	record->public_key = bytea_from(next_field(&reader));
	record->password = next_secret(&reader);
	do
		record->secrets = lappend(record->secrets, next_secret(&reader));
	while (reader.rest.len > 0);

	/* A compressed value would have its key derived twice: here, and then by pgcrypto. */
	record->try_native = record->form->family == FAMILY_PGP_SYM &&
		!option_is_on(record->options, "convert-crlf") && !option_is_on(record->options, "compress-algo");
	return record;
}

/* The table's oldest trigger that names the record, if any. It takes no lock on the table. */
static Oid
trigger_for(const LegacyRecord *record, Oid table)
{
	Relation	catalog = table_open(TriggerRelationId, AccessShareLock);
	Oid			oldest = InvalidOid;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple	row;

	ScanKeyInit(&key, Anum_pg_trigger_tgrelid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(table));
	scan = systable_beginscan(catalog, TriggerRelidNameIndexId, true, NULL, 1, &key);
	while (HeapTupleIsValid(row = systable_getnext(scan)))
	{
		Form_pg_trigger trigger = (Form_pg_trigger) GETSTRUCT(row);
		bool		is_null;
		Datum		arguments = heap_getattr(row, Anum_pg_trigger_tgargs, RelationGetDescr(catalog), &is_null);

		if (trigger->tgnargs > 0 && strcmp(VARDATA_ANY(DatumGetByteaPP(arguments)), record->name) == 0 &&
			(!OidIsValid(oldest) || trigger->oid < oldest))
			oldest = trigger->oid;
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return oldest;
}

/*
 * A record holds its table's name, which survives a dump and restore, and its
 * oid, which survives a rename. If they lead to different tables, the right
 * one is the table whose trigger for this record is older.
 */
static Oid
table_of(const LegacyRecord *record)
{
	Oid			schema = get_namespace_oid(record->schema, true);
	Oid			named = OidIsValid(schema) ? get_relname_relid(record->table, schema) : InvalidOid;
	char		kind = get_rel_relkind(named);
	Oid			by_name;
	Oid			by_oid;

	if (named == record->table_oid || (kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE))
		return record->table_oid;
	by_name = trigger_for(record, named);
	by_oid = trigger_for(record, record->table_oid);
	return OidIsValid(by_oid) && (!OidIsValid(by_name) || by_oid < by_name) ? record->table_oid : named;
}

bool
legacy_record_covers(const LegacyRecord *record, Relation relation)
{
	Oid			table = table_of(record);

	if (relation->rd_rel->relkind != RELKIND_RELATION || RelationUsesLocalBuffers(relation))
		return false;
	return RelationGetRelid(relation) == table ||
		(relation->rd_rel->relispartition &&
		 list_member_oid(get_partition_ancestors(RelationGetRelid(relation)), table));
}
