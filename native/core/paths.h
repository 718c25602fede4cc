/* Which implementation of each primitive runs on this CPU. */
#ifndef AM_PATHS_H
#define AM_PATHS_H

#include <stdbool.h>
#include <stddef.h>

typedef enum
{
	AM_AES,						/* AEGIS, and AES for OpenPGP */
	AM_S2K,						/* OpenPGP's key derivation */
} am_primitive;

/* Call once, before anything else in the core. */
extern void am_init(void);

/* The index-th path that this CPU can run, or NULL after the last. */
extern const char *am_path_available(am_primitive primitive, size_t index);
extern const char *am_path_current(am_primitive primitive);

/* NULL returns to the automatic choice. False if this CPU has no such path. */
extern bool am_path_force(am_primitive primitive, const char *name);

#endif
