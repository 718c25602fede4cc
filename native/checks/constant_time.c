/*
 * Run under valgrind, which reports any branch or address that depends on
 * "undefined" bytes. Here those are the key and the plaintext.
 */
#include <valgrind/memcheck.h>

#include "aes.h"
#include "check.h"
#include "lookup.h"
#include "paths.h"
#include "pgp_write.h"
#include "raw.h"

#define MAX_LEN 300

static uint8_t key[32];
static uint8_t plain[MAX_LEN];

/* If no secret reached the output, valgrind had nothing to follow. */
static void
check_tainted(const uint8_t *byte)
{
	uint8_t		undefined_bits = 0;

	CHECK(VALGRIND_GET_VBITS(byte, &undefined_bits, 1) == 1 && undefined_bits != 0);
}

static void
check_aegis(size_t key_len, size_t tag_len, size_t len)
{
	static const uint8_t known[MAX_LEN];
	const am_aegis_params params = {key_len, tag_len, key, known, {{known, 5}, {known, len}}};
	uint8_t		sealed[MAX_LEN + 32];
	uint8_t		out[MAX_LEN];

	am_aegis_encrypt(&params, sealed, plain, len);
	check_tainted(sealed + len);
	CHECK(am_aegis_decrypt(&params, out, sealed, len));
	sealed[len] ^= 1;
	CHECK(!am_aegis_decrypt(&params, out, sealed, len));
}

static void
check_exact_lookup(size_t len)
{
	uint8_t		lookup_key[AM_LOOKUP_SECRET_LEN + 5];
	uint8_t		tag[AM_LOOKUP_TAG_LEN];

	memcpy(lookup_key, key, AM_LOOKUP_SECRET_LEN);
	memcpy(lookup_key + AM_LOOKUP_SECRET_LEN, "exact", 5);
	am_lookup_tag(tag, (am_bytes) {lookup_key, sizeof(lookup_key)}, (am_bytes) {plain, len});
	check_tainted(tag);
}

static void
check_raw(size_t key_len, bool chained, size_t len)
{
	uint8_t		message[MAX_LEN + AM_AES_BLOCK];
	uint8_t		out[MAX_LEN + AM_AES_BLOCK];
	size_t		message_len;
	size_t		out_len;
	am_raw		raw;

	am_raw_init(&raw, (am_bytes) {key, key_len}, BYTES("an IV"), chained, true);
	message_len = am_raw_encrypt(&raw, message, (am_bytes) {plain, len});
	check_tainted(message);
	CHECK(am_raw_decrypt(&raw, out, &out_len, (am_bytes) {message, message_len}) && out_len == len);
}

static void
check_writer(size_t key_len)
{
	static const uint8_t random[AM_PGP_RANDOM_LEN];
	const am_pgp_options options = {key_len, 0, 3, 0};
	uint8_t		out[2 * MAX_LEN];
	am_pgp_draft draft = {{plain, sizeof(plain)}, out, 0, {NULL, 0}};

	CHECK(am_pgp_write(&draft, 1, &options, (am_bytes) {key, sizeof(key)}, random));
	check_tainted(out + draft.out_len - 1);
}

int
main(void)
{
	CHECK(RUNNING_ON_VALGRIND);
	am_init();
	CHECK(am_path_force(AM_AES, "bitsliced"));
	VALGRIND_MAKE_MEM_UNDEFINED(key, sizeof(key));
	VALGRIND_MAKE_MEM_UNDEFINED(plain, sizeof(plain));

	for (size_t len = 0; len < MAX_LEN; len += 8)
		for (size_t tag_len = 16; tag_len <= 32; tag_len += 16)
		{
			check_aegis(16, tag_len, len);
			check_aegis(32, tag_len, len);
		}
	for (size_t len = 0; len < MAX_LEN; len += 8)
		check_exact_lookup(len);
	for (size_t key_len = 16; key_len <= 32; key_len += 8)
	{
		uint8_t		data[MAX_LEN] = {0};

		am_aes_current()->cfb_decrypt((am_bytes) {key, key_len}, data, sizeof(data));
		check_tainted(data);
		check_writer(key_len);
		for (size_t len = 0; len < MAX_LEN; len += 23)
			check_raw(key_len, len % 2, len);
	}
	puts("bitsliced AEGIS, AES-CFB, raw AES, the OpenPGP writer and exact lookup tags ran on secret keys");
	return 0;
}
