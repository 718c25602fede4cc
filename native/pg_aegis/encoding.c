/*
 * Text between the database's encoding and UTF-8.
 *
 * PostgreSQL's usual entry points quote the offending bytes in their errors,
 * and pick the conversion by search_path. Neither will do for plaintext.
 */
#include "postgres.h"

#include "catalog/pg_conversion.h"
#include "catalog/pg_namespace.h"
#include "mb/pg_wchar.h"
#include "utils/memutils.h"

#include "pg_aegis.h"

static bool
needs_conversion(void)
{
	return GetDatabaseEncoding() != PG_UTF8 && GetDatabaseEncoding() != PG_SQL_ASCII;
}

static bytea *
convert(am_bytes source, int from, int to)
{
	Oid			conversion = FindDefaultConversion(PG_CATALOG_NAMESPACE, from, to);
	size_t		size = Min(source.len * MAX_CONVERSION_GROWTH + 1, MaxAllocSize);
	char	   *buffer = palloc(size);
	bytea	   *result;

	if (!OidIsValid(conversion) ||
		pg_do_encoding_conversion_buf(conversion, from, to, (unsigned char *) source.data, source.len,
									  (unsigned char *) buffer, size, true) != (int) source.len)
		ereport(ERROR,
				(errcode(ERRCODE_UNTRANSLATABLE_CHARACTER),
				 errmsg("the plaintext cannot be converted from %s to %s",
						pg_encoding_to_char(from), pg_encoding_to_char(to)),
				 errhint("The _bytea functions pass bytes unchanged.")));

	result = bytea_from(bytes_of_string(buffer));
	pfree(buffer);
	return result;
}

bool
is_server_text(am_bytes bytes)
{
	return pg_verifymbstr((const char *) bytes.data, bytes.len, true);
}

bytea *
text_to_utf8(text *value)
{
	return needs_conversion() ? convert(bytes_of(value), GetDatabaseEncoding(), PG_UTF8) : value;
}

text *
text_from_utf8(bytea *value)
{
	am_bytes	bytes = bytes_of(value);
	int			encoding = GetDatabaseEncoding() == PG_SQL_ASCII ? PG_SQL_ASCII : PG_UTF8;

	if (!pg_verify_mbstr(encoding, (const char *) bytes.data, bytes.len, true))
		ereport(ERROR,
				(errcode(ERRCODE_CHARACTER_NOT_IN_REPERTOIRE),
				 errmsg("the plaintext is not valid text"),
				 errhint("Read it with the function's _bytea twin.")));

	return needs_conversion() ? convert(bytes, PG_UTF8, GetDatabaseEncoding()) : value;
}
