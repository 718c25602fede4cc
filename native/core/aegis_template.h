/*
 * AEGIS, written once for every path. The including file defines:
 *
 *	TARGET								the attribute that allows its instructions
 *	block								16 bytes, with ^ and &
 *	load(bytes), store(bytes, block)
 *	aes_round(blocks, keys, count)		one round on each of up to 8 blocks, in place
 *
 * and gets aegis_encrypt and aegis_decrypt. The variant is a constant in each
 * inlined copy, so the tests on it cost nothing.
 */
#include "aes.h"
#include "util.h"
#include "wipe.h"

/* A variant's value is the number of blocks in its state. */
typedef enum
{
	AEGIS_128L = 8,
	AEGIS_256 = 6,
} aegis_variant;

#define MAX_RATE 32
#define RATE(variant) ((size_t) ((variant) == AEGIS_128L ? 32 : 16))

/* What one update takes in. AEGIS-256 ignores `second`. */
typedef struct
{
	block		first;
	block		second;
} chunk;

static const uint8_t fibonacci[32] = {
	0x00, 0x01, 0x01, 0x02, 0x03, 0x05, 0x08, 0x0d, 0x15, 0x22, 0x37, 0x59, 0x90, 0xe9, 0x79, 0x62,
	0xdb, 0x3d, 0x18, 0x55, 0x6d, 0xc2, 0x2f, 0xf1, 0x20, 0x11, 0x31, 0x42, 0x73, 0xb5, 0x28, 0xdd,
};

AM_INLINE TARGET chunk
load_chunk(aegis_variant variant, const uint8_t *in)
{
	return (chunk) {load(in), load(variant == AEGIS_128L ? in + 16 : in)};
}

AM_INLINE TARGET void
store_chunk(aegis_variant variant, uint8_t *out, chunk value)
{
	store(out, value.first);
	if (variant == AEGIS_128L)
		store(out + 16, value.second);
}

AM_INLINE TARGET void
update(aegis_variant variant, block *s, chunk input)
{
	const int	count = variant;
	block		next[8];
	block		keys[8];

	AM_UNROLL
	for (int i = 0; i < count; i++)
	{
		next[i] = s[(i + count - 1) % count];
		keys[i] = s[i];
	}
	keys[0] ^= input.first;
	if (variant == AEGIS_128L)
		keys[4] ^= input.second;
	aes_round(next, keys, count);
	AM_UNROLL
	for (int i = 0; i < count; i++)
		s[i] = next[i];
}

AM_INLINE TARGET chunk
add_keystream(aegis_variant variant, const block *s, chunk value)
{
	if (variant == AEGIS_128L)
	{
		value.first ^= s[6] ^ s[1] ^ (s[2] & s[3]);
		value.second ^= s[2] ^ s[5] ^ (s[6] & s[7]);
	}
	else
		value.first ^= s[1] ^ s[4] ^ s[5] ^ (s[2] & s[3]);
	return value;
}

AM_INLINE TARGET void
initialize(aegis_variant variant, block *s, const am_aegis_params *params)
{
	const block c0 = load(fibonacci);
	const block c1 = load(fibonacci + 16);
	const block k0 = load(params->key);
	const block n0 = load(params->nonce);

	if (variant == AEGIS_128L)
	{
		s[0] = s[4] = k0 ^ n0;
		s[1] = s[3] = c1;
		s[2] = c0;
		s[5] = s[7] = k0 ^ c0;
		s[6] = k0 ^ c1;
		for (int i = 0; i < 10; i++)
			update(variant, s, (chunk) {n0, k0});
	}
	else
	{
		const block k1 = load(params->key + 16);
		const block n1 = load(params->nonce + 16);

		s[0] = k0 ^ n0;
		s[1] = k1 ^ n1;
		s[2] = c1;
		s[3] = c0;
		s[4] = k0 ^ c0;
		s[5] = k1 ^ c1;
		for (int i = 0; i < 4; i++)
		{
			update(variant, s, (chunk) {.first = k0});
			update(variant, s, (chunk) {.first = k1});
			update(variant, s, (chunk) {.first = k0 ^ n0});
			update(variant, s, (chunk) {.first = k1 ^ n1});
		}
	}
}

/* The rate bytes at offset of the two parts joined: in place if they lie in one part, else in pad. */
static inline const uint8_t *
associated_chunk(const am_bytes *ad, size_t offset, size_t rate, uint8_t *pad)
{
	size_t		filled = 0;

	memset(pad, 0, MAX_RATE);
	for (int part = 0; part < 2; part++)
	{
		size_t		take;

		if (offset >= ad[part].len)
		{
			offset -= ad[part].len;
			continue;
		}
		take = AM_MIN(ad[part].len - offset, rate - filled);
		if (take == rate)
			return ad[part].data + offset;
		memcpy(pad + filled, ad[part].data + offset, take);
		filled += take;
		offset = 0;
	}
	return pad;
}

AM_INLINE TARGET void
finalize(aegis_variant variant, block *s, uint64_t ad_len, uint64_t len, uint8_t *tag, size_t tag_len)
{
	uint8_t		bits[16];
	block		t;
	block		low;
	block		high;

	am_store_le32(bits, (uint32_t) (ad_len << 3));
	am_store_le32(bits + 4, (uint32_t) (ad_len >> 29));
	am_store_le32(bits + 8, (uint32_t) (len << 3));
	am_store_le32(bits + 12, (uint32_t) (len >> 29));
	t = load(bits) ^ s[variant == AEGIS_128L ? 2 : 3];
	for (int i = 0; i < 7; i++)
		update(variant, s, (chunk) {t, t});

	if (variant == AEGIS_128L)
	{
		low = s[0] ^ s[1] ^ s[2] ^ s[3];
		high = s[4] ^ s[5] ^ s[6];
		if (tag_len == 32)
			high ^= s[7];
	}
	else
	{
		low = s[0] ^ s[1] ^ s[2];
		high = s[3] ^ s[4] ^ s[5];
	}
	if (tag_len == 32)
	{
		store(tag, low);
		store(tag + 16, high);
	}
	else
		store(tag, low ^ high);
}

AM_INLINE TARGET void
transform_chunk(aegis_variant variant, bool decrypting, block *s, uint8_t *out, const uint8_t *in)
{
	const chunk input = load_chunk(variant, in);
	const chunk output = add_keystream(variant, s, input);

	store_chunk(variant, out, output);
	update(variant, s, decrypting ? output : input);
}

AM_INLINE TARGET void
transform(aegis_variant variant, bool decrypting, const am_aegis_params *params,
		  uint8_t *out, const uint8_t *in, size_t len, uint8_t *tag)
{
	const size_t rate = RATE(variant);
	const size_t ad_len = params->ad[0].len + params->ad[1].len;
	block		s[8];
	uint8_t		pad[MAX_RATE];
	size_t		done = 0;

	initialize(variant, s, params);
	for (size_t offset = 0; offset < ad_len; offset += rate)
		update(variant, s, load_chunk(variant, associated_chunk(params->ad, offset, rate, pad)));

	for (; len - done >= rate; done += rate)
		transform_chunk(variant, decrypting, s, out + done, in + done);

	if (done < len)
	{
		const size_t rest = len - done;
		chunk		plain;

		memset(pad, 0, sizeof(pad));
		memcpy(pad, in + done, rest);
		plain = load_chunk(variant, pad);
		store_chunk(variant, pad, add_keystream(variant, s, plain));
		memcpy(out + done, pad, rest);
		if (decrypting)
		{
			memset(pad + rest, 0, rate - rest);
			plain = load_chunk(variant, pad);
		}
		update(variant, s, plain);
		am_wipe(pad, sizeof(pad));
	}
	finalize(variant, s, ad_len, len, tag, params->tag_len);
}

static TARGET void
aegis_encrypt(const am_aegis_params *params, uint8_t *out, const uint8_t *in, size_t len, uint8_t *tag)
{
	if (params->key_len == 16)
		transform(AEGIS_128L, false, params, out, in, len, tag);
	else
		transform(AEGIS_256, false, params, out, in, len, tag);
}

static TARGET void
aegis_decrypt(const am_aegis_params *params, uint8_t *out, const uint8_t *in, size_t len, uint8_t *tag)
{
	if (params->key_len == 16)
		transform(AEGIS_128L, true, params, out, in, len, tag);
	else
		transform(AEGIS_256, true, params, out, in, len, tag);
}
