#include "batch.h"

#include <stdlib.h>

#include "pgp.h"
#include "util.h"

static uint8_t *
second_part(const am_row *row)
{
	return row->room + row->stored.len;
}

static bool
is_ascii(am_bytes text)
{
	uint8_t		bits = 0;

	for (size_t i = 0; i < text.len; i++)
		bits |= text.data[i] | (uint8_t) (text.data[i] - 1);
	return bits < 0x80;
}

/* As PostgreSQL checks it: no zero, no overlong form, no surrogate and nothing past U+10FFFF. */
static bool
is_utf8(am_bytes text)
{
	for (size_t at = 0; at < text.len;)
	{
		const uint8_t lead = text.data[at++];
		const size_t more = lead < 0x80 ? 0 : lead < 0xe0 ? 1 : lead < 0xf0 ? 2 : 3;
		uint8_t		low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
		uint8_t		high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;

		if (lead == 0 || (lead >= 0x80 && lead < 0xc2) || lead > 0xf4 || more > text.len - at)
			return false;
		for (size_t i = 0; i < more; i++, at++, low = 0x80, high = 0xbf)
			if (text.data[at] < low || text.data[at] > high)
				return false;
	}
	return true;
}

static bool
follows_rule(am_bytes plain, am_text_rule rule)
{
	return rule == AM_ANY_BYTES || is_ascii(plain) || (rule == AM_UTF8_TEXT && is_utf8(plain));
}

/* pad:none fills a text's last block with zeros. */
static am_bytes
without_final_zeros(am_bytes plain)
{
	while (plain.len > 0 && plain.data[plain.len - 1] == 0)
		plain.len--;
	return plain;
}

static bool
needs_nothing_more(const am_pgp_item *item, am_text_rule rule)
{
	const am_bytes plain = {item->out, item->out_len};

	if (item->kind != AM_PGP_TEXT && item->kind != AM_PGP_UTF8)
		return item->kind == AM_PGP_BINARY && rule == AM_ANY_BYTES;
	return follows_rule(plain, rule);
}

/* A playbook may say that such a value was never encrypted, and with pad:none it would open. */
static bool
is_blank(am_bytes stored)
{
	for (size_t i = 0; i < stored.len; i++)
		if (stored.data[i] != ' ' && (stored.data[i] < '\t' || stored.data[i] > '\r'))
			return false;
	return true;
}

/* owners[i] is the row of items[i]. What one passphrase leaves moves to the front for the next. */
static void
open_messages(am_pgp_item *items, am_row **owners, size_t count, const am_legacy_form *form)
{
	for (size_t turn = 0; turn < (form->one_per_row ? 1 : form->passphrase_count) && count > 0; turn++)
	{
		size_t		unopened = 0;

		am_pgp_open(items, count, form->one_per_row ? (am_bytes) {0} : form->passphrases[turn]);
		for (size_t i = 0; i < count; i++)
			if (items[i].kind == AM_PGP_UNOPENED)
			{
				items[unopened] = items[i];
				owners[unopened++] = owners[i];
			}
			else
			{
				owners[i]->done = needs_nothing_more(&items[i], form->text);
				owners[i]->plain.len = items[i].out_len;
			}
		count = unopened;
	}
}

bool
am_batch_open(am_row *rows, size_t count, const am_legacy_form *form)
{
	am_pgp_item *items = calloc(count + 1, sizeof(*items));
	am_row	  **owners = calloc(count + 1, sizeof(*owners));
	const bool	has_memory = items != NULL && owners != NULL;
	size_t		messages = 0;

	for (am_row *row = rows; has_memory && row < rows + count; row++)
	{
		am_bytes	message = {second_part(row), 0};

		row->done = false;
		row->plain = (am_bytes) {row->room, 0};
		if (is_blank(row->stored) || !am_stored_decode(form->storage, second_part(row), &message.len, row->stored))
			continue;
		if (form->raw != NULL)
			row->done = am_raw_decrypt(form->raw, row->room, &row->plain.len, message) &&
				(form->text == AM_ANY_BYTES || follows_rule(without_final_zeros(row->plain), form->text));
		else
		{
			items[messages] = (am_pgp_item) {.message = message, .out = row->room};
			if (form->one_per_row)
				items[messages].passphrase = form->passphrases[row - rows];
			owners[messages++] = row;
		}
	}
	open_messages(items, owners, messages, form);
	free(items);
	free(owners);
	return has_memory;
}

void
am_batch_seal(am_row *rows, size_t count, const am_data_key *key, const uint8_t *nonces)
{
	const am_format *format = key->format;

	for (am_row *row = rows; row < rows + count; row++, nonces += format->key_len)
		if (row->done)
		{
			uint8_t    *out = second_part(row);

			if (format->has_lookup)
				am_lookup_tag(out + AM_HEADER_LEN, key->lookup_key, row->plain);
			am_envelope_seal(out, format, key->id, key->secret, nonces, row->plain, (am_bytes) {0});
			row->sealed = (am_bytes) {out, row->plain.len + format->overhead};
			am_sha256(row->digest, row->stored);
		}
}

static bool
copy_agrees(const am_row *row, const am_data_key *keys, size_t key_count)
{
	am_envelope envelope;

	if (am_envelope_parse(&envelope, row->copy) != AM_ENVELOPE_OK || envelope.plain_len != row->plain.len)
		return false;
	for (const am_data_key *key = keys; key < keys + key_count; key++)
		if (key->id == envelope.key_id && key->format == envelope.format)
			return am_envelope_open(second_part(row), &envelope, key->secret, (am_bytes) {0}) &&
				am_equal(second_part(row), row->plain.data, row->plain.len) &&
				am_envelope_has_right_lookup(&envelope, key->lookup_key, row->plain);
	return false;
}

void
am_batch_compare(am_row *rows, size_t count, const am_data_key *keys, size_t key_count)
{
	for (am_row *row = rows; row < rows + count; row++)
		row->done = row->done && copy_agrees(row, keys, key_count);
}
