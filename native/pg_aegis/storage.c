/* Decodes and encodes a legacy column's storage, such as hex or armor, with the functions that applications use. */
#include "postgres.h"

#include "utils/builtins.h"

#include "pg_aegis.h"

#define HEX_PREFIX "\\x"
#define HEX_PREFIX_LEN 2
#define ARMOR_START "-----BEGIN PGP MESSAGE-----\n"

static bytea *
decode_with(PGFunction function, const void *stored, const char *format)
{
	Datum		args[] = {PointerGetDatum(stored), format != NULL ? CStringGetTextDatum(format) : 0};
	bytea	   *message;

	try_function(function, format != NULL ? 2 : 1, args, &message);
	return message;
}

static bytea *
without_hex_prefix(bytea *stored)
{
	am_bytes	bytes = bytes_of(stored);

	if (bytes.len < HEX_PREFIX_LEN || bytes.data[0] != '\\' || pg_ascii_tolower(bytes.data[1]) != 'x')
		return stored;
	return bytea_from((am_bytes) {bytes.data + HEX_PREFIX_LEN, bytes.len - HEX_PREFIX_LEN});
}

/* No value of this storage is longer, if its plaintext is within the limit. */
size_t
storage_limit(LegacyStorage storage)
{
	size_t		message = MAX_PLAINTEXT_LEN + MAX_PLAINTEXT_LEN / 1000;

	if (storage == STORAGE_BYTEA)
		return message;
	return storage == STORAGE_BASE64 || storage == STORAGE_ARMOR ? message / 5 * 7 : message * 2;
}

static bytea *
decode(LegacyStorage storage, bytea *stored)
{
	/* The decoders' own errors assume valid text. */
	if (storage != STORAGE_BYTEA && !is_server_text(bytes_of(stored)))
		return NULL;

	switch (storage)
	{
		case STORAGE_BYTEA:
			return stored;
		case STORAGE_TEXT:
			return decode_with(byteain, text_to_cstring(stored), NULL);
		case STORAGE_HEX:
			return decode_with(binary_decode, without_hex_prefix(stored), "hex");
		case STORAGE_BASE64:
			return decode_with(binary_decode, stored, "base64");
		case STORAGE_ARMOR:
			return decode_with(pgcrypto_function("pg_dearmor"), stored, NULL);
	}
	pg_unreachable();
}

static bool
starts_like_pgp(am_bytes value)
{
	return bytes_start_with(value, bytes_of_string("-----BEGIN PGP")) ||
		bytes_start_with(value, bytes_of_string("\\xc30")) || bytes_start_with(value, bytes_of_string("\\xc1c"));
}

/* `has_pgp_start` tells whether some layer starts as an OpenPGP message does, even a damaged one. */
bytea *
storage_decode(const LegacyRecord *record, bytea *stored, bool *has_pgp_start)
{
	am_bytes	bytes = bytes_of(stored);
	size_t		skip = record->prefix.len;
	bytea	   *value;

	*has_pgp_start = starts_like_pgp(bytes);
	if (!bytes_start_with(bytes, record->prefix))
		return NULL;
	value = skip > 0 ? bytea_from((am_bytes) {bytes.data + skip, bytes.len - skip}) : stored;
	for (int i = list_length(record->layers) - 1; i >= 0 && value != NULL; i--)
	{
		*has_pgp_start |= starts_like_pgp(bytes_of(value));
		value = decode(list_nth_int(record->layers, i), value);
	}
	return value;
}

static bytea *
encode_as(bytea *message, const char *format)
{
	return DatumGetByteaPP(DirectFunctionCall2(binary_encode, PointerGetDatum(message), CStringGetTextDatum(format)));
}

static bytea *
without_line_breaks(bytea *encoded)
{
	char	   *digits = VARDATA(encoded);
	size_t		len = 0;

	for (size_t i = 0; i < bytes_of(encoded).len; i++)
		if (digits[i] != '\n')
			digits[len++] = digits[i];
	SET_VARSIZE(encoded, VARHDRSZ + len);
	return encoded;
}

/* The headers follow the first line. */
static bytea *
armor(bytea *message, am_bytes headers)
{
	bytea	   *armored = DatumGetByteaPP(DirectFunctionCall1(pgcrypto_function("pg_armor"), PointerGetDatum(message)));

	return bytea_insert(armored, strlen(ARMOR_START), headers);
}

static bytea *
encode(const LegacyRecord *record, LegacyStorage layer, bytea *message)
{
	switch (layer)
	{
		case STORAGE_BYTEA:
			return message;
		case STORAGE_TEXT:
			/* Not byteaout, which would follow the writer's bytea_output. */
			return DatumGetByteaPP(DirectFunctionCall2(textcat, CStringGetTextDatum(HEX_PREFIX),
													   PointerGetDatum(encode_as(message, "hex"))));
		case STORAGE_HEX:
			return encode_as(message, "hex");
		case STORAGE_BASE64:
			return record->one_line ? without_line_breaks(encode_as(message, "base64")) : encode_as(message, "base64");
		case STORAGE_ARMOR:
			return armor(message, record->armor_headers);
	}
	pg_unreachable();
}

bytea *
storage_encode(const LegacyRecord *record, bytea *message)
{
	ListCell   *cell;

	foreach(cell, record->layers)
		message = encode(record, lfirst_int(cell), message);
	return bytea_insert(message, 0, record->prefix);
}
