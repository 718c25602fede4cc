/* SHA-1 on AVX2, 8 streams to a register. */
#include "cpu.h"
#include "sha1.h"

#ifdef AM_X86

typedef uint32_t vector __attribute__((vector_size(32), may_alias));

#define TARGET __attribute__((target("avx2")))
#define VECTOR vector
#define REGISTER "x"

#define VECTORS 1
#define KERNEL narrow
#include "sha1_lanes_template.h"

#define VECTORS 2
#define KERNEL wide
#include "sha1_lanes_template.h"

const am_sha1_path am_sha1_avx2 = {"avx2", AM_CPU_AVX2, NULL, {&narrow, &wide}};

#endif
