/* RDMA on one host needs no CPU of its target, and the target can end it at any moment. */
#include "stress.h"

#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>

enum { BURST = 200 };

static const size_t lengths[] = {8, 4 * KIB, 24 * KIB, 300 * KIB, WINDOW};

static void poll_for_ever(void)
{
	for (;;)
		progress();
}

static void write_and_read_back(struct card *guest, size_t len, uint64_t seed)
{
	uint8_t *out = buffer(len, seed), *in = buffer(len, BLANK);

	note("%zu bytes", len);
	done(WRITE(GUEST, out, len, offset(guest->window, WINDOW)));
	done(READ(GUEST, in, len, offset(guest->window, WINDOW)));
	verify_buffer(in, len, seed);
	free(out);
	free(in);
}

static void stopped_before_first_contact(void)
{
	struct card *guest = invite_target(echo);

	stop(guest);
	for (size_t i = 0; i < COUNT(lengths); i++)
		write_and_read_back(guest, lengths[i], 1 + i);
	failed(WRITE(GUEST, own.memory, 9, offset(guest->window, 2 * WINDOW - 8)), FI_EINVAL, STATUS_BAD_ADDRESS);
	OK(kill(guest->pid, SIGCONT));
	exercise(GUEST, guest);
}

/* A target that polls helps with long copies, so the stop may find it in the middle of one. */
static void stopped_in_mid_stream(void)
{
	struct card *guest = invite_target(poll_for_ever);
	uint8_t *in = buffer(WINDOW, BLANK);

	for (int round = 0; round < rounds(40, 1000); round++) {
		size_t len = lengths[round % COUNT(lengths)];

		stop_within(guest, 3000);
		for (int afterwards = 0; afterwards < 3; afterwards += stopper.is_done) {
			void *write = WRITE(GUEST, own.memory, len, offset(guest->window, WINDOW));

			done(READ(GUEST, in, len, guest->window));
			done(write);
			OK(memcmp(in, own.memory, len));
			for (size_t at = 0; at < len; at += 4 * KIB)
				in[at] ^= 1;
		}
		OK(pthread_join(stopper.thread, NULL));
		write_and_read_back(guest, len, 1 + round);
		OK(kill(guest->pid, SIGCONT));
		/* The target must not finish the chunk that was taken from it. */
		memset(in, 0, len);
		usleep(1000);
		CHECK(!in[0] && !memcmp(in, in + 1, len - 1));
		done(READ(GUEST, in, len, offset(guest->window, WINDOW)));
		verify(in, len, 1 + round);
	}
}

static void spin_on_flags(int count)
{
	volatile uint8_t *flags = own.memory + WINDOW;

	for (int nth = 0; nth < count; nth++)
		while (flags[64 * nth] != own.memory[nth])
			sched_yield();
	shared->step = 2;
	pause();
}

static void spin_on_the_burst(void)
{
	spin_on_flags(BURST);
}

/* Neither side makes a call after the last post. */
static void a_burst_lands_by_itself(void)
{
	open_node();

	struct card *guest = invite(GUEST, NULL, spin_on_the_burst);
	void *contexts[BURST];

	for (int nth = 0; nth < BURST; nth++)
		contexts[nth] = WRITE(GUEST, own.memory + nth, 1, offset(guest->window, WINDOW + 64 * nth));
	while (guest->step < 2)
		usleep(100);
	for (int nth = 0; nth < BURST; nth++)
		done(contexts[nth]);
}

static void spin_on_the_flag(void)
{
	spin_on_flags(1);
}

/* A program that has posted only long bursts is expected to post another. */
static void a_lone_write_after_bursts_lands_by_itself(void)
{
	open_node();

	struct card *guest = invite(GUEST, NULL, spin_on_the_flag);
	void *contexts[BURST];

	for (int round = 0; round < 8; round++) {
		for (int nth = 0; nth < BURST; nth++)
			contexts[nth] = WRITE(GUEST, own.memory + nth, 1, offset(guest->window, WINDOW + 1 + nth));
		for (int nth = 0; nth < BURST; nth++)
			done(contexts[nth]);
	}

	void *flag = WRITE(GUEST, own.memory, 1, offset(guest->window, WINDOW));

	while (guest->step < 2)
		usleep(100);
	done(flag);
}

/* Waits for the next entry, of any operation. */
static void *next_context(void)
{
	struct fi_cq_tagged_entry entry;
	ssize_t count;

	while ((count = fi_cq_read(me.cq, &entry, 1)) == -FI_EAGAIN)
		;
	EQUAL(count, 1);
	return entry.op_context;
}

/* Each read of the CQ finds an entry waiting, and must still run the queue pair, which ends a burst. */
static void writes_with_a_poll_between_land_in_their_posts(void)
{
	struct card *guest = invite_target(poll_for_ever);

	done(WRITE(GUEST, own.memory, 8, offset(guest->window, WINDOW)));
	for (uint64_t word = 1, found; word < 100; word++) {
		WRITE(GUEST, &word, 8, offset(guest->window, WINDOW), .context = &word);
		EQUAL(process_vm_readv(guest->pid, &(struct iovec){&found, 8}, 1, &(struct iovec){guest->memory + WINDOW, 8}, 1, 0), 8);
		EQUAL(found, word);
		CHECK(next_context() == &word);
	}
}

/* A short one ends in its post, a long one in a queue, and the service thread collects any that a pause leaves. */
static void completions_keep_the_order_of_posting(void)
{
	struct card *guest = invite_target(poll_for_ever);
	char contexts[6];

	srand(1);
	for (int round = 0; round < rounds(200, 5000); round++) {
		size_t count = 1 + rand() % COUNT(contexts);

		for (size_t nth = 0; nth < count; nth++) {
			WRITE(GUEST, own.memory, rand() % 3 ? 8 : 30 * KIB, offset(guest->window, WINDOW), .context = contexts + nth);
			if (rand() % 16 == 0)
				usleep(10000);
			/* A send, too, takes the queue pair back from the service thread. */
			if (rand() % 2)
				OK(fi_tinject(me.ep, own.memory, 1, me.peer[GUEST], ECHO_TAG));
		}
		for (size_t nth = 0; nth < count; nth++)
			EQUAL((char *)next_context() - contexts, nth);
	}
}

static void a_burst_lands_without_attach(void)
{
	setting("CMA", "0");
	a_burst_lands_by_itself();
}

static void watch_for_torn_words(void)
{
	volatile uint64_t *words = (void *)(own.memory + WINDOW);

	for (int nth = 0; shared->step < 2; nth = (nth + 1) % 32) {
		uint64_t word = words[nth];

		CHECK(word == 0 || word == ~0ull);
	}
}

static void an_aligned_word_is_never_torn(void)
{
	struct card *guest = invite_target(watch_for_torn_words);
	uint64_t values[2][32] = {0};

	memset(values[1], 0xff, sizeof values[1]);
	for (int nth = 0; nth < rounds(20000, 1000000); nth++)
		done(WRITE(GUEST, values[nth % 2], 8 * (1 + nth / 2 % 32), offset(guest->window, WINDOW)));
	guest->step = 2;
	see_off(guest);
}

/* As NCCL's LL128 does: the last word of each 128 bytes vouches for the rest. */
static void watch_the_last_words(void)
{
	_Atomic uint64_t *words = (void *)(own.memory + WINDOW);

	for (int first = 0; shared->step < 2; first = (first + 16) % 512) {
		uint64_t last = words[first + 15];

		for (int nth = 0; nth < 15; nth++)
			CHECK(words[first + nth] >= last);
	}
}

static void a_block_lands_in_order_if_asked(void)
{
	open_node();
	close_endpoint();
	me.ep = open_endpoint(me.cq);
	OK(SET_OPTION(OPT_WRITE_IN_ORDER, bool, true));
	OK(fi_enable(me.ep));
	own.address = name_of(me.ep);

	struct card *guest = invite(GUEST, NULL, watch_the_last_words);
	uint64_t words[512];

	for (int round = 1; round < rounds(10000, 500000); round++) {
		for (size_t nth = 0; nth < COUNT(words); nth++)
			words[nth] = round;
		done(WRITE(GUEST, words, sizeof words, offset(guest->window, WINDOW)));
	}
	guest->step = 2;
	see_off(guest);
}

static struct window doomed;
static size_t doomed_len;

/* The window is to be closed or unmapped under it. */
static void write_until_refused(void)
{
	struct completion end = {0};

	reach(shared, 2);
	while (!end.err)
		end = await(WRITE(HOST, own.memory, doomed_len, doomed));
	EQUAL(end.status, STATUS_BAD_ADDRESS);
	done(WRITE(HOST, own.memory, 8, offset(host.window, WINDOW)));
}

struct victim {
	uint8_t *memory;
	struct fid_mr *mr;
	struct card *writer;
};

static struct victim new_victim(size_t len)
{
	struct victim victim = {.memory = map(len)};

	victim.mr = register_memory(victim.memory, len, REMOTE_ACCESS);
	doomed = window_of(victim.mr, victim.memory);
	doomed_len = len;
	victim.writer = invite(GUEST, needs_attach, write_until_refused);
	return victim;
}

static void await_first_write(struct victim victim)
{
	victim.writer->step = 2;
	while (!has_landed(victim.memory, own.memory, 8))
		progress();
}

/* Runs it up to the entry of its next copy, by when it has made every check. */
static void halt_before_a_copy(pid_t pid)
{
	struct __ptrace_syscall_info call = {0};

	if (ptrace(PTRACE_SEIZE, pid, NULL, PTRACE_O_TRACESYSGOOD))
		skip("ptrace is not allowed here");
	OK(ptrace(PTRACE_INTERRUPT, pid, NULL, NULL));
	reap(pid);
	while (call.op != PTRACE_SYSCALL_INFO_ENTRY || call.entry.nr != SYS_process_vm_writev) {
		OK(ptrace(PTRACE_SYSCALL, pid, NULL, NULL));
		CHECK(WIFSTOPPED(reap(pid)));
		CHECK(ptrace(PTRACE_GET_SYSCALL_INFO, pid, sizeof call, &call) > 0);
	}
}

static void close_with_the_writer_in_a_debugger(void)
{
	needs_one_host("between hosts, the target's process copies");
	open_node();
	for (size_t i = 0; i < COUNT(lengths); i++) {
		struct victim victim = new_victim(lengths[i]);

		await_first_write(victim);
		halt_before_a_copy(victim.writer->pid);
		OK(fi_close(&victim.mr->fid));
		fill(victim.memory, lengths[i], 5);
		OK(ptrace(PTRACE_DETACH, victim.writer->pid, NULL, NULL));
		see_off(victim.writer);
		verify(victim.memory, lengths[i], 5);
	}
}

/* Each dies with its copy announced. */
static void close_with_the_writer_killed(void)
{
	needs_one_host("between hosts, the target's process copies");
	open_node();
	for (int round = 0; round < rounds(10, 200); round++) {
		struct victim victim = new_victim(lengths[round % COUNT(lengths)]);

		await_first_write(victim);
		halt_before_a_copy(victim.writer->pid);
		OK(kill(victim.writer->pid, SIGKILL));
		if (round % 2)
			reap(victim.writer->pid);
		OK(fi_close(&victim.mr->fid));
		fill(victim.memory, doomed_len, 5);
		if (round % 2 == 0)
			reap(victim.writer->pid);
		verify(victim.memory, doomed_len, 5);
		OK(munmap(victim.memory, doomed_len));
	}
}

static void close_with_no_descriptor_to_spare(void)
{
	struct rlimit usual;

	needs_one_host("between hosts, the target's process copies");
	open_node();

	struct victim victim = new_victim(4 * KIB);

	await_first_write(victim);
	halt_before_a_copy(victim.writer->pid);
	OK(getrlimit(RLIMIT_NOFILE, &usual));
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, usual.rlim_max}));
	OK(fi_close(&victim.mr->fid));
	OK(setrlimit(RLIMIT_NOFILE, &usual));
	OK(ptrace(PTRACE_DETACH, victim.writer->pid, NULL, NULL));
	see_off(victim.writer);
}

static void block_in_a_handler(int number)
{
	for (shared->step = 3; shared->step < 4;)
		usleep(100 * number);
}

/* The signal is delivered as the copy returns, while that is still announced. */
static void close_with_the_writer_in_a_signal_handler(void)
{
	needs_one_host("between hosts, the target's process copies");
	open_node();
	signal(SIGUSR1, block_in_a_handler);

	struct victim victim = new_victim(4 * KIB);

	await_first_write(victim);
	halt_before_a_copy(victim.writer->pid);
	OK(kill(victim.writer->pid, SIGUSR1));
	OK(ptrace(PTRACE_DETACH, victim.writer->pid, NULL, NULL));
	reach(victim.writer, 3);
	OK(fi_close(&victim.mr->fid));
	fill(victim.memory, doomed_len, 5);
	victim.writer->step = 4;
	see_off(victim.writer);
	verify(victim.memory, doomed_len, 5);
}

/* A fault delays the read, so that the adapter's thread starts it as the program closes its buffer's MR. */
static void close_under_a_delayed_read(void)
{
		setting("FAULTS", "delay=200us");

	struct card *guest = invite_target(echo);
	uint8_t *in = map(WINDOW);

	for (int round = 0; round < rounds(100, 3000); round++) {
		struct fid_mr *mr = register_memory(in, WINDOW, LOCAL_ACCESS);
		void *read = new_context();

		POST(fi_read(me.ep, in, WINDOW, fi_mr_desc(mr), me.peer[GUEST], guest->window.addr, guest->window.key, read));
		usleep(rand() % 3000);
		OK(fi_close(&mr->fid));
		memset(in, 0, WINDOW);

		struct completion end = await(read);

		CHECK(!end.err || end.status == STATUS_INVALID_LKEY);
		CHECK(!in[0] && !memcmp(in, in + 1, WINDOW - 1));
	}
}

static void unmapped_in_mid_stream(void)
{
	open_node();
	for (int round = 0; round < rounds(20, 500); round++) {
		struct victim victim = new_victim(lengths[round % COUNT(lengths)]);

		await_first_write(victim);
		linger(rand() % 1000 * 1e-6);
		/* In place of a hole, which another mapping could fill. */
		CHECK(mmap(victim.memory, doomed_len, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
		see_off(victim.writer);
		OK(fi_close(&victim.mr->fid));
	}
}

static void unmapped_without_attach(void)
{
	setting("CMA", "0");
	unmapped_in_mid_stream();
}

const struct test_case cases[] = {
	CASE(stopped_before_first_contact, 1),
	CASE(stopped_in_mid_stream, 1),
	CASE(a_burst_lands_by_itself, 1),
	CASE(a_lone_write_after_bursts_lands_by_itself, 1),
	CASE(writes_with_a_poll_between_land_in_their_posts, 1),
	CASE(completions_keep_the_order_of_posting, 1),
	CASE(a_burst_lands_without_attach, 1),
	CASE(an_aligned_word_is_never_torn, 1),
	CASE(a_block_lands_in_order_if_asked, 1),
	CASE(close_with_the_writer_in_a_debugger, 1),
	CASE(close_with_the_writer_killed, 1),
	CASE(close_with_no_descriptor_to_spare, 1),
	CASE(close_with_the_writer_in_a_signal_handler, 1),
	CASE(close_under_a_delayed_read, 1),
	CASE(unmapped_in_mid_stream, 1),
	CASE(unmapped_without_attach, 1),
	{0},
};
