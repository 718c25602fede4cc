/* AES-NI with three operands, which saves copying registers. */
#include "aes.h"
#include "cpu.h"

#ifdef AM_X86

#define TARGET __attribute__((target("aes,avx2")))
#include "aes_ni_template.h"

const am_aes_path am_aes_ni_avx2 = {"aes-ni-avx2", AM_CPU_AES | AM_CPU_AVX2, AM_AES_FUNCTIONS};

#endif
