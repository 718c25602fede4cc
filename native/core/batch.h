/*
 * Converts or compares a batch of rows, from the bytes that a column stores.
 *
 * It finishes only the rows that are plainly in order. The caller takes the
 * others the general way, which also finds out what is wrong with them.
 */
#ifndef AM_BATCH_H
#define AM_BATCH_H

#include "envelope.h"
#include "raw.h"
#include "sha256.h"
#include "stored.h"

/* Which plaintexts are sealed as they are. No text may hold a zero byte. */
typedef enum
{
	AM_ANY_BYTES,
	AM_ASCII_TEXT,
	AM_UTF8_TEXT,
	AM_TEXT_RULES
} am_text_rule;

typedef struct
{
	am_storage	storage;
	am_text_rule text;
	const am_raw *raw;			/* NULL for OpenPGP messages */
	const am_bytes *passphrases;	/* for those, in the order to try */
	size_t		passphrase_count;
	bool		one_per_row;	/* instead, each row has its own; an empty one opens nothing */
} am_legacy_form;

typedef struct
{
	const am_format *format;
	uint32_t	id;
	const uint8_t *secret;
	am_bytes	lookup_key;		/* valid if the format has a lookup */
} am_data_key;

typedef struct
{
	am_bytes	stored;			/* the legacy value; empty for a row to skip */
	am_bytes	copy;			/* the sealed value to compare it with */
	uint8_t    *room;			/* the caller's, AM_ROW_ROOM(stored.len) bytes; to be wiped */

	bool		done;			/* the rest is set if so */
	am_bytes	plain;
	am_bytes	sealed;			/* by am_batch_seal, like the digest of `stored` */
	uint8_t		digest[AM_SHA256_LEN];
} am_row;

/* The plaintext comes first. The second part holds the message, and then what follows from it. */
#define AM_ROW_ROOM(len) (2 * (len) + AM_HEADER_LEN + AM_LOOKUP_TAG_LEN + 32 + 32)

/* False if memory is short. */
extern bool am_batch_open(am_row *rows, size_t count, const am_legacy_form *form);

/* These two take opened rows. Each row has a fresh nonce, as long as the key. */
extern void am_batch_seal(am_row *rows, size_t count, const am_data_key *key, const uint8_t *nonces);

/* A row stays done only if one of these keys opens its copy to the same plaintext. */
extern void am_batch_compare(am_row *rows, size_t count, const am_data_key *keys, size_t key_count);

#endif
