/* Writes symmetric OpenPGP messages as pgcrypto does, with their keys derived side by side. */
#ifndef AM_PGP_WRITE_H
#define AM_PGP_WRITE_H

#include "aegis.h"

/* For each message: its salt, its count, its prefix and its session key. */
#define AM_PGP_RANDOM_LEN (8 + 1 + 16 + 32)

typedef struct
{
	size_t		key_len;		/* of the derived key: 16, 24 or 32 */
	size_t		session_key_len;	/* the same, or 0 to use the derived key itself */
	int			s2k_mode;		/* 0, 1 or 3 */
	int			coded_count;	/* OpenPGP's one byte, or -1 to draw it as pgcrypto does */
} am_pgp_options;

typedef struct
{
	am_bytes	content;		/* a whole literal or compressed packet */
	uint8_t    *out;			/* the caller's, am_pgp_write_bound(content.len) bytes */
	size_t		out_len;
	am_bytes	passphrase;		/* if not empty, it is used instead of the batch's */
} am_pgp_draft;

extern bool am_pgp_options_valid(const am_pgp_options *options);

extern size_t am_pgp_write_bound(size_t content_len);

/* random is count * AM_PGP_RANDOM_LEN fresh bytes. The passphrase is not empty. False if memory is short. */
extern bool am_pgp_write(am_pgp_draft *drafts, size_t count, const am_pgp_options *options, am_bytes passphrase,
						 const uint8_t *random);

#endif
