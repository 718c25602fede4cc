/* AEGIS-128L and AEGIS-256 (RFC 10032), with 16 or 32-byte tags. */
#ifndef AM_AEGIS_H
#define AM_AEGIS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct
{
	const uint8_t *data;
	size_t		len;
} am_bytes;

typedef struct
{
	size_t		key_len;		/* 16: AEGIS-128L; 32: AEGIS-256 */
	size_t		tag_len;		/* 16 or 32 */
	const uint8_t *key;
	const uint8_t *nonce;		/* as long as the key */
	am_bytes	ad[2];			/* the associated data is ad[0], then ad[1] */
} am_aegis_params;

/* Writes len bytes of ciphertext, then the tag. */
extern void am_aegis_encrypt(const am_aegis_params *params, uint8_t *out, const uint8_t *plain, size_t len);

/* sealed is len bytes of ciphertext, then the tag. On a bad tag, out is wiped. */
extern bool am_aegis_decrypt(const am_aegis_params *params, uint8_t *out, const uint8_t *sealed, size_t len);

#endif
