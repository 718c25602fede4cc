/*
 * AEGIS and AES with no AES instructions, in constant time.
 *
 * Eight blocks are transposed into eight planes, plane i holding bit i of every
 * byte, so that the S-box is a logic circuit and not a table.
 */
#include "aes.h"
#include "util.h"

#define TARGET

/* A lane is a column of the AES state, with row 0 in its low byte. */
typedef uint32_t block __attribute__((vector_size(16)));

AM_INLINE block
load(const uint8_t *bytes)
{
	return (block) {am_load_le32(bytes), am_load_le32(bytes + 4), am_load_le32(bytes + 8), am_load_le32(bytes + 12)};
}

AM_INLINE void
store(uint8_t *bytes, block value)
{
	AM_UNROLL
	for (int i = 0; i < 4; i++)
		am_store_le32(bytes + 4 * i, value[i]);
}

/* Bit i of each byte of b[j] trades places with bit j of that byte of b[i]. */
AM_INLINE void
transpose(block *b)
{
	AM_UNROLL
	for (int level = 0; level < 3; level++)
	{
		const int	step = 1 << level;
		const uint32_t mask = level == 0 ? 0x55555555 : level == 1 ? 0x33333333 : 0x0f0f0f0f;

		AM_UNROLL
		for (int i = 0; i < 8; i++)
			if ((i & step) == 0)
			{
				const block moved = ((b[i] >> step) ^ b[i + step]) & mask;

				b[i + step] ^= moved;
				b[i] ^= moved << step;
			}
	}
}

/* The circuit of Boyar and Peralta's "A depth-16 circuit for the AES S-box", with its names. */
AM_INLINE void
substitute(block *plane)
{
	const block u0 = plane[7], u1 = plane[6], u2 = plane[5], u3 = plane[4];
	const block u4 = plane[3], u5 = plane[2], u6 = plane[1], u7 = plane[0];

	/* Into the tower field. */
	const block t1 = u0 ^ u3, t2 = u0 ^ u5, t3 = u0 ^ u6, t4 = u3 ^ u5, t5 = u4 ^ u6;
	const block t6 = t1 ^ t5, t7 = u1 ^ u2, t8 = u7 ^ t6, t9 = u7 ^ t7, t10 = t6 ^ t7;
	const block t11 = u1 ^ u5, t12 = u2 ^ u5, t13 = t3 ^ t4, t14 = t6 ^ t11, t15 = t5 ^ t11;
	const block t16 = t5 ^ t12, t17 = t9 ^ t16, t18 = u3 ^ u7, t19 = t7 ^ t18, t20 = t1 ^ t19;
	const block t21 = u6 ^ u7, t22 = t7 ^ t21, t23 = t2 ^ t22, t24 = t2 ^ t10, t25 = t20 ^ t17;
	const block t26 = t3 ^ t16, t27 = t1 ^ t12;

	/* The inverse. */
	const block m1 = t13 & t6, m2 = t23 & t8, m3 = t14 ^ m1, m4 = t19 & u7, m5 = m4 ^ m1;
	const block m6 = t3 & t16, m7 = t22 & t9, m8 = t26 ^ m6, m9 = t20 & t17, m10 = m9 ^ m6;
	const block m11 = t1 & t15, m12 = t4 & t27, m13 = m12 ^ m11, m14 = t2 & t10, m15 = m14 ^ m11;
	const block m16 = m3 ^ m2, m17 = m5 ^ t24, m18 = m8 ^ m7, m19 = m10 ^ m15, m20 = m16 ^ m13;
	const block m21 = m17 ^ m15, m22 = m18 ^ m13, m23 = m19 ^ t25, m24 = m22 ^ m23, m25 = m22 & m20;
	const block m26 = m21 ^ m25, m27 = m20 ^ m21, m28 = m23 ^ m25, m29 = m28 & m27, m30 = m26 & m24;
	const block m31 = m20 & m23, m32 = m27 & m31, m33 = m27 ^ m25, m34 = m21 & m22, m35 = m24 & m34;
	const block m36 = m24 ^ m25, m37 = m21 ^ m29, m38 = m32 ^ m33, m39 = m23 ^ m30, m40 = m35 ^ m36;
	const block m41 = m38 ^ m40, m42 = m37 ^ m39, m43 = m37 ^ m38, m44 = m39 ^ m40, m45 = m42 ^ m41;
	const block m46 = m44 & t6, m47 = m40 & t8, m48 = m39 & u7, m49 = m43 & t16, m50 = m38 & t9;
	const block m51 = m37 & t17, m52 = m42 & t15, m53 = m45 & t27, m54 = m41 & t10, m55 = m44 & t13;
	const block m56 = m40 & t23, m57 = m39 & t19, m58 = m43 & t3, m59 = m38 & t22, m60 = m37 & t20;
	const block m61 = m42 & t1, m62 = m45 & t4, m63 = m41 & t2;

	/* Back out, through the affine map. */
	const block l0 = m61 ^ m62, l1 = m50 ^ m56, l2 = m46 ^ m48, l3 = m47 ^ m55, l4 = m54 ^ m58;
	const block l5 = m49 ^ m61, l6 = m62 ^ l5, l7 = m46 ^ l3, l8 = m51 ^ m59, l9 = m52 ^ m53;
	const block l10 = m53 ^ l4, l11 = m60 ^ l2, l12 = m48 ^ m51, l13 = m50 ^ l0, l14 = m52 ^ m61;
	const block l15 = m55 ^ l1, l16 = m56 ^ l0, l17 = m57 ^ l1, l18 = m58 ^ l8, l19 = m63 ^ l4;
	const block l20 = l0 ^ l1, l21 = l1 ^ l7, l22 = l3 ^ l12, l23 = l18 ^ l2, l24 = l15 ^ l9;
	const block l25 = l6 ^ l10, l26 = l7 ^ l9, l27 = l8 ^ l10, l28 = l11 ^ l14, l29 = l11 ^ l17;

	plane[7] = l6 ^ l24;
	plane[6] = ~(l16 ^ l26);
	plane[5] = ~(l19 ^ l28);
	plane[4] = l6 ^ l21;
	plane[3] = l20 ^ l22;
	plane[2] = l25 ^ l29;
	plane[1] = ~(l13 ^ l27);
	plane[0] = ~(l6 ^ l23);
}

AM_INLINE block
shift_rows(block b)
{
	const block by_two = {b[2], b[3], b[0], b[1]};
	const block half = (b & 0x0000ffff) | (by_two & 0xffff0000);
	const block by_one = {half[1], half[2], half[3], half[0]};

	return (half & 0x00ff00ff) | (by_one & 0xff00ff00);
}

/* Each byte becomes 2 * (itself + next) + next + (the other two). */
AM_INLINE void
mix_columns(block *plane)
{
	block		pair[8];

	AM_UNROLL
	for (int i = 0; i < 8; i++)
	{
		const block next = plane[i] >> 8 | plane[i] << 24;

		pair[i] = plane[i] ^ next;
		plane[i] = next ^ (pair[i] >> 16 | pair[i] << 16);
	}
	AM_UNROLL
	for (int i = 0; i < 8; i++)
	{
		if (i > 0)
			plane[i] ^= pair[i - 1];
		if (0x1b >> i & 1)
			plane[i] ^= pair[7];
	}
}

static __attribute__((noinline)) void
sliced_round(block *blocks, const block *keys, int count, bool mix)
{
	block		plane[8];

	AM_UNROLL
	for (int i = 0; i < 8; i++)
		plane[i] = i < count ? shift_rows(blocks[i]) : (block) {0};
	transpose(plane);
	substitute(plane);
	if (mix)
		mix_columns(plane);
	transpose(plane);
	AM_UNROLL
	for (int i = 0; i < 8; i++)
		if (i < count)
			blocks[i] = plane[i] ^ keys[i];
}

AM_INLINE void
aes_round(block *blocks, const block *keys, int count)
{
	sliced_round(blocks, keys, count, true);
}

AM_INLINE void
aes_last_round(block *blocks, const block *keys, int count)
{
	sliced_round(blocks, keys, count, false);
}

/* The inverse of the S-box's affine map. */
AM_INLINE void
undo_affine_map(block *plane)
{
	block		before[8];

	memcpy(before, plane, sizeof(before));
	AM_UNROLL
	for (int i = 0; i < 8; i++)
		plane[i] = before[(i + 2) % 8] ^ before[(i + 5) % 8] ^ before[(i + 7) % 8];
	plane[0] = ~plane[0];
	plane[2] = ~plane[2];
}

/* ShiftRows and MixColumns each undo themselves in three more turns. */
static __attribute__((noinline)) void
aes_inverse_round(block *blocks, block key, int count, bool mix)
{
	block		plane[8];

	for (int i = 0; i < 8; i++)
		plane[i] = i < count ? shift_rows(shift_rows(shift_rows(blocks[i]))) : (block) {0};
	transpose(plane);
	undo_affine_map(plane);
	substitute(plane);
	undo_affine_map(plane);
	transpose(plane);
	for (int i = 0; i < 8; i++)
		plane[i] ^= key;
	if (mix)
	{
		transpose(plane);
		for (int turn = 0; turn < 3; turn++)
			mix_columns(plane);
		transpose(plane);
	}
	memcpy(blocks, plane, (size_t) count * sizeof(block));
}

/* With four equal columns, ShiftRows changes nothing. */
AM_INLINE uint32_t
sub_word(uint32_t word)
{
	const block zero = {0};
	block		columns = {word, word, word, word};

	aes_last_round(&columns, &zero, 1);
	return columns[0];
}

#include "aegis_template.h"
#include "cfb_template.h"
#include "block_template.h"

const am_aes_path am_aes_bitsliced = {"bitsliced", 0, AM_AES_FUNCTIONS};
