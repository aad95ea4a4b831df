/*
 * Delayed release. The peer serves RDMA reads by copying straight into our memory, and is stopped in
 * the middle of a copy: until it goes on or dies, the buffer cannot be given back.
 */
#include <sys/uio.h>

#include "verbs.h"

enum { BIG = 4 << 20, ATTEMPTS = 40 };

static struct node node;
static struct peer peer;
static pthread_t caller;
static atomic_int returned, signals_taken;

static void target(int socket)
{
	struct node served = OPEN_NODE(.memory = BIG);

	memset(served.memory, 1, BIG);
	swap_addresses(socket, &served);
	meet(socket);
	close_node(&served);
}

static void on_signal(int number)
{
	signals_taken += number == SIGUSR1;
}

/* Ends the QP's work in one of three ways: a state, or DESTROY. */
enum { DESTROY = 99 };

static void *end_work(void *how)
{
	OK((uintptr_t)how == DESTROY ? api.efa_destroy_qp(node.qp) : move_to(&node, (uintptr_t)how));
	returned = 1;
	return NULL;
}

static int has_reached(uint32_t state)
{
	struct efa_qp_attr attr;

	return !api.efa_query_qp(node.qp, &attr, sizeof attr) && attr.qp_state == state;
}

/* Leaves `caller` waiting for the stopped peer. The stop may fall between two copies, so it tries again. */
static void get_stuck(uintptr_t how)
{
	peer = start_peer(target);
	node = OPEN_NODE(.memory = BIG);
	struct address theirs = swap_addresses(peer.socket, &node);
	volatile uint8_t *first = node.memory;

	/* Without SA_RESTART. */
	OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = on_signal }, NULL));
	for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
		*first = returned = 0;
		for (int i = 0; i < DEPTH; i++)
			OK(post_op(&node, theirs, EFA_WR_RDMA_READ, i, BIG));
		AWAIT(*first);
		OK(kill(peer.pid, SIGSTOP));
		EQUAL(waitpid(peer.pid, NULL, WUNTRACED), peer.pid);
		OK(pthread_create(&caller, NULL, end_work, (void *)how));
		AWAIT(returned || has_reached(how == DESTROY ? EFA_QPS_RESET : how));
		for (int i = 0; i < 5 && !returned; i++) {
			int before = signals_taken;

			usleep(1000 * QUIET_MS);
			pthread_kill(caller, SIGUSR1);
			AWAIT(returned || signals_taken > before);
		}
		usleep(1000 * QUIET_MS);
		if (!returned)
			return;
		OK(pthread_join(caller, NULL));
		OK(kill(peer.pid, SIGCONT));
		if (how != DESTROY)
			drop_qp(&node);
		add_qp(&node, (struct shape){ 0 });
	}
	FAIL("the call never waited for the stopped peer");
}

/* The peer runs again, and is done with everything, before the buffer is looked at. */
static void resume_and_check_the_buffer(void)
{
	CHECK(!returned);
	OK(kill(peer.pid, SIGCONT));
	OK(pthread_join(caller, NULL));
	fill(node.memory, BIG, 7);
	usleep(1000 * QUIET_MS);
	meet(peer.socket);
	finish_peer(peer);
	CHECK(is_filled(node.memory, BIG, 7));
}

static void expect_every_read_to_have_ended(void)
{
	struct efa_wc wcs[DEPTH];
	int flushed = 0;

	EQUAL(api.efa_poll_cq(node.cq, wcs, DEPTH, sizeof *wcs), DEPTH);
	for (int i = 0; i < DEPTH; i++) {
		CHECK(wcs[i].status == EFA_STATUS_OK || wcs[i].status == EFA_STATUS_FLUSHED);
		flushed += wcs[i].status == EFA_STATUS_FLUSHED;
	}
	CHECK(flushed);
}

static void err_waits_through_signals(void)
{
	get_stuck(EFA_QPS_ERR);
	resume_and_check_the_buffer();
	expect_every_read_to_have_ended();
	await_sleeping_worker();
	close_node(&node);
}

static void reset_waits_through_signals(void)
{
	get_stuck(EFA_QPS_RESET);
	resume_and_check_the_buffer();
	EXPECT_EMPTY(&node);
	close_node(&node);
}

static void destroy_waits_through_signals(void)
{
	get_stuck(DESTROY);
	resume_and_check_the_buffer();
	node.qp = NULL;
	close_node(&node);
}

static void the_peers_death_ends_the_wait(void)
{
	get_stuck(EFA_QPS_ERR);
	kill_peer(peer);
	OK(pthread_join(caller, NULL));
	expect_every_read_to_have_ended();
	close_node(&node);
}

static void a_slow_qp_holds_up_no_other(void)
{
	get_stuck(EFA_QPS_ERR);
	struct node a = OPEN_NODE(.cqe = 1), b = OPEN_NODE();

	exchange(&a, &b);
	OK(post_op(&b, a.at, EFA_WR_SEND, 1, 8));
	OK(move_to(&b, EFA_QPS_ERR));
	EXPECT(&b, 1, FLUSHED);

	/* Only the worker can see to this one: it overflows its CQ while no call is made. */
	OK(post_op(&a, a.at, EFA_WR_RDMA_READ, 2, 8));
	OK(post_op(&a, a.at, EFA_WR_RDMA_READ, 3, 8));
	EXPECT_EVENT(&a, CQ_OVERFLOW);
	EXPECT_EVENT(&a, QP_FATAL);
	close_both(&a, &b);
	resume_and_check_the_buffer();
	close_node(&node);
}

/* Whether a child may reach into its parent, which Yama and seccomp can forbid. */
static int can_attach(void)
{
	static int word, copy;
	int status;
	pid_t child = fork();

	if (child == 0)
		_exit(process_vm_readv(getppid(), &(struct iovec){ &copy, 4 }, 1, &(struct iovec){ &word, 4 }, 1, 0) != 4);
	return waitpid(child, &status, 0) == child && status == 0;
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(err_waits_through_signals),
		CASE(reset_waits_through_signals),
		CASE(destroy_waits_through_signals),
		CASE(the_peers_death_ends_the_wait),
		CASE(a_slow_qp_holds_up_no_other),
	};

	unsetenv("FI_SOFTEFA_CMA");
	if (can_attach())
		return RUN_CASES(cases, argc, argv);
	for (size_t i = 0; i < COUNT(cases); i++)
		printf("skip %s: cross-memory attach is not allowed here, so no flush has to wait\n", cases[i].name);
	return 0;
}
