/* Correct and faulty uses of the provider, for Valgrind and the sanitizers to tell apart. */
#include "../fabric/harness.h"

#include <pthread.h>
#include <stdatomic.h>

#define CAPS (FI_TAGGED | FI_RMA | FI_ATOMIC)

/* Memory that Valgrind knows to be uninitialised, unlike `buffer`'s. */
static uint8_t *fresh(size_t len)
{
	uint8_t *buf = malloc(len);

	CHECK(buf);
	return buf;
}

/* The adapter's thread takes what comes while the receiver sleeps. */
static void correct_messages(void)
{
	START(.caps = variant == DIRECT ? 0 : CAPS);
	for (size_t i = 0; i < 3 * (variant == DIRECT ? 2 : COUNT(size_classes)); i++) {
		size_t len = variant == DIRECT ? (i / 3 ? PACKET_SIZE : 8) : size_classes[i / 3];
		bool is_late = i % 3 == 1 && variant != DIRECT;
		uint8_t *buf = rank ? fresh(len) : buffer(len, 1 + i);
		void *work = rank && !is_late ? RECV(0, buf, len) : NULL;

		barrier();
		if (!rank)
			work = SEND(1, buf, len);
		else if (i % 3)
			usleep(50000);
		done(work ? work : RECV(0, buf, len));
		verify(buf, len, 1 + i);
	}
}

/* A device sends padding as it does any byte, and nothing that comes later is the worse for it. */
static void move_uninitialised_bytes(void)
{
	struct window window = expose(1, fresh(MIB), MIB, REMOTE_ACCESS);

	if (!rank)
		done(READ(1, fresh(MIB), MIB, window));
	for (int i = 0; i < 16; i++) {
		size_t len = i < 2 ? MIB : 64 * KIB;

		done(rank == i % 2 ? SEND(!rank, fresh(len), len) : RECV(!rank, fresh(len), len));
	}
}

static void correct_rma(void)
{
	START(.caps = CAPS);
	move_uninitialised_bytes();
	for (size_t i = 0; i < 2 * COUNT(size_classes); i++) {
		size_t len = size_classes[i / 2];
		uint8_t *target = fresh(len), *back = fresh(len);
		struct window window = expose(1, target, len, REMOTE_ACCESS);
		uint64_t one = 1, *fetched = (uint64_t *)fresh(8);

		if (!rank) {
			done(WRITE(1, buffer(len, 1 + i), len, window));
			done(READ(1, back, len, window));
			verify(back, len, 1 + i);
			POST(fi_fetch_atomic(me.ep, &one, 1, NULL, fetched, NULL, me.peer[1], window.addr, window.key,
					     FI_UINT64, FI_ATOMIC_READ, back));
			done(back);
			verify(fetched, 8, 1 + i);
			done(SEND(1, NULL, 0));
		} else {
			usleep(i % 2 * 200000);
			done(RECV(0, NULL, 0));
			verify(target, len, 1 + i);
		}
	}
}

/* One target is narrower than a word, and neither has been initialised. */
static void correct_atomics(void)
{
	START(.caps = CAPS);
	for (size_t len = 1; len <= 8; len *= 8) {
		uint8_t *target = fresh(len);
		struct window window = expose(1, target, len, REMOTE_ACCESS);

		if (!rank) {
			POST(fi_atomic(me.ep, buffer(len, len), 1, NULL, me.peer[1], window.addr, window.key,
				       len == 1 ? FI_UINT8 : FI_UINT64, FI_ATOMIC_WRITE, target));
			done(target);
		}
		done(rank ? RECV(0, NULL, 0) : SEND(1, NULL, 0));
		if (rank)
			verify(target, len, len);
	}
}

struct work {
	struct fi_context2 context;
	uint8_t *buf;
	size_t len;
	atomic_bool is_done;
};

/* Only the CQ orders this thread's look at a buffer after another thread's post. */
static void finish(struct work *own)
{
	struct fi_cq_tagged_entry entry;

	while (!own->is_done) {
		ssize_t count = fi_cq_sread(me.cq, &entry, 1, NULL, 5);

		if (count == -FI_EAGAIN)
			continue;
		EQUAL(count, 1);

		struct work *work = entry.op_context;

		verify(work->buf, work->len, work->len);
		free(work->buf);
		work->is_done = true;
	}
}

static void *transfer_from_a_thread(void *tag)
{
	for (size_t i = 0; i < 3 * COUNT(size_classes); i++) {
		size_t len = size_classes[i / 3];
		struct work work = {.buf = fresh(len), .len = len};

		if (!rank)
			fill(work.buf, len, len);
		EQUAL(rank ? fi_trecv(me.ep, work.buf, len, NULL, FI_ADDR_UNSPEC, (uintptr_t)tag, 0, &work) :
			     fi_tsend(me.ep, work.buf, len, NULL, me.peer[1], (uintptr_t)tag, &work), 0);
		finish(&work);
	}
	return NULL;
}

static void correct_threads(void)
{
	pthread_t threads[3];

	START(.caps = CAPS, .threading = FI_THREAD_SAFE, .wait = FI_WAIT_UNSPEC);
	for (uintptr_t i = 0; i < COUNT(threads); i++)
		OK(pthread_create(&threads[i], NULL, transfer_from_a_thread, (void *)i));
	for (size_t i = 0; i < COUNT(threads); i++)
		OK(pthread_join(threads[i], NULL));
}

static void reads_past_the_message(void)
{
	uint8_t *buf = rank ? fresh(200) : buffer(100, 1);

	START(.caps = CAPS);
	done(rank ? RECV(0, buf, 200) : SEND(1, buf, 100));
	if (rank && buf[150] == 1)
		note("it happens to be 1");
}

static void touches_a_receive_in_flight(void)
{
	uint8_t *buf = buffer(100, 1);

	START(.caps = CAPS);
	void *work = rank ? RECV(0, buf, 100) : NULL;
	if (rank && *(volatile uint8_t *)(buf + 50) == 1)
		note("it is not there yet");
	barrier();
	done(rank ? work : SEND(1, buf, 100));
}

static atomic_bool is_posted;

static void *scribble(void *buf)
{
	/* Relaxed, so that it orders nothing. */
	while (!atomic_load_explicit(&is_posted, memory_order_relaxed))
		usleep(1000);
	*(volatile uint8_t *)buf = 0;
	return NULL;
}

static void races_with_its_send(void)
{
	uint8_t *buf = buffer(100, 1);
	pthread_t thread;

	START(.caps = CAPS);
	OK(pthread_create(&thread, NULL, scribble, buf));
	done(rank ? RECV(0, buf, 100) : SEND(1, buf, 100));
	atomic_store_explicit(&is_posted, true, memory_order_relaxed);
	OK(pthread_join(thread, NULL));
}

const struct test_case cases[] = {
	BOTH_FABRICS(correct_messages, 2),
	CASE(correct_rma, 2),
	CASE(correct_atomics, 2),
	CASE(correct_threads, 2),
	CASE(reads_past_the_message, 2),
	CASE(races_with_its_send, 2),
	CASE(touches_a_receive_in_flight, 2),
	{0},
};
