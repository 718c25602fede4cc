#include "lookup.h"

#include "sha256.h"
#include "util.h"
#include "wipe.h"

#define MAX_UTF8_LEN 4
#define COMBINING_DOT_ABOVE 0x307

/* From first to last, every step-th code point moves by the offset. */
typedef struct
{
	uint32_t	first;
	uint32_t	last;
	uint32_t	step;
	int32_t		offset;
} fold_run;

#include "case_folding.h"

static uint32_t
fold(uint32_t code, const fold_run *runs, size_t count)
{
	size_t		low = 0;
	size_t		high = count;

	while (low < high)
	{
		const size_t middle = (low + high) / 2;
		const fold_run *run = &runs[middle];

		if (code < run->first)
			high = middle;
		else if (code > run->last)
			low = middle + 1;
		else
			return (code - run->first) % run->step == 0 ? code + (uint32_t) run->offset : code;
	}
	return code;
}

static size_t
utf8_len(uint32_t code)
{
	return code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
}

/* The length of the character of two to four bytes that starts here, or 0 if none does. */
static size_t
decode(uint32_t *code, const uint8_t *in, size_t available)
{
	const size_t len = in[0] < 0xe0 ? 2 : in[0] < 0xf0 ? 3 : 4;

	if (in[0] < 0xc0 || in[0] >= 0xf8 || len > available)
		return 0;
	*code = in[0] & 0x7fu >> len;
	for (size_t i = 1; i < len; i++)
	{
		if ((in[i] & 0xc0) != 0x80)
			return 0;
		*code = *code << 6 | (in[i] & 0x3f);
	}
	return utf8_len(*code) == len ? len : 0;
}

static size_t
encode(uint8_t *out, uint32_t code)
{
	static const uint8_t first_bits[MAX_UTF8_LEN + 1] = {0, 0, 0xc0, 0xe0, 0xf0};
	const size_t len = utf8_len(code);

	for (size_t i = len - 1; i > 0; i--, code >>= 6)
		out[i] = 0x80 | (code & 0x3f);
	out[0] = (uint8_t) (first_bits[len] | code);
	return len;
}

/*
 * Bytes that are not UTF-8 stay as they are. "caseless-2" also folds by the added runs, and drops
 * the dots after an "i", because ICU's lower case of U+0130 is an "i" and a dot.
 */
static void
add_folded(am_sha256_state *hash, am_bytes plain, bool is_caseless_2)
{
	uint8_t		folded[AM_SHA256_BLOCK + MAX_UTF8_LEN];
	const size_t added = is_caseless_2 ? AM_LENGTH(added_runs) : 0;
	bool		drops_dot = false;

	for (size_t at = 0; at < plain.len;)
	{
		size_t		filled = 0;

		while (at < plain.len && filled < AM_SHA256_BLOCK)
		{
			const uint8_t byte = plain.data[at];
			uint32_t	code;
			const size_t len = decode(&code, plain.data + at, plain.len - at);

			at += len > 0 ? len : 1;
			if (len == 0)
				folded[filled++] = (uint8_t) (byte | ((uint8_t) (byte - 'A') < 26) << 5);
			else if (drops_dot && code == COMBINING_DOT_ABOVE)
				continue;
			else
			{
				code = fold(code, fold_runs, AM_LENGTH(fold_runs));
				filled += encode(folded + filled, fold(code, added_runs, added));
			}
			drops_dot = is_caseless_2 && folded[filled - 1] == 'i';
		}
		am_sha256_add(hash, (am_bytes) {folded, filled});
	}
	am_wipe(folded, sizeof(folded));
}

static size_t
skip_digits(am_bytes text, size_t at)
{
	while (at < text.len && text.data[at] >= '0' && text.data[at] <= '9')
		at++;
	return at;
}

/* A plain decimal loses the zeros that end its fraction, and then a bare point. "-0" is "0". */
static am_bytes
trim_number(am_bytes text)
{
	const size_t start = text.len > 0 && text.data[0] == '-';
	const size_t point = skip_digits(text, start);

	if (point > start && point + 1 < text.len && text.data[point] == '.' &&
		skip_digits(text, point + 1) == text.len)
	{
		while (text.data[text.len - 1] == '0')
			text.len--;
		if (text.len == point + 1)
			text.len--;
	}
	return text.len == 2 && memcmp(text.data, "-0", 2) == 0 ? (am_bytes) {text.data + 1, 1} : text;
}

static bool
has_normaliser(am_bytes lookup_key, const char *name)
{
	return lookup_key.len == AM_LOOKUP_SECRET_LEN + strlen(name) &&
		memcmp(lookup_key.data + AM_LOOKUP_SECRET_LEN, name, strlen(name)) == 0;
}

bool
am_lookup_key_is_valid(am_bytes lookup_key)
{
	return has_normaliser(lookup_key, "exact") || has_normaliser(lookup_key, "number") ||
		has_normaliser(lookup_key, "caseless") || has_normaliser(lookup_key, "caseless-2");
}

static void
begin_with_key(am_sha256_state *hash, const uint8_t *secret, uint8_t pad)
{
	uint8_t		block[AM_SHA256_BLOCK];

	memset(block, pad, sizeof(block));
	for (size_t i = 0; i < AM_LOOKUP_SECRET_LEN; i++)
		block[i] ^= secret[i];
	am_sha256_begin(hash);
	am_sha256_add(hash, (am_bytes) {block, sizeof(block)});
	am_wipe(block, sizeof(block));
}

void
am_lookup_tag(uint8_t tag[AM_LOOKUP_TAG_LEN], am_bytes lookup_key, am_bytes plain)
{
	am_sha256_state hash;
	uint8_t		digest[AM_SHA256_LEN];

	begin_with_key(&hash, lookup_key.data, 0x36);
	if (has_normaliser(lookup_key, "caseless"))
		add_folded(&hash, plain, false);
	else if (has_normaliser(lookup_key, "caseless-2"))
		add_folded(&hash, plain, true);
	else if (has_normaliser(lookup_key, "number"))
		am_sha256_add(&hash, trim_number(plain));
	else
		am_sha256_add(&hash, plain);
	am_sha256_end(&hash, digest);

	begin_with_key(&hash, lookup_key.data, 0x5c);
	am_sha256_add(&hash, (am_bytes) {digest, sizeof(digest)});
	am_sha256_end(&hash, digest);
	memcpy(tag, digest, AM_LOOKUP_TAG_LEN);
	am_wipe(digest, sizeof(digest));
}
