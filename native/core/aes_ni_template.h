/* AEGIS and AES on AES-NI. The including file's TARGET picks the instruction encoding. */
#include <immintrin.h>

#include "util.h"

typedef __m128i block;

AM_INLINE TARGET block
load(const uint8_t *bytes)
{
	return _mm_loadu_si128((const __m128i_u *) bytes);
}

AM_INLINE TARGET void
store(uint8_t *bytes, block value)
{
	_mm_storeu_si128((__m128i_u *) bytes, value);
}

AM_INLINE TARGET void
aes_round(block *blocks, const block *keys, int count)
{
	AM_UNROLL
	for (int i = count - 1; i >= 0; i--)
		blocks[i] = _mm_aesenc_si128(blocks[i], keys[i]);
}

AM_INLINE TARGET void
aes_last_round(block *blocks, const block *keys, int count)
{
	AM_UNROLL
	for (int i = 0; i < count; i++)
		blocks[i] = _mm_aesenclast_si128(blocks[i], keys[i]);
}

AM_INLINE TARGET void
aes_inverse_round(block *blocks, block key, int count, bool mix)
{
	AM_UNROLL
	for (int i = 0; i < count; i++)
	{
		blocks[i] = _mm_aesdeclast_si128(blocks[i], key);
		if (mix)
			blocks[i] = _mm_aesimc_si128(blocks[i]);
	}
}

/* With four equal columns, ShiftRows changes nothing. */
AM_INLINE TARGET uint32_t
sub_word(uint32_t word)
{
	return (uint32_t) _mm_cvtsi128_si32(_mm_aesenclast_si128(_mm_set1_epi32((int) word), _mm_setzero_si128()));
}

#include "aegis_template.h"
#include "cfb_template.h"
#include "block_template.h"
