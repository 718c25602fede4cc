/* A legacy record: how one column was encrypted, and which table it belongs to. A guard's record says only the latter. */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/namespace.h"
#include "catalog/pg_trigger.h"
#include "port/pg_bswap.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/varlena.h"

#include "pg_aegis.h"

static const LegacyForm forms[] = {
	{"pgp_sym", FAMILY_PGP_SYM, true, "pgp_sym_encrypt_text", "pgp_sym_decrypt_text"},
	{"pgp_sym_bytea", FAMILY_PGP_SYM, false, "pgp_sym_encrypt_bytea", "pgp_sym_decrypt_bytea"},
	{"pgp_pub", FAMILY_PGP_PUB, true, "pgp_pub_encrypt_text", "pgp_pub_decrypt_text"},
	{"pgp_pub_bytea", FAMILY_PGP_PUB, false, "pgp_pub_encrypt_bytea", "pgp_pub_decrypt_bytea"},
	{"raw", FAMILY_RAW, false, "pg_encrypt", "pg_decrypt"},
	{"raw_iv", FAMILY_RAW_IV, false, "pg_encrypt_iv", "pg_decrypt_iv"},
	{"plain", FAMILY_PLAIN, false, NULL, NULL},
};

/* In the order of their enums. */
static const char *const storage_names[] = {"bytea", "text", "hex", "base64", "armor", NULL};
static const char *const unencrypted_names[] = {"reject", "blank", "any", NULL};
static const char *const plaintext_names[] = {"bytes", "utf8", "8bit", NULL};

/* The fixed layout has these fields without their names, and then one or more secrets. */
static const char *const fixed_fields[] = {
	"key", "schema", "table", "oid", "form", "storage", "options", "iv", "unencrypted", "public_key", "password",
};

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
			 errhint("Install the pg_aegis of the release that wrote it, with \"aegis-migrate extension package\" "
					 "or \"aegis-migrate extension install\".")));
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
as_name(am_bytes field)
{
	return text_to_cstring(text_from_utf8(bytea_from(field)));
}

static bytea *
as_secret(am_bytes field)
{
	bytea	   *secret = secret_alloc(VARHDRSZ + field.len);

	SET_VARSIZE(secret, VARHDRSZ + field.len);
	memcpy(VARDATA(secret), field.data, field.len);
	return secret;
}

static int
as_choice(const Reader *reader, am_bytes field, const char *const *names)
{
	for (int i = 0; names[i] != NULL; i++)
		if (bytes_equal(field, bytes_of_string(names[i])))
			return i;
	report_unreadable(reader);
	pg_unreachable();
}

static const LegacyForm *
as_form(const Reader *reader, am_bytes field)
{
	for (size_t i = 0; i < lengthof(forms); i++)
		if (bytes_equal(field, bytes_of_string(forms[i].name)))
			return &forms[i];
	report_unreadable(reader);
	pg_unreachable();
}

static void
set_storage(LegacyRecord *record, const Reader *reader, char *names)
{
	List	   *layers;
	ListCell   *cell;

	if (!SplitGUCList(names, '+', &layers) || layers == NIL)
		report_unreadable(reader);
	foreach(cell, layers)
		record->layers = lappend_int(record->layers, as_choice(reader, bytes_of_string(lfirst(cell)), storage_names));
	record->storage = linitial_int(record->layers);
}

/* A field that we don't know may change how values are written, so it is refused. */
static void
set_field(LegacyRecord *record, const Reader *reader, const char *name, am_bytes field)
{
	if (strcmp(name, "key") == 0)
		record->key_name = bytes_of_string(as_name(field));
	else if (strcmp(name, "schema") == 0)
		record->schema = as_name(field);
	else if (strcmp(name, "table") == 0)
		record->table = as_name(field);
	else if (strcmp(name, "oid") == 0)
		record->table_oid = atooid(as_name(field));
	else if (strcmp(name, "form") == 0)
		record->form = as_form(reader, field);
	else if (strcmp(name, "storage") == 0)
		set_storage(record, reader, as_name(field));
	else if (strcmp(name, "options") == 0)
		record->options = bytea_from(field);
	else if (strcmp(name, "iv") == 0)
		record->iv = as_secret(field);
	else if (strcmp(name, "unencrypted") == 0)
		record->unencrypted = as_choice(reader, field, unencrypted_names);
	else if (strcmp(name, "public_key") == 0)
		record->public_key = bytea_from(field);
	else if (strcmp(name, "password") == 0)
		record->password = as_secret(field);
	else if (strcmp(name, "secret") == 0)
		record->secrets = lappend(record->secrets, as_secret(field));
	else if (strcmp(name, "prefix") == 0)
		record->prefix = field;
	else if (strcmp(name, "iv_prefix") == 0)
		record->iv_prefix_len = (size_t) atoi(as_name(field));
	else if (strcmp(name, "armor_headers") == 0)
		record->armor_headers = field;
	else if (strcmp(name, "one_line") == 0)
		record->one_line = true;
	else if (strcmp(name, "tenant_key") == 0)
		record->tenant_key = field;
	else if (strcmp(name, "plaintext") == 0)
		record->plaintext = as_choice(reader, field, plaintext_names);
	else if (strcmp(name, "needs_grant") == 0)
		record->needs_grant = true;
	else if (strcmp(name, "rules") == 0)
		record->rules = as_name(field);
	else
		report_unreadable(reader);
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
	record->prefix = NO_BYTES;
	for (size_t i = 0; reader.rest.len > 0; i++)
	{
		const char *name = i < lengthof(fixed_fields) ? fixed_fields[i] : "secret";

		if (row->format != FORMAT_FIXED_RECORD)
			name = as_name(next_field(&reader));
		set_field(record, &reader, name, next_field(&reader));
	}

	if (record->key_name.data == NULL || record->schema == NULL || record->table == NULL ||
		(record->rules != NULL) != (row->format == FORMAT_GUARD_RECORD))
		report_unreadable(&reader);
	if (record->rules != NULL)
		return record;

	/* Both layouts have all the fixed fields. Only the named one may have no secret. */
	if (record->form == NULL || record->options == NULL || record->iv == NULL || record->public_key == NULL ||
		record->password == NULL || record->layers == NIL || (row->format == FORMAT_FIXED_RECORD && record->secrets == NIL))
		report_unreadable(&reader);

	/* A compressed value would have its key derived twice: here, and then by pgcrypto. */
	record->try_native = record->form->family == FAMILY_PGP_SYM &&
		!option_is_on(record->options, "convert-crlf") && !option_is_on(record->options, "compress-algo");
	return record;
}

/* A row of aegis.tenant_secrets holds the tenant, and then its secrets. */
List *
legacy_record_parse_secrets(const LegacyRecord *record, am_bytes fields)
{
	Reader		reader = {record->name, fields};
	List	   *secrets = NIL;

	next_field(&reader);
	while (reader.rest.len > 0)
		secrets = lappend(secrets, as_secret(next_field(&reader)));
	return secrets;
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
	return is_or_inherits(RelationGetRelid(relation), table);
}
