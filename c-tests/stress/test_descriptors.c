/* Jobs with many more pairs of endpoints than a process may have descriptors. */
#include "stress.h"

#include <sys/resource.h>

enum { MAX_QP = 256, NOBODY = 65534 };

static struct fid_ep *eps[MAX_QP];
static fi_addr_t addrs[MAX_QP];

/* Root may have any number of descriptors in flight. */
static void be_an_ordinary_user(void)
{
	needs_one_host("only peers on one host take descriptors");
	if (!geteuid()) {
		isolate("");
		become_user(NOBODY);
	}
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}));
}

static void open_endpoints(int count)
{
	for (int i = 0; i < count; i++) {
		OK(fi_enable(eps[i] = open_endpoint(me.cq)));
		addrs[i] = insert(name_of(eps[i]));
	}
}

static int take_completions(void)
{
	struct fi_cq_tagged_entry entries[16];
	ssize_t count = fi_cq_sread(me.cq, entries, COUNT(entries), NULL, -1);

	CHECK(count > 0);
	return count;
}

/* Each of `count` endpoints sends its number to the `fan` after it. */
static void exchange(int count, int fan)
{
	int *numbers = calloc(count * (fan + 1), sizeof *numbers), *in = numbers + count;

	for (int i = 0; i < count; i++) {
		numbers[i] = i;
		for (int n = 0; n < fan; n++) {
			OK(fi_trecv(eps[i], &in[i * fan + n], sizeof *in, NULL, FI_ADDR_UNSPEC, n, 0, NULL));
			OK(fi_tsend(eps[i], &numbers[i], sizeof *in, NULL, addrs[(i + 1 + n) % count], n, NULL));
		}
	}
	for (int left = 2 * count * fan; left;)
		left -= take_completions();
	for (int i = 0; i < count * fan; i++)
		EQUAL((in[i] + 1 + i % fan) % count, i / fan);
}

static void twenty_endpoints_take_few(void)
{
	be_an_ordinary_user();
	OPEN_DOMAIN(.caps = CAPS, .wait = FI_WAIT_UNSPEC);
	open_endpoints(20);

	int before = descriptors();

	exchange(20, 19);
	settle();
	CHECK(descriptors() <= before + 5);
	exit(0);
}

static void every_queue_pair_in_one_process(void)
{
	if (geteuid())
		skip("it needs a host of its own");
	be_an_ordinary_user();
	OPEN_DOMAIN(.caps = CAPS, .wait = FI_WAIT_UNSPEC);
	open_endpoints(MAX_QP);
	exchange(MAX_QP, 16);
	exit(0);
}

static struct roll {
	atomic_int opened, finished;
	struct address addresses[MAX_QP];
} *roll;

static void wait_for_all(atomic_int *count, int all)
{
	for (++*count; *count < all;)
		usleep(20000);
}

static _Noreturn void wire_up(int self, int all)
{
	int *in = calloc(all, sizeof *in);

	OPEN_DOMAIN(.caps = CAPS, .wait = FI_WAIT_UNSPEC);
	open_endpoints(1);
	roll->addresses[self] = name_of(eps[0]);
	wait_for_all(&roll->opened, all);
	for (int i = 0; i < all; i++) {
		OK(fi_trecv(eps[0], &in[i], sizeof *in, NULL, FI_ADDR_UNSPEC, i, 0, NULL));
		OK(fi_tsend(eps[0], &self, sizeof self, NULL, insert(roll->addresses[i]), self, NULL));
	}
	for (int left = 2 * all; left;)
		left -= take_completions();
	for (int i = 0; i < all; i++)
		EQUAL(in[i], i);
	wait_for_all(&roll->finished, all);
	_exit(0);
}

/* Together they pass many more lanes than the kernel lets one user have in flight. */
static void two_hundred_ranks_wire_up(void)
{
	enum { ALL = 200 };
	int status;

	be_an_ordinary_user();
	roll = mmap(NULL, sizeof *roll, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (int i = 0; i < ALL; i++)
		if (!fork_child())
			wire_up(i, ALL);
	for (int i = 0; i < ALL; i++)
		CHECK(wait(&status) > 0 && !status);
}

/* From here on, the case's lanes to and from its guest have no socket. */
static void use_a_second_endpoint(struct card *guest)
{
	bounce(GUEST, 8);
	close_later(&me.ep->fid);
	me.ep = open_endpoint(me.cq);
	OK(fi_enable(me.ep));
	guest->address = name_of(me.ep);
	guest->step = 2;
	reach(guest, 3);
}

static void echo_to_either_endpoint(void)
{
	uint8_t *buf = malloc(WINDOW);

	sleep_for(RECV(ANY_RANK, buf, WINDOW, .tag = ECHO_TAG));
	sleep_for(SEND(HOST, buf, 8, .tag = ECHO_TAG));
	reach(shared, 2);
	me.peer[HOST] = insert(shared->address);
	shared->step = 3;
	for (size_t len = 1; len;) {
		len = sleep_for(RECV(ANY_RANK, buf, WINDOW, .tag = ECHO_TAG)).len;
		sleep_for(SEND(HOST, buf, len, .tag = ECHO_TAG));
	}
	close_endpoint();
	pause();
}

static void lose_a_peer_without_a_socket(bool is_killed)
{
	struct fi_cq_tagged_entry entry;

	needs_one_host("only peers on one host take descriptors");
	open_node();

	struct card *guest = invite(GUEST, NULL, echo_to_either_endpoint);

	use_a_second_endpoint(guest);
	for (int round = 0; round < 5; round++, usleep(5000))
		exercise(GUEST, guest);

	void *unwanted = SEND(GUEST, own.memory, MIB, .tag = 1);

	if (is_killed)
		OK(kill(guest->pid, SIGKILL));
	else
		SEND(GUEST, NULL, 0, .tag = ECHO_TAG, .form = INJECT);
	EQUAL(fi_cq_sread(me.cq, &entry, 1, NULL, -1), -FI_EAVAIL);
	failed(unwanted, FI_ENOTCONN, STATUS_BAD_DEST_QPN);
	dismiss(GUEST, guest);
}

static void a_death_is_heard_of_without_a_socket(void)
{
	lose_a_peer_without_a_socket(true);
}

static void a_close_is_heard_of_without_a_socket(void)
{
	lose_a_peer_without_a_socket(false);
}

static void a_lane_without_a_socket_carries_rdma(void)
{
	setting("CMA", "0");
	lose_a_peer_without_a_socket(false);
}

const struct test_case cases[] = {
	CASE(twenty_endpoints_take_few, 1),
	CASE(every_queue_pair_in_one_process, 1),
	CASE(two_hundred_ranks_wire_up, 1),
	CASE(a_death_is_heard_of_without_a_socket, 1),
	CASE(a_close_is_heard_of_without_a_socket, 1),
	CASE(a_lane_without_a_socket_carries_rdma, 1),
	{0},
};
