/* AES-NI in the SSE encoding, which every CPU with AES-NI can run. */
#include "aes.h"
#include "cpu.h"

#ifdef AM_X86

#define TARGET __attribute__((target("aes,sse4.1")))
#include "aes_ni_template.h"

const am_aes_path am_aes_ni = {"aes-ni", AM_CPU_AES, AM_AES_FUNCTIONS};

#endif
