/*
 * AES-CFB decryption, written once for every path. The including file defines
 * what aegis_template.h needs, and also:
 *
 *	aes_last_round(blocks, keys, count)	a round without MixColumns
 *	sub_word(word)						the S-box on each of four bytes
 *
 * and gets cfb_decrypt.
 */
#include "aes.h"
#include "util.h"
#include "wipe.h"

#define CFB_BLOCKS 8
#define CFB_STRIDE (CFB_BLOCKS * 16)

AM_INLINE TARGET void
expand_key(uint8_t *round_keys, am_bytes key, size_t rounds)
{
	uint32_t	word = am_load_le32(key.data + key.len - 4);
	uint32_t	constant = 1;
	size_t		phase = 0;

	memcpy(round_keys, key.data, key.len);
	for (size_t at = key.len; at < 16 * (rounds + 1); at += 4)
	{
		if (phase == 0)
		{
			word = sub_word(word >> 8 | word << 24) ^ constant;
			constant = constant << 1 ^ (constant >> 7) * 0x11b;
		}
		else if (phase == 16 && key.len == 32)
			word = sub_word(word);
		word ^= am_load_le32(round_keys + at - key.len);
		am_store_le32(round_keys + at, word);
		phase = phase + 4 == key.len ? 0 : phase + 4;
	}
}

/* Decrypts CFB_STRIDE bytes that follow the ciphertext block `previous`, and returns their last. */
AM_INLINE TARGET block
cfb_stride(const uint8_t *round_keys, size_t rounds, block previous, uint8_t *data)
{
	const block last = load(data + CFB_STRIDE - 16);
	block		stream[CFB_BLOCKS];
	block		keys[CFB_BLOCKS];

	AM_UNROLL
	for (int i = 0; i < CFB_BLOCKS; i++)
		stream[i] = (i == 0 ? previous : load(data + 16 * (i - 1))) ^ load(round_keys);
	for (size_t round = 1; round < rounds; round++)
	{
		AM_UNROLL
		for (int i = 0; i < CFB_BLOCKS; i++)
			keys[i] = load(round_keys + 16 * round);
		aes_round(stream, keys, CFB_BLOCKS);
	}
	AM_UNROLL
	for (int i = 0; i < CFB_BLOCKS; i++)
		keys[i] = load(round_keys + 16 * rounds) ^ load(data + 16 * i);
	aes_last_round(stream, keys, CFB_BLOCKS);
	AM_UNROLL
	for (int i = 0; i < CFB_BLOCKS; i++)
		store(data + 16 * i, stream[i]);
	return last;
}

static TARGET void
cfb_decrypt(am_bytes key, uint8_t *data, size_t len)
{
	const size_t rounds = key.len / 4 + 6;
	uint8_t		round_keys[16 * (AM_AES_MAX_ROUNDS + 1)];
	uint8_t		pad[CFB_STRIDE] = {0};
	block		previous = load(pad);

	expand_key(round_keys, key, rounds);
	for (; len >= CFB_STRIDE; data += CFB_STRIDE, len -= CFB_STRIDE)
		previous = cfb_stride(round_keys, rounds, previous, data);
	if (len > 0)
	{
		memcpy(pad, data, len);
		cfb_stride(round_keys, rounds, previous, pad);
		memcpy(data, pad, len);
		am_wipe(pad, sizeof(pad));
	}
	am_wipe(round_keys, sizeof(round_keys));
}
