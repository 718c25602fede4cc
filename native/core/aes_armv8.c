/* AEGIS and AES on ARMv8's AES instructions. */
#include "aes.h"
#include "cpu.h"

#ifdef AM_ARM

#include "arm_crypto.h"
#include "util.h"

#define TARGET ARM_CRYPTO

typedef uint8x16_t block;

AM_INLINE TARGET block
load(const uint8_t *bytes)
{
	return vld1q_u8(bytes);
}

AM_INLINE TARGET void
store(uint8_t *bytes, block value)
{
	vst1q_u8(bytes, value);
}

/* AESE adds its key first, where a round adds it last: give it zero. */
AM_INLINE TARGET block
substitute_and_shift(block value)
{
	return vaeseq_u8(vdupq_n_u8(0), value);
}

AM_INLINE TARGET void
aes_round(block *blocks, const block *keys, int count)
{
	AM_UNROLL
	for (int i = count - 1; i >= 0; i--)
		blocks[i] = vaesmcq_u8(substitute_and_shift(blocks[i])) ^ keys[i];
}

AM_INLINE TARGET void
aes_last_round(block *blocks, const block *keys, int count)
{
	AM_UNROLL
	for (int i = 0; i < count; i++)
		blocks[i] = substitute_and_shift(blocks[i]) ^ keys[i];
}

AM_INLINE TARGET void
aes_inverse_round(block *blocks, block key, int count, bool mix)
{
	AM_UNROLL
	for (int i = 0; i < count; i++)
	{
		blocks[i] = vaesdq_u8(vdupq_n_u8(0), blocks[i]) ^ key;
		if (mix)
			blocks[i] = vaesimcq_u8(blocks[i]);
	}
}

/* With four equal columns, ShiftRows changes nothing. */
AM_INLINE TARGET uint32_t
sub_word(uint32_t word)
{
	return vgetq_lane_u32(vreinterpretq_u32_u8(substitute_and_shift(vreinterpretq_u8_u32(vdupq_n_u32(word)))), 0);
}

#include "aegis_template.h"
#include "cfb_template.h"
#include "block_template.h"

const am_aes_path am_aes_armv8 = {"armv8", AM_CPU_AES, AM_AES_FUNCTIONS};

#endif
