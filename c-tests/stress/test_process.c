/* What a program does with its own process: fork, signals, threads, close and exit. */
#include "traffic.h"

#include <pthread.h>
#include <sys/time.h>

static void fork_during_transfers(void)
{
	open_node();

	struct card *guest = invite(GUEST, NULL, chatter);

	traffic.window = guest->window;
	for (int round = 0; round < rounds(45, 600); round++) {
		churn(&traffic, KINDS);

		pid_t child = fork_child();

		if (!child && round % 3 == 0)
			execlp("true", "true", NULL);
		if (!child && round % 3 == 1) {
			CHECK(fi_send(me.ep, own.memory, 8, NULL, me.peer[GUEST], NULL) < 0);
			fi_close(&me.ep->fid);
		}
		if (!child)
			exit(round % 3 == 0);
		churn(&traffic, KINDS);
		EQUAL(reap(child), 0);
	}
	part_from(guest, &traffic);
}

static void leave_a_child(void)
{
	sleep_for(RECV(ANY_RANK, own.memory, MIB));
	if (!fork()) {
		/* It holds on until the case is over. */
		while (shared->step < 3 && !kill(host.pid, 0))
			usleep(1000);
		_exit(0);
	}
	shared->step = 2;
	pause();
}

static void child_does_not_keep_its_parent_alive(void)
{
	isolate("");
	open_node();

	struct card *guest = invite(GUEST, NULL, leave_a_child);

	done(SEND(GUEST, own.memory, MIB));

	void *unwanted = SEND(GUEST, own.memory, MIB);

	reach(guest, 2);
	OK(kill(guest->pid, SIGKILL));
	failed(unwanted, FI_ENOTCONN, STATUS_BAD_DEST_QPN);
	reap(guest->pid);
	EQUAL(qpn_of(invite(BYSTANDER, NULL, echo)->address), qpn_of(guest->address));
	guest->step = 3;
}

static atomic_long alarms, strays;
static _Thread_local bool is_ours;

static void on_signal(int number)
{
	alarms += number == SIGALRM;
	strays += number != SIGALRM || !is_ours;
}

static void handlers_and_timers(void)
{
	static const int numbers[] = {SIGALRM, SIGPIPE, SIGSEGV, SIGBUS, SIGINT, SIGTERM, SIGUSR1, SIGIO};
	struct sigaction action = {.sa_handler = on_signal};
	struct itimerval timer = {{0, 200}, {0, 200}};
	struct fi_cq_tagged_entry entry;
	ssize_t count;
	sigset_t mask;

	is_ours = true;
	hasten_bad_news();
	/* Libraries under libfabric install handlers as it starts. */
	OK(fi_getinfo(API, NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &(struct fi_info *){0}));
	for (size_t i = 0; i < COUNT(numbers); i++)
		OK(sigaction(numbers[i], &action, NULL));
	OK(setitimer(ITIMER_REAL, &timer, NULL));
	open_node();
	for (int round = 0; round < rounds(5, 50); round++) {
		struct card *guest = invite(GUEST, NULL, echo);
		void *recv = RECV(ANY_RANK, own.memory + WINDOW, MIB, .tag = ECHO_TAG);

		SEND(GUEST, own.memory, 8, .tag = ECHO_TAG, .form = INJECT);
		while ((count = fi_cq_sread(me.cq, &entry, 1, NULL, -1)) == -FI_EAGAIN)
			;
		CHECK(count == 1 && entry.op_context == recv);
		exercise(GUEST, guest);
		OK(kill(guest->pid, SIGKILL));
		CHECK(await(SEND(GUEST, own.memory, MIB)).err);
		dismiss(GUEST, guest);
		renew_endpoint();
	}
	CHECK(alarms);
	EQUAL(strays, 0);
	OK(sigprocmask(SIG_BLOCK, NULL, &mask));
	CHECK(sigisemptyset(&mask));
	for (size_t i = 0; i < COUNT(numbers); i++)
		CHECK(!sigaction(numbers[i], NULL, &action) && action.sa_handler == on_signal);
	OK(setitimer(ITIMER_REAL, &(struct itimerval){0}, &timer));
	EQUAL(timer.it_interval.tv_usec, 200);
}

enum { INJECT_LEN = 1000 };
/* More than a lane holds, and less than the send queue. */
static int injects = 3000;

static void burst(int peer)
{
	for (int i = 0; i < injects; i++)
		SEND(peer, own.memory, INJECT_LEN, .form = INJECT, .tag = 1 + i);
}

static void burst_and_exit(void)
{
	burst(HOST);
}

static void burst_and_close(void)
{
	burst(HOST);
	close_endpoint();
	_exit(0);
}

static void *poll_for_ever(void *unused)
{
	for (;;)
		fi_cq_read(me.cq, NULL, 0);
	return unused;
}

static void burst_and_exit_while_polling(void)
{
	OK(pthread_create(&(pthread_t){0}, NULL, poll_for_ever, NULL));
	burst(HOST);
}

/* The receiver makes no call until the sender is gone. */
static void take_burst(void sender(void))
{
	uint8_t *in = buffer(INJECT_LEN, BLANK);

	open_node();
	for (int round = 0; round < rounds(4, 40); round++) {
		EQUAL(reap(invite(GUEST, NULL, sender)->pid), 0);
		for (int i = 0; i < injects; i++) {
			note("round %d, message %d", round, i);
			EQUAL(received(RECV(ANY_RANK, in, INJECT_LEN, .tag = 1, .ignore = ~0ull), in, INJECT_LEN,
				       WINDOW_SEED).tag, 1 + i);
		}
	}
}

static void injects_then_close(void)
{
	take_burst(burst_and_close);
}

static void injects_then_exit(void)
{
	take_burst(burst_and_exit);
}

static void injects_then_exit_while_a_thread_polls(void)
{
	take_burst(burst_and_exit_while_polling);
}

/* The receiver keeps 8192, and the rest wait in the send queue. */
static void more_injects_than_are_kept_then_close(void)
{
	injects = 11000;
	take_burst(burst_and_close);
}

static void more_injects_than_are_kept_then_exit(void)
{
	injects = 11000;
	take_burst(burst_and_exit);
}

static void delayed_injects_then_close(void)
{
	setting("FAULTS", "delay=1h");
	take_burst(burst_and_close);
}

static void exit_now(int number)
{
	exit(number != SIGSEGV);
}

/* The buffer faults, so that the handler runs in the middle of the call. */
static void send_and_exit_from_a_handler(void)
{
	done(SEND(HOST, own.memory, 8));
	signal(SIGSEGV, exit_now);
	OK(mprotect(own.memory, WINDOW, PROT_NONE));
	fi_inject(me.ep, own.memory, 8, me.peer[HOST]);
	fail("no signal came");
}

static void invite_to_exit(void)
{
	open_node();
	see_off(invite(GUEST, NULL, send_and_exit_from_a_handler));
}

static void exit_from_a_handler_waits_for_nothing(void)
{
	OK(setenv("FI_LOG_LEVEL", "warn", 1));
	CHECK(!strstr(stderr_of(invite_to_exit), "closing with sends"));
}

static void close_after_burst_to(int signal)
{
	open_node();

	struct card *guest = invite(GUEST, NULL, echo);

	exercise(GUEST, guest);
	OK(kill(guest->pid, signal));
	OK(waitid(P_PID, guest->pid, &(siginfo_t){0}, WSTOPPED | WEXITED));
	WRITE(GUEST, own.memory, MIB, guest->window);
	burst(GUEST);

	double start = now();

	close_endpoint();
	/* The documented 5 s, and as much again for a busy machine. */
	CHECK(now() - start < 10);
	exit(0);
}

static void close_with_the_peer_dead(void)
{
	close_after_burst_to(SIGKILL);
}

static void close_with_the_peer_stopped(void)
{
	close_after_burst_to(SIGSTOP);
}

static atomic_int changes;

static void *change_objects(void *unused)
{
	for (; changes < rounds(200, 4000); changes++) {
		struct fid_ep *ep = open_endpoint(me.cq);
		struct fid_mr *mr = register_memory(own.memory, WINDOW, REMOTE_ACCESS);

		OK(fi_enable(ep));

		fi_addr_t addr = insert(name_of(ep));

		OK(fi_av_remove(me.av, &addr, 1, 0));
		OK(fi_close(&mr->fid));
		OK(fi_close(&ep->fid));
	}
	return unused;
}

static void threads_change_objects(void)
{
	pthread_t threads[3];

	open_node();

	struct card *guest = invite(GUEST, NULL, chatter);

	traffic.window = guest->window;
	for (size_t i = 0; i < COUNT(threads); i++)
		OK(pthread_create(&threads[i], NULL, change_objects, NULL));
	for (size_t i = 0; i < COUNT(threads); i++)
		while (pthread_tryjoin_np(threads[i], NULL))
			churn(&traffic, KINDS);
	part_from(guest, &traffic);
}

const struct test_case cases[] = {
	CASE(fork_during_transfers, 1),
	CASE(child_does_not_keep_its_parent_alive, 1),
	CASE(handlers_and_timers, 1),
	CASE(injects_then_close, 1),
	CASE(injects_then_exit, 1),
	CASE(injects_then_exit_while_a_thread_polls, 1),
	CASE(more_injects_than_are_kept_then_close, 1),
	CASE(more_injects_than_are_kept_then_exit, 1),
	CASE(delayed_injects_then_close, 1),
	CASE(exit_from_a_handler_waits_for_nothing, 1),
	CASE(close_with_the_peer_dead, 1),
	CASE(close_with_the_peer_stopped, 1),
	CASE(threads_change_objects, 1),
	{0},
};
