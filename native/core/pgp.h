/*
 * Opens the symmetric OpenPGP messages that pgcrypto writes.
 *
 * It accepts only what pgcrypto would open to the same bytes. Anything else,
 * a wrong passphrase included, is AM_PGP_UNOPENED: the caller asks pgcrypto.
 */
#ifndef AM_PGP_H
#define AM_PGP_H

#include "aegis.h"

/* The letters are OpenPGP's own literal types; the numbers, its compression algorithms. */
typedef enum
{
	AM_PGP_UNOPENED = 0,
	AM_PGP_ZIP = 1,				/* out holds a raw deflate stream: inflate it, then am_pgp_literal */
	AM_PGP_ZLIB = 2,			/* the same, in zlib's wrapping */
	AM_PGP_BINARY = 'b',
	AM_PGP_TEXT = 't',
	AM_PGP_UTF8 = 'u',
} am_pgp_kind;

typedef struct
{
	am_bytes	message;
	uint8_t    *out;			/* the caller's, message.len bytes; holds no plaintext if unopened */
	size_t		out_len;
	am_pgp_kind kind;
	am_bytes	passphrase;		/* if not empty, it is used instead of the batch's */
} am_pgp_item;

/* Thread-safe. A batch of one is as fast as one stream can be, and needs no calibration. */
extern void am_pgp_open(am_pgp_item *items, size_t count, am_bytes passphrase);

/* For benchmarks: derives the keys as am_pgp_open would, and opens nothing. */
extern void am_pgp_derive_only(am_pgp_item *items, size_t count, am_bytes passphrase);

/* Reads the one literal packet that fills `packet`, in place: its data moves to the front. */
extern am_pgp_kind am_pgp_literal(uint8_t *packet, size_t len, size_t *data_len);

#endif
