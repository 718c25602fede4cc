/* pgp.c describes the layout. */
#include "pgp_write.h"

#include <stdlib.h>

#include "aes.h"
#include "s2k.h"
#include "util.h"
#include "wipe.h"

#define NEW_TAG(tag) (0xc0 | (tag))
#define TAG_KEY 3
#define TAG_ENCRYPTED 18
#define KEY_VERSION 4
#define ENCRYPTED_VERSION 1
#define DIGEST_SHA1 2
#define S2K_ITERATED 3
#define CHUNK_BITS 14
#define CHUNK_LEN ((size_t) 1 << CHUNK_BITS)
#define PREFIX_LEN (AM_AES_BLOCK + 2)
#define BODY_OVERHEAD (1 + PREFIX_LEN + 2 + AM_SHA1_DIGEST)
#define LONGEST_HEADERS (15 + 1 + 32 + 6)	/* the key packet, a tag and the last length */

typedef struct
{
	uint8_t		salt[AM_S2K_SALT];
	uint8_t		count;
	uint8_t		prefix[AM_AES_BLOCK];
	uint8_t		session_key[32];
} randomness;

_Static_assert(sizeof(randomness) == AM_PGP_RANDOM_LEN, "the caller draws this many bytes");

static bool
is_key_len(size_t len)
{
	return len == 16 || len == 24 || len == 32;
}

bool
am_pgp_options_valid(const am_pgp_options *options)
{
	return is_key_len(options->key_len) && (options->session_key_len == 0 || is_key_len(options->session_key_len)) &&
		(options->s2k_mode == 0 || options->s2k_mode == 1 || options->s2k_mode == S2K_ITERATED) &&
		options->coded_count >= -1 && options->coded_count <= 255;
}

size_t
am_pgp_write_bound(size_t content_len)
{
	const size_t body_len = content_len + BODY_OVERHEAD;

	return LONGEST_HEADERS + body_len / CHUNK_LEN + body_len;
}

static uint8_t
cipher_id(size_t key_len)
{
	return (uint8_t) (5 + key_len / 8);
}

static uint8_t
coded_count(const am_pgp_options *options, const randomness *drawn)
{
	return (uint8_t) (options->coded_count < 0 ? 96 + (drawn->count & 31) : options->coded_count);
}

static void
cfb_encrypt(am_bytes key, uint8_t *data, size_t len)
{
	const am_aes_path *aes = am_aes_current();
	am_aes_key	expanded;
	uint8_t		stream[AM_AES_BLOCK] = {0};

	aes->expand(&expanded, key);
	for (size_t at = 0; at < len; at += AM_AES_BLOCK)
	{
		aes->encrypt_block(&expanded, stream);
		if (len - at >= AM_AES_BLOCK)
			for (size_t i = 0; i < AM_AES_BLOCK; i++)
				data[at + i] = stream[i] ^= data[at + i];
		else
			for (size_t i = 0; i < len - at; i++)
				data[at + i] ^= stream[i];
	}
	am_wipe(&expanded, sizeof(expanded));
	am_wipe(stream, sizeof(stream));
}

/* This and the next give the end of what they wrote. */
static uint8_t *
write_key_packet(uint8_t *out, const am_pgp_options *options, const am_s2k *s2k, const randomness *drawn)
{
	uint8_t    *end = out + 2;

	*end++ = KEY_VERSION;
	*end++ = cipher_id(options->key_len);
	*end++ = (uint8_t) options->s2k_mode;
	*end++ = DIGEST_SHA1;
	memcpy(end, s2k->salt, s2k->salt_len);
	end += s2k->salt_len;
	if (options->s2k_mode == S2K_ITERATED)
		*end++ = coded_count(options, drawn);
	if (options->session_key_len != 0)
	{
		end[0] = cipher_id(options->session_key_len);
		memcpy(end + 1, drawn->session_key, options->session_key_len);
		cfb_encrypt((am_bytes) {s2k->key, s2k->key_len}, end, 1 + options->session_key_len);
		end += 1 + options->session_key_len;
	}
	out[0] = NEW_TAG(TAG_KEY);
	out[1] = (uint8_t) (end - out - 2);
	return end;
}

/* The body lies further on in the same buffer. */
static uint8_t *
write_encrypted_packet(uint8_t *out, const uint8_t *body, size_t len)
{
	*out++ = NEW_TAG(TAG_ENCRYPTED);
	for (; len >= CHUNK_LEN; out += CHUNK_LEN, body += CHUNK_LEN, len -= CHUNK_LEN)
	{
		*out++ = 224 + CHUNK_BITS;
		memmove(out, body, CHUNK_LEN);
	}
	if (len < 192)
		*out++ = (uint8_t) len;
	else if (len < 8384)
	{
		*out++ = (uint8_t) (192 + ((len - 192) >> 8));
		*out++ = (uint8_t) (len - 192);
	}
	else
	{
		*out++ = 255;
		am_store_be32(out, (uint32_t) len);
		out += 4;
	}
	memmove(out, body, len);
	return out + len;
}

static void
write_message(am_pgp_draft *draft, const am_pgp_options *options, const am_s2k *s2k, const randomness *drawn)
{
	const size_t len = draft->content.len + BODY_OVERHEAD;
	uint8_t    *body = draft->out + am_pgp_write_bound(draft->content.len) - len;
	uint8_t    *digest = body + len - AM_SHA1_DIGEST;
	const am_bytes derived = {s2k->key, s2k->key_len};
	const am_bytes session = {drawn->session_key, options->session_key_len};
	uint8_t    *end = write_key_packet(draft->out, options, s2k, drawn);

	body[0] = ENCRYPTED_VERSION;
	memcpy(body + 1, drawn->prefix, AM_AES_BLOCK);
	memcpy(body + 1 + AM_AES_BLOCK, drawn->prefix + AM_AES_BLOCK - 2, 2);
	memcpy(body + 1 + PREFIX_LEN, draft->content.data, draft->content.len);
	digest[-2] = 0xd3;
	digest[-1] = AM_SHA1_DIGEST;
	am_sha1(digest, (am_bytes) {body + 1, (size_t) (digest - body - 1)});
	cfb_encrypt(session.len != 0 ? session : derived, body + 1, len - 1);
	draft->out_len = (size_t) (write_encrypted_packet(end, body, len) - draft->out);
}

bool
am_pgp_write(am_pgp_draft *drafts, size_t count, const am_pgp_options *options, am_bytes passphrase,
			 const uint8_t *random)
{
	const randomness *drawn = (const randomness *) random;
	am_s2k	   *keys = calloc(count + 1, sizeof(*keys));

	if (keys == NULL)
		return false;
	for (size_t i = 0; i < count; i++)
	{
		const uint32_t coded = coded_count(options, &drawn[i]);

		memcpy(keys[i].salt, drawn[i].salt, AM_S2K_SALT);
		keys[i].salt_len = options->s2k_mode == 0 ? 0 : AM_S2K_SALT;
		keys[i].count = options->s2k_mode == S2K_ITERATED ? (16 + (coded & 15)) << ((coded >> 4) + 6) : 0;
		keys[i].key_len = options->key_len;
		keys[i].passphrase = drafts[i].passphrase.len > 0 ? drafts[i].passphrase : passphrase;
	}
	am_s2k_derive(keys, count);
	for (size_t i = 0; i < count; i++)
		write_message(&drafts[i], options, &keys[i], &drawn[i]);
	am_wipe(keys, count * sizeof(*keys));
	free(keys);
	return true;
}
