/* Writes OpenPGP messages around any content, so that checks get past the integrity hash. */
#ifndef WRITER_H
#define WRITER_H

#include "aegis.h"

typedef struct
{
	uint8_t		cipher;			/* 7, 8 or 9 */
	uint8_t		session_cipher; /* the same, or 0 for no session key */
	uint8_t		s2k_mode;		/* 0, 1 or 3 */
	uint8_t		coded_count;
	uint8_t		salt;			/* the first of eight rising bytes */
	bool		chunked;
} message_options;

/* The caller frees the result. */
extern uint8_t *write_message(message_options options, am_bytes passphrase, am_bytes content, size_t *len);

#endif
