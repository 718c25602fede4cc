/* Fuzzes the OpenPGP opener, outside the encryption and inside it. */
#include "fuzz.h"
#include "packet.h"
#include "pgp.h"
#include "writer.h"

#define MAX_CODED_COUNT 0x1f	/* 4 kB; the format's 65 MB would only be slower */
#define MAX_BATCH 70

static uint8_t path_choice;

/* Messages are written on the fastest paths, and opened on any. */
static void
open_on_chosen_paths(am_pgp_item *items, size_t count, am_bytes passphrase)
{
	choose_paths(path_choice);
	am_pgp_open(items, count, passphrase);
	choose_paths(0);
}

static message_options
take_options(am_bytes *input)
{
	static const uint8_t modes[] = {0, 1, 3, 3};
	const uint8_t shape = take_byte(input);
	const uint8_t count = take_byte(input);

	return (message_options) {
		.cipher = 7 + (shape & 3) % 3,
		.session_cipher = (shape >> 2 & 3) == 0 ? 0 : 6 + (shape >> 2 & 3),
		.s2k_mode = modes[shape >> 4 & 3],
		.coded_count = count & MAX_CODED_COUNT,
		.salt = count,
		.chunked = shape >> 6 & 1,
	};
}

static am_pgp_item
new_item(am_bytes message)
{
	return (am_pgp_item) {.message = message, .out = memset(allocate(message.len), 0, message.len)};
}

static bool
is_slow(am_bytes message)
{
	am_packet	key;

	return am_packet_read(&key, message) && key.chunk.len > 12 &&
		key.chunk.data[2] == 3 && key.chunk.data[12] > MAX_CODED_COUNT;
}

static void
fuzz_raw(am_bytes message)
{
	am_pgp_item item;

	if (is_slow(message))
		return;
	item = new_item(message);
	open_on_chosen_paths(&item, 1, BYTES("passphrase"));
	CHECK(item.out_len <= message.len && (item.kind != AM_PGP_UNOPENED || item.out_len == 0));
	free(item.out);
}

/* Any content under a good hash reads as it does with no encryption, and leaves nothing else behind. */
static void
fuzz_content(am_bytes input)
{
	const message_options options = take_options(&input);
	size_t		len;
	uint8_t    *message = write_message(options, BYTES("passphrase"), input, &len);
	am_pgp_item item = new_item((am_bytes) {message, len});
	uint8_t    *literal = duplicate(input);
	const am_pgp_kind kind = am_pgp_literal(literal, input.len, &len);

	open_on_chosen_paths(&item, 1, BYTES("passphrase"));
	if (item.kind == AM_PGP_ZIP || item.kind == AM_PGP_ZLIB)
		CHECK(kind == AM_PGP_UNOPENED && item.out_len < input.len);
	else
		CHECK(item.kind == kind && item.out_len == len && memcmp(item.out, literal, len) == 0);
	CHECK(all_zero(item.out + item.out_len, item.message.len - item.out_len));
	free(message);
	free(item.out);
	free(literal);
}

/* A good message with a few bytes changed, and perhaps its end cut off. */
static void
fuzz_damage(am_bytes input)
{
	const message_options options = take_options(&input);
	const uint8_t cut = take_byte(&input);
	const am_bytes changes = take(&input, 6);
	size_t		len;
	uint8_t    *message = write_message(options, BYTES("passphrase"), input, &len);
	uint8_t    *damaged;

	for (size_t i = 0; i + 1 < changes.len; i += 2)
		message[changes.data[i] % len] ^= changes.data[i + 1];
	len -= cut % len;
	damaged = duplicate((am_bytes) {message, len});
	fuzz_raw((am_bytes) {damaged, len});
	free(damaged);
	free(message);
}

/* Any mix of good messages opens, with any passphrase. */
static void
fuzz_batch(am_bytes input)
{
	const size_t count = take_byte(&input) % MAX_BATCH;
	am_bytes	shapes = take(&input, 2 * count);
	am_pgp_item items[MAX_BATCH];

	for (size_t i = 0; i < count; i++)
	{
		size_t		len;
		uint8_t    *message = write_message(take_options(&shapes), input, BYTES("\xcb\x08t\0dateok"), &len);

		items[i] = new_item((am_bytes) {message, len});
	}
	open_on_chosen_paths(items, count, input);
	for (size_t i = 0; i < count; i++)
	{
		if (input.len == 0)
			CHECK(items[i].kind == AM_PGP_UNOPENED);
		else
			CHECK(items[i].kind == AM_PGP_TEXT && items[i].out_len == 2 && memcmp(items[i].out, "ok", 2) == 0);
		free((void *) items[i].message.data);
		free(items[i].out);
	}
}

int
LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	am_bytes	input = {data, size};
	const uint8_t mode = take_byte(&input);
	uint8_t		sum = 0;

	for (size_t i = 0; i < size; i++)
		sum += data[i];
	path_choice = take_byte(&input);

	/* Batches are slow, so only a small share of the inputs is run as one. */
	if (mode == 255 && sum % 32 == 0)
		fuzz_batch(input);
	else if (mode % 3 == 0)
		fuzz_raw(input);
	else if (mode % 3 == 1)
		fuzz_content(input);
	else
		fuzz_damage(input);
	return 0;
}
