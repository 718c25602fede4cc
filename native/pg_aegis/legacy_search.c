/* The legacy value that a plaintext has, so that a search can use an index on the legacy column. */
#include "postgres.h"

#include "pg_aegis.h"

PG_FUNCTION_INFO_V1(aegis_legacy_encrypt);

Datum
aegis_legacy_encrypt(PG_FUNCTION_ARGS)
{
	Keyring    *keyring = keyring_of_call(fcinfo);
	const LegacyRecord *record = keyring_record(keyring, bytes_of(PG_GETARG_TEXT_PP(1)));
	LegacyFamily family = record->form->family;
	LegacyRecord of_any_bytes = *record;

	key_row_require_grant(keyring_newest(keyring, record->key_name));
	if ((family != FAMILY_RAW && family != FAMILY_RAW_IV) || record->storage != STORAGE_BYTEA ||
		record->iv_prefix_len > 0 || record->tenant_key.len > 0)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("a plaintext has no single legacy value under \"%s\"", record->name),
				 errhint("Only the raw forms in bytea have one, with one secret and one IV.")));

	check_length(value_length(PG_GETARG_DATUM(0)), MAX_PLAINTEXT_LEN);
	of_any_bytes.plaintext = PLAINTEXT_BYTES;	/* a search for what is not text just finds nothing */
	PG_RETURN_BYTEA_P(legacy_write(&of_any_bytes, PG_GETARG_BYTEA_PP(0)));
}
