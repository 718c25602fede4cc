/* The instructions that this CPU and its operating system offer. */
#ifndef AM_CPU_H
#define AM_CPU_H

#if defined(__x86_64__)
#define AM_X86 1
#elif defined(__aarch64__) && defined(__AARCH64EL__)
#define AM_ARM 1
#endif

enum
{
	AM_CPU_AES = 1 << 0,
	AM_CPU_SHA1 = 1 << 1,
	AM_CPU_AVX2 = 1 << 2,
	AM_CPU_AVX512 = 1 << 3,		/* F and VL */
};

extern unsigned am_cpu_features(void);

#endif
