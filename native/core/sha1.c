#include "sha1.h"

#include <stdatomic.h>

#include "cpu.h"
#include "util.h"
#include "wipe.h"

const uint32_t am_sha1_initial[AM_SHA1_WORDS] = {0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476, 0xc3d2e1f0};

/* Best first. The last one runs anywhere. */
static const am_sha1_path *const paths[] = {
#if defined(AM_X86)
	&am_sha1_ni, &am_sha1_avx512, &am_sha1_avx2,
#elif defined(AM_ARM)
	&am_sha1_armv8,
#endif
	&am_sha1_portable,
};

static _Atomic unsigned features;
static const am_sha1_path *_Atomic one_stream = &am_sha1_portable;
static const am_sha1_path *_Atomic forced;

void
am_sha1_init(unsigned cpu_features)
{
	size_t		index = 0;

	features = cpu_features;
	while (am_sha1_available(index)->compress == NULL)
		index++;
	one_stream = am_sha1_available(index);
}

const am_sha1_path *
am_sha1_available(size_t index)
{
	for (size_t i = 0; i < AM_LENGTH(paths); i++)
		if ((paths[i]->needs & ~features) == 0 && index-- == 0)
			return paths[i];
	return NULL;
}

void
am_sha1_force(const am_sha1_path *path)
{
	forced = path;
}

const am_sha1_path *
am_sha1_forced(void)
{
	return forced;
}

const am_sha1_path *
am_sha1_for_few(void)
{
	const am_sha1_path *path = forced;

	return path != NULL ? path : one_stream;
}

am_sha1_compress
am_sha1_compressor(void)
{
	const am_sha1_compress compress = am_sha1_for_few()->compress;

	return compress != NULL ? compress : one_stream->compress;
}

void
am_sha1_finish(uint8_t *digest, uint32_t *state, am_bytes rest, uint64_t total_len)
{
	const am_sha1_compress compress = am_sha1_compressor();
	const size_t partial = rest.len % AM_SHA1_BLOCK;
	const size_t padded = partial + 9 <= AM_SHA1_BLOCK ? AM_SHA1_BLOCK : 2 * AM_SHA1_BLOCK;
	uint8_t		last[2 * AM_SHA1_BLOCK] = {0};

	compress(state, rest.data, rest.len / AM_SHA1_BLOCK);
	memcpy(last, rest.data + rest.len - partial, partial);
	last[partial] = 0x80;
	am_store_be32(last + padded - 8, (uint32_t) (total_len >> 29));
	am_store_be32(last + padded - 4, (uint32_t) (total_len << 3));
	compress(state, last, padded / AM_SHA1_BLOCK);

	for (int i = 0; i < AM_SHA1_WORDS; i++)
		am_store_be32(digest + 4 * i, state[i]);
	am_wipe(last, sizeof(last));
	am_wipe(state, sizeof(am_sha1_initial));
}

void
am_sha1(uint8_t *digest, am_bytes message)
{
	uint32_t	state[AM_SHA1_WORDS];

	memcpy(state, am_sha1_initial, sizeof(state));
	am_sha1_finish(digest, state, message, message.len);
}
