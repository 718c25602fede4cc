/* Fuzzes the envelope's parser, and AEGIS and the lookup tags behind it. */
#include "envelope.h"
#include "fuzz.h"

static const uint8_t key[32] = {1, 2, 3};
static const uint8_t nonce[32] = {4, 5, 6};

#define LOOKUP_KEY(normaliser) \
	(am_bytes) {(const uint8_t *) "0123456789abcdef0123456789abcdef" normaliser, 31 + sizeof(normaliser)}

/* Swapping the case of ASCII letters leaves a caseless tag alone, and changes an exact one. */
static void
check_case(am_bytes plain)
{
	uint8_t    *swapped = duplicate(plain);
	bool		has_letter = false;
	uint8_t		tags[6][AM_LOOKUP_TAG_LEN];

	for (size_t i = 0; i < plain.len; i++)
		if ((plain.data[i] | 0x20) >= 'a' && (plain.data[i] | 0x20) <= 'z')
		{
			swapped[i] ^= 0x20;
			has_letter = true;
		}
	am_lookup_tag(tags[0], LOOKUP_KEY("caseless"), plain);
	am_lookup_tag(tags[1], LOOKUP_KEY("caseless"), (am_bytes) {swapped, plain.len});
	am_lookup_tag(tags[2], LOOKUP_KEY("exact"), plain);
	am_lookup_tag(tags[3], LOOKUP_KEY("exact"), (am_bytes) {swapped, plain.len});
	am_lookup_tag(tags[4], LOOKUP_KEY("caseless-2"), plain);
	am_lookup_tag(tags[5], LOOKUP_KEY("caseless-2"), (am_bytes) {swapped, plain.len});
	CHECK(memcmp(tags[4], tags[5], AM_LOOKUP_TAG_LEN) == 0);
	CHECK(memcmp(tags[0], tags[1], AM_LOOKUP_TAG_LEN) == 0);
	CHECK((memcmp(tags[2], tags[3], AM_LOOKUP_TAG_LEN) != 0) == has_letter);
	free(swapped);
}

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
	const uint8_t kind = take_byte(&input);
	const am_format *format = am_format_by_id((1 + kind % 3) | (kind & AM_WITH_LOOKUP));
	const am_bytes lookup_keys[] = {LOOKUP_KEY("exact"), LOOKUP_KEY("caseless"), LOOKUP_KEY("caseless-2"), LOOKUP_KEY("number")};
	const am_bytes lookup_key = lookup_keys[kind >> 5 & 3];
	const uint8_t opening_path = take_byte(&input);
	const uint32_t choice = take_byte(&input) * 0x01010101u;
	const size_t len = input.len + format->overhead;
	uint8_t    *sealed = allocate(len);
	uint8_t    *out = allocate(input.len);
	am_envelope envelope;

	if (format->has_lookup)
		am_lookup_tag(sealed + AM_HEADER_LEN, lookup_key, input);
	am_envelope_seal(sealed, format, choice, key, nonce, input, aad);
	choose_paths(opening_path);
	CHECK(am_envelope_parse(&envelope, (am_bytes) {sealed, len}) == AM_ENVELOPE_OK);
	CHECK(envelope.format == format && envelope.key_id == choice && envelope.plain_len == input.len);
	CHECK(am_envelope_open(out, &envelope, key, aad) && memcmp(out, input.data, input.len) == 0);
	CHECK(am_envelope_has_right_lookup(&envelope, lookup_key, input));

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
	check_case(input);
	if (am_lookup_key_is_valid(aad))
		CHECK(aad.len > AM_LOOKUP_SECRET_LEN);
	free(aad_copy);
	return 0;
}
