/*
 * A SHA-1 kernel with one stream in each lane of a vector, at any width.
 * The including file defines these, and may include this file again:
 *
 *	TARGET		the attribute that allows its instructions
 *	VECTOR		a vector of uint32_t, or uint32_t itself
 *	REGISTER	the asm constraint for one
 *	VECTORS		how many to interleave, since each round waits for the last
 *	KERNEL		the name of the am_sha1_kernel to define
 */
#include "sha1.h"
#include "util.h"

#define WIDTH (sizeof(VECTOR) / 4)
#define LANES (WIDTH * VECTORS)
#define ROTATE(x, bits) ((x) << (bits) | (x) >> (32 - (bits)))

_Static_assert(LANES <= AM_SHA1_MAX_LANES, "too many lanes");

static TARGET void
AM_PASTE(KERNEL, _expand) (uint32_t *schedule, const uint8_t *blocks)
{
	VECTOR	   *words = (VECTOR *) schedule;

	for (size_t lane = 0; lane < LANES; lane++)
	{
		AM_UNROLL
		for (int t = 0; t < 16; t++)
			schedule[t * LANES + lane] = am_load_be32(blocks + lane * AM_SHA1_BLOCK + 4 * t);
	}
	for (int v = 0; v < VECTORS; v++)
	{
		VECTOR		w[16];

		AM_UNROLL
		for (int t = 0; t < AM_SHA1_ROUNDS; t++)
		{
			if (t < 16)
				w[t] = words[t * VECTORS + v];
			else
			{
				const VECTOR sum = w[(t - 3) % 16] ^ w[(t - 8) % 16] ^ w[(t - 14) % 16] ^ w[t % 16];

				w[t % 16] = ROTATE(sum, 1);
			}
			words[t * VECTORS + v] = w[t % 16] + AM_SHA1_CONSTANT(t);
		}
	}
}

static TARGET void
AM_PASTE(KERNEL, _run) (uint32_t *state, const uint32_t *schedules, size_t count)
{
	const VECTOR *words = (const VECTOR *) schedules;
	VECTOR	   *saved = (VECTOR *) state;
	VECTOR		h[AM_SHA1_WORDS * VECTORS];

	AM_UNROLL
	for (int i = 0; i < AM_SHA1_WORDS * VECTORS; i++)
		h[i] = saved[i];

	for (; count > 0; count--, words += AM_SHA1_ROUNDS * VECTORS)
	{
		AM_UNROLL
		for (int t = 0; t < AM_SHA1_ROUNDS; t++)
		{
			AM_UNROLL
			for (int v = 0; v < VECTORS; v++)
			{
/* The five words take each role in turn, so that none has to move. */
#define ROLE(index) h[((index) + AM_SHA1_ROUNDS - t) % AM_SHA1_WORDS * VECTORS + v]
				const VECTOR a = ROLE(0), b = ROLE(1), c = ROLE(2), d = ROLE(3);
				VECTOR		e = ROLE(4) + words[t * VECTORS + v];

				e += t < 20 ? d ^ (b & (c ^ d)) : t >= 40 && t < 60 ? (b & (c | d)) | (c & d) : b ^ (c ^ d);
				/* `a` is ready last: keep the optimiser from adding it any sooner. */
				__asm__("" : "+" REGISTER(e));
				ROLE(4) = e + ROTATE(a, 5);
				ROLE(1) = ROTATE(b, 30);
#undef ROLE
			}
		}
		AM_UNROLL
		for (int i = 0; i < AM_SHA1_WORDS * VECTORS; i++)
			saved[i] = h[i] += saved[i];
	}
}

static const am_sha1_kernel KERNEL = {LANES, AM_PASTE(KERNEL, _expand), AM_PASTE(KERNEL, _run)};

#undef WIDTH
#undef LANES
#undef ROTATE
#undef VECTORS
#undef KERNEL
