/* libFuzzer's entry points. */
#ifndef FUZZ_H
#define FUZZ_H

#include "check.h"
#include "paths.h"

extern int	LLVMFuzzerInitialize(int *argc, char ***argv);
extern int	LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int
LLVMFuzzerInitialize(int *argc, char ***argv)
{
	(void) argc;
	(void) argv;
	am_init();
	return 0;
}

/* A byte of input picks the paths; past the end of a list is the automatic choice. */
static void
choose_paths(uint8_t choice)
{
	CHECK(am_path_force(AM_AES, am_path_available(AM_AES, choice & 7)));
	CHECK(am_path_force(AM_S2K, am_path_available(AM_S2K, choice >> 3 & 7)));
}

#endif
