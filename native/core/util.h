/* Small helpers, private to the core. */
#ifndef AM_UTIL_H
#define AM_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define AM_INLINE static inline __attribute__((always_inline))
#define AM_LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define AM_MIN(a, b) ((a) < (b) ? (a) : (b))
#define AM_PASTE_(a, b) a##b
#define AM_PASTE(a, b) AM_PASTE_(a, b)

/* Arrays stay in registers only if every loop over them is unrolled, at -O2 too. */
#if defined(AM_NO_UNROLL)
#define AM_UNROLL
#elif defined(__clang__)
#define AM_UNROLL _Pragma("unroll")
#else
#define AM_UNROLL _Pragma("GCC unroll 80")
#endif

/* Marks the result of comparing secrets as public, for the constant-time check. */
#ifdef AM_CHECK_CONSTANT_TIME
#include <valgrind/memcheck.h>
#define AM_DECLASSIFY(variable) VALGRIND_MAKE_MEM_DEFINED(&(variable), sizeof(variable))
#else
#define AM_DECLASSIFY(variable) ((void) 0)
#endif

AM_INLINE uint32_t
am_load_be32(const uint8_t *p)
{
	return (uint32_t) p[0] << 24 | (uint32_t) p[1] << 16 | (uint32_t) p[2] << 8 | p[3];
}

AM_INLINE uint32_t
am_load_le32(const uint8_t *p)
{
	return (uint32_t) p[3] << 24 | (uint32_t) p[2] << 16 | (uint32_t) p[1] << 8 | p[0];
}

AM_INLINE void
am_store_be32(uint8_t *p, uint32_t value)
{
	p[0] = (uint8_t) (value >> 24);
	p[1] = (uint8_t) (value >> 16);
	p[2] = (uint8_t) (value >> 8);
	p[3] = (uint8_t) value;
}

AM_INLINE void
am_store_le32(uint8_t *p, uint32_t value)
{
	am_store_be32(p, __builtin_bswap32(value));
}

/* Takes the same time wherever the two differ. */
static inline bool
am_equal(const uint8_t *a, const uint8_t *b, size_t len)
{
	unsigned	difference = 0;
	bool		equal;

	for (size_t i = 0; i < len; i++)
	{
		difference |= a[i] ^ b[i];
		__asm__("" : "+r"(difference)); /* or the optimiser may stop early */
	}
	equal = difference == 0;
	AM_DECLASSIFY(equal);
	return equal;
}

#endif
