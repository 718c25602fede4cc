#include "raw.h"

#include "util.h"
#include "wipe.h"

void
am_raw_init(am_raw *raw, am_bytes key, am_bytes iv, bool chained, bool padded)
{
	uint8_t		filled[32] = {0};

	*raw = (am_raw) {.chained = chained, .padded = padded};
	memcpy(raw->iv, iv.data, AM_MIN(iv.len, sizeof(raw->iv)));
	memcpy(filled, key.data, AM_MIN(key.len, sizeof(filled)));
	am_aes_current()->expand(&raw->key, (am_bytes) {filled, key.len <= 16 ? 16 : key.len <= 24 ? 24 : 32});
	am_wipe(filled, sizeof(filled));
}

static void
add_block(uint8_t *restrict block, const uint8_t *restrict other)
{
	for (int i = 0; i < AM_AES_BLOCK; i++)
		block[i] ^= other[i];
}

/* The length of the padding, or 0 if it is wrong. Only that result shows in the time taken. */
static size_t
padding_len(const uint8_t *last_block)
{
	uint32_t	len = last_block[AM_AES_BLOCK - 1];
	uint32_t	wrong = (len - 1) >> 4;

	for (uint32_t back = 0; back < AM_AES_BLOCK; back++)
	{
		uint32_t	counts = 0 - ((back - len) >> 31);

		__asm__("" : "+r"(counts), "+r"(len));	/* or the optimiser may branch or count on them */
		wrong |= counts & (last_block[AM_AES_BLOCK - 1 - back] ^ len);
	}
	len &= 0 - ((wrong - 1) >> 31);
	AM_DECLASSIFY(len);
	return len;
}

bool
am_raw_decrypt(const am_raw *raw, uint8_t *out, size_t *out_len, am_bytes message)
{
	size_t		padding;

	if (message.len == 0 || message.len % AM_AES_BLOCK != 0)
		return false;
	memcpy(out, message.data, message.len);
	am_aes_current()->decrypt_blocks(&raw->key, out, message.len / AM_AES_BLOCK);
	for (size_t at = 0; raw->chained && at < message.len; at += AM_AES_BLOCK)
		add_block(out + at, at == 0 ? raw->iv : message.data + at - AM_AES_BLOCK);

	padding = raw->padded ? padding_len(out + message.len - AM_AES_BLOCK) : 0;
	if (raw->padded && padding == 0)
	{
		am_wipe(out, message.len);
		return false;
	}
	*out_len = message.len - padding;
	return true;
}

size_t
am_raw_encrypt(const am_raw *raw, uint8_t *out, am_bytes plain)
{
	const am_aes_path *aes = am_aes_current();
	const size_t padding = raw->padded ? AM_AES_BLOCK - plain.len % AM_AES_BLOCK : 0;
	const size_t len = plain.len + padding;

	if (len % AM_AES_BLOCK != 0)
		return 0;
	memcpy(out, plain.data, plain.len);
	memset(out + plain.len, (int) padding, padding);
	for (size_t at = 0; at < len; at += AM_AES_BLOCK)
	{
		if (raw->chained)
			add_block(out + at, at == 0 ? raw->iv : out + at - AM_AES_BLOCK);
		aes->encrypt_block(&raw->key, out + at);
	}
	return len;
}
