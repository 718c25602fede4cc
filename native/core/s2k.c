/*
 * A key is the SHA-1 of salt and passphrase, repeated for `count` bytes. A key
 * of over 20 bytes goes on with a second hash, of a zero byte and then the same.
 *
 * That input is periodic, so its blocks recur: each is expanded once, into a
 * table, and the kernels run only the rounds. Hashes are sorted by length, so
 * that the lanes of a kernel end at about the same time.
 */
#include "s2k.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "util.h"
#include "wipe.h"

/* A larger table would not stay in the CPU's cache. */
#define MAX_TABLE_BYTES (4 << 20)

/* Each path is timed this often and its best time counts, in case the thread is descheduled. */
#define MEASUREMENTS 4

/* One SHA-1 hash to compute. A key needs one, or two if it is longer than a digest. */
typedef struct
{
	am_s2k	   *key;
	size_t		zeros;			/* bytes before the first salt */
	size_t		len;			/* bytes to hash, the zeros included */
} hash_job;

typedef struct
{
	size_t		period;			/* blocks until the salted input repeats */
	uint32_t   *table;			/* NULL: expand every block as it comes */
	size_t		table_bytes;
} batch;

/* The jobs that share a kernel. */
typedef struct
{
	const am_sha1_kernel *kernel;
	const hash_job *jobs;		/* longest first */
	size_t		count;
	_Alignas(64) uint32_t state[AM_SHA1_WORDS * AM_SHA1_MAX_LANES];
	_Alignas(64) uint32_t schedule[AM_SHA1_ROUNDS * AM_SHA1_MAX_LANES];
	uint8_t		blocks[AM_SHA1_BLOCK * AM_SHA1_MAX_LANES];
} group;

/* Writes len bytes of the job's input, from offset on. */
static void
read_input(uint8_t *out, const hash_job *job, size_t offset, size_t len)
{
	const am_bytes passphrase = job->key->passphrase;
	const size_t salt_len = job->key->salt_len;
	size_t		at;

	for (; offset < job->zeros && len > 0; offset++, len--)
		*out++ = 0;
	at = (offset - job->zeros) % (salt_len + passphrase.len);
	while (len > 0)
	{
		const bool	in_salt = at < salt_len;
		const size_t take = AM_MIN(len, salt_len + (in_salt ? 0 : passphrase.len) - at);

		memcpy(out, in_salt ? job->key->salt + at : passphrase.data + (at - salt_len), take);
		out += take;
		len -= take;
		at = in_salt ? salt_len : 0;
	}
}

/* Hashes the input from `done` on, as one stream, and stores the job's part of the key. */
static void
finish_job(const hash_job *job, uint32_t *state, size_t done)
{
	uint8_t		block[AM_SHA1_BLOCK];

	for (; job->len - done >= AM_SHA1_BLOCK; done += AM_SHA1_BLOCK)
	{
		read_input(block, job, done, AM_SHA1_BLOCK);
		am_sha1_compressor() (state, block, 1);
	}
	read_input(block, job, done, job->len - done);
	am_sha1_finish(job->key->key + job->zeros * AM_SHA1_DIGEST, state, (am_bytes) {block, job->len - done}, job->len);
	am_wipe(block, sizeof(block));
}

static void
run_alone(const hash_job *job)
{
	uint32_t	state[AM_SHA1_WORDS];

	memcpy(state, am_sha1_initial, sizeof(state));
	finish_job(job, state, 0);
}

static void
expand_block(group *g, size_t index, uint32_t *schedule)
{
	for (size_t lane = 0; lane < g->count; lane++)
		read_input(g->blocks + lane * AM_SHA1_BLOCK, &g->jobs[lane], index * AM_SHA1_BLOCK, AM_SHA1_BLOCK);
	g->kernel->expand(schedule, g->blocks);
}

/* Runs the blocks from `from` up to `to` on every lane. Calls must follow on from block 0. */
static void
advance(group *g, const batch *b, size_t from, size_t to)
{
	const size_t stride = AM_SHA1_ROUNDS * g->kernel->lanes;

	while (from < to)
	{
		/* Block 0 may start with a zero byte, so the table holds blocks 1 to period. */
		const size_t slot = (from - 1) % b->period;
		uint32_t   *schedule = from == 0 || b->table == NULL ? g->schedule : b->table + slot * stride;
		size_t		run = 1;

		if (from <= b->period || b->table == NULL)
			expand_block(g, from, schedule);
		else
			run = AM_MIN(b->period - slot, to - from);
		g->kernel->run(g->state, schedule, run);
		from += run;
	}
}

static void
run_group(const batch *b, const am_sha1_kernel *kernel, const hash_job *jobs, size_t count)
{
	const size_t lanes = kernel->lanes;
	group		g;
	size_t		done = 0;

	g.kernel = kernel;
	g.jobs = jobs;
	g.count = count;
	memset(g.blocks, 0, lanes * AM_SHA1_BLOCK);
	for (size_t word = 0; word < AM_SHA1_WORDS; word++)
		for (size_t lane = 0; lane < lanes; lane++)
			g.state[word * lanes + lane] = am_sha1_initial[word];

	for (size_t lane = count; lane-- > 0;)
	{
		const size_t whole_blocks = jobs[lane].len / AM_SHA1_BLOCK;
		uint32_t	state[AM_SHA1_WORDS];

		advance(&g, b, done, whole_blocks);
		done = whole_blocks;
		for (size_t word = 0; word < AM_SHA1_WORDS; word++)
			state[word] = g.state[word * lanes + lane];
		finish_job(&jobs[lane], state, done * AM_SHA1_BLOCK);
	}
	am_wipe(g.state, lanes * sizeof(am_sha1_initial));
	am_wipe(g.schedule, lanes * AM_SHA1_ROUNDS * sizeof(uint32_t));
	am_wipe(g.blocks, lanes * AM_SHA1_BLOCK);
}

/* The narrowest kernel that takes all the jobs at once, or else the widest. */
static const am_sha1_kernel *
kernel_for(const am_sha1_path *path, size_t jobs)
{
	size_t		i = 0;

	while (path->kernels[i]->lanes < jobs && path->kernels[i + 1] != NULL)
		i++;
	return path->kernels[i];
}

/* The jobs are salted, sorted longest first, and their passphrases are equally long. */
static void
run_jobs(const am_sha1_path *path, const hash_job *jobs, size_t count)
{
	const size_t schedule_bytes = kernel_for(path, count)->lanes * AM_SHA1_ROUNDS * sizeof(uint32_t);
	batch		b = {.period = AM_S2K_SALT + jobs->key->passphrase.len};

	/* Divide by the greatest common divisor with the block size. */
	for (size_t factor = 1; factor < AM_SHA1_BLOCK && b.period % 2 == 0; factor *= 2)
		b.period /= 2;
	if (b.period <= MAX_TABLE_BYTES / schedule_bytes)
	{
		b.table_bytes = b.period * schedule_bytes;
		b.table = aligned_alloc(64, b.table_bytes);
	}

	while (count > 0)
	{
		const am_sha1_kernel *kernel = kernel_for(path, count);
		const size_t take = AM_MIN(count, kernel->lanes);

		run_group(&b, kernel, jobs, take);
		jobs += take;
		count -= take;
	}
	if (b.table != NULL)
		am_wipe(b.table, b.table_bytes);
	free(b.table);
}

static int
by_period_then_longest(const void *left, const void *right)
{
	const hash_job *a = left;
	const hash_job *b = right;

	if (a->key->passphrase.len != b->key->passphrase.len)
		return a->key->passphrase.len < b->key->passphrase.len ? -1 : 1;
	return (a->len < b->len) - (a->len > b->len);
}

/* `jobs` must have room for two jobs for each key. */
static void
derive(am_s2k *keys, size_t count, hash_job *jobs)
{
	size_t		queued = 0;

	for (am_s2k *key = keys; key < keys + count; key++)
		for (size_t zeros = 0; zeros * AM_SHA1_DIGEST < key->key_len; zeros++)
		{
			const size_t once = key->salt_len + key->passphrase.len;

			if (key->count > once)
				jobs[queued++] = (hash_job) {key, zeros, zeros + key->count};
			else
				run_alone(&(hash_job) {key, zeros, zeros + once});
		}
	qsort(jobs, queued, sizeof(*jobs), by_period_then_longest);
	for (size_t first = 0, end = 0; first < queued; first = end)
	{
		while (end < queued && jobs[end].key->passphrase.len == jobs[first].key->passphrase.len)
			end++;
		run_jobs(end - first <= 2 ? am_sha1_for_few() : am_s2k_batch_path(), jobs + first, end - first);
	}
}

void
am_s2k_derive(am_s2k *keys, size_t count)
{
	hash_job   *jobs = count > 1 ? calloc(count, 2 * sizeof(*jobs)) : NULL;
	hash_job	for_one[2];

	if (jobs != NULL)
		derive(keys, count, jobs);
	else
		for (size_t i = 0; i < count; i++)
			derive(&keys[i], 1, for_one);
	free(jobs);
}

/* Seconds that a short derivation takes on this path, with every lane busy. */
static double
measure(const am_sha1_path *path)
{
	static const uint8_t passphrase[32];
	const size_t lanes = kernel_for(path, AM_SHA1_MAX_LANES)->lanes;
	am_s2k		key = {.passphrase = {passphrase, sizeof(passphrase)}, .salt_len = AM_S2K_SALT};
	hash_job	jobs[AM_SHA1_MAX_LANES];
	struct timespec start;
	struct timespec end;

	for (size_t lane = 0; lane < lanes; lane++)
		jobs[lane] = (hash_job) {&key, 0, 65536};
	timespec_get(&start, TIME_UTC);
	run_jobs(path, jobs, lanes);
	timespec_get(&end, TIME_UTC);
	return ((double) (end.tv_sec - start.tv_sec) + (double) (end.tv_nsec - start.tv_nsec) / 1e9) / (double) lanes;
}

static const am_sha1_path *
measure_fastest(void)
{
	const am_sha1_path *fastest = am_sha1_for_few();
	const am_sha1_path *path;
	double		best = 0;

	for (int round = 0; round < MEASUREMENTS; round++)
		for (size_t i = 0; (path = am_sha1_available(i)) != NULL; i++)
		{
			const double seconds = measure(path);

			/* The clock may have been set back. */
			if (seconds > 0 && (best == 0 || seconds < best))
			{
				best = seconds;
				fastest = path;
			}
		}
	return fastest;
}

const am_sha1_path *
am_s2k_batch_path(void)
{
	static const am_sha1_path *_Atomic fastest;
	const am_sha1_path *forced = am_sha1_forced();

	if (forced != NULL)
		return forced;
	/* Several threads may measure at once. Any of their results will do. */
	if (fastest == NULL)
		fastest = measure_fastest();
	return fastest;
}
