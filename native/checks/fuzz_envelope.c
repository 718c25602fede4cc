/* Fuzzes the envelope's parser, and AEGIS behind it. */
#include "envelope.h"
#include "fuzz.h"

static const uint8_t key[32] = {1, 2, 3};
static const uint8_t nonce[32] = {4, 5, 6};

/* Bytes that we did not seal never open, and leave nothing in the output. */
static void
check_refused(am_bytes sealed, am_bytes aad)
{
	am_envelope envelope;
	uint8_t    *out;

	if (am_envelope_parse(&envelope, sealed) != AM_ENVELOPE_OK)
		return;
	CHECK(envelope.plain_len + envelope.format->overhead == sealed.len);
	out = allocate(envelope.plain_len);
	CHECK(!am_envelope_open(out, &envelope, key, aad) && all_zero(out, envelope.plain_len));
	free(out);
}

/* What one path seals, another opens, until a bit changes. */
static void
check_round_trip(am_bytes input, am_bytes aad)
{
	const am_format *format = am_format_by_id(1 + take_byte(&input) % 3);
	const uint8_t opening_path = take_byte(&input);
	const uint32_t choice = take_byte(&input) * 0x01010101u;
	const size_t len = input.len + format->overhead;
	uint8_t    *sealed = allocate(len);
	uint8_t    *out = allocate(input.len);
	am_envelope envelope;

	am_envelope_seal(sealed, format, choice, key, nonce, input, aad);
	choose_paths(opening_path);
	CHECK(am_envelope_parse(&envelope, (am_bytes) {sealed, len}) == AM_ENVELOPE_OK);
	CHECK(envelope.format == format && envelope.key_id == choice && envelope.plain_len == input.len);
	CHECK(am_envelope_open(out, &envelope, key, aad) && memcmp(out, input.data, input.len) == 0);

	sealed[choice % len] ^= 1 << choice % 8;
	check_refused((am_bytes) {sealed, len}, aad);
	free(sealed);
	free(out);
}

int
LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	am_bytes	input = {data, size};
	am_bytes	aad;
	uint8_t    *aad_copy;

	choose_paths(take_byte(&input));
	aad = take(&input, take_byte(&input));
	aad.data = aad_copy = duplicate(aad);
	check_refused(input, aad);
	check_round_trip(input, aad);
	free(aad_copy);
	return 0;
}
