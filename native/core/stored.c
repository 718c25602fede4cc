/* Only ciphertext passes through here, so tables and branches on the data are harmless. */
#include "stored.h"

#include "util.h"

#define TEXT(literal) ((am_bytes) {(const uint8_t *) (literal), sizeof(literal) - 1})
#define ARMOR_BEGIN TEXT("-----BEGIN PGP MESSAGE-----\n\n")
#define ARMOR_END TEXT("\n-----END PGP MESSAGE-----")
#define CHECKSUM_LEN 6			/* a new line, "=" and four digits */
#define BYTES_A_LINE 57

static const char base64_digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

/* Each digit's value plus one, so that 0 stands for any other byte. */
#define TWO(first, value) [first] = (value) + 1, [(first) + 1] = (value) + 2
#define SIX(first, value) TWO(first, value), TWO((first) + 2, (value) + 2), TWO((first) + 4, (value) + 4)
#define TEN(first, value) SIX(first, value), TWO((first) + 6, (value) + 6), TWO((first) + 8, (value) + 8)
#define LETTERS(first, value) TEN(first, value), TEN((first) + 10, (value) + 10), SIX((first) + 20, (value) + 20)
static const uint8_t hex_values[256] = {TEN('0', 0), SIX('a', 10), SIX('A', 10)};
static const uint8_t base64_values[256] = {LETTERS('A', 0), LETTERS('a', 26), TEN('0', 52), ['+'] = 63, ['/'] = 64};

static bool
cut_start(am_bytes *text, am_bytes start)
{
	if (text->len < start.len || memcmp(text->data, start.data, start.len) != 0)
		return false;
	*text = (am_bytes) {text->data + start.len, text->len - start.len};
	return true;
}

static bool
cut_end(am_bytes *text, am_bytes end)
{
	if (text->len < end.len || memcmp(text->data + text->len - end.len, end.data, end.len) != 0)
		return false;
	text->len -= end.len;
	return true;
}

static bool
from_hex(uint8_t *out, size_t *out_len, am_bytes digits)
{
	*out_len = digits.len / 2;
	for (size_t i = 0; i < *out_len; i++)
	{
		const int	high = hex_values[digits.data[2 * i]] - 1;
		const int	low = hex_values[digits.data[2 * i + 1]] - 1;

		if (high < 0 || low < 0)
			return false;
		out[i] = (uint8_t) (high << 4 | low);
	}
	return digits.len % 2 == 0;
}

static bool
from_base64(uint8_t *out, size_t *out_len, am_bytes text)
{
	size_t		digits = 0;
	size_t		padding = 0;
	size_t		len = 0;
	uint32_t	bits = 0;

	for (size_t i = 0; i < text.len; i++)
	{
		const uint8_t byte = text.data[i];

		if (base64_values[byte] != 0 && padding == 0)
		{
			bits = bits << 6 | (base64_values[byte] - 1u);
			if (digits++ % 4 != 0)
				out[len++] = (uint8_t) (bits >> (6 * digits % 8));
		}
		else if (byte == '=')
			padding++;
		else if (byte != '\n' && byte != '\r')
			return false;
	}
	*out_len = len;
	return padding <= 2 && (digits + padding) % 4 == 0;
}

static uint8_t *
to_base64(uint8_t *out, am_bytes data)
{
	for (size_t at = 0; at < data.len; at += 3)
	{
		const size_t width = AM_MIN(data.len - at, 3);
		uint32_t	bits = 0;

		for (size_t i = 0; i < width; i++)
			bits |= (uint32_t) data.data[at + i] << (16 - 8 * i);
		for (size_t i = 0; i < 4; i++)
			*out++ = i <= width ? (uint8_t) base64_digits[bits >> (18 - 6 * i) & 63] : '=';
		if ((at + width) % BYTES_A_LINE == 0)
			*out++ = '\n';
	}
	return out;
}

/* RFC 4880, section 6.1. */
static void
write_checksum(uint8_t *out, am_bytes message)
{
	uint32_t	crc = 0xb704ce;
	uint8_t		word[4];

	for (size_t i = 0; i < message.len; i++)
	{
		crc ^= (uint32_t) message.data[i] << 16;
		for (int bit = 0; bit < 8; bit++)
			crc = crc << 1 ^ (crc >> 23) * 0x1864cfb;
	}
	am_store_be32(word, crc);
	out[0] = '\n';
	out[1] = '=';
	to_base64(out + 2, (am_bytes) {word + 1, 3});
}

static bool
from_armor(uint8_t *out, size_t *out_len, am_bytes text)
{
	uint8_t		checksum[CHECKSUM_LEN];

	cut_end(&text, TEXT("\n"));
	if (!cut_start(&text, ARMOR_BEGIN) || !cut_end(&text, ARMOR_END) || text.len < CHECKSUM_LEN)
		return false;
	text.len -= CHECKSUM_LEN;
	if (!from_base64(out, out_len, text))
		return false;
	write_checksum(checksum, (am_bytes) {out, *out_len});
	return memcmp(checksum, text.data + text.len, CHECKSUM_LEN) == 0;
}

bool
am_stored_decode(am_storage storage, uint8_t *out, size_t *out_len, am_bytes stored)
{
	switch (storage)
	{
		case AM_STORED_TEXT:
			return cut_start(&stored, TEXT("\\x")) && from_hex(out, out_len, stored);
		case AM_STORED_HEX:
			cut_start(&stored, TEXT("\\x"));
			return from_hex(out, out_len, stored);
		case AM_STORED_BASE64:
			return from_base64(out, out_len, stored);
		case AM_STORED_ARMOR:
			return from_armor(out, out_len, stored);
		default:
			memcpy(out, stored.data, stored.len);
			*out_len = stored.len;
			return true;
	}
}

size_t
am_stored_bound(am_storage storage, size_t len)
{
	return storage == AM_STORED_BYTEA ? len : 2 * len + 80;
}

static uint8_t *
append(uint8_t *out, am_bytes bytes)
{
	memcpy(out, bytes.data, bytes.len);
	return out + bytes.len;
}

static uint8_t *
to_hex(uint8_t *out, am_bytes data)
{
	for (size_t i = 0; i < data.len; i++)
	{
		*out++ = (uint8_t) "0123456789abcdef"[data.data[i] >> 4];
		*out++ = (uint8_t) "0123456789abcdef"[data.data[i] & 15];
	}
	return out;
}

static uint8_t *
to_armor(uint8_t *out, am_bytes message)
{
	out = to_base64(append(out, ARMOR_BEGIN), message);
	if (out[-1] == '\n')		/* the checksum brings its own */
		out--;
	write_checksum(out, message);
	return append(append(out + CHECKSUM_LEN, ARMOR_END), TEXT("\n"));
}

size_t
am_stored_encode(am_storage storage, uint8_t *out, am_bytes message)
{
	switch (storage)
	{
		case AM_STORED_TEXT:
			return (size_t) (to_hex(append(out, TEXT("\\x")), message) - out);
		case AM_STORED_HEX:
			return (size_t) (to_hex(out, message) - out);
		case AM_STORED_BASE64:
			return (size_t) (to_base64(out, message) - out);
		case AM_STORED_ARMOR:
			return (size_t) (to_armor(out, message) - out);
		default:
			return (size_t) (append(out, message) - out);
	}
}
