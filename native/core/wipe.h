/* Erases secrets from memory. */
#ifndef AM_WIPE_H
#define AM_WIPE_H

#include <stddef.h>
#include <string.h>

static inline void
am_wipe(void *data, size_t len)
{
	if (len == 0)
		return;
	memset(data, 0, len);
	/* The optimiser must assume that this reads the zeros. */
	__asm__ __volatile__("" : : "r"(data) : "memory");
}

#endif
