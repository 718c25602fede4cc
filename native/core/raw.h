/* What pgcrypto's encrypt, encrypt_iv, decrypt and decrypt_iv do with AES in CBC or ECB mode. */
#ifndef AM_RAW_H
#define AM_RAW_H

#include "aes.h"

typedef struct
{
	am_aes_key	key;
	uint8_t		iv[AM_AES_BLOCK];
	bool		chained;		/* CBC, or else ECB */
	bool		padded;			/* pad:pkcs, or else pad:none */
} am_raw;

/* As pgcrypto does, this cuts a key or an IV that is too long, and fills a short one with zeros. */
extern void am_raw_init(am_raw *raw, am_bytes key, am_bytes iv, bool chained, bool padded);

/*
 * out takes message.len bytes. False, with out wiped, if the message is empty
 * or its length or padding is wrong: pgcrypto's versions differ on those.
 */
extern bool am_raw_decrypt(const am_raw *raw, uint8_t *out, size_t *out_len, am_bytes message);

/* out takes plain.len + AM_AES_BLOCK bytes. Gives the length, or 0 unless there are whole blocks to write. */
extern size_t am_raw_encrypt(const am_raw *raw, uint8_t *out, am_bytes plain);

#endif
