/*
 * Tests every path where Python can't run, as under an emulator: against
 * answers from pyaegis and pgcrypto, and then against the plain C paths.
 * Its argument names a path that both primitives must have.
 */
#include "check.h"
#include "paths.h"
#include "pgp.h"
#include "raw.h"
#include "writer.h"

#define MAX_LEN 300
#define BATCH 9

/* pyaegis's tags for the inputs in check_known_tag. */
static const char tag_128l[] =
	"\x7e\xc2\x71\x10\xbf\x2a\xa7\x22\x00\x88\xf2\xf9\x89\xa7\xdb\x58\x7e\xc4\xc4\x90\xb7\x84\x56\x7a"
	"\x74\xa9\xdf\x60\x05\x17\x68\x40";
static const char tag_256[] =
	"\xb3\xf7\xf8\x99\x41\x2b\x59\x67\x3d\x65\x5f\x90\x3a\x78\x03\xcb\xc7\x80\x20\x4f\x6e\x30\xb6\x2d"
	"\x7a\x57\xf9\xde\x90\x95\xae\xae";

/* pgp_sym_encrypt('hello', 'passphrase', 'cipher-algo=aes256') */
static const char from_pgcrypto[] =
	"\xc3\x0d\x04\x09\x03\x02\x8e\x73\x70\xa4\x4a\x20\x5c\xf2\x74\xd2\x36\x01\xc1\xe5\x50\x57\x10\x89"
	"\xc0\x58\xbd\x97\x45\x58\xf3\x16\x8b\x5d\xc5\x12\x14\xad\x20\xe6\x09\x20\x00\xd2\x16\xc9\xe0\x09"
	"\xcf\xe4\xbc\x9d\x79\x6b\x83\x7e\x58\x6a\x74\xc2\x8b\xc4\x3c\xbc\xa0\x48\x37\x26\x33\xcc\x57";

static uint8_t counting[MAX_LEN];

static void
use_paths(const char *aes, const char *s2k)
{
	CHECK(am_path_force(AM_AES, aes) && am_path_force(AM_S2K, s2k));
}

static void
check_known_tag(size_t key_len, const char *tag)
{
	const am_aegis_params params = {key_len, 32, counting, counting + 32, {{counting, 5}, {counting + 5, 32}}};
	uint8_t		sealed[70 + 32];

	am_aegis_encrypt(&params, sealed, counting, 70);
	CHECK(memcmp(sealed + 70, tag, 32) == 0);
}

static void
check_known_message(void)
{
	uint8_t		out[sizeof(from_pgcrypto)];
	am_pgp_item item = {.message = BYTES(from_pgcrypto), .out = out};

	am_pgp_open(&item, 1, BYTES("passphrase"));
	CHECK(item.kind == AM_PGP_TEXT && item.out_len == 5 && memcmp(out, "hello", 5) == 0);
}

static void
check_aegis(const char *aes, size_t key_len, size_t tag_len, size_t len)
{
	const am_aegis_params params = {key_len, tag_len, counting + len, counting, {{counting, len * 7 % 100}}};
	uint8_t		expected[MAX_LEN + 32];
	uint8_t		sealed[MAX_LEN + 32];
	uint8_t		out[MAX_LEN];

	use_paths("bitsliced", NULL);
	am_aegis_encrypt(&params, expected, counting, len);
	use_paths(aes, NULL);
	am_aegis_encrypt(&params, sealed, counting, len);
	CHECK(memcmp(sealed, expected, len + tag_len) == 0);
	CHECK(am_aegis_decrypt(&params, out, sealed, len) && memcmp(out, counting, len) == 0);
	sealed[len / 2] ^= 1;
	CHECK(!am_aegis_decrypt(&params, out, sealed, len) && all_zero(out, len));
}

static void
check_batch(const char *aes, const char *s2k, size_t count, am_bytes passphrase)
{
	uint8_t		literal[8 + 180] = {0xcb, 6 + 180, 'b'};
	am_pgp_item items[BATCH] = {0};

	memcpy(literal + 8, counting, 180);
	use_paths("bitsliced", "portable");
	for (size_t i = 0; i < count; i++)
	{
		const message_options options = {7 + i % 3, i % 2 ? 9 : 0, 3, i * 5 % 16, i, false};
		am_bytes   *message = &items[i].message;

		/* Two in three have a passphrase of their own, of one of two lengths. */
		if (i % 3 > 0)
			items[i].passphrase = (am_bytes) {counting + i, 20 + i % 3};
		message->data = write_message(options, i % 3 > 0 ? items[i].passphrase : passphrase,
									  (am_bytes) {literal, sizeof(literal)}, &message->len);
		items[i].out = allocate(message->len);
	}
	use_paths(aes, s2k);
	am_pgp_open(items, count, passphrase);
	for (size_t i = 0; i < count; i++)
	{
		CHECK(items[i].kind == AM_PGP_BINARY && items[i].out_len == 180 && memcmp(items[i].out, counting, 180) == 0);
		free((void *) items[i].message.data);
		free(items[i].out);
	}
}

static void
check_raw(const char *aes, size_t key_len, size_t len)
{
	uint8_t		expected[MAX_LEN + AM_AES_BLOCK];
	uint8_t		message[MAX_LEN + AM_AES_BLOCK];
	uint8_t		out[MAX_LEN + AM_AES_BLOCK];
	size_t		message_len;
	size_t		out_len;
	am_raw		raw;

	use_paths("bitsliced", NULL);
	am_raw_init(&raw, (am_bytes) {counting, key_len}, BYTES("an IV"), true, true);
	message_len = am_raw_encrypt(&raw, expected, (am_bytes) {counting, len});
	use_paths(aes, NULL);
	am_raw_init(&raw, (am_bytes) {counting, key_len}, BYTES("an IV"), true, true);
	CHECK(am_raw_encrypt(&raw, message, (am_bytes) {counting, len}) == message_len);
	CHECK(memcmp(message, expected, message_len) == 0);
	CHECK(am_raw_decrypt(&raw, out, &out_len, (am_bytes) {message, message_len}));
	CHECK(out_len == len && memcmp(out, counting, len) == 0);
}

static void
check_paths(const char *aes, const char *s2k)
{
	use_paths(aes, s2k);
	check_known_tag(16, tag_128l);
	check_known_tag(32, tag_256);
	check_known_message();
	for (size_t len = 0; len < 100; len++)
		for (size_t tag_len = 16; tag_len <= 32; tag_len += 16)
		{
			check_aegis(aes, 16, tag_len, len);
			check_aegis(aes, 32, tag_len, len);
		}
	for (size_t len = 0; len < 200; len += 7)
		check_raw(aes, 16 + 8 * (len % 3), len);
	for (size_t count = 1; count <= BATCH; count++)
		check_batch(aes, s2k, count, (am_bytes) {counting, count * count});
	printf("ok: aes %s, s2k %s\n", aes, s2k != NULL ? s2k : "automatic");
}

int
main(int argc, char **argv)
{
	const char *aes;
	const char *s2k;

	CHECK(argc == 2);
	am_init();
	use_paths(argv[1], argv[1]);
	for (size_t i = 0; i < MAX_LEN; i++)
		counting[i] = (uint8_t) i;

	for (size_t i = 0; (aes = am_path_available(AM_AES, i)) != NULL; i++)
		for (size_t j = 0; (s2k = am_path_available(AM_S2K, j)) != NULL; j++)
			check_paths(aes, s2k);
	check_paths(argv[1], NULL);
	return 0;
}
