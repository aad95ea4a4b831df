/* Copies by cross-memory attach that go wrong at the sender's end. */
#include "stress.h"

enum { PAGE = 4096, PAGES = 48, HOLE = 17, MESSAGES = 12 };

/* A guest that has answered, and so has told us that it can attach. */
static struct card *meet(void body(void))
{
	needs_one_host("there is no cross-memory attach between hosts");
	open_node();

	struct card *guest = invite(GUEST, needs_attach, body);

	done(WRITE(GUEST, own.memory, 8, offset(guest->window, 2 * WINDOW - 8)));
	return guest;
}

/* Neighbours in pairs, with gaps between the pairs. */
static size_t place_of(int nth)
{
	return (nth + nth / 2) * PAGE;
}

/* Posted with no poll in between, so that they share system calls. Ours has a hole at one of them. */
static void burst_with_hole(struct card *guest, void *post(struct transfer), uint8_t *pages)
{
	void *contexts[PAGES];

	OK(mprotect(pages + place_of(HOLE), PAGE, PROT_NONE));
	for (int nth = 0; nth < PAGES; nth++)
		contexts[nth] = post(TRANSFER(GUEST, pages + place_of(nth), PAGE,
					      .window = offset(guest->window, WINDOW + nth * PAGE)));
	for (int nth = 0; nth < PAGES; nth++) {
		note("page %d", nth);
		nth == HOLE ? failed(contexts[nth], FI_EINVAL, STATUS_BAD_ADDRESS) : done(contexts[nth]);
	}
}

static void a_hole_fails_only_its_own_request(void)
{
	struct card *guest = meet(echo);
	uint8_t *out = map(place_of(PAGES)), *in = map(place_of(PAGES));

	for (int nth = 0; nth < PAGES; nth++)
		fill(out + place_of(nth), PAGE, 1 + nth);
	burst_with_hole(guest, post_write, out);
	burst_with_hole(guest, post_read, in);
	for (int nth = 0; nth < PAGES; nth++)
		if (nth != HOLE)
			verify(in + place_of(nth), PAGE, 1 + nth);
}

/* The close waits for the writes, which need nothing of the peer. */
static void region_closes_with_the_peer_stopped(void)
{
	struct card *guest = meet(echo);
	uint8_t *out = buffer(MIB, 1), *in = buffer(MIB, BLANK);
	struct fid_mr *mr = register_memory(out, MIB, LOCAL_ACCESS);
	struct window window = offset(guest->window, WINDOW);
	size_t lens[] = {MIB, PAGE, PAGE, PAGE, PAGE};
	struct fi_context2 contexts[COUNT(lens)];

	stop(guest);
	for (size_t i = 0; i < COUNT(lens); i++)
		POST(fi_write(me.ep, out, lens[i], fi_mr_desc(mr), me.peer[GUEST], window.addr, window.key,
			      &contexts[i]));
	OK(fi_close(&mr->fid));
	fill(out, MIB, 2);
	OK(kill(guest->pid, SIGCONT));
	for (size_t i = 0; i < COUNT(lens); i++)
		done(&contexts[i]);
	done(READ(GUEST, in, MIB, window));
	verify_buffer(in, MIB, 1);
}

static size_t length_of(int nth)
{
	return nth % 4 == 3 ? 24 : 64 * KIB - nth * 1001;
}

/* Only the first half find a receive. Whichever way they come, they must match in order. */
static void take_messages(void)
{
	uint8_t *in[MESSAGES];
	void *contexts[MESSAGES];

	for (int nth = 0; nth < MESSAGES; nth++) {
		if (nth == MESSAGES / 2)
			for (shared->step = 2; shared->step < 3;)
				progress();
		in[nth] = buffer(64 * KIB, BLANK);
		contexts[nth] = RECV(ANY_RANK, in[nth], 64 * KIB, .tag = 1);
	}
	for (int nth = 0; nth < MESSAGES; nth++)
		received(contexts[nth], in[nth], length_of(nth), 1 + nth);
}

static void attach_is_lost_with_sends_waiting(void)
{
	needs_one_host("another user cannot enter a host");
	/* Root could attach to a process that is not dumpable. */
	private_shm("");
	become_user(4001);

	struct card *guest = meet(take_messages);
	void *contexts[MESSAGES];

	reach(guest, 2);
	stop(guest);
	for (int nth = 0; nth < MESSAGES; nth++)
		contexts[nth] = SEND(GUEST, buffer(length_of(nth), 1 + nth), length_of(nth), .tag = 1);
	OK(prctl(PR_SET_DUMPABLE, 0));
	OK(kill(guest->pid, SIGCONT));
	for (int nth = 0; nth < MESSAGES; nth++)
		done(contexts[nth]);
	guest->step = 3;
	see_off(guest);
}

/* The message that breaks fails its receive, and the next one arrives. */
static void take_the_good_message(size_t len)
{
	uint8_t *in[] = {buffer(64 * KIB, BLANK), buffer(64 * KIB, BLANK)};
	void *bad = RECV(ANY_RANK, in[0], 64 * KIB, .tag = 1), *good = RECV(ANY_RANK, in[1], 64 * KIB, .tag = 1);

	if (shared)
		shared->step = 2;
	failed(bad, FI_ECONNABORTED, STATUS_ANY);
	received(good, in[1], len, 2);
}

static void take_the_second_long_message(void)
{
	take_the_good_message(64 * KIB);
}

static void an_unreadable_send_holds_up_no_other(void)
{
	struct card *guest = meet(take_the_second_long_message);
	uint8_t *gone = map(64 * KIB);

	reach(guest, 2);
	OK(mprotect(gone + 40 * KIB, PAGE, PROT_NONE));

	void *bad = SEND(GUEST, gone, 64 * KIB, .tag = 1), *good = SEND(GUEST, buffer(64 * KIB, 2), 64 * KIB, .tag = 1);

	failed(bad, FI_EINVAL, STATUS_BAD_ADDRESS);
	done(good);
	see_off(guest);
}

static bool is_in_state(pid_t pid, char state)
{
	char path[64], found = 0;

	snprintf(path, sizeof path, "/proc/%d/stat", pid);

	FILE *file = fopen(path, "r");

	EQUAL(fscanf(file, "%*d (%*[^)]) %c", &found), 1);
	fclose(file);
	return found == state;
}

/* It gets a lane that the host can attach to, and then leaves while the host is stopped. */
static void send_and_vanish(void)
{
	reach(shared, 2);
	done(SEND(HOST, own.memory, 8, .tag = 2));
	reach(shared, 3);
	SEND(HOST, own.memory, 64 * KIB, .tag = 1);
	SEND(HOST, buffer(24, 2), 24, .tag = 1, .form = INJECT);
	_exit(0);
}

static void an_inject_outlives_the_send_before_it(void)
{
	needs_one_host("there is no cross-memory attach between hosts");
	open_node();

	struct card *guest = invite(GUEST, needs_attach, send_and_vanish);
	pid_t stopped = getpid();

	guest->step = 2;
	done(RECV(ANY_RANK, own.memory + WINDOW, 8, .tag = 2));

	pid_t warden = fork_child();

	if (!warden) {
		while (!is_in_state(stopped, 'T'))
			usleep(100);
		guest->step = 3;
		while (!is_in_state(guest->pid, 'Z'))
			usleep(100);
		_exit(kill(stopped, SIGCONT));
	}
	OK(raise(SIGSTOP));
	EQUAL(reap(warden), 0);
	/* So that no receive is posted when it comes. */
	settle();
	take_the_good_message(24);
}

const struct test_case cases[] = {
	CASE(a_hole_fails_only_its_own_request, 1),
	CASE(region_closes_with_the_peer_stopped, 1),
	CASE(attach_is_lost_with_sends_waiting, 1),
	CASE(an_unreadable_send_holds_up_no_other, 1),
	CASE(an_inject_outlives_the_send_before_it, 1),
	{0},
};
