/* ARMv8's crypto intrinsics, for functions marked ARM_CRYPTO, with no compiler flag. */
#ifndef AM_ARM_CRYPTO_H
#define AM_ARM_CRYPTO_H

#ifdef __clang__
#define ARM_CRYPTO __attribute__((target("crypto")))
/* Before version 16, clang's header hides them unless the whole file may use them. */
#if __clang_major__ < 16 && !defined(__ARM_FEATURE_CRYPTO)
#define __ARM_FEATURE_CRYPTO 1
#define __ARM_FEATURE_AES 1
#define __ARM_FEATURE_SHA2 1
#endif
#else
#define ARM_CRYPTO __attribute__((target("+crypto")))
#endif

#include <arm_neon.h>

#endif
