#include "sha256.h"

#include <stdatomic.h>

#include "cpu.h"
#include "util.h"
#include "wipe.h"

#define ROUNDS 64

typedef void (*compressor) (uint32_t words[8], const uint8_t *blocks, size_t count);

static const uint32_t initial_words[8] = {
	0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};

static const uint32_t round_constants[ROUNDS] = {
	0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
	0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
	0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
	0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
	0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
	0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
	0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
	0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

AM_INLINE uint32_t
rotate(uint32_t word, int bits)
{
	return word >> bits | word << (32 - bits);
}

static void
compress_portable(uint32_t words[8], const uint8_t *blocks, size_t count)
{
	for (; count > 0; count--, blocks += AM_SHA256_BLOCK)
	{
		uint32_t	w[16];
		uint32_t	v[8];

		memcpy(v, words, sizeof(v));
		AM_UNROLL
		for (int i = 0; i < ROUNDS; i++)
		{
			/* The names move through v, so that its words stay where they are. */
#define V(index) v[((index) - i) & 7]
			uint32_t	sum;

			if (i < 16)
				w[i] = am_load_be32(blocks + 4 * i);
			else
			{
				const uint32_t x = w[(i - 15) & 15];
				const uint32_t y = w[(i - 2) & 15];

				w[i & 15] += (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[(i - 7) & 15] +
					(rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
			}
			sum = V(7) + (rotate(V(4), 6) ^ rotate(V(4), 11) ^ rotate(V(4), 25)) +
				((V(4) & V(5)) ^ (~V(4) & V(6))) + round_constants[i] + w[i & 15];
			V(3) += sum;
			V(7) = sum + (rotate(V(0), 2) ^ rotate(V(0), 13) ^ rotate(V(0), 22)) +
				((V(0) & V(1)) ^ (V(2) & (V(0) ^ V(1))));
#undef V
		}
		for (int i = 0; i < 8; i++)
			words[i] += v[i];
	}
}

#ifdef AM_X86

#include <immintrin.h>

/* The instructions take the words in two halves, ABEF and CDGH, with the first in the top lane. */
static __attribute__((target("sha,sse4.1"))) void
compress_ni(uint32_t words[8], const uint8_t *blocks, size_t count)
{
	const __m128i swap_bytes = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
	const __m128i abcd = _mm_shuffle_epi32(_mm_loadu_si128((const __m128i_u *) words), 0x1b);
	const __m128i efgh = _mm_shuffle_epi32(_mm_loadu_si128((const __m128i_u *) words + 1), 0x1b);
	__m128i		abef = _mm_unpackhi_epi64(efgh, abcd);
	__m128i		cdgh = _mm_unpacklo_epi64(efgh, abcd);

	for (; count > 0; count--, blocks += AM_SHA256_BLOCK)
	{
		const __m128i abef_before = abef;
		const __m128i cdgh_before = cdgh;
		__m128i		w[ROUNDS / 4];

		AM_UNROLL
		for (int i = 0; i < ROUNDS / 4; i++)
		{
			__m128i		input;

			if (i < 4)
				w[i] = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i_u *) blocks + i), swap_bytes);
			else
				w[i] = _mm_sha256msg2_epu32(_mm_add_epi32(_mm_sha256msg1_epu32(w[i - 4], w[i - 3]),
														  _mm_alignr_epi8(w[i - 1], w[i - 2], 4)), w[i - 1]);
			input = _mm_add_epi32(w[i], _mm_loadu_si128((const __m128i_u *) round_constants + i));
			cdgh = _mm_sha256rnds2_epu32(cdgh, abef, input);
			abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_shuffle_epi32(input, 0x0e));
		}
		abef = _mm_add_epi32(abef, abef_before);
		cdgh = _mm_add_epi32(cdgh, cdgh_before);
	}
	_mm_storeu_si128((__m128i_u *) words, _mm_shuffle_epi32(_mm_unpackhi_epi64(cdgh, abef), 0x1b));
	_mm_storeu_si128((__m128i_u *) words + 1, _mm_shuffle_epi32(_mm_unpacklo_epi64(cdgh, abef), 0x1b));
}

#else
#define compress_ni compress_portable
#endif

static _Atomic compressor compress = compress_portable;

void
am_sha256_choose(unsigned features)
{
	/* On x86, one flag stands for the instructions of both hashes. */
	compress = features & AM_CPU_SHA1 ? compress_ni : compress_portable;
}

void
am_sha256_begin(am_sha256_state *state)
{
	memcpy(state->words, initial_words, sizeof(initial_words));
	state->len = 0;
}

void
am_sha256_add(am_sha256_state *state, am_bytes bytes)
{
	while (bytes.len > 0)
	{
		const size_t filled = state->len % AM_SHA256_BLOCK;
		size_t		taken;

		if (filled == 0 && bytes.len >= AM_SHA256_BLOCK)
		{
			taken = bytes.len - bytes.len % AM_SHA256_BLOCK;
			compress(state->words, bytes.data, taken / AM_SHA256_BLOCK);
		}
		else
		{
			taken = AM_MIN(bytes.len, AM_SHA256_BLOCK - filled);
			memcpy(state->block + filled, bytes.data, taken);
			if (filled + taken == AM_SHA256_BLOCK)
				compress(state->words, state->block, 1);
		}
		state->len += taken;
		bytes = (am_bytes) {bytes.data + taken, bytes.len - taken};
	}
}

void
am_sha256_end(am_sha256_state *state, uint8_t digest[AM_SHA256_LEN])
{
	const size_t length_at = AM_SHA256_BLOCK - 8;
	const size_t filled = state->len % AM_SHA256_BLOCK;

	memset(state->block + filled, 0, AM_SHA256_BLOCK - filled);
	state->block[filled] = 0x80;
	if (filled >= length_at)
	{
		compress(state->words, state->block, 1);
		memset(state->block, 0, AM_SHA256_BLOCK);
	}
	am_store_be32(state->block + length_at, (uint32_t) (state->len >> 29));
	am_store_be32(state->block + length_at + 4, (uint32_t) (state->len << 3));
	compress(state->words, state->block, 1);

	for (int i = 0; i < 8; i++)
		am_store_be32(digest + 4 * i, state->words[i]);
	am_wipe(state, sizeof(*state));
}

void
am_sha256(uint8_t digest[AM_SHA256_LEN], am_bytes message)
{
	am_sha256_state state;

	am_sha256_begin(&state);
	am_sha256_add(&state, message);
	am_sha256_end(&state, digest);
}
