/* Lookup tags: HMAC-SHA-256 of a normalised plaintext, cut to 16 bytes. */
#ifndef AM_LOOKUP_H
#define AM_LOOKUP_H

#include "aegis.h"

#define AM_LOOKUP_TAG_LEN 16

/*
 * A lookup key is this many random bytes, and then its normaliser's name: "exact", "number",
 * "caseless" or "caseless-2".
 */
#define AM_LOOKUP_SECRET_LEN 32

extern bool am_lookup_key_is_valid(am_bytes lookup_key);

/* The key must be valid. Only "exact" takes the same time whatever the plaintext's characters. */
extern void am_lookup_tag(uint8_t tag[AM_LOOKUP_TAG_LEN], am_bytes lookup_key, am_bytes plain);

#endif
