/* Opens and writes the values of a legacy column, as its record describes. */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"

#include "pg_aegis.h"
#include "pgp.h"

static bool
is_raw(const LegacyRecord *record)
{
	return record->form->family == FAMILY_RAW || record->form->family == FAMILY_RAW_IV;
}

static bool
is_blank(am_bytes stored)
{
	for (size_t i = 0; i < stored.len; i++)
		if (stored.data[i] != ' ' && (stored.data[i] < '\t' || stored.data[i] > '\r'))
			return false;
	return true;
}

static bool
has_byte_at(am_bytes bytes, size_t offset, uint8 value)
{
	return bytes.len > offset && bytes.data[offset] == value;
}

/* The packet's version follows its tag and length: 4 with a passphrase, 3 with a public key. */
static bool
starts_with_session_key(am_bytes message)
{
	if (message.len < 3)
		return false;

	switch (message.data[0])
	{
		case 0xC3:
		case 0x8C:
			return has_byte_at(message, 2, 4);
		case 0x84:
			return has_byte_at(message, 2, 3);
		case 0x85:
			return has_byte_at(message, 3, 3);
		case 0xC1:
			return has_byte_at(message, message.data[1] < 192 ? 2 : message.data[1] < 255 ? 3 : 6, 3);
		default:
			return false;
	}
}

/* Ciphertext under a lost secret, or in the wrong storage, must not be taken for plaintext. */
static bool
looks_like_ciphertext(const LegacyRecord *record, am_bytes stored, bytea *message, bool has_pgp_start)
{
	am_bytes	decoded = message != NULL ? bytes_of(message) : NO_BYTES;

	if (record->prefix.len > 0 && bytes_start_with(stored, record->prefix))
		return true;
	if (is_raw(record))
		return decoded.len > 0 && decoded.len % 8 == 0;
	return has_pgp_start || starts_with_session_key(decoded);
}

/* Text in an encoding of one byte a character, with a few accents. */
static bool
is_8bit_text(am_bytes text)
{
	size_t		accents = 0;

	for (const uint8 *c = text.data; c < text.data + text.len; c++)
	{
		if ((*c < ' ' && *c != '\t' && *c != '\n' && *c != '\r') || *c == 0x7F)
			return false;
		accents += *c >> 7;
	}
	return accents <= Max(3, text.len / 4);
}

/* Padding is all that tells a raw form's key from a wrong one, and 4 in 1,000 of those pass it. */
static bool
is_its_kind(const LegacyRecord *record, am_bytes plain)
{
	if (record->plaintext == PLAINTEXT_BYTES)
		return true;
	while (plain.len > 0 && plain.data[plain.len - 1] == 0) /* pad:none fills the last block with these */
		plain.len--;
	return pg_verify_mbstr(PG_UTF8, (const char *) plain.data, plain.len, true) ||
		(record->plaintext == PLAINTEXT_8BIT && is_8bit_text(plain));
}

/* Converts pgcrypto's result to the bytes that we seal. NULL if the form is text and the result is not valid text. */
static bytea *
as_sealed(const LegacyRecord *record, bytea *plain)
{
	if (!record->form->is_text)
		return plain;
	return is_server_text(bytes_of(plain)) ? text_to_utf8(plain) : NULL;
}

static bytea *
open_natively(const LegacyRecord *record, bytea *message, bytea *secret)
{
	bytea	   *plain = bytea_alloc(bytes_of(message).len);
	am_pgp_item item = {.message = bytes_of(message), .out = (uint8 *) VARDATA(plain)};

	am_pgp_open(&item, 1, bytes_of(secret));
	if (item.kind != AM_PGP_BINARY && item.kind != AM_PGP_TEXT && item.kind != AM_PGP_UTF8)
	{
		pfree(plain);
		return NULL;
	}

	SET_VARSIZE(plain, VARHDRSZ + item.out_len);
	if (record->form->is_text && item.kind == AM_PGP_BINARY)
		return NULL;
	if (record->form->is_text && item.kind == AM_PGP_UTF8)
		plain = text_from_utf8(plain);
	return as_sealed(record, plain);
}

/* Tries each secret. If all fail, it gives the cause for the first, which is the current one. */
static bytea *
open_message(const LegacyRecord *record, bytea *message, const char **cause)
{
	ListCell   *cell;

	*cause = "the row's tenant has no secret in legacy.secret";
	if (record->try_native)
	{
		foreach(cell, record->secrets)
		{
			bytea	   *plain = open_natively(record, message, lfirst(cell));

			if (plain != NULL)
				return plain;
			CHECK_FOR_INTERRUPTS();
		}
	}

	foreach(cell, record->secrets)
	{
		const char *failure = "the plaintext is not valid text";
		bytea	   *plain = pgcrypto_decrypt(record, message, lfirst(cell), &failure);

		if (plain != NULL && is_its_kind(record, bytes_of(plain)) && (plain = as_sealed(record, plain)) != NULL)
			return plain;
		if (foreach_current_index(cell) == 0)
			*cause = failure;
		CHECK_FOR_INTERRUPTS();
	}
	return NULL;
}

bytea *
legacy_open(const LegacyRecord *record, bytea *stored)
{
	const char *cause = "it is not in the record's storage format";
	bytea	   *message;
	bytea	   *plain = NULL;
	bool		has_pgp_start;

	if (record->unencrypted != UNENCRYPTED_REJECT && is_blank(bytes_of(stored)))
		return stored;

	message = storage_decode(record, stored, &has_pgp_start);
	if (message != NULL)
		plain = open_message(record, message, &cause);
	if (plain == NULL && record->unencrypted == UNENCRYPTED_ANY &&
		!looks_like_ciphertext(record, bytes_of(stored), message, has_pgp_start))
		plain = as_sealed(record, stored);

	if (plain == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_DOES_NOT_OPEN),
				 errmsg("a legacy value of \"%s\" did not open: %s", record->name, cause),
				 errhint("\"aegis-migrate rejects\" lists such rows.")));
	return plain;
}

/* Without padding, a raw cipher may not give back what it was given. */
static bool
reads_back(const LegacyRecord *record, bytea *message, bytea *plain, const char **cause)
{
	bytea	   *again = pgcrypto_decrypt(record, message, linitial(record->secrets), cause);

	return again != NULL && bytes_equal(bytes_of(again), bytes_of(plain));
}

bytea *
legacy_write(const LegacyRecord *record, bytea *plain)
{
	const char *cause = "it would not read back the same";
	bytea	   *message;

	check_length(bytes_of(plain).len, MAX_PLAINTEXT_LEN);
	if (record->tenant_key.len > 0 && record->secrets == NIL)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("a legacy value of \"%s\" cannot be written: the row's tenant has no secret", record->name),
				 errhint("Add the tenant to the playbook's legacy.secret, and run \"aegis-migrate keys store-tenants\".")));
	if (!is_its_kind(record, bytes_of(plain)))
		ereport(ERROR,
				(errcode(ERRCODE_CHARACTER_NOT_IN_REPERTOIRE),
				 errmsg("a legacy value of \"%s\" cannot be written: the column holds text, and this is not text", record->name),
				 errhint("If it may hold any bytes, set legacy.plaintext = \"bytes\" in the playbook, and run \"aegis-migrate backfill\".")));
	message = pgcrypto_encrypt(record, record->form->is_text ? text_from_utf8(plain) : plain, &cause);
	if (message == NULL || (is_raw(record) && !reads_back(record, message, plain, &cause)))
		ereport(ERROR,
				(errcode(ERRCODE_DOES_NOT_OPEN),
				 errmsg("pgcrypto could not write a legacy value of \"%s\": %s", record->name, cause),
				 errhint("Check legacy.form and legacy.options in the playbook.")));
	return storage_encode(record, message);
}
