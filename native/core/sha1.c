#include "sha1.h"

#include "util.h"
#include "wipe.h"

const uint32_t am_sha1_initial[AM_SHA1_WORDS] = {0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476, 0xc3d2e1f0};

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
