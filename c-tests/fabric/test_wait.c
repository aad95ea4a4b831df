/* Blocking: fi_cq_sread, wait descriptors and signals. A lost wake-up shows as a timeout. */
#include "harness.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>

static struct fid_cntr *counter;

static void *wait_in_sread(void)
{
	struct fi_cq_tagged_entry entry;

	EQUAL(fi_cq_sread(me.cq, &entry, 1, NULL, -1), 1);
	return entry.op_context;
}

static void block_on(struct fid *fid)
{
	struct pollfd ready = {.events = POLLIN};
	int status = fi_trywait(me.fabric, &fid, 1);

	if (status == -FI_EAGAIN)
		return;
	OK(status);
	OK(fi_control(fid, FI_GETWAIT, &ready.fd));
	EQUAL(poll(&ready, 1, -1), 1);
}

static void *wait_in_poll(void)
{
	struct fi_cq_tagged_entry entry;
	ssize_t count;

	while ((count = fi_cq_read(me.cq, &entry, 1)) == -FI_EAGAIN)
		block_on(&me.cq->fid);
	EQUAL(count, 1);
	return entry.op_context;
}

static void *wait_on_counter(void)
{
	OK(fi_cntr_wait(counter, 1, -1));
	return wait_in_sread();
}

static void *wait_on_counter_descriptor(void)
{
	while (!fi_cntr_read(counter))
		block_on(&counter->fid);
	return wait_in_sread();
}

/* Rank 0 sends a message and rank 1 returns it. Neither ever spins. */
static void ping_pong(void *wait(void))
{
	size_t longest = variant == DIRECT ? PACKET_SIZE : 300000;
	uint8_t *buf = buffer(longest, BLANK);

	for (int round = 1; round <= 400; round++) {
		size_t len = round % 20 ? (size_t)round : longest;

		note("round %d", round);
		for (int sender = 0; sender < 2; sender++) {
			fill(buf, len, rank == sender ? 2 * round + sender : BLANK);

			void *context = rank == sender ? SEND(!rank, buf, len) : RECV(ANY_RANK, buf,
										      len);

			CHECK(wait() == context);
			verify(buf, len, 2 * round + sender);
		}
	}
	barrier_asleep();
}

static void sread_ping_pong(void)
{
	START(.wait = FI_WAIT_UNSPEC);
	barrier_asleep();
	ping_pong(wait_in_sread);
}

static void descriptor_ping_pong(void)
{
	START(.wait = FI_WAIT_FD, .threading = FI_THREAD_DOMAIN);
	barrier_asleep();
	ping_pong(wait_in_poll);
}

/* Rank 1 waits for a late message. The time counted includes the provider's own threads. */
static void idle_in(void *wait(void))
{
	const double delay = 0.3;
	uint8_t *in = buffer(64, BLANK);

	PREPARE(.wait = FI_WAIT_FD);
	OK(fi_cntr_open(me.domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_FD}, &counter, NULL));
	close_later(&counter->fid);
	OK(fi_ep_bind(me.ep, &counter->fid, FI_RECV));
	join();
	swap_messages();
	OK(fi_cntr_set(counter, 0));
	barrier_asleep();
	if (rank == 0) {
		usleep(delay * 1e6);
		done(SEND(1, buffer(64, 1), 64));
		return;
	}

	void *recv = RECV(ANY_RANK, in, 64);
	double began = seconds(CLOCK_PROCESS_CPUTIME_ID);

	CHECK(wait() == recv);
	CHECK(seconds(CLOCK_PROCESS_CPUTIME_ID) - began < delay / 6);
	verify_buffer(in, 64, 1);
}

static void sread_uses_no_cpu(void)
{
	idle_in(wait_in_sread);
}

static void descriptor_uses_no_cpu(void)
{
	idle_in(wait_in_poll);
}

static void counter_wait_uses_no_cpu(void)
{
	idle_in(wait_on_counter);
}

static void counter_descriptor_uses_no_cpu(void)
{
	idle_in(wait_on_counter_descriptor);
}

static void sread_times_out(void)
{
	struct fi_cq_tagged_entry entry;

	START(.wait = FI_WAIT_UNSPEC);
	EQUAL(fi_cq_sread(me.cq, &entry, 1, NULL, 0), -FI_EAGAIN);

	double began = seconds(CLOCK_MONOTONIC);

	EQUAL(fi_cq_sread(me.cq, &entry, 1, NULL, 30), -FI_EAGAIN);
	CHECK(seconds(CLOCK_MONOTONIC) - began >= 0.028);
}

static void sread_gives_sources_and_errors(void)
{
	struct fi_cq_tagged_entry entry;
	fi_addr_t source;

	START(.wait = FI_WAIT_UNSPEC, .caps = FI_SOURCE);
	for (size_t len = 8; len <= 9; len++) {
		barrier_asleep();
		if (rank == 0) {
			usleep(10000);
			done(SEND(1, buffer(len, 1), len));
			continue;
		}

		void *recv = RECV(ANY_RANK, buffer(8, BLANK), 8);

		EQUAL(fi_cq_sreadfrom(me.cq, &entry, 1, &source, NULL, -1),
		      len == 8 ? 1 : -FI_EAVAIL);
		len == 8 ? EQUAL(source, me.peer[0]) : (void)failed(recv, FI_ETRUNC, STATUS_ANY);
	}
}

static void trywait_sees_unread_entries(void)
{
	START(.wait = FI_WAIT_FD);

	struct fid *fid = &me.cq->fid;
	void *recv = RECV(ANY_RANK, NULL, 0);

	OK(fi_cancel(&me.ep->fid, recv));
	EQUAL(fi_trywait(me.fabric, &fid, 1), -FI_EAGAIN);
	failed(recv, FI_ECANCELED, STATUS_ANY);
	OK(fi_trywait(me.fabric, &fid, 1));
}

static void no_wait_object(void)
{
	struct fi_cq_tagged_entry entry;
	int fd;

	START(.wait = FI_WAIT_NONE);
	CHECK(fi_control(&me.cq->fid, FI_GETWAIT, &fd) < 0);
	CHECK(fi_cq_sread(me.cq, &entry, 1, NULL, 1) < 0);
}

static void expect_signal(void)
{
	struct fi_cq_tagged_entry entry;
	ssize_t status = fi_cq_sread(me.cq, &entry, 1, NULL, -1);

	CHECK(status == -FI_EAGAIN || status == -FI_ECANCELED);
}

static void *signal_later(void *unused)
{
	usleep(20000);
	OK(fi_cq_signal(me.cq));
	return unused;
}

static void signal_wakes_a_reader(void)
{
	pthread_t thread;

	START(.wait = FI_WAIT_UNSPEC);
	OK(fi_cq_signal(me.cq));
	expect_signal();
	OK(pthread_create(&thread, NULL, signal_later, NULL));
	expect_signal();
	OK(pthread_join(thread, NULL));
}

static void *send_later(void *context)
{
	usleep(20000);
	OK(fi_send(me.ep, "", 0, NULL, me.peer[1], context));
	return NULL;
}

/* The sleeper holds no lock, and wakes for a completion that another thread's call produced. */
static void another_threads_send_wakes_a_reader(void)
{
	void *context = new_context();
	pthread_t thread;

	START(.wait = FI_WAIT_UNSPEC, .threading = FI_THREAD_SAFE);
	swap_messages();
	if (rank == 1) {
		done(RECV(ANY_RANK, NULL, 0));
		return;
	}
	OK(pthread_create(&thread, NULL, send_later, context));
	CHECK(wait_in_sread() == context);
	OK(pthread_join(thread, NULL));
}

/* Atomics run in the target's own calls, so a blocked target has to wake for them. */
static void blocked_target_serves_peers(void)
{
	uint64_t word = 40, one = 1, old = 0;

	START(.wait = FI_WAIT_UNSPEC, .caps = FI_ATOMIC | FI_RMA);

	struct window w = expose(1, &word, sizeof word, REMOTE_ACCESS);

	barrier_asleep();
	if (rank == 0) {
		usleep(20000);
		POST(fi_fetch_atomic(me.ep, &one, 1, NULL, &old, NULL, me.peer[1], w.addr, w.key,
				     FI_UINT64, FI_SUM, &old));
		CHECK(wait_in_sread() == &old);
		EQUAL(old, 40);
		WRITE(1, &one, sizeof one, w, .form = DATA, .context = &one);
		CHECK(wait_in_sread() == &one);
	} else {
		CHECK(wait_in_sread() == NULL);
		EQUAL(word, 1);
	}
}

static volatile sig_atomic_t alarms;

static void count_alarm(int number)
{
	alarms += number == SIGALRM;
}

/* The timer repeats, since a signal that comes before the thread sleeps is missed, as with poll. */
static void a_handled_signal_ends_a_wait(void)
{
	struct fi_cq_tagged_entry entry;
	struct fid_eq *eq;

	START(.wait = FI_WAIT_UNSPEC);
	OK(fi_eq_open(me.fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &eq, NULL));
	OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_alarm, .sa_flags = SA_RESTART}, NULL));
	ualarm(20000, 20000);
	EQUAL(fi_cq_sread(me.cq, &entry, 1, NULL, -1), -FI_EAGAIN);
	CHECK(alarms);
	EQUAL(fi_eq_sread(eq, &(uint32_t){0}, &entry, sizeof entry, -1, 0), -FI_EAGAIN);
	ualarm(0, 0);
	OK(fi_close(&eq->fid));
}

const struct test_case cases[] = {
	BOTH_FABRICS(sread_ping_pong, 2),
	BOTH_FABRICS(descriptor_ping_pong, 2),
	BOTH_FABRICS(sread_uses_no_cpu, 2),
	CASE(descriptor_uses_no_cpu, 2),
	CASE(counter_wait_uses_no_cpu, 2),
	CASE(counter_descriptor_uses_no_cpu, 2),
	CASE(sread_times_out, 1),
	CASE(sread_gives_sources_and_errors, 2),
	CASE(trywait_sees_unread_entries, 1),
	CASE(no_wait_object, 1),
	BOTH_FABRICS(signal_wakes_a_reader, 1),
	CASE(a_handled_signal_ends_a_wait, 1),
	CASE(another_threads_send_wakes_a_reader, 2),
	CASE(blocked_target_serves_peers, 2),
	{0},
};
