/* OpenPGP's string-to-key with SHA-1 (RFC 4880, section 3.7), many keys at a time. */
#ifndef AM_S2K_H
#define AM_S2K_H

#include "sha1.h"

#define AM_S2K_SALT 8

typedef struct
{
	am_bytes	passphrase;		/* not empty */
	uint8_t		salt[AM_S2K_SALT];
	size_t		salt_len;		/* 0 or AM_S2K_SALT */
	uint32_t	count;			/* bytes to hash; 0 unless iterated, which needs a salt */
	size_t		key_len;		/* at most 32; 0 derives nothing */
	uint8_t		key[2 * AM_SHA1_DIGEST];
} am_s2k;

/* Fills in each key. Keys share vector lanes if their passphrases are equally long. */
extern void am_s2k_derive(am_s2k *keys, size_t count);

/* The path for more than two hashes: the forced one, or else the fastest. The first call times them all. */
extern const am_sha1_path *am_s2k_batch_path(void);

#endif
