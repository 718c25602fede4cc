/* Fuzzes the batch converter: the storages' decoders, raw AES and the text rules, with the writers behind them. */
#include "batch.h"
#include "fuzz.h"
#include "pgp_write.h"
#include "util.h"

static const uint8_t secret[32] = {1, 2, 3};
static const uint8_t nonce[32] = {4, 5, 6};

/* Whatever opens is sealed, and then compares equal until a bit changes. `expected` may be NULL. */
static bool
convert(const am_legacy_form *form, const am_data_key *key, am_bytes stored, const am_bytes *expected)
{
	uint8_t    *exact = duplicate(stored);
	am_row		row = {.stored = {exact, stored.len}, .room = allocate(AM_ROW_ROOM(stored.len))};
	bool		opened;

	CHECK(am_batch_open(&row, 1, form));
	if ((opened = row.done))
	{
		uint8_t    *copy;

		CHECK(expected == NULL ||
			  (row.plain.len == expected->len && memcmp(row.plain.data, expected->data, expected->len) == 0));
		CHECK(form->raw != NULL || form->text == AM_ANY_BYTES || memchr(row.plain.data, 0, row.plain.len) == NULL);
		am_batch_seal(&row, 1, key, nonce);
		row.copy = (am_bytes) {copy = duplicate(row.sealed), row.sealed.len};
		am_batch_compare(&row, 1, key, 1);
		CHECK(row.done);
		copy[stored.data[0] % row.copy.len] ^= 1;
		am_batch_compare(&row, 1, key, 1);
		CHECK(!row.done);
		free(copy);
	}
	free(row.room);
	free(exact);
	return opened;
}

/* The message of this plaintext. */
static am_pgp_draft
encrypt_value(const am_legacy_form *form, uint8_t choice, am_bytes plain)
{
	static const uint8_t random[AM_PGP_RANDOM_LEN] = {7, 8, 9};
	const am_pgp_options options = {16 + 8 * (choice % 3), choice & 4 ? 32 : 0, choice & 8 ? 3 : choice >> 4 & 1, 0};
	uint8_t    *packet = allocate(12 + plain.len);
	am_pgp_draft draft = {{packet, 12 + plain.len}, allocate(am_pgp_write_bound(12 + plain.len)), 0};

	memcpy(packet, "\xcb\xff" "size" "t\0" "date", 12);
	am_store_be32(packet + 2, (uint32_t) (6 + plain.len));
	memcpy(packet + 12, plain.data, plain.len);
	if (form->raw != NULL)
		draft.out_len = am_raw_encrypt(form->raw, draft.out, plain);
	else
		CHECK(am_pgp_write(&draft, 1, &options, form->passphrases[0], random));
	free(packet);
	return draft;
}

static void
check_round_trip(const am_legacy_form *form, const am_data_key *key, uint8_t choice, am_bytes plain)
{
	const am_pgp_draft draft = encrypt_value(form, choice, plain);
	uint8_t    *text = allocate(am_stored_bound(form->storage, draft.out_len));
	const am_bytes stored = {text, am_stored_encode(form->storage, text, (am_bytes) {draft.out, draft.out_len})};

	if (draft.out_len > 0)
		CHECK(convert(form, key, stored, &plain) || (form->raw == NULL && form->text != AM_ANY_BYTES));
	free(text);
	free(draft.out);
}

int
LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const uint8_t formats[] = {0x01, 0x02, 0x03, 0x11, 0x13};
	const am_bytes passphrase = BYTES("a passphrase");
	am_bytes	input = {data, size};
	am_legacy_form form = {.passphrases = &passphrase, .passphrase_count = 1};
	am_data_key key = {.id = 1, .secret = secret, .lookup_key = BYTES("thirty-two bytes of a lookup key" "caseless")};
	am_raw		raw;
	uint8_t		choice;

	choose_paths(take_byte(&input));
	form.storage = take_byte(&input) % AM_STORAGES;
	form.text = take_byte(&input) % AM_TEXT_RULES;
	key.format = am_format_by_id(formats[take_byte(&input) % sizeof(formats)]);
	choice = take_byte(&input);
	am_raw_init(&raw, (am_bytes) {secret, 1 + choice % 32}, passphrase, choice & 32, choice & 64);
	if (choice & 128)
	{
		form.raw = &raw;
		convert(&form, &key, input, NULL);
	}
	check_round_trip(&form, &key, choice, input);
	return 0;
}
