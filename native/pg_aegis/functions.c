/* The SQL functions that encrypt and decrypt. */
#include "postgres.h"

#include "pg_aegis.h"

static am_bytes
required_argument(FunctionCallInfo fcinfo, int index, const char *name, const char *hint)
{
	if (PG_ARGISNULL(index))
		ereport(ERROR,
				(errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
				 errmsg("%s must not be NULL", name),
				 errhint("%s", hint)));
	return bytes_of(PG_GETARG_BYTEA_PP(index));
}

static am_bytes
key_name_argument(FunctionCallInfo fcinfo)
{
	return required_argument(fcinfo, 1, "key_name", "\"aegis-migrate keys list\" shows the names.");
}

static am_bytes
aad_argument(FunctionCallInfo fcinfo)
{
	if (PG_NARGS() < 3)
		return NO_BYTES;
	return required_argument(fcinfo, 2, "aad", "Pass an empty value for no associated data.");
}

static am_bytes
key_argument(FunctionCallInfo fcinfo)
{
	const char *hint = "Pass 16 random bytes for AEGIS-128L, or 32 for AEGIS-256.";
	am_bytes	key = required_argument(fcinfo, 1, "key", hint);

	if (key.len != 16 && key.len != 32)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("key must be 16 or 32 bytes long, not %zu", key.len),
				 errhint("%s", hint),
				 errhidestmt(true)));
	return key;
}

static const uint8 *
nonce_argument(FunctionCallInfo fcinfo, size_t key_len)
{
	am_bytes	nonce;

	if (PG_ARGISNULL(2))
		return NULL;

	nonce = bytes_of(PG_GETARG_BYTEA_PP(2));
	if (nonce.len != key_len)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("nonce must be %zu bytes long for %s, not %zu",
						key_len, key_len == 16 ? "AEGIS-128L" : "AEGIS-256", nonce.len),
				 key_len == 16 ?
				 errhint("AEGIS-128L has no other nonce size. 16 random bytes are good for 2^48 values a key.") :
				 errhint("Pass 32 random bytes, or NULL."),
				 errhidestmt(true)));
	return nonce.data;
}

static bytea *
encrypt_by_name(FunctionCallInfo fcinfo, bytea *plain)
{
	const KeyRow *key = keyring_newest(keyring_of_call(fcinfo), key_name_argument(fcinfo));

	key_row_require_grant(key);
	return seal_with_row(key, bytes_of(plain), aad_argument(fcinfo));
}

static bytea *
decrypt_by_name(FunctionCallInfo fcinfo, bytea *sealed)
{
	return open_by_name(keyring_of_call(fcinfo), key_name_argument(fcinfo), bytes_of(sealed), aad_argument(fcinfo));
}

static bytea *
encrypt_with_key(FunctionCallInfo fcinfo, bytea *plain)
{
	am_bytes	key = key_argument(fcinfo);
	const am_format *format = am_format_by_id(key.len == 16 ? AM_FORMAT_128L : AM_FORMAT_256);

	return seal_value(format, 0, key.data, nonce_argument(fcinfo, key.len), bytes_of(plain), NO_BYTES);
}

static bytea *
decrypt_with_key(FunctionCallInfo fcinfo, bytea *sealed)
{
	am_bytes	key = key_argument(fcinfo);
	const uint8 *nonce = nonce_argument(fcinfo, key.len);
	am_envelope envelope;

	parse_value(&envelope, bytes_of(sealed));
	if (nonce != NULL && (envelope.format->key_len != key.len || memcmp(nonce, envelope.nonce, key.len) != 0))
		report_not_authentic();
	return open_value(&envelope, key, NO_BYTES);
}

static bytea *
decrypt_legacy(FunctionCallInfo fcinfo, bytea *stored)
{
	Keyring    *keyring = keyring_of_call(fcinfo);
	const LegacyRecord *record = keyring_record(keyring, bytes_of(PG_GETARG_TEXT_PP(1)));

	key_row_require_grant(keyring_newest(keyring, record->key_name));
	return legacy_open(PG_NARGS() > 2 ? legacy_record_of_tenant(record, PG_GETARG_TEXT_PP(2)) : record, stored);
}

/* The length is checked before the value is detoasted. */
static bytea *
plaintext_argument(FunctionCallInfo fcinfo)
{
	check_length(value_length(PG_GETARG_DATUM(0)), MAX_PLAINTEXT_LEN);
	return PG_GETARG_BYTEA_PP(0);
}

/* Defines a SQL function that gives NULL if its first argument is NULL, or if `also_null` holds. */
#define SQL_FUNCTION(name, also_null, result) \
	PG_FUNCTION_INFO_V1(name); \
	Datum \
	name(PG_FUNCTION_ARGS) \
	{ \
		if (PG_ARGISNULL(0) || (also_null)) \
			PG_RETURN_NULL(); \
		PG_RETURN_POINTER(result); \
	} \
	extern int no_such_variable

#define PLAINTEXT plaintext_argument(fcinfo)
#define CIPHERTEXT PG_GETARG_BYTEA_PP(0)
#define NO_KEY_NAME (PG_NARGS() == 2 && PG_ARGISNULL(1))

SQL_FUNCTION(aegis_encrypt_text, false, encrypt_by_name(fcinfo, text_to_utf8(PLAINTEXT)));
SQL_FUNCTION(aegis_encrypt_bytea, false, encrypt_by_name(fcinfo, PLAINTEXT));
SQL_FUNCTION(aegis_decrypt_text, NO_KEY_NAME, text_from_utf8(decrypt_by_name(fcinfo, CIPHERTEXT)));
SQL_FUNCTION(aegis_decrypt_bytea, NO_KEY_NAME, decrypt_by_name(fcinfo, CIPHERTEXT));

SQL_FUNCTION(aegis_encrypt_with_key_text, false, encrypt_with_key(fcinfo, text_to_utf8(PLAINTEXT)));
SQL_FUNCTION(aegis_encrypt_with_key_bytea, false, encrypt_with_key(fcinfo, PLAINTEXT));
SQL_FUNCTION(aegis_decrypt_with_key_text, false, text_from_utf8(decrypt_with_key(fcinfo, CIPHERTEXT)));
SQL_FUNCTION(aegis_decrypt_with_key_bytea, false, decrypt_with_key(fcinfo, CIPHERTEXT));

SQL_FUNCTION(aegis_legacy_decrypt_text, false, text_from_utf8(decrypt_legacy(fcinfo, CIPHERTEXT)));
SQL_FUNCTION(aegis_legacy_decrypt_bytea, false, decrypt_legacy(fcinfo, CIPHERTEXT));
