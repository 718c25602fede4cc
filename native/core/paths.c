#include "paths.h"

#include <stdatomic.h>

#include "aes.h"
#include "cpu.h"
#include "s2k.h"
#include "sha256.h"
#include "util.h"

/* Best first. The last one runs anywhere. */
static const am_aes_path *const aes_paths[] = {
#if defined(AM_X86)
	&am_aes_ni_avx512, &am_aes_ni_avx2, &am_aes_ni,
#elif defined(AM_ARM)
	&am_aes_armv8,
#endif
	&am_aes_bitsliced,
};

static _Atomic unsigned features;
static const am_aes_path *_Atomic aes_current = &am_aes_bitsliced;

static const am_aes_path *
aes_available(size_t index)
{
	for (size_t i = 0; i < AM_LENGTH(aes_paths); i++)
		if ((aes_paths[i]->needs & ~features) == 0 && index-- == 0)
			return aes_paths[i];
	return NULL;
}

void
am_init(void)
{
	features = am_cpu_features();
	aes_current = aes_available(0);
	am_sha1_init(features);
	am_sha256_choose(features);
}

const am_aes_path *
am_aes_current(void)
{
	return aes_current;
}

const char *
am_path_available(am_primitive primitive, size_t index)
{
	if (primitive == AM_AES)
		return aes_available(index) != NULL ? aes_available(index)->name : NULL;
	return am_sha1_available(index) != NULL ? am_sha1_available(index)->name : NULL;
}

const char *
am_path_current(am_primitive primitive)
{
	return primitive == AM_AES ? am_aes_current()->name : am_s2k_batch_path()->name;
}

bool
am_path_force(am_primitive primitive, const char *name)
{
	size_t		index = 0;

	for (; name != NULL; index++)
	{
		const char *available = am_path_available(primitive, index);

		if (available == NULL)
			return false;
		if (strcmp(available, name) == 0)
			break;
	}
	if (primitive == AM_AES)
		aes_current = aes_available(index);
	else
	{
		am_sha1_force(name != NULL ? am_sha1_available(index) : NULL);
		/* SHA-256 follows, so that its portable code is tested too. */
		am_sha256_choose(name != NULL && strcmp(name, "portable") == 0 ? 0 : features);
	}
	return true;
}
