/* One implementation of everything that is built on the AES round. */
#ifndef AM_AES_H
#define AM_AES_H

#include "aegis.h"

#define AM_AES_BLOCK 16
#define AM_AES_MAX_ROUNDS 14

typedef struct
{
	size_t		rounds;
	uint8_t		round_keys[AM_AES_BLOCK * (AM_AES_MAX_ROUNDS + 1)];
} am_aes_key;

typedef struct
{
	const char *name;
	unsigned	needs;			/* AM_CPU_* */

	/* Both write len bytes to out, and the tag that they computed to tag. */
	void		(*aegis_encrypt) (const am_aegis_params *params, uint8_t *out, const uint8_t *in, size_t len,
								  uint8_t *tag);
	void		(*aegis_decrypt) (const am_aegis_params *params, uint8_t *out, const uint8_t *in, size_t len,
								  uint8_t *tag);

	/* AES-CFB with a zero IV, in place. The key has 16, 24 or 32 bytes. */
	void		(*cfb_decrypt) (am_bytes key, uint8_t *data, size_t len);

	/* The bare block cipher, in place. One expanded key serves both directions. */
	void		(*expand) (am_aes_key *expanded, am_bytes key);
	void		(*encrypt_block) (const am_aes_key *key, uint8_t *block);
	void		(*decrypt_blocks) (const am_aes_key *key, uint8_t *blocks, size_t count);
} am_aes_path;

/* The functions that the templates define, in the struct's order. */
#define AM_AES_FUNCTIONS aegis_encrypt, aegis_decrypt, cfb_decrypt, expand, encrypt_block, decrypt_blocks

extern const am_aes_path am_aes_ni_avx512;
extern const am_aes_path am_aes_ni_avx2;
extern const am_aes_path am_aes_ni;
extern const am_aes_path am_aes_armv8;
extern const am_aes_path am_aes_bitsliced;

extern const am_aes_path *am_aes_current(void);

#endif
