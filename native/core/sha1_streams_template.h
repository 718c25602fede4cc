/*
 * Kernels of one, two and four interleaved streams, for a CPU's SHA-1
 * instructions. The including file defines TARGET and:
 *
 *	expand_block(schedule, block)					for one stream
 *	run_streams(lanes, state, schedules, count)		with each lane's schedule in one piece
 *
 * and gets streams_1, streams_2, streams_4 and compress.
 */
#include "wipe.h"

#define DEFINE_KERNEL(lanes) \
	static TARGET void \
	expand_##lanes(uint32_t *schedule, const uint8_t *blocks) \
	{ \
		for (int lane = 0; lane < (lanes); lane++) \
			expand_block(schedule + lane * AM_SHA1_ROUNDS, blocks + lane * AM_SHA1_BLOCK); \
	} \
	static TARGET void \
	run_##lanes(uint32_t *state, const uint32_t *schedules, size_t count) \
	{ \
		run_streams(lanes, state, schedules, count); \
	} \
	static const am_sha1_kernel streams_##lanes = {lanes, expand_##lanes, run_##lanes}

DEFINE_KERNEL(1);
DEFINE_KERNEL(2);
DEFINE_KERNEL(4);

static TARGET void
compress(uint32_t *state, const uint8_t *blocks, size_t count)
{
	_Alignas(64) uint32_t schedule[AM_SHA1_ROUNDS];

	if (count == 0)
		return;
	for (; count > 0; count--, blocks += AM_SHA1_BLOCK)
	{
		expand_block(schedule, blocks);
		run_streams(1, state, schedule, 1);
	}
	am_wipe(schedule, sizeof(schedule));
}
