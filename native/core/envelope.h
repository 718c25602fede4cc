/* format (1) | key id (4, big-endian) | lookup tag (16, in some formats) | nonce | ciphertext | tag */
#ifndef AM_ENVELOPE_H
#define AM_ENVELOPE_H

#include "aegis.h"
#include "lookup.h"

#define AM_HEADER_LEN 5
#define AM_FORMAT_KEPT 0x00
#define AM_FORMAT_128L 0x01
#define AM_FORMAT_128L_COMPACT 0x02
#define AM_FORMAT_256 0x03
#define AM_WITH_LOOKUP 0x10		/* added to one of those three */

typedef struct
{
	uint8_t		id;
	size_t		key_len;		/* the nonce is as long */
	size_t		tag_len;
	bool		has_lookup;
	size_t		header_len;		/* the bytes before the nonce, which are associated data */
	size_t		overhead;
} am_format;

typedef struct
{
	const am_format *format;
	uint32_t	key_id;
	const uint8_t *start;
	const uint8_t *nonce;
	size_t		plain_len;
} am_envelope;

typedef enum
{
	AM_ENVELOPE_OK,
	AM_ENVELOPE_KEPT,			/* format 0x00 */
	AM_ENVELOPE_UNKNOWN_FORMAT,
	AM_ENVELOPE_TOO_SHORT,
} am_envelope_status;

/* NULL unless id is a cipher's format. */
extern const am_format *am_format_by_id(unsigned id);

extern am_envelope_status am_envelope_parse(am_envelope *envelope, am_bytes sealed);

/* out takes plain.len + format->overhead bytes. The caller puts any lookup tag at out + AM_HEADER_LEN first. */
extern void am_envelope_seal(uint8_t *out, const am_format *format, uint32_t key_id, const uint8_t *key,
							 const uint8_t *nonce, am_bytes plain, am_bytes aad);

/* out takes envelope->plain_len bytes, and is wiped on a bad tag. */
extern bool am_envelope_open(uint8_t *out, const am_envelope *envelope, const uint8_t *key, am_bytes aad);

/* Whether the envelope carries this plaintext's lookup tag, or its format has none. */
extern bool am_envelope_has_right_lookup(const am_envelope *envelope, am_bytes lookup_key, am_bytes plain);

#endif
