/* Counters. */
#include "harness.h"

#include <pthread.h>
#include <sched.h>

static struct fid_cntr *sends, *recvs, *writes, *reads;

static struct fid_cntr *open_counter(uint64_t events)
{
	struct fi_cntr_attr attr = {.events = FI_CNTR_EVENTS_COMP, .wait_obj = FI_WAIT_UNSPEC};
	struct fid_cntr *cntr;

	OK(fi_cntr_open(me.domain, &attr, &cntr, NULL));
	close_later(&cntr->fid);
	if (events)
		OK(fi_ep_bind(me.ep, &cntr->fid, events));
	return cntr;
}

/* On fabric efa the CQ then gets errors only, so the counters are all there is to go by. */
static void start(void)
{
	PREPARE(.caps = FI_RMA | (variant == DIRECT ? 0 : FI_ATOMIC),
		.cq_bind = variant == DIRECT ? 0 : FI_SELECTIVE_COMPLETION);
	sends = open_counter(FI_SEND);
	recvs = open_counter(FI_RECV);
	writes = open_counter(FI_WRITE);
	reads = open_counter(FI_READ);
	join();
}

static void expect_counts(uint64_t sent, uint64_t got, uint64_t written, uint64_t read)
{
	struct fid_cntr *counters[] = {sends, recvs, writes, reads};
	uint64_t want[] = {sent, got, written, read};

	for (size_t i = 0; i < COUNT(want); i++) {
		note("counter %zu, waiting for %d", i, (int)want[i]);
		OK(fi_cntr_wait(counters[i], want[i], -1));
		EQUAL(fi_cntr_read(counters[i]), want[i]);
		EQUAL(fi_cntr_readerr(counters[i]), 0);
	}
}

static void set_and_add(void)
{
	OPEN_DOMAIN();

	struct fid_cntr *cntr = open_counter(0);

	EQUAL(fi_cntr_read(cntr), 0);
	OK(fi_cntr_set(cntr, 1ull << 40));
	OK(fi_cntr_add(cntr, 2));
	OK(fi_cntr_seterr(cntr, 5));
	OK(fi_cntr_adderr(cntr, 1));
	EQUAL(fi_cntr_read(cntr), (1ull << 40) + 2);
	EQUAL(fi_cntr_readerr(cntr), 6);
	OK(fi_cntr_wait(cntr, 1ull << 40, 0));
	EQUAL(fi_cntr_wait(cntr, 1ull << 41, 0), -FI_ETIMEDOUT);

	double began = seconds(CLOCK_MONOTONIC);

	EQUAL(fi_cntr_wait(cntr, 1ull << 41, 30), -FI_ETIMEDOUT);
	CHECK(seconds(CLOCK_MONOTONIC) - began >= 0.028);
}

static void messages(void)
{
	uint64_t count = 0;

	start();
	for (size_t i = 0; i < COUNT(sizes); i++) {
		size_t len = sizes[i];
		uint8_t *in = buffer(len, BLANK);

		RECV(ANY_RANK, in, len);
		SEND(!rank, buffer(len, i + 1), len, .form = len < 100 && i % 2 ? INJECT : SIMPLE);
		count++;
		expect_counts(count, count, 0, 0);
		verify_buffer(in, len, i + 1);
	}
}

static void rma_and_atomics(void)
{
	uint8_t *target = buffer(MIB, BLANK), *in = buffer(MIB, BLANK);
	uint64_t zero = 0, old;

	start();

	struct window w = expose(1, target, MIB, REMOTE_ACCESS);

	if (rank == 0) {
		WRITE(1, buffer(8, 2), 8, w, .form = INJECT);
		expect_counts(0, 0, 1, 0);
		WRITE(1, buffer(MIB, 1), MIB, w, .flags = FI_DELIVERY_COMPLETE);
		expect_counts(0, 0, 2, 0);
		READ(1, in, MIB, w, .form = MESSAGE);
		expect_counts(0, 0, 2, 1);
		verify_buffer(in, MIB, 1);
		POST(fi_inject_atomic(me.ep, &zero, 1, me.peer[1], w.addr, w.key, FI_UINT64,
				      FI_SUM));
		POST(fi_fetch_atomic(me.ep, &zero, 1, NULL, &old, NULL, me.peer[1], w.addr, w.key,
				     FI_UINT64, FI_SUM, NULL));
		expect_counts(0, 0, 3, 2);
		verify(&old, sizeof old, 1);
	}
	barrier();
	if (rank == 1)
		expect_counts(0, 0, 0, 0);
}

static void beside_completions(void)
{
	start();

	struct window window = expose(1, buffer(64, BLANK), 64, REMOTE_ACCESS);

	swap_messages();
	done(WRITE(1, buffer(64, 1), 64, window));
	done(READ(1, buffer(64, BLANK), 64, window));
	expect_counts(1, 1, 1, 1);
}

static void reading_makes_progress(void)
{
	uint8_t *in = buffer(MIB, BLANK);

	PREPARE(.cq_bind = FI_SELECTIVE_COMPLETION);

	struct fid_cntr *both = open_counter(FI_SEND | FI_RECV);

	join();
	RECV(ANY_RANK, in, MIB);
	SEND(!rank, buffer(MIB, 1), MIB);
	while (fi_cntr_read(both) < 2)
		sched_yield();
	verify_buffer(in, MIB, 1);
}

static void errors_are_counted_apart(void)
{
	start();

	void *read = READ(!rank, buffer(8, BLANK), 8, ((struct window){4096, 12345}));

	failed(read, FI_EINVAL, STATUS_BAD_ADDRESS);
	EQUAL(fi_cntr_readerr(reads), 1);
	EQUAL(fi_cntr_read(reads), 0);
}

static void error_ends_a_wait(void)
{
	start();
	if (rank == 0) {
		usleep(100000);
		SEND(1, buffer(20, 1), 20);
		return;
	}

	void *recv = RECV(ANY_RANK, buffer(10, BLANK), 10);

	EQUAL(fi_cntr_wait(recvs, 1, -1), -FI_EAVAIL);
	EQUAL(fi_cntr_readerr(recvs), 1);
	failed(recv, FI_ETRUNC, STATUS_ANY);
}

static void *add_later(void *cntr)
{
	usleep(20000);
	OK(fi_cntr_add(cntr, 3));
	return NULL;
}

static void another_thread_ends_a_wait(void)
{
	pthread_t thread;

	start();
	OK(pthread_create(&thread, NULL, add_later, recvs));
	OK(fi_cntr_wait(recvs, 3, -1));
	OK(pthread_join(thread, NULL));
}

const struct test_case cases[] = {
	CASE(set_and_add, 1),
	CASE(messages, 2),
	TAGGED_CASE(messages, 2),
	CASE(rma_and_atomics, 2),
	DIRECT_CASE(beside_completions, 2),
	CASE(reading_makes_progress, 2),
	CASE(errors_are_counted_apart, 2),
	DIRECT_CASE(errors_are_counted_apart, 2),
	CASE(error_ends_a_wait, 2),
	CASE(another_thread_ends_a_wait, 1),
	{0},
};
