/* Makes the wrapped payload of a new row of aegis.keys, for the SQL that "aegis-migrate schema" prints. */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/builtins.h"

#include "pg_aegis.h"

static void
require(bool condition, const char *what)
{
	if (!condition)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("aegis_wrap_new needs %s", what)));
}

/* A data key is random bytes, and then its normaliser's name. A guard's record is the suffix alone. */
static am_bytes
new_payload(int16 format_id, am_bytes suffix)
{
	const am_format *format = am_format_by_id(format_id);
	size_t		random_len;
	uint8	   *payload;

	if (format_id == FORMAT_GUARD_RECORD)
		return suffix;
	require(format != NULL, "the format of a data key or of a guard's record");

	random_len = format->key_len + (format->has_lookup ? AM_LOOKUP_SECRET_LEN : 0);
	payload = secret_alloc(random_len + suffix.len);
	if (!pg_strong_random(payload, random_len))
		ereport(ERROR,
				(errcode(ERRCODE_SYSTEM_ERROR),
				 errmsg("could not generate a random key"),
				 errhint("Check the server's OpenSSL configuration and /dev/urandom.")));
	memcpy(payload + random_len, suffix.data, suffix.len);
	require(format->has_lookup
			? am_lookup_key_is_valid((am_bytes) {payload + format->key_len, AM_LOOKUP_SECRET_LEN + suffix.len})
			: suffix.len == 0,
			"a normaliser's name for a key with a lookup, and no suffix for any other key");
	return (am_bytes) {payload, random_len + suffix.len};
}

/* Its caller could give any role a key's next version. So no grant, not even a default one, opens it. */
PG_FUNCTION_INFO_V1(aegis_wrap_new);
Datum
aegis_wrap_new(PG_FUNCTION_ARGS)
{
	KeyRow		row = {
		.id = (uint32) PG_GETARG_INT64(0),
		.name = text_to_cstring(PG_GETARG_TEXT_PP(1)),
		.version = PG_GETARG_INT32(2),
		.format = PG_GETARG_INT16(3),
		.fingerprint = text_to_cstring(PG_GETARG_TEXT_PP(5)),
	};
	am_bytes	payload;
	am_bytes	aad;
	const uint8 *root;

	if (!superuser())
		ereport(ERROR,
				(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				 errmsg("only a superuser may have the server make a key"),
				 errhint("Run \"aegis-migrate apply\", which uses the root key itself.")));
	require(row.id != 0 && row.id == PG_GETARG_INT64(0), "an id from 1 to 4294967295");
	require(key_row_read_roles(&row, PG_GETARG_DATUM(4)), "roles that are not NULL");
	payload = new_payload(row.format, bytes_of(PG_GETARG_BYTEA_PP(6)));
	aad = key_row_associated_data(&row);

	root = root_key_find(row.fingerprint);
	if (root == NULL)
		root_key_report_missing(row.fingerprint, row.name);
	PG_RETURN_BYTEA_P(seal_value(am_format_by_id(AM_FORMAT_256), 0, root, NULL, payload, aad));
}
