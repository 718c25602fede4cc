/* OpenPGP's packet framing (RFC 4880, section 4.2), no more lenient than pgcrypto's. */
#ifndef AM_PACKET_H
#define AM_PACKET_H

#include "aegis.h"

typedef enum
{
	AM_CHUNK_LAST,
	AM_CHUNK_PARTIAL,			/* another length and chunk follow */
	AM_CHUNK_TO_END,			/* the old format's "whatever is left" */
} am_chunk_kind;

typedef struct
{
	unsigned	tag;
	am_chunk_kind kind;
	am_bytes	chunk;			/* the first piece of the body */
	am_bytes	rest;			/* the input after that */
} am_packet;

/* Reads the header at the start of input. False if it is malformed or its chunk is cut short. */
extern bool am_packet_read(am_packet *packet, am_bytes input);

/*
 * Joins the body's chunks at out, which may overlap the input if it starts no
 * later. False unless the packet ends exactly where the input does.
 */
extern bool am_packet_join(am_packet packet, uint8_t *out, size_t *len);

#endif
