/* SHA-1 on x86's SHA instructions, which hold the first of four words in the top lane. */
#include "cpu.h"
#include "sha1.h"

#ifdef AM_X86

#include <immintrin.h>

#include "util.h"

#define TARGET __attribute__((target("sha,sse4.1")))
#define STEPS (AM_SHA1_ROUNDS / 4)
#define MAX_STREAMS 4

AM_INLINE TARGET void
expand_block(uint32_t *schedule, const uint8_t *block)
{
	const __m128i reverse = _mm_set_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
	__m128i		w[STEPS];

	AM_UNROLL
	for (int i = 0; i < STEPS; i++)
	{
		if (i < 4)
			w[i] = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i_u *) block + i), reverse);
		else
			w[i] = _mm_sha1msg2_epu32(_mm_sha1msg1_epu32(w[i - 4], w[i - 3]) ^ w[i - 2], w[i - 1]);
		_mm_store_si128((__m128i *) schedule + i, w[i]);
	}
}

AM_INLINE TARGET __m128i
four_rounds(__m128i abcd, __m128i input, int step)
{
	switch (step / 5)
	{
		case 0:
			return _mm_sha1rnds4_epu32(abcd, input, 0);
		case 1:
			return _mm_sha1rnds4_epu32(abcd, input, 1);
		case 2:
			return _mm_sha1rnds4_epu32(abcd, input, 2);
		default:
			return _mm_sha1rnds4_epu32(abcd, input, 3);
	}
}

AM_INLINE TARGET void
run_streams(int lanes, uint32_t *state, const uint32_t *schedules, size_t count)
{
	const __m128i *words = (const __m128i *) schedules;
	__m128i		abcd[MAX_STREAMS];
	__m128i		e[MAX_STREAMS];

	AM_UNROLL
	for (int l = 0; l < lanes; l++)
	{
		abcd[l] = _mm_set_epi32(state[l], state[lanes + l], state[2 * lanes + l], state[3 * lanes + l]);
		e[l] = _mm_set_epi32(state[4 * lanes + l], 0, 0, 0);
	}
	for (; count > 0; count--, words += lanes * STEPS)
	{
		__m128i		now[MAX_STREAMS];
		__m128i		before[MAX_STREAMS];

		AM_UNROLL
		for (int step = 0; step < STEPS; step++)
		{
			AM_UNROLL
			for (int l = 0; l < lanes; l++)
			{
				const __m128i w = words[l * STEPS + step];
				const __m128i input = step == 0 ? _mm_add_epi32(e[l], w) : _mm_sha1nexte_epu32(before[l], w);

				before[l] = step == 0 ? abcd[l] : now[l];
				now[l] = four_rounds(before[l], input, step);
			}
		}
		AM_UNROLL
		for (int l = 0; l < lanes; l++)
		{
			e[l] = _mm_sha1nexte_epu32(before[l], e[l]);
			abcd[l] = _mm_add_epi32(abcd[l], now[l]);
		}
	}
	AM_UNROLL
	for (int l = 0; l < lanes; l++)
	{
		state[l] = _mm_extract_epi32(abcd[l], 3);
		state[lanes + l] = _mm_extract_epi32(abcd[l], 2);
		state[2 * lanes + l] = _mm_extract_epi32(abcd[l], 1);
		state[3 * lanes + l] = _mm_extract_epi32(abcd[l], 0);
		state[4 * lanes + l] = _mm_extract_epi32(e[l], 3);
	}
}

#include "sha1_streams_template.h"

const am_sha1_path am_sha1_ni = {"sha-ni", AM_CPU_SHA1, compress, {&streams_1, &streams_2, &streams_4}};

#endif
