/* Seals and opens envelopes, with PostgreSQL's memory and errors. */
#include "postgres.h"

#include "access/detoast.h"
#include "miscadmin.h"

#include "pg_aegis.h"

/* One call to the generator costs more than sealing a value, so it is asked for many nonces at once. */
static const uint8 *
random_nonce(size_t len)
{
	static uint8 pool[4096];
	static size_t left = 0;
	static int	owner_pid = 0;

	/* A forked process must not repeat its parent's nonces. */
	if (left < len || owner_pid != MyProcPid)
	{
		left = 0;
		if (!pg_strong_random(pool, sizeof(pool)))
			ereport(ERROR,
					(errcode(ERRCODE_SYSTEM_ERROR),
					 errmsg("could not generate a random nonce"),
					 errhint("Check the server's OpenSSL configuration and /dev/urandom.")));
		left = sizeof(pool);
		owner_pid = MyProcPid;
	}
	left -= len;
	return pool + left;
}

/* Neither fetches nor decompresses the value. */
size_t
value_length(Datum value)
{
	return toast_raw_datum_size(value) - VARHDRSZ;
}

/* The limit is the length that the longest plaintext can have in the caller's form. */
void
check_length(size_t len, size_t limit)
{
	if (len > limit)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("the value is larger than the %d MB limit", MAX_PLAINTEXT_MB),
				 errhint("Split the value."),
				 errhidestmt(true)));
}

static bytea *
seal(const am_format *format, uint32 key_id, const uint8 *key, am_bytes lookup_key, const uint8 *nonce,
	 am_bytes plain, am_bytes aad)
{
	bytea	   *sealed;

	check_length(plain.len, MAX_PLAINTEXT_LEN);
	sealed = bytea_alloc(plain.len + format->overhead);
	if (nonce == NULL)
		nonce = random_nonce(format->key_len);
	if (format->has_lookup)
		am_lookup_tag((uint8 *) VARDATA(sealed) + AM_HEADER_LEN, lookup_key, plain);
	am_envelope_seal((uint8 *) VARDATA(sealed), format, key_id, key, nonce, plain, aad);
	return sealed;
}

/* For a format with no lookup. */
bytea *
seal_value(const am_format *format, uint32 key_id, const uint8 *key, const uint8 *nonce, am_bytes plain, am_bytes aad)
{
	return seal(format, key_id, key, NO_BYTES, nonce, plain, aad);
}

/* The caller decides whether a grant is needed. */
bytea *
seal_with_row(const KeyRow *key, am_bytes plain, am_bytes aad)
{
	return seal(am_format_by_id(key->format), key->id, key->payload.data, key->lookup_key, NULL, plain, aad);
}

/* It ends in random bytes, so that no two collide in a unique index on the lookup tag. */
bytea *
new_marker(void)
{
	uint8		marker[MARKER_LEN] = {MARKER_FORMAT};

	memcpy(marker + MARKER_LEN - MARKER_RANDOM_LEN, random_nonce(MARKER_RANDOM_LEN), MARKER_RANDOM_LEN);
	return bytea_from((am_bytes) {marker, MARKER_LEN});
}

/* As a DEFAULT, it says that an INSERT left the column out. */
static const uint8 blank[MARKER_LEN] = {MARKER_FORMAT};

bytea *
blank_marker(void)
{
	return bytea_from((am_bytes) {blank, MARKER_LEN});
}

bool
is_blank_marker(am_bytes value)
{
	return bytes_equal(value, (am_bytes) {blank, MARKER_LEN});
}

bool
is_kept(am_bytes value)
{
	return value.len > 0 && value.data[0] == AM_FORMAT_KEPT;
}

void
parse_value(am_envelope *envelope, am_bytes sealed)
{
	am_envelope_status status = am_envelope_parse(envelope, sealed);

	if (sealed.len == MARKER_LEN && sealed.data[0] == MARKER_FORMAT)
		ereport(ERROR,
				(errcode(ERRCODE_DOES_NOT_OPEN),
				 errmsg("the value has no plaintext: it marks a legacy value that is not converted"),
				 errhint("Use the reader, which falls back to the legacy column. \"aegis-migrate backfill\" tries it again.")));
	if (status == AM_ENVELOPE_KEPT)
		ereport(ERROR,
				(errcode(ERRCODE_DOES_NOT_OPEN),
				 errmsg("the value has no plaintext: it is a legacy value that no secret opened"),
				 errhint("\"aegis-migrate rejects keep\" preserved it. Overwrite or erase it.")));
	if (status != AM_ENVELOPE_OK)
		ereport(ERROR,
				(errcode(ERRCODE_DOES_NOT_OPEN),
				 errmsg("the value is not AEGIS ciphertext: %s",
						status == AM_ENVELOPE_TOO_SHORT ? "it is too short" : "its format is unknown"),
				 errhint("Pass what aegis_encrypt returned, not plaintext or a pgcrypto value."),
				 errhidestmt(true), errhidecontext(true)));	/* it may still hold a passphrase */
}

void
report_not_authentic(void)
{
	ereport(ERROR,
			(errcode(ERRCODE_DOES_NOT_OPEN),
			 errmsg("the value failed authentication"),
			 errhint("It was changed, or sealed with another key, nonce or associated data.")));
}

bytea *
open_value(const am_envelope *envelope, am_bytes key, am_bytes aad)
{
	bytea	   *plain = bytea_alloc(envelope->plain_len);

	if (key.len != envelope->format->key_len ||
		!am_envelope_open((uint8 *) VARDATA(plain), envelope, key.data, aad))
		report_not_authentic();
	return plain;
}

/* Always needs the grant. */
bytea *
open_by_name(Keyring *keyring, am_bytes key_name, am_bytes sealed, am_bytes aad)
{
	am_envelope envelope;
	const KeyRow *key;

	parse_value(&envelope, sealed);
	key = keyring_version(keyring, key_name, envelope.key_id);
	key_row_require_grant(key);
	if (envelope.format->id != key->format)
		report_not_authentic();
	return open_value(&envelope, key->payload, aad);
}

/* Needs no grant, so the caller shows nothing of the plaintext. A kept value gives the bytes that were kept. */
bytea *
open_for_trigger(Keyring *keyring, am_bytes key_name, am_bytes sealed, const KeyRow **key)
{
	size_t		start = is_kept(sealed) ? 1 : 0;
	am_envelope envelope;

	parse_value(&envelope, (am_bytes) {sealed.data + start, sealed.len - start});
	*key = keyring_version(keyring, key_name, envelope.key_id);
	if (envelope.format->id != (is_kept(sealed) ? (*key)->format & ~AM_WITH_LOOKUP : (*key)->format))
		report_not_authentic();
	return open_value(&envelope, (*key)->payload, NO_BYTES);
}

bool
has_right_tag(const KeyRow *key, am_bytes sealed, bytea *plain)
{
	am_envelope envelope;

	parse_value(&envelope, sealed);
	return am_envelope_has_right_lookup(&envelope, key->lookup_key, bytes_of(plain));
}

/* A column takes no value with a wrong lookup tag: searches would miss it, and so would a unique index. */
bytea *
open_for_column(Keyring *keyring, am_bytes key_name, am_bytes sealed)
{
	bytea	   *plain = open_by_name(keyring, key_name, sealed, NO_BYTES);
	am_envelope envelope;
	const KeyRow *key;

	parse_value(&envelope, sealed);
	key = keyring_version(keyring, key_name, envelope.key_id);
	/* A version from before the key had a lookup gives no tag. */
	if (!has_right_tag(key, sealed, plain) || (key->lookup_key.len == 0 && keyring_newest(keyring, key_name)->lookup_key.len > 0))
		ereport(ERROR,
				(errcode(ERRCODE_DOES_NOT_OPEN),
				 errmsg("the value's lookup tag is not that of its plaintext"),
				 errhint("Compare the tags of the client that sealed it with those of aegis_lookup.")));
	return plain;
}
