/* SHA-1 in plain C. */
#include "sha1.h"
#include "wipe.h"

#define TARGET
#define VECTOR uint32_t
#define REGISTER "r"

#define VECTORS 1
#define KERNEL single
#include "sha1_lanes_template.h"

static void
compress(uint32_t *state, const uint8_t *blocks, size_t count)
{
	uint32_t	schedule[AM_SHA1_ROUNDS];

	for (; count > 0; count--, blocks += AM_SHA1_BLOCK)
	{
		single.expand(schedule, blocks);
		single.run(state, schedule, 1);
	}
	am_wipe(schedule, sizeof(schedule));
}

const am_sha1_path am_sha1_portable = {"portable", 0, compress, {&single}};
