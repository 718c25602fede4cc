/* How a column holds pgcrypto's bytes: as they are, or as text. */
#ifndef AM_STORED_H
#define AM_STORED_H

#include "aegis.h"

typedef enum
{
	AM_STORED_BYTEA,
	AM_STORED_TEXT,				/* a bytea that was cast to text */
	AM_STORED_HEX,
	AM_STORED_BASE64,
	AM_STORED_ARMOR,
	AM_STORAGES
} am_storage;

/*
 * out takes stored.len bytes. It accepts what the server's encoders write, and
 * little more. For those values the server's decoders give the same bytes.
 */
extern bool am_stored_decode(am_storage storage, uint8_t *out, size_t *out_len, am_bytes stored);

/* The most that am_stored_encode writes for a message of this length. */
extern size_t am_stored_bound(am_storage storage, size_t len);

/* Writes what the server's encoder would, and gives its length. */
extern size_t am_stored_encode(am_storage storage, uint8_t *out, am_bytes message);

#endif
