/*
 * Release of memory that a peer writes to. While the peer's copy is inside the kernel the release is
 * delayed, and userfaultfd holds it there. A peer that is only stopped delays nothing. Either way, no
 * byte lands after the call has returned.
 */
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "verbs.h"

enum { SMALL = 4096, BIG = 4 << 20, RECEIVES = 8, STOPS = 4 };
/* Ways to take memory back, beside the states ERR and RESET. */
enum { DESTROY = 99, DEREGISTER };

static struct node node;
static struct peer peer;
static struct efa_mr *mr;
static uint8_t *memory;
static uint32_t length;
static pthread_t caller;
static int faults;
static atomic_int returned, signals_taken;

/* Writes until it is refused. */
static void writer(int socket)
{
	struct node from = OPEN_NODE(.memory = length);
	struct address to = swap_addresses(socket, &from);
	struct efa_wc wc = { 0 };

	memset(from.memory, 1, length);
	while (wc.status == EFA_STATUS_OK) {
		OK(post_op(&from, to, EFA_WR_RDMA_WRITE, 1, length));
		while (!poll_one(&from, &wc))
			;
	}
	CHECK(wc.status == EFA_STATUS_REMOTE_BAD_ADDRESS || wc.status == EFA_STATUS_REMOTE_BAD_DEST_QPN);
	close_node(&from);
}

static void on_signal(int number)
{
	signals_taken += number == SIGUSR1;
}

static void *take_back(void *how)
{
	if ((uintptr_t)how == DEREGISTER) {
		OK(api.efa_dereg_mr(mr));
		mr = NULL;
	} else if ((uintptr_t)how == DESTROY) {
		drop_qp(&node);
	} else {
		OK(move_to(&node, (uintptr_t)how));
	}
	returned = 1;
	return NULL;
}

static void prepare(uint32_t size)
{
	length = size;
	peer = start_peer(writer);
	node = OPEN_NODE();
	memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(memory != MAP_FAILED);
	OK(api.efa_reg_mr(node.pd, memory, length, (uintptr_t)memory, ALL_ACCESS, &mr));
	for (int i = 0; i < RECEIVES; i++)
		OK(post_recv(&node, i, 0, 8));
}

static void let_the_peer_write(void)
{
	struct node named = node;

	named.at.memory = (uintptr_t)memory;
	OK(api.efa_mr_key(mr, &named.at.key));
	swap_addresses(peer.socket, &named);
}

static void close_all(void)
{
	if (mr)
		OK(api.efa_dereg_mr(mr));
	close_node(&node);
	OK(munmap(memory, length));
}

/* Leaves `caller` waiting for a copy that is in a page fault. */
static void get_stuck(uintptr_t how)
{
	struct uffd_msg fault;

	prepare(SMALL);
	/* Registering has faulted the page in. */
	OK(madvise(memory, length, MADV_DONTNEED));
	CHECK((faults = syscall(SYS_userfaultfd, O_CLOEXEC)) >= 0);
	OK(ioctl(faults, UFFDIO_API, &(struct uffdio_api){ .api = UFFD_API }));
	OK(ioctl(faults, UFFDIO_REGISTER,
		 &(struct uffdio_register){ .range = { (uintptr_t)memory, getpagesize() },
					    .mode = UFFDIO_REGISTER_MODE_MISSING }));
	let_the_peer_write();
	HEAR(faults, fault);

	/* Without SA_RESTART. */
	OK(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = on_signal }, NULL));
	OK(pthread_create(&caller, NULL, take_back, (void *)how));
	for (int i = 0; i < 3; i++) {
		usleep(1000 * QUIET_MS);
		CHECK(!returned);
		OK(pthread_kill(caller, SIGUSR1));
		AWAIT(signals_taken > i);
	}
	usleep(1000 * QUIET_MS);
	CHECK(!returned);
}

/* The copy that was under way lands before the call returns, and no other does. */
static void end_the_fault(void)
{
	OK(close(faults));
	OK(pthread_join(caller, NULL));
	EQUAL(memory[length - 1], 1);
	fill(memory, length, 7);
	finish_peer(peer);
	CHECK(is_filled(memory, length, 7));
}

static void err_waits_through_signals(void)
{
	get_stuck(EFA_QPS_ERR);
	end_the_fault();
	expect_all(&node, 0, RECEIVES, EFA_STATUS_FLUSHED);
	await_sleeping_worker();
	close_all();
}

static void reset_waits_through_signals(void)
{
	get_stuck(EFA_QPS_RESET);
	end_the_fault();
	EXPECT_EMPTY(&node);
	close_all();
}

static void destroy_waits_through_signals(void)
{
	get_stuck(DESTROY);
	end_the_fault();
	close_all();
}

static void deregistering_waits_through_signals(void)
{
	get_stuck(DEREGISTER);
	end_the_fault();
	close_all();
}

static void the_peers_death_ends_the_wait(void)
{
	get_stuck(EFA_QPS_ERR);
	kill_peer(peer);
	OK(pthread_join(caller, NULL));
	expect_all(&node, 0, RECEIVES, EFA_STATUS_FLUSHED);
	close_all();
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
	CHECK(!returned);
	end_the_fault();
	close_all();
}

static void a_stopped_peer_delays_nothing_and_lands_nothing(void)
{
	static const uintptr_t ways[] = { EFA_QPS_ERR, EFA_QPS_RESET, DESTROY, DEREGISTER };

	for (size_t i = 0; i < STOPS * COUNT(ways); i++) {
		prepare(i / COUNT(ways) % 2 ? BIG : SMALL);
		let_the_peer_write();
		AWAIT(*(volatile uint8_t *)memory);
		OK(kill(peer.pid, SIGSTOP));
		EQUAL(waitpid(peer.pid, NULL, WUNTRACED), peer.pid);
		take_back((void *)ways[i % COUNT(ways)]);
		fill(memory, length, 7);
		OK(kill(peer.pid, SIGCONT));
		finish_peer(peer);
		CHECK(is_filled(memory, length, 7));
		close_all();
	}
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

/* Valgrind, under which softefa does not attach, has no userfaultfd either. */
static int can_hold_a_copy(void)
{
	int fd = syscall(SYS_userfaultfd, O_CLOEXEC);

	return fd >= 0 && !close(fd) && can_attach();
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(a_stopped_peer_delays_nothing_and_lands_nothing),
		CASE(err_waits_through_signals),
		CASE(reset_waits_through_signals),
		CASE(destroy_waits_through_signals),
		CASE(deregistering_waits_through_signals),
		CASE(the_peers_death_ends_the_wait),
		CASE(a_slow_qp_holds_up_no_other),
	};

	unsetenv("FI_SOFTEFA_CMA");
	if (can_hold_a_copy())
		return RUN_CASES(cases, argc, argv);
	for (size_t i = 1; i < COUNT(cases); i++)
		printf("skip %s: it needs cross-memory attach, and userfaultfd for the kernel's faults\n", cases[i].name);
	return run_cases(cases, 1, argc, argv);
}
