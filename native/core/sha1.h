/* SHA-1, for OpenPGP's key derivation and integrity check. */
#ifndef AM_SHA1_H
#define AM_SHA1_H

#include "aegis.h"

#define AM_SHA1_BLOCK 64
#define AM_SHA1_DIGEST 20
#define AM_SHA1_WORDS 5
#define AM_SHA1_ROUNDS 80
#define AM_SHA1_MAX_LANES 64
#define AM_SHA1_CONSTANT(round) \
	((round) < 20 ? 0x5a827999u : (round) < 40 ? 0x6ed9eba1u : (round) < 60 ? 0x8f1bbcdcu : 0xca62c1d6u)

/*
 * Hashes several streams side by side. Expanding a block into its message
 * schedule is a step apart, so that a block which recurs is expanded once.
 *
 * A schedule is AM_SHA1_ROUNDS * lanes words, aligned to 64 bytes, in the
 * kernel's own order. Word w of lane l's state is state[w * lanes + l].
 */
typedef struct
{
	size_t		lanes;
	void		(*expand) (uint32_t *schedule, const uint8_t *block_of_each_lane);
	void		(*run) (uint32_t *state, const uint32_t *schedules, size_t count);
} am_sha1_kernel;

typedef void (*am_sha1_compress) (uint32_t *state, const uint8_t *blocks, size_t count);

typedef struct
{
	const char *name;
	unsigned	needs;			/* AM_CPU_* */
	am_sha1_compress compress;	/* NULL if the path is no use for one stream */
	const am_sha1_kernel *kernels[4];	/* narrowest first, then NULL */
} am_sha1_path;

extern const am_sha1_path am_sha1_ni;
extern const am_sha1_path am_sha1_avx512;
extern const am_sha1_path am_sha1_avx2;
extern const am_sha1_path am_sha1_armv8;
extern const am_sha1_path am_sha1_portable;

/* The path for one or two streams. It never measures. */
extern const am_sha1_path *am_sha1_for_few(void);

/* The path for more. The first call measures them all. */
extern const am_sha1_path *am_sha1_for_many(void);

/* Hashes one stream, on the forced path if that can. */
extern am_sha1_compress am_sha1_compressor(void);

extern const uint32_t am_sha1_initial[AM_SHA1_WORDS];

/* Ends a message of total_len bytes, of which all but `rest` are already in state. */
extern void am_sha1_finish(uint8_t *digest, uint32_t *state, am_bytes rest, uint64_t total_len);

extern void am_sha1(uint8_t *digest, am_bytes message);

#endif
