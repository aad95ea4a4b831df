/* What containers take away. */
#include "stress.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/resource.h>
#include <sys/syscall.h>

/* For every thread. */
static void refuse(int call)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
		    &(struct sock_fprog){COUNT(filter), filter}))
		skip("this kernel has no seccomp");
}

static void sandbox(void)
{
	refuse(SYS_process_vm_readv);
	refuse(SYS_process_vm_writev);
	refuse(SYS_membarrier);
}

static void talk(void prepare_guest(void))
{
	open_node();
	exercise(GUEST, invite(GUEST, prepare_guest, echo));
}

static void seccomp_on_one_side(void)
{
	talk(sandbox);
}

static void seccomp_on_both_sides(void)
{
	sandbox();
	talk(NULL);
}

static void seccomp_comes_later(void)
{
	open_node();

	struct card *guest = invite(GUEST, NULL, echo);

	exercise(GUEST, guest);
	refuse(SYS_process_vm_writev);
	exercise(GUEST, guest);
	refuse(SYS_process_vm_readv);
	exercise(GUEST, guest);
}

/* Goes on as a child, which its parent waits for. */
static void become_pid_1(void)
{
	if (unshare(CLONE_NEWPID))
		skip("this user may not create namespaces");

	pid_t child = fork_child();

	if (child)
		_exit(!!reap(child));
	EQUAL(getpid(), 1);
}

static void swap_large_messages(void)
{
	uint8_t *out = buffer(MIB, 1 + rank), *in = buffer(MIB, BLANK);

	START();
	for (int round = 0; round < 3; round++) {
		void *recv = RECV(ANY_RANK, in, MIB);

		done(SEND(!rank, out, MIB));
		received(recv, in, MIB, 1 + !rank);
	}
}

/* Forked from one parent, they have the same addresses too, so a copy from the wrong PID 1 would work. */
static void both_are_pid_1(void)
{
	become_pid_1();
	swap_large_messages();
}

static void small_shm(void)
{
	isolate("size=64m");
	talk(NULL);
}

static void fill_shm(void)
{
	static char page[4096];
	int file = open("/dev/shm/filler", O_CREAT | O_WRONLY, 0600);

	while (write(file, page, sizeof page) > 0)
		;
	EQUAL(errno, ENOSPC);
}

static void shm_fills_later(void)
{
	isolate("size=4m");
	open_node();

	struct card *guest = invite(GUEST, NULL, echo);

	fill_shm();
	exercise(GUEST, guest);
	exercise(BYSTANDER, invite(BYSTANDER, NULL, echo));
}

static void full_shm(void)
{
	isolate("size=1m");
	fill_shm();

	const char *said = stderr_of(getinfo_fails);

	SAYS(said, "/dev/shm");
	SAYS(said, "No space left");
}

static void read_only_shm(void)
{
	isolate("");
	OK(mount(NULL, "/dev/shm", NULL, MS_REMOUNT | MS_RDONLY, NULL));

	const char *said = stderr_of(getinfo_fails);

	SAYS(said, "/dev/shm");
	SAYS(said, "Read-only");
}

static void not_root(void)
{
	private_shm("");
	become_user(4001);
	swap_large_messages();
}

static void limit_descriptors(void)
{
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}));
}

static void use_up_queue_pairs(void)
{
	struct fid_ep *ep;

	do {
		ep = open_endpoint(me.cq);
		close_later(&ep->fid);
	} while (!fi_enable(ep));
}

static void running_out_of_queue_pairs_is_explained(void)
{
	isolate("");
	limit_descriptors();
	open_node();

	const char *said = stderr_of(use_up_queue_pairs);

	SAYS(said, "all 256 queue pairs of efa_0 are in use");
	SAYS(said, "FI_SOFTEFA_DEVICES");
}

/* Each talks to the guest, and it is the host's queue pairs that run out. */
static void all_endpoints_in_1024_descriptors(void)
{
	struct fid_ep *eps[256];
	size_t count = 0;
	int error = 0;

	isolate("");
	limit_descriptors();
	open_node();

	struct card *guest = invite(GUEST, NULL, echo);
	struct fid_ep *first = me.ep;

	while (count < COUNT(eps) && !(error = fi_enable(me.ep = eps[count++] = open_endpoint(me.cq))))
		done(WRITE(GUEST, own.memory, 8, guest->window));
	EQUAL(error, -FI_ENOMEM);
	EQUAL(count, between_hosts() ? 256 : 255);
	while (count)
		OK(fi_close(&eps[--count]->fid));
	me.ep = first;
	exercise(GUEST, guest);
}

static int hoard[1024], hoarded;

static void hoard_all_but(int spare)
{
	limit_descriptors();
	while ((hoard[hoarded] = dup(STDERR_FILENO)) >= 0)
		hoarded++;
	while (spare--)
		close(hoard[--hoarded]);
}

static void end_hoarding(void)
{
	while (hoarded)
		close(hoard[--hoarded]);
}

static void greet_and_wait(void)
{
	while (shared->step < 2)
		usleep(1000);
	SEND(HOST, own.memory, 8, .form = INJECT);
	shared->step = 3;
	done(SEND(HOST, own.memory, 8, .flags = FI_DELIVERY_COMPLETE));
}

/* Meeting a peer and answering it take four descriptors. The shortage may strike at each. */
static void meet_while_short(void)
{
	for (int spare = 0; spare < 4; spare++) {
		note("%d to spare", spare);

		struct card *guest = invite(GUEST, NULL, greet_and_wait);
		uint8_t *in[] = {buffer(8, BLANK), buffer(8, BLANK)};
		void *recvs[] = {RECV(ANY_RANK, in[0], 8), RECV(ANY_RANK, in[1], 8)};

		hoard_all_but(spare);
		guest->step = 2;
		reach(guest, 3);
		linger(0.05);
		end_hoarding();
		for (int i = 0; i < 2; i++)
			received(recvs[i], in[i], 8, WINDOW_SEED);
		see_off(guest);
		settle();
	}
}

static void short_of_descriptors_for_a_while(void)
{
	needs_one_host("a peer on another host takes no descriptor");
	open_node();
	SAYS(stderr_of(meet_while_short), "Too many open files");
}

static void send_without_descriptors(void)
{
	hoard_all_but(0);
	CHECK(await(SEND(GUEST, own.memory, 8, .tag = ECHO_TAG)).err);
	end_hoarding();
}

static void no_descriptor_for_a_send(void)
{
	needs_one_host("a peer on another host takes no descriptor");
	open_node();

	struct card *guest = invite(GUEST, NULL, echo);

	SAYS(stderr_of(send_without_descriptors), "Too many open files");
	exercise(GUEST, guest);
}

const struct test_case cases[] = {
	CASE(seccomp_on_one_side, 1),
	CASE(seccomp_on_both_sides, 1),
	CASE(seccomp_comes_later, 1),
	CASE(both_are_pid_1, 2),
	CASE(small_shm, 1),
	CASE(shm_fills_later, 1),
	CASE(full_shm, 1),
	CASE(read_only_shm, 1),
	CASE(not_root, 2),
	CASE(all_endpoints_in_1024_descriptors, 1),
	CASE(running_out_of_queue_pairs_is_explained, 1),
	CASE(short_of_descriptors_for_a_while, 1),
	CASE(no_descriptor_for_a_send, 1),
	{0},
};
