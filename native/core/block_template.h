/*
 * The AES block cipher, written once for every path. It follows cfb_template.h,
 * and also needs:
 *
 *	aes_inverse_round(blocks, key, count, mix)	undoes ShiftRows and SubBytes, adds
 *												the key, and may undo MixColumns
 */
#define BLOCKS_AT_ONCE 8

static TARGET void
expand(am_aes_key *expanded, am_bytes key)
{
	expanded->rounds = key.len / 4 + 6;
	expand_key(expanded->round_keys, key, expanded->rounds);
}

static TARGET void
encrypt_block(const am_aes_key *key, uint8_t *data)
{
	block		state = load(data) ^ load(key->round_keys);

	for (size_t round = 1; round <= key->rounds; round++)
	{
		const block round_key = load(key->round_keys + AM_AES_BLOCK * round);

		if (round < key->rounds)
			aes_round(&state, &round_key, 1);
		else
			aes_last_round(&state, &round_key, 1);
	}
	store(data, state);
}

static TARGET void
decrypt_blocks(const am_aes_key *key, uint8_t *data, size_t count)
{
	const block last_key = load(key->round_keys + AM_AES_BLOCK * key->rounds);

	for (size_t first = 0; first < count; first += BLOCKS_AT_ONCE)
	{
		block		state[BLOCKS_AT_ONCE];

		/* Past the end, the last block fills the lanes. */
		AM_UNROLL
		for (size_t i = 0; i < BLOCKS_AT_ONCE; i++)
			state[i] = load(data + AM_AES_BLOCK * AM_MIN(first + i, count - 1)) ^ last_key;
		for (size_t round = key->rounds - 1; round > 0; round--)
			aes_inverse_round(state, load(key->round_keys + AM_AES_BLOCK * round), BLOCKS_AT_ONCE, true);
		aes_inverse_round(state, load(key->round_keys), BLOCKS_AT_ONCE, false);
		AM_UNROLL
		for (size_t i = 0; i < BLOCKS_AT_ONCE; i++)
			store(data + AM_AES_BLOCK * AM_MIN(first + i, count - 1), state[i]);
	}
}
