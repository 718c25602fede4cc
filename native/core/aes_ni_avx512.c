/* AES-NI with AVX-512's three-input logic, on 128-bit registers. */
#include "aes.h"
#include "cpu.h"

#ifdef AM_X86

#define TARGET __attribute__((target("aes,avx512f,avx512vl")))
#include "aes_ni_template.h"

const am_aes_path am_aes_ni_avx512 = {"aes-ni-avx512", AM_CPU_AES | AM_CPU_AVX512, AM_AES_FUNCTIONS};

#endif
