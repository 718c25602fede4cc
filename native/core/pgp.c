/*
 * A message is a key packet, then an encrypted packet, and nothing else:
 *
 *	key packet:		4 | cipher | string-to-key | [encrypted: cipher | session key]
 *	encrypted:		1 | AES-CFB(16 random bytes | their last 2 | content | d3 14 | SHA-1 of all that)
 *	content:		one literal packet, or one compressed packet
 */
#include "pgp.h"

#include <stdlib.h>

#include "aes.h"
#include "packet.h"
#include "s2k.h"
#include "util.h"
#include "wipe.h"

#define TAG_KEY 3
#define TAG_COMPRESSED 8
#define TAG_LITERAL 11
#define TAG_ENCRYPTED 18

#define KEY_VERSION 4
#define ENCRYPTED_VERSION 1
#define DIGEST_SHA1 2
#define S2K_SIMPLE 0
#define S2K_SALTED 1
#define S2K_ITERATED 3

#define MAX_KEY_LEN 32
#define PREFIX_LEN 18
#define MDC_LEN (2 + AM_SHA1_DIGEST)
#define LITERAL_FIXED_LEN 6		/* type, length of the name, date */

typedef struct
{
	am_bytes	session_key;	/* still encrypted; empty if the derived key is used itself */
	am_packet	encrypted;
} layout;

/* 0 unless the cipher is AES. */
static size_t
cipher_key_len(uint8_t cipher)
{
	return cipher == 7 ? 16 : cipher == 8 ? 24 : cipher == 9 ? 32 : 0;
}

static bool
read_key_packet(am_bytes body, am_s2k *s2k, am_bytes *session_key)
{
	size_t		used = 4;
	uint8_t		mode;

	if (body.len < used || body.data[0] != KEY_VERSION || body.data[3] != DIGEST_SHA1)
		return false;
	mode = body.data[2];
	if (mode != S2K_SIMPLE && mode != S2K_SALTED && mode != S2K_ITERATED)
		return false;
	s2k->salt_len = mode == S2K_SIMPLE ? 0 : AM_S2K_SALT;
	used += s2k->salt_len + (mode == S2K_ITERATED);
	if (body.len < used)
		return false;

	memcpy(s2k->salt, body.data + 4, s2k->salt_len);
	if (mode == S2K_ITERATED)
	{
		const uint32_t coded = body.data[used - 1];

		s2k->count = (16 + (coded & 15)) << ((coded >> 4) + 6);
	}
	s2k->key_len = cipher_key_len(body.data[1]);
	*session_key = (am_bytes) {body.data + used, body.len - used};
	return s2k->key_len != 0 && session_key->len <= 1 + MAX_KEY_LEN;
}

/* Leaves s2k->key_len 0 if the message is not of a kind that we open. */
static void
read_layout(am_bytes message, am_s2k *s2k, layout *parts)
{
	am_packet	key;

	*s2k = (am_s2k) {0};
	if (!(am_packet_read(&key, message) && key.tag == TAG_KEY && key.kind == AM_CHUNK_LAST &&
		  read_key_packet(key.chunk, s2k, &parts->session_key) &&
		  am_packet_read(&parts->encrypted, key.rest) && parts->encrypted.tag == TAG_ENCRYPTED))
		s2k->key_len = 0;
}

/* Puts the session key in the derived key's place. */
static bool
unwrap_session_key(am_s2k *s2k, am_bytes wrapped)
{
	uint8_t		plain[1 + MAX_KEY_LEN];

	memcpy(plain, wrapped.data, wrapped.len);
	am_aes_current()->cfb_decrypt((am_bytes) {s2k->key, s2k->key_len}, plain, wrapped.len);
	s2k->key_len = cipher_key_len(plain[0]);
	memcpy(s2k->key, plain + 1, wrapped.len - 1);
	am_wipe(plain, sizeof(plain));
	return s2k->key_len != 0 && s2k->key_len == wrapped.len - 1;
}

/* Always computes the whole hash: returning early on a bad prefix would be a timing oracle. */
static bool
is_intact(const uint8_t *plain, size_t len)
{
	uint8_t		expected[2 + MDC_LEN] = {plain[14], plain[15], 0xd3, 0x14};
	uint8_t		found[2 + MDC_LEN] = {plain[16], plain[17]};

	am_sha1(expected + 4, (am_bytes) {plain, len - AM_SHA1_DIGEST});
	memcpy(found + 2, plain + len - MDC_LEN, MDC_LEN);
	return am_equal(expected, found, sizeof(expected));
}

/* Moves the data of the one packet that fills `content` to out, which starts no later. */
static am_pgp_kind
read_content(am_bytes content, bool may_be_compressed, uint8_t *out, size_t *out_len)
{
	am_packet	packet;
	size_t		len;
	size_t		header_len;
	uint8_t		kind;

	if (!am_packet_read(&packet, content) || !am_packet_join(packet, out, &len) || len < 2)
		return AM_PGP_UNOPENED;
	kind = out[0];
	if (packet.tag == TAG_LITERAL && (kind == AM_PGP_BINARY || kind == AM_PGP_TEXT || kind == AM_PGP_UTF8))
		header_len = LITERAL_FIXED_LEN + out[1];
	else if (packet.tag == TAG_COMPRESSED && may_be_compressed && (kind == AM_PGP_ZIP || kind == AM_PGP_ZLIB))
		header_len = 1;
	else
		return AM_PGP_UNOPENED;
	if (len < header_len)
		return AM_PGP_UNOPENED;

	*out_len = len - header_len;
	memmove(out, out + header_len, *out_len);
	return (am_pgp_kind) kind;
}

static void
open_item(am_pgp_item *item, am_s2k *s2k, const layout *parts)
{
	uint8_t    *plain;
	size_t		len;

	if (s2k->key_len == 0 || (parts->session_key.len > 0 && !unwrap_session_key(s2k, parts->session_key)))
		return;
	if (!am_packet_join(parts->encrypted, item->out, &len) ||
		len < 1 + PREFIX_LEN + MDC_LEN || item->out[0] != ENCRYPTED_VERSION)
		return;

	plain = item->out + 1;
	am_aes_current()->cfb_decrypt((am_bytes) {s2k->key, s2k->key_len}, plain, len - 1);
	if (is_intact(plain, len - 1))
	{
		const am_bytes content = {plain + PREFIX_LEN, len - 1 - PREFIX_LEN - MDC_LEN};

		item->kind = read_content(content, true, item->out, &item->out_len);
	}
	am_wipe(item->out + item->out_len, len - item->out_len);
}

/* keys and layouts have room for count each. */
static void
process_with(am_s2k *keys, layout *layouts, am_pgp_item *items, size_t count, am_bytes passphrase, bool keys_only)
{
	for (size_t i = 0; i < count; i++)
	{
		const am_bytes own = items[i].passphrase.len > 0 ? items[i].passphrase : passphrase;

		/* pgcrypto refuses an empty passphrase, and so it is left with no message to open. */
		read_layout((am_bytes) {items[i].message.data, own.len > 0 ? items[i].message.len : 0}, &keys[i], &layouts[i]);
		keys[i].passphrase = own;
	}
	am_s2k_derive(keys, count);
	for (size_t i = 0; i < count && !keys_only; i++)
		open_item(&items[i], &keys[i], &layouts[i]);
	am_wipe(keys, count * sizeof(*keys));
}

static void
process(am_pgp_item *items, size_t count, am_bytes passphrase, bool keys_only)
{
	am_s2k	   *keys;
	layout	   *layouts;
	am_s2k		one_key;
	layout		one_layout;

	for (size_t i = 0; i < count; i++)
	{
		items[i].kind = AM_PGP_UNOPENED;
		items[i].out_len = 0;
	}

	/* If memory is short, open the messages one at a time. */
	keys = count > 1 ? calloc(count, sizeof(*keys)) : NULL;
	layouts = count > 1 ? calloc(count, sizeof(*layouts)) : NULL;
	if (keys != NULL && layouts != NULL)
		process_with(keys, layouts, items, count, passphrase, keys_only);
	else
		for (size_t i = 0; i < count; i++)
			process_with(&one_key, &one_layout, &items[i], 1, passphrase, keys_only);
	free(keys);
	free(layouts);
}

void
am_pgp_open(am_pgp_item *items, size_t count, am_bytes passphrase)
{
	process(items, count, passphrase, false);
}

void
am_pgp_derive_only(am_pgp_item *items, size_t count, am_bytes passphrase)
{
	process(items, count, passphrase, true);
}

am_pgp_kind
am_pgp_literal(uint8_t *packet, size_t len, size_t *data_len)
{
	*data_len = 0;
	return read_content((am_bytes) {packet, len}, false, packet, data_len);
}
