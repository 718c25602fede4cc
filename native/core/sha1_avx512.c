/* SHA-1 on AVX-512, 16 streams to a register. */
#include "cpu.h"
#include "sha1.h"

#ifdef AM_X86

typedef uint32_t vector __attribute__((vector_size(64), may_alias));

#define TARGET __attribute__((target("avx512f")))
#define VECTOR vector
#define REGISTER "v"

#define VECTORS 1
#define KERNEL narrow
#include "sha1_lanes_template.h"

#define VECTORS 3
#define KERNEL wide
#include "sha1_lanes_template.h"

const am_sha1_path am_sha1_avx512 = {"avx512", AM_CPU_AVX512, NULL, {&narrow, &wide}};

#endif
