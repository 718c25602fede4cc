#include "envelope.h"

#include "util.h"

#define HEADER_LEN(id) (AM_HEADER_LEN + ((id) & AM_WITH_LOOKUP ? AM_LOOKUP_TAG_LEN : 0))
#define FORMAT(id, key_len, tag_len) \
	{id, key_len, tag_len, ((id) & AM_WITH_LOOKUP) != 0, HEADER_LEN(id), HEADER_LEN(id) + (key_len) + (tag_len)}

static const am_format formats[] = {
	FORMAT(AM_FORMAT_128L, 16, 32),
	FORMAT(AM_FORMAT_128L_COMPACT, 16, 16),
	FORMAT(AM_FORMAT_256, 32, 32),
	FORMAT(AM_WITH_LOOKUP | AM_FORMAT_128L, 16, 32),
	FORMAT(AM_WITH_LOOKUP | AM_FORMAT_128L_COMPACT, 16, 16),
	FORMAT(AM_WITH_LOOKUP | AM_FORMAT_256, 32, 32),
};

const am_format *
am_format_by_id(unsigned id)
{
	for (size_t i = 0; i < AM_LENGTH(formats); i++)
		if (formats[i].id == id)
			return &formats[i];
	return NULL;
}

am_envelope_status
am_envelope_parse(am_envelope *envelope, am_bytes sealed)
{
	const am_format *format;

	*envelope = (am_envelope) {0};
	if (sealed.len == 0)
		return AM_ENVELOPE_TOO_SHORT;
	if (sealed.data[0] == AM_FORMAT_KEPT)
		return AM_ENVELOPE_KEPT;
	format = envelope->format = am_format_by_id(sealed.data[0]);
	if (format == NULL)
		return AM_ENVELOPE_UNKNOWN_FORMAT;
	if (sealed.len < format->overhead)
		return AM_ENVELOPE_TOO_SHORT;

	envelope->key_id = am_load_be32(sealed.data + 1);
	envelope->start = sealed.data;
	envelope->nonce = sealed.data + format->header_len;
	envelope->plain_len = sealed.len - format->overhead;
	return AM_ENVELOPE_OK;
}

/* start is the envelope's first byte, with its header and nonce in place. */
static am_aegis_params
cipher_params(const am_format *format, const uint8_t *start, const uint8_t *key, am_bytes aad)
{
	return (am_aegis_params) {
		.key_len = format->key_len,
		.tag_len = format->tag_len,
		.key = key,
		.nonce = start + format->header_len,
		.ad = {{start, format->header_len}, aad},
	};
}

void
am_envelope_seal(uint8_t *out, const am_format *format, uint32_t key_id, const uint8_t *key,
				 const uint8_t *nonce, am_bytes plain, am_bytes aad)
{
	const am_aegis_params params = cipher_params(format, out, key, aad);

	out[0] = format->id;
	am_store_be32(out + 1, key_id);
	memmove(out + format->header_len, nonce, format->key_len);
	am_aegis_encrypt(&params, out + format->header_len + format->key_len, plain.data, plain.len);
}

bool
am_envelope_open(uint8_t *out, const am_envelope *envelope, const uint8_t *key, am_bytes aad)
{
	const am_aegis_params params = cipher_params(envelope->format, envelope->start, key, aad);

	return am_aegis_decrypt(&params, out, envelope->nonce + params.key_len, envelope->plain_len);
}

bool
am_envelope_has_right_lookup(const am_envelope *envelope, am_bytes lookup_key, am_bytes plain)
{
	uint8_t		tag[AM_LOOKUP_TAG_LEN];

	if (!envelope->format->has_lookup)
		return true;
	am_lookup_tag(tag, lookup_key, plain);
	return am_equal(tag, envelope->start + AM_HEADER_LEN, sizeof(tag));
}
