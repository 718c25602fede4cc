/* The SQL functions that give a plaintext's lookup tag. */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "utils/array.h"
#include "utils/memutils.h"

#include "pg_aegis.h"

static bytea *
tag_under(const KeyRow *key, bytea *plain)
{
	bytea	   *tag = bytea_alloc(AM_LOOKUP_TAG_LEN);

	key_row_require_grant(key);
	if (key->lookup_key.len == 0)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("key \"%s\" has no lookup", key->name),
				 errhint("Give its columns a lookup in the playbook, and run \"aegis-migrate apply\"."),
				 errhidestmt(true)));
	am_lookup_tag((uint8 *) VARDATA(tag), key->lookup_key, bytes_of(plain));
	return tag;
}

static Datum
newest_tag(FunctionCallInfo fcinfo, bytea *plain)
{
	PG_RETURN_BYTEA_P(tag_under(keyring_newest(keyring_of_call(fcinfo), bytes_of(PG_GETARG_TEXT_PP(1))), plain));
}

/* The record (newest bytea, tags bytea[]). The install script says why it is one. */
static Datum
as_record(Datum *tags, int count)
{
	static TupleDesc descriptor;
	Datum		values[] = {tags[0], PointerGetDatum(construct_array(tags, count, BYTEAOID, -1, false, TYPALIGN_INT))};
	bool		nulls[] = {false, false};

	if (descriptor == NULL)
	{
		MemoryContext outer = MemoryContextSwitchTo(TopMemoryContext);
		TupleDesc	made = CreateTemplateTupleDesc(2);

		TupleDescInitEntry(made, 1, "newest", BYTEAOID, -1, 0);
		TupleDescInitEntry(made, 2, "tags", BYTEAARRAYOID, -1, 0);
		descriptor = BlessTupleDesc(made);
		MemoryContextSwitchTo(outer);
	}
	return HeapTupleGetDatum(heap_form_tuple(descriptor, values, nulls));
}

static Datum
all_tags(FunctionCallInfo fcinfo, bytea *plain)
{
	List	   *keys = keyring_lookup_keys(keyring_of_call(fcinfo), bytes_of(PG_GETARG_TEXT_PP(1)));
	Datum	   *tags = palloc(list_length(keys) * sizeof(Datum));

	for (int i = 0; i < list_length(keys); i++)
		tags[i] = PointerGetDatum(tag_under(list_nth(keys, i), plain));
	return as_record(tags, list_length(keys));
}

#define STRICT_FUNCTION(name, result) \
	PG_FUNCTION_INFO_V1(name); \
	Datum \
	name(PG_FUNCTION_ARGS) \
	{ \
		return result; \
	} \
	extern int no_such_variable

STRICT_FUNCTION(aegis_lookup_text, newest_tag(fcinfo, text_to_utf8(PG_GETARG_TEXT_PP(0))));
STRICT_FUNCTION(aegis_lookup_bytea, newest_tag(fcinfo, PG_GETARG_BYTEA_PP(0)));
STRICT_FUNCTION(aegis_lookups_text, all_tags(fcinfo, text_to_utf8(PG_GETARG_TEXT_PP(0))));
STRICT_FUNCTION(aegis_lookups_bytea, all_tags(fcinfo, PG_GETARG_BYTEA_PP(0)));
