/*
 * Transfers whose lengths overflow 32 bits, or exceed the device's largest RDMA.
 *
 * The source is one stretch of pattern, mapped over and over. The destination is fresh memory: a
 * thread follows the transfer, checks each stretch once it has landed, and gives its pages back.
 */
#include "harness.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/param.h>

/* No power of two is a multiple of this, so an offset that wraps lands on other bytes. */
#define STRETCH (6 * MIB)

static uint8_t *memory;
static size_t length;
static pthread_t checker;
static atomic_bool finished;

static void reserve(size_t len)
{
	length = len;
	memory = mmap(NULL, roundup(len, STRETCH), PROT_READ | PROT_WRITE,
		      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (memory == MAP_FAILED)
		skip("not enough address space");
}

static void become_source(size_t len)
{
	int fd = memfd_create("stretch", MFD_CLOEXEC);

	reserve(len);
	EQUAL(write(fd, buffer(STRETCH, 1), STRETCH), STRETCH);
	for (size_t at = 0; at < len; at += STRETCH)
		CHECK(mmap(memory + at, STRETCH, PROT_READ, MAP_SHARED | MAP_FIXED, fd, 0) !=
		      MAP_FAILED);
	close(fd);
}

static void *check_stretches(void *want)
{
	for (size_t at = 0; at < length; at += STRETCH) {
		size_t len = MIN(STRETCH, length - at);

		for (;; usleep(500)) {
			bool last_chance = finished;

			if (has_landed(memory + at, want, len))
				break;
			if (last_chance)
				fail("the stretch at %zu is wrong", at);
		}
		if (len == STRETCH)
			OK(madvise(memory + at, len, MADV_DONTNEED));
	}
	return NULL;
}

static void become_destination(size_t len)
{
	reserve(len);
	madvise(memory, len, MADV_HUGEPAGE);
	fill(memory + len, GUARD, BLANK);
	OK(pthread_create(&checker, NULL, check_stretches, buffer(STRETCH, 1)));
}

static void verify_destination(void)
{
	finished = true;
	OK(pthread_join(checker, NULL));
	verify(memory + length, GUARD, BLANK);
}

static void message_beyond_4_gib(void)
{
	START();
	(rank ? become_destination : become_source)(4 * GIB + MIB + 5);
	if (rank == 0) {
		done(SEND(1, memory, length));
		return;
	}
	EQUAL(done(RECV(ANY_RANK, memory, length)).len, length);
	verify_destination();
}

static void truncated_beyond_4_gib(void)
{
	size_t len = 5 * GIB;
	uint8_t *in = buffer(MIB, BLANK);

	START();
	if (rank == 0) {
		become_source(len);
		done(SEND(1, memory, len));
		return;
	}
	EQUAL(failed(RECV(ANY_RANK, in, MIB), FI_ETRUNC, STATUS_ANY).olen, len - MIB);
	verify_buffer(in, MIB, 1);
}

static void rma_beyond_1_gib(bool writing)
{
	bool destination = rank == writing;

	START(.caps = FI_RMA);
	(destination ? become_destination : become_source)(GIB + MIB + 5);

	struct window window = expose(1, memory, length,
				      writing ? FI_REMOTE_WRITE : FI_REMOTE_READ);

	if (rank == 0)
		done(writing ? WRITE(1, memory, length, window, .flags = FI_DELIVERY_COMPLETE)
			     : READ(1, memory, length, window));
	barrier_asleep();
	if (destination)
		verify_destination();
}

static void write_beyond_1_gib(void)
{
	rma_beyond_1_gib(true);
}

static void read_beyond_1_gib(void)
{
	rma_beyond_1_gib(false);
}

const struct test_case cases[] = {
	TAGGED_CASE(message_beyond_4_gib, 2),
	CASE(truncated_beyond_4_gib, 2),
	CASE(write_beyond_1_gib, 2),
	CASE(read_beyond_1_gib, 2),
	{0},
};
