/* SHA-256, on x86's SHA instructions where the CPU has them. */
#ifndef AM_SHA256_H
#define AM_SHA256_H

#include "aegis.h"

#define AM_SHA256_LEN 32
#define AM_SHA256_BLOCK 64

typedef struct
{
	uint32_t	words[8];
	uint8_t		block[AM_SHA256_BLOCK];
	uint64_t	len;
} am_sha256_state;

/* Picks the code for these CPU features. am_init calls it. */
extern void am_sha256_choose(unsigned features);

extern void am_sha256_begin(am_sha256_state *state);
extern void am_sha256_add(am_sha256_state *state, am_bytes bytes);

/* Wipes the state. */
extern void am_sha256_end(am_sha256_state *state, uint8_t digest[AM_SHA256_LEN]);

extern void am_sha256(uint8_t digest[AM_SHA256_LEN], am_bytes message);

#endif
