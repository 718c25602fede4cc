/* What the check programs share. */
#ifndef CHECK_H
#define CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "aegis.h"

#define CHECK(condition) \
	((condition) ? (void) 0 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), abort()))

#define BYTES(literal) ((am_bytes) {(const uint8_t *) (literal), sizeof(literal) - 1})

/* No spare byte at the end, so that ASan sees any overrun. */
static inline uint8_t *
allocate(size_t len)
{
	uint8_t    *memory = malloc(len);

	CHECK(memory != NULL);
	return memory;
}

static inline uint8_t *
duplicate(am_bytes bytes)
{
	return memcpy(allocate(bytes.len), bytes.data, bytes.len);
}

static inline bool
all_zero(const uint8_t *data, size_t len)
{
	return len == 0 || (data[0] == 0 && memcmp(data, data + 1, len - 1) == 0);
}

/* Splits up to len bytes off the front of input. */
static inline am_bytes
take(am_bytes *input, size_t len)
{
	const am_bytes front = {input->data, len < input->len ? len : input->len};

	input->data += front.len;
	input->len -= front.len;
	return front;
}

static inline uint8_t
take_byte(am_bytes *input)
{
	return input->len > 0 ? take(input, 1).data[0] : 0;
}

#endif
