#include "writer.h"

#include "aes.h"
#include "check.h"
#include "sha1.h"
#include "util.h"

#define KEY_LEN(cipher) ((size_t) (8 * ((cipher) - 5)))
#define SALT_LEN 8
#define CHUNK_BITS 9

/* The slow and obvious way, which shares nothing with s2k.c. */
static void
derive_key(uint8_t *key, message_options options, am_bytes salt, am_bytes passphrase)
{
	const size_t once = salt.len + passphrase.len;
	const size_t count = (size_t) (16 + (options.coded_count & 15)) << ((options.coded_count >> 4) + 6);
	const size_t len = options.s2k_mode == 3 && count > once ? count : once;
	uint8_t    *input = allocate(1 + len + once);

	input[0] = 0;
	for (size_t at = 0; at < len; at += once)
	{
		memcpy(input + 1 + at, salt.data, salt.len);
		memcpy(input + 1 + at + salt.len, passphrase.data, passphrase.len);
	}
	am_sha1(key, (am_bytes) {input + 1, len});
	am_sha1(key + AM_SHA1_DIGEST, (am_bytes) {input, 1 + len});
	free(input);
}

/* Decrypting a block that follows the last ciphertext adds the same keystream that encrypting would. */
static void
cfb_encrypt(am_bytes key, uint8_t *data, size_t len)
{
	for (size_t at = 0; at < len; at += 16)
	{
		const size_t width = AM_MIN(len - at, 16);
		uint8_t		pair[32] = {0};

		if (at > 0)
			memcpy(pair, data + at - 16, 16);
		memcpy(pair + 16, data + at, width);
		am_aes_current()->cfb_decrypt(key, pair, sizeof(pair));
		memcpy(data + at, pair + 16, width);
	}
}

/* Returns the packet's end. The key for the data is left in key, whose length is left in key_len. */
static uint8_t *
write_key_packet(uint8_t *out, message_options options, am_bytes passphrase, uint8_t *key, size_t *key_len)
{
	const uint8_t header[] = {0xc3, 0, 4, options.cipher, options.s2k_mode, 2};
	const am_bytes salt = {out + sizeof(header), options.s2k_mode == 0 ? 0 : SALT_LEN};
	uint8_t    *end = out + sizeof(header);

	memcpy(out, header, sizeof(header));
	for (size_t i = 0; i < salt.len; i++)
		*end++ = (uint8_t) (options.salt + i);
	if (options.s2k_mode == 3)
		*end++ = options.coded_count;
	derive_key(key, options, salt, passphrase);
	*key_len = KEY_LEN(options.cipher);

	if (options.session_cipher != 0)
	{
		const size_t session_len = KEY_LEN(options.session_cipher);

		end[0] = options.session_cipher;
		memset(end + 1, options.salt, session_len);
		cfb_encrypt((am_bytes) {key, *key_len}, end, 1 + session_len);
		end += 1 + session_len;
		memset(key, options.salt, session_len);
		*key_len = session_len;
	}
	out[1] = (uint8_t) (end - out - 2);
	return end;
}

static uint8_t *
write_encrypted_packet(uint8_t *out, bool chunked, am_bytes key, am_bytes content)
{
	const size_t len = 19 + content.len + 2 + AM_SHA1_DIGEST;
	uint8_t    *body = allocate(len);
	am_bytes	left = {body, len};

	memcpy(body, "\1" "fourteen bytes" "okok", 19);
	memcpy(body + 19, content.data, content.len);
	memcpy(body + 19 + content.len, "\xd3\x14", 2);
	am_sha1(body + len - AM_SHA1_DIGEST, (am_bytes) {body + 1, len - 1 - AM_SHA1_DIGEST});
	cfb_encrypt(key, body + 1, len - 1);

	*out++ = 0xd2;
	for (; chunked && left.len >= 1 << CHUNK_BITS; out += 1 << CHUNK_BITS)
	{
		*out++ = 224 + CHUNK_BITS;
		memcpy(out, take(&left, 1 << CHUNK_BITS).data, 1 << CHUNK_BITS);
	}
	out[0] = 255;
	am_store_be32(out + 1, (uint32_t) left.len);
	memcpy(out + 5, left.data, left.len);
	free(body);
	return out + 5 + left.len;
}

uint8_t *
write_message(message_options options, am_bytes passphrase, am_bytes content, size_t *len)
{
	uint8_t    *roomy = allocate(128 + 2 * content.len);
	uint8_t		key[2 * AM_SHA1_DIGEST];
	size_t		key_len;
	uint8_t    *end = write_key_packet(roomy, options, passphrase, key, &key_len);
	uint8_t    *message;

	end = write_encrypted_packet(end, options.chunked, (am_bytes) {key, key_len}, content);
	*len = (size_t) (end - roomy);
	message = duplicate((am_bytes) {roomy, *len});
	free(roomy);
	return message;
}
