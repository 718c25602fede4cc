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
 * schedule is a separate step, so that a block which recurs is expanded once.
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
	am_sha1_compress compress;	/* NULL if the path only pays with many streams */
	const am_sha1_kernel *kernels[4];	/* narrowest first, then NULL */
} am_sha1_path;

extern const am_sha1_path am_sha1_ni;
extern const am_sha1_path am_sha1_avx512;
extern const am_sha1_path am_sha1_avx2;
extern const am_sha1_path am_sha1_armv8;
extern const am_sha1_path am_sha1_portable;

extern void am_sha1_init(unsigned cpu_features);

/* The index-th path that this CPU can run, or NULL after the last. */
extern const am_sha1_path *am_sha1_available(size_t index);

/* A forced path overrides the automatic choices. NULL means that none is forced. */
extern void am_sha1_force(const am_sha1_path *path);
extern const am_sha1_path *am_sha1_forced(void);

/* The path for one or two streams. */
extern const am_sha1_path *am_sha1_for_few(void);

/* The function that hashes one stream: the forced path's, if that path has one. */
extern am_sha1_compress am_sha1_compressor(void);

extern const uint32_t am_sha1_initial[AM_SHA1_WORDS];

/* Ends a message of total_len bytes, of which all but `rest` are already in state. */
extern void am_sha1_finish(uint8_t *digest, uint32_t *state, am_bytes rest, uint64_t total_len);

extern void am_sha1(uint8_t *digest, am_bytes message);

#endif
