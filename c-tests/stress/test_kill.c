/* Peers that are killed or stopped at any moment. */
#include "traffic.h"

#include <pthread.h>
#include <sys/statvfs.h>

/* The kernel does the killing, so it may come in the middle of a copy. */
static void chatter_until_killed(void)
{
	struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
	struct itimerspec when = {.it_value.tv_nsec = 1 + rand() % (1000000 << rand() % 6)};
	timer_t timer;

	OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
	OK(timer_settime(timer, 0, &when, NULL));
	chatter();
}

static void killed_at_random(void)
{
	int held = 0;

	hasten_bad_news();
	open_node();

	struct card *bystander = invite(BYSTANDER, NULL, echo);

	for (int round = 0; round < rounds(50, 1000); round++) {
		note("round %d", round);
		srand(round);
		traffic.tag++;

		struct card *guest = invite(GUEST, NULL, chatter_until_killed);

		traffic.window = guest->window;
		while (!has_ended(guest))
			churn(&traffic, KINDS);

		double died = now();

		wind_up(&traffic);
		CHECK(between_hosts() || now() - died < 2);
		CHECK(await(SEND(GUEST, own.memory, MIB)).err);
		exercise(BYSTANDER, bystander);
		discard_unexpected();
		dismiss(GUEST, guest);
		if (!round)
			held = descriptors();
	}
	CHECK(traffic.successes && traffic.failures);
	/* The last guest's three may not have been closed yet. */
	CHECK(descriptors() <= held + 3);
}

static void killed_while_we_sleep(void)
{
	struct fi_cq_tagged_entry entry;

	hasten_bad_news();
	open_node();
	for (int round = 0; round < rounds(20, 200); round++) {
		srand(round);

		struct card *guest = invite(GUEST, NULL, chatter_until_killed);
		void *unwanted = SEND(GUEST, own.memory, MIB);

		if (!has_completed(unwanted))
			EQUAL(fi_cq_sread(me.cq, &entry, 1, NULL, -1), -FI_EAVAIL);
		CHECK(await(unwanted).err);
		dismiss(GUEST, guest);
	}
}

static void stopped_at_random(void)
{
	open_node();

	struct card *bystander = invite(BYSTANDER, NULL, echo), *guest = invite(GUEST, NULL, chatter);

	traffic.window = guest->window;
	for (int round = 0; round < rounds(30, 300); round++) {
		for (long until = traffic.successes + 1 + rand() % 50; traffic.successes < until;)
			churn(&traffic, KINDS);
		stop(guest);
		churn(&traffic, KINDS);
		exercise(BYSTANDER, bystander);
		OK(kill(guest->pid, SIGCONT));
	}
	part_from(guest, &traffic);
}

static void stopped_past_the_timeout(void)
{
	needs_one_host("between hosts, silence past the timeout is an error");
	setting("TIMEOUT", "10ms");
	open_node();

	/* It has not even met us. */
	struct card *guest = invite(GUEST, NULL, echo);
	uint8_t *in = buffer(MIB, BLANK);

	stop(guest);

	void *send = SEND(GUEST, buffer(MIB, 1), MIB, .tag = ECHO_TAG);

	linger(1.2);
	CHECK(!has_completed(send));
	OK(kill(guest->pid, SIGCONT));
	done(send);
	received(RECV(ANY_RANK, in, MIB, .tag = ECHO_TAG), in, MIB, 1);
	exercise(GUEST, guest);
}

static void send_stop_and_send(void)
{
	for (int round = 0; round < 4; round++) {
		done(SEND(HOST, own.memory, 8, .tag = 1, .flags = FI_TRANSMIT_COMPLETE));
		OK(raise(SIGSTOP));
		/* Either the program or the adapter's thread may be first to run. */
		usleep(round % 2 * 20000);
	}
	done(WRITE(HOST, own.memory, 8, offset(host.window, WINDOW)));
}

static void stopped_with_nothing_pending(void)
{
	setting("TIMEOUT", "300ms");
	open_node();

	struct card *guest = invite(GUEST, NULL, send_stop_and_send);

	for (int round = 0; round < 4; round++) {
		done(RECV(ANY_RANK, own.memory + WINDOW, 8, .tag = 1));
		OK(waitid(P_PID, guest->pid, &(siginfo_t){0}, WSTOPPED));
		linger(between_hosts() ? 0.6 : 0);
		OK(kill(guest->pid, SIGCONT));
	}
	see_off(guest);
}


static void close_once_added_to(void)
{
	uint64_t *word = calloc(1, sizeof *word);
	struct fid_mr *word_mr = register_memory(word, sizeof *word, REMOTE_ACCESS);

	shared->window = window_of(word_mr, word);
	shared->step = 2;
	while (!*(volatile uint64_t *)word)
		progress();
	OK(fi_close(&word_mr->fid));
	if (getpid() % 2)
		reach(shared, 3);
	close_endpoint();
}

static void an_applied_atomic_succeeds_though_its_target_closes(void)
{
	static const uint64_t one = 1;

	setting("FAULTS", "reorder");
	setting("SEED", "1");
	open_node();
	for (int round = 0; round < rounds(40, 1000); round++) {
		struct card *guest = invite(GUEST, NULL, close_once_added_to);
		void *add = new_context();

		reach(guest, 2);
		POST(fi_atomic(me.ep, &one, 1, NULL, me.peer[GUEST], guest->window.addr, guest->window.key,
			       FI_UINT64, FI_SUM, add));
		done(add);
		guest->step = 3;
		see_off(guest);
	}
}

static void receive_in_an_outage(void)
{
	uint8_t *in = buffer(MIB, BLANK);

	for (int tag = 1; tag <= 2; tag++)
		while (await(RECV(ANY_RANK, NULL, 0, .tag = tag, .flags = FI_PEEK)).err)
			;
	set_faults("port=down");
	received(RECV(ANY_RANK, in, 8, .tag = 1), in, 8, WINDOW_SEED);
	CHECK(await(RECV(ANY_RANK, in, MIB, .tag = 2)).err);
	/* The replies time out meanwhile, and the program does not hear of that. */
	usleep(1000000);
	OK(ADAPTER(efa_set_faults)(adapter(), "none"));
	pause();
}

static void sends_end_though_their_replies_timed_out(void)
{
	setting("TIMEOUT", "300ms");
	open_node();

	struct card *guest = invite(GUEST, NULL, receive_in_an_outage);
	void *small = SEND(GUEST, own.memory, 8, .tag = 1, .flags = FI_DELIVERY_COMPLETE);
	void *large = SEND(GUEST, own.memory, MIB, .tag = 2);

	done(small);
	CHECK(await(large).err);
	dismiss(GUEST, guest);
}

static void *echo_thread(void *unused)
{
	echo();
	return unused;
}

static void echo_then_lose_main_thread(void)
{
	OK(pthread_create(&(pthread_t){0}, NULL, echo_thread, NULL));
	while (shared->step < 2)
		usleep(1000);
	pthread_exit(NULL);
}

/* Such a process lives on, but cross-memory attach no longer finds it. */
static void main_thread_exits(void)
{
	open_node();

	struct card *guest = invite(GUEST, NULL, echo_then_lose_main_thread);

	exercise(GUEST, guest);
	guest->step = 2;
	while (resident(guest->pid))
		progress();
	exercise(GUEST, guest);
}

static void job(void)
{
	OK(setpgid(0, 0));

	struct card *guest = invite(BYSTANDER, NULL, echo);

	/* One host has both. */
	CHECK(qpn_of(own.address) < 2 && qpn_of(guest->address) < 2);
	exercise(BYSTANDER, guest);
	shared->step = 2;
	for (;;)
		bounce(BYSTANDER, rand() % WINDOW);
}

static void restarted(void)
{
	struct statvfs first, space;

	isolate("");
	OK(prctl(PR_SET_CHILD_SUBREAPER, 1));
	for (int round = 0; round < rounds(10, 100); round++) {
		note("round %d", round);

		struct card *guest = invite(GUEST, NULL, job);

		reach(guest, 2);
		usleep(rand() % 5000);
		/* Stopped first, so that neither lives to complain of the other's death. */
		OK(killpg(guest->pid, SIGSTOP));
		OK(killpg(guest->pid, SIGKILL));
		reap(guest->pid);
		CHECK(wait(NULL) > 0);
		EQUAL(entries_in("/dev/shm"), 1);
		OK(statvfs("/dev/shm", round ? &space : &first));
		CHECK(!round || space.f_bfree == first.f_bfree);
	}
}

const struct test_case cases[] = {
	CASE(killed_at_random, 1),
	CASE(killed_while_we_sleep, 1),
	CASE(stopped_at_random, 1),
	CASE(stopped_past_the_timeout, 1),
	CASE(stopped_with_nothing_pending, 1),
	CASE(an_applied_atomic_succeeds_though_its_target_closes, 1),
	CASE(sends_end_though_their_replies_timed_out, 1),
	CASE(main_thread_exits, 1),
	CASE(restarted, 1),
	{0},
};
