/* SHA-1 on ARMv8's SHA instructions. */
#include "cpu.h"
#include "sha1.h"

#ifdef AM_ARM

#include "arm_crypto.h"
#include "util.h"

#define TARGET ARM_CRYPTO
#define STEPS (AM_SHA1_ROUNDS / 4)
#define MAX_STREAMS 4

AM_INLINE TARGET void
expand_block(uint32_t *schedule, const uint8_t *block)
{
	uint32x4_t	w[STEPS];

	AM_UNROLL
	for (int i = 0; i < STEPS; i++)
	{
		if (i < 4)
			w[i] = vreinterpretq_u32_u8(vrev32q_u8(vld1q_u8(block + 16 * i)));
		else
			w[i] = vsha1su1q_u32(vsha1su0q_u32(w[i - 4], w[i - 3], w[i - 2]), w[i - 1]);
		vst1q_u32(schedule + 4 * i, w[i] + vdupq_n_u32(AM_SHA1_CONSTANT(4 * i)));
	}
}

AM_INLINE TARGET uint32x4_t
four_rounds(uint32x4_t abcd, uint32_t e, uint32x4_t words, int step)
{
	switch (step / 5)
	{
		case 0:
			return vsha1cq_u32(abcd, e, words);
		case 2:
			return vsha1mq_u32(abcd, e, words);
		default:
			return vsha1pq_u32(abcd, e, words);
	}
}

AM_INLINE TARGET void
run_streams(int lanes, uint32_t *state, const uint32_t *schedules, size_t count)
{
	uint32x4_t	abcd[MAX_STREAMS];
	uint32_t	e[MAX_STREAMS];

	AM_UNROLL
	for (int l = 0; l < lanes; l++)
	{
		abcd[l] = (uint32x4_t) {state[l], state[lanes + l], state[2 * lanes + l], state[3 * lanes + l]};
		e[l] = state[4 * lanes + l];
	}
	for (; count > 0; count--, schedules += lanes * AM_SHA1_ROUNDS)
	{
		uint32x4_t	abcd_now[MAX_STREAMS];
		uint32_t	e_now[MAX_STREAMS];

		AM_UNROLL
		for (int l = 0; l < lanes; l++)
		{
			abcd_now[l] = abcd[l];
			e_now[l] = e[l];
		}
		AM_UNROLL
		for (int step = 0; step < STEPS; step++)
		{
			AM_UNROLL
			for (int l = 0; l < lanes; l++)
			{
				const uint32x4_t words = vld1q_u32(schedules + l * AM_SHA1_ROUNDS + 4 * step);
				const uint32_t e_next = vsha1h_u32(vgetq_lane_u32(abcd_now[l], 0));

				abcd_now[l] = four_rounds(abcd_now[l], e_now[l], words, step);
				e_now[l] = e_next;
			}
		}
		AM_UNROLL
		for (int l = 0; l < lanes; l++)
		{
			abcd[l] += abcd_now[l];
			e[l] += e_now[l];
		}
	}
	AM_UNROLL
	for (int l = 0; l < lanes; l++)
	{
		AM_UNROLL
		for (int word = 0; word < 4; word++)
			state[word * lanes + l] = abcd[l][word];
		state[4 * lanes + l] = e[l];
	}
}

#include "sha1_streams_template.h"

const am_sha1_path am_sha1_armv8 = {"armv8", AM_CPU_SHA1, compress, {&streams_1, &streams_2, &streams_4}};

#endif
