#include "paths.h"

#include <stdatomic.h>

#include "aes.h"
#include "cpu.h"
#include "s2k.h"
#include "util.h"

/* Each path's best time counts, so that being descheduled once changes nothing. */
#define MEASUREMENTS 4

/* Best first. The last of each list runs anywhere. */
static const am_aes_path *const aes_paths[] = {
#if defined(AM_X86)
	&am_aes_ni_avx512, &am_aes_ni_avx2, &am_aes_ni,
#elif defined(AM_ARM)
	&am_aes_armv8,
#endif
	&am_aes_bitsliced,
};

static const am_sha1_path *const sha1_paths[] = {
#if defined(AM_X86)
	&am_sha1_ni, &am_sha1_avx512, &am_sha1_avx2,
#elif defined(AM_ARM)
	&am_sha1_armv8,
#endif
	&am_sha1_portable,
};

static _Atomic unsigned features;
static const am_aes_path *_Atomic aes_current = &am_aes_bitsliced;
static const am_sha1_path *_Atomic sha1_one_stream = &am_sha1_portable;
static const am_sha1_path *_Atomic sha1_forced;
static const am_sha1_path *_Atomic sha1_fastest;

static const am_aes_path *
aes_available(size_t index)
{
	for (size_t i = 0; i < AM_LENGTH(aes_paths); i++)
		if ((aes_paths[i]->needs & ~features) == 0 && index-- == 0)
			return aes_paths[i];
	return NULL;
}

static const am_sha1_path *
sha1_available(size_t index)
{
	for (size_t i = 0; i < AM_LENGTH(sha1_paths); i++)
		if ((sha1_paths[i]->needs & ~features) == 0 && index-- == 0)
			return sha1_paths[i];
	return NULL;
}

void
am_init(void)
{
	size_t		index = 0;

	features = am_cpu_features();
	aes_current = aes_available(0);
	while (sha1_available(index)->compress == NULL)
		index++;
	sha1_one_stream = sha1_available(index);
}

const am_aes_path *
am_aes_current(void)
{
	return aes_current;
}

am_sha1_compress
am_sha1_compressor(void)
{
	const am_sha1_compress compress = am_sha1_for_few()->compress;

	return compress != NULL ? compress : sha1_one_stream->compress;
}

const am_sha1_path *
am_sha1_for_few(void)
{
	const am_sha1_path *forced = sha1_forced;

	return forced != NULL ? forced : sha1_one_stream;
}

static const am_sha1_path *
measure_fastest(void)
{
	const am_sha1_path *fastest = sha1_one_stream;
	const am_sha1_path *path;
	double		best = 0;

	for (int round = 0; round < MEASUREMENTS; round++)
		for (size_t i = 0; (path = sha1_available(i)) != NULL; i++)
		{
			const double seconds = am_s2k_measure(path);

			/* The clock may have been set back. */
			if (seconds > 0 && (best == 0 || seconds < best))
			{
				best = seconds;
				fastest = path;
			}
		}
	return fastest;
}

/* Threads that arrive together each measure, and any of their answers will do. */
const am_sha1_path *
am_sha1_for_many(void)
{
	const am_sha1_path *forced = sha1_forced;

	if (forced != NULL)
		return forced;
	if (sha1_fastest == NULL)
		sha1_fastest = measure_fastest();
	return sha1_fastest;
}

const char *
am_path_available(am_primitive primitive, size_t index)
{
	if (primitive == AM_AES)
		return aes_available(index) != NULL ? aes_available(index)->name : NULL;
	return sha1_available(index) != NULL ? sha1_available(index)->name : NULL;
}

const char *
am_path_current(am_primitive primitive)
{
	return primitive == AM_AES ? am_aes_current()->name : am_sha1_for_many()->name;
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
		sha1_forced = name != NULL ? sha1_available(index) : NULL;
	return true;
}
