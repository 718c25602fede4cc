#include "cpu.h"

#if defined(AM_X86)

#include <cpuid.h>

#define SAVES_YMM 0x06
#define SAVES_ZMM 0xe6
#define HAS_ALL(word, bits) (((word) & (bits)) == (bits))

/* The registers that the operating system saves when it switches tasks. */
static unsigned
saved_registers(void)
{
	unsigned	low,
				high;

	__asm__ __volatile__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
	return low;
}

unsigned
am_cpu_features(void)
{
	unsigned	eax,
				ebx,
				ecx,
				edx;
	unsigned	saved = 0;
	unsigned	features = 0;

	if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !HAS_ALL(ecx, bit_SSSE3 | bit_SSE4_1))
		return 0;
	if (ecx & bit_AES)
		features |= AM_CPU_AES;
	if (HAS_ALL(ecx, bit_OSXSAVE | bit_AVX))
		saved = saved_registers();

	if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx))
		return features;
	if (ebx & bit_SHA)
		features |= AM_CPU_SHA1;
	if (HAS_ALL(saved, SAVES_YMM) && (ebx & bit_AVX2))
		features |= AM_CPU_AVX2;
	if (HAS_ALL(saved, SAVES_ZMM) && HAS_ALL(ebx, bit_AVX2 | bit_AVX512F | bit_AVX512VL))
		features |= AM_CPU_AVX512;
	return features;
}

#elif defined(AM_ARM) && defined(__linux__)

#include <sys/auxv.h>

unsigned
am_cpu_features(void)
{
	unsigned long capabilities = getauxval(AT_HWCAP);

	return (capabilities & HWCAP_AES ? AM_CPU_AES : 0) | (capabilities & HWCAP_SHA1 ? AM_CPU_SHA1 : 0);
}

#else

/* With no way to ask, trust what the compiler assumes (as on Apple's CPUs). */
unsigned
am_cpu_features(void)
{
#if defined(AM_ARM) && defined(__ARM_FEATURE_AES) && defined(__ARM_FEATURE_SHA2)
	return AM_CPU_AES | AM_CPU_SHA1;
#else
	return 0;
#endif
}

#endif
