/* One implementation of everything that is built on the AES round. */
#ifndef AM_AES_H
#define AM_AES_H

#include "aegis.h"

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
} am_aes_path;

extern const am_aes_path am_aes_ni_avx512;
extern const am_aes_path am_aes_ni_avx2;
extern const am_aes_path am_aes_ni;
extern const am_aes_path am_aes_armv8;
extern const am_aes_path am_aes_bitsliced;

extern const am_aes_path *am_aes_current(void);

#endif
