/* A target that polls lands a burst of writes itself. None of that may show. */
#include "stress.h"

#include <pthread.h>

enum { WRITES = 48, PIECE = 4096, BURST = WRITES * PIECE };

static void poll_for_ever(void)
{
	for (;;)
		fi_cq_read(me.cq, NULL, 0);
}

static void post_burst(void *contexts[WRITES], int to, uint8_t *from, struct window window)
{
	for (int nth = 0; nth < WRITES; nth++)
		contexts[nth] = WRITE(to, from + nth * PIECE, PIECE, offset(window, nth * PIECE));
}

static void burst(uint8_t *from, struct window window)
{
	void *contexts[WRITES];

	post_burst(contexts, GUEST, from, window);
	for (int nth = 0; nth < WRITES; nth++)
		done(contexts[nth]);
}

static void expect_at(struct window window, const uint8_t *want)
{
	static uint8_t found[BURST];

	done(READ(GUEST, found, BURST, window));
	OK(memcmp(found, want, BURST));
}

/* They overlap, and a few have a bad key or an unreadable source. */
static void writes_land_in_order_and_only_the_bad_ones_fail(void)
{
	struct card *guest = invite_target(poll_for_ever);
	struct window window = offset(guest->window, WINDOW), wrong = {window.addr, window.key ^ 1};
	uint8_t *want = map(BURST), *gone = map(BURST);

	OK(mprotect(gone, BURST, PROT_NONE));
	for (int round = 0; round < rounds(1000, 50000); round++) {
		int count = 1 + rand() % 100, bad = round % 8 ? -1 : rand() % count;
		void *contexts[100];

		for (int nth = 0; nth < count; nth++) {
			size_t len = 1 + rand() % (rand() % 4 ? 2 * PIECE : 30 * KIB), at = rand() % (BURST - len);
			uint8_t *from = own.memory + rand() % (WINDOW - len);

			if (nth != bad)
				memcpy(want + at, from, len);
			contexts[nth] = WRITE(GUEST, nth == bad && round % 16 ? gone : from, len,
					      offset(nth == bad && round % 16 == 0 ? wrong : window, at));
		}
		for (int nth = 0; nth < count; nth++)
			nth == bad ? failed(contexts[nth], FI_EINVAL, STATUS_BAD_ADDRESS) : done(contexts[nth]);
		expect_at(window, want);
	}
}

static void a_stopped_target_holds_up_nothing_and_lands_nothing_later(void)
{
	struct card *guest = invite_target(poll_for_ever);
	struct window window = offset(guest->window, WINDOW);
	uint8_t *last = buffer(BURST, 1);

	for (int round = 0; round < rounds(200, 5000); round++) {
		/* A new route has not yet learnt to distrust the target. */
		OK(fi_av_remove(me.av, &me.peer[GUEST], 1, 0));
		renew_endpoint();
		me.peer[GUEST] = insert(guest->address);
		stop_within(guest, 2000);
		while (!stopper.is_done)
			burst(own.memory, window);
		OK(pthread_join(stopper.thread, NULL));
		burst(last, window);
		OK(kill(guest->pid, SIGCONT));
		usleep(1000);
		expect_at(window, last);
	}
}

/* It clears each piece's last byte as that comes, and dawdles now and then, so that the writer has to take over. */
static void clear_what_lands(void)
{
	static uint8_t turn[WRITES];

	for (; shared->step < 2; fi_cq_read(me.cq, NULL, 0))
		for (int nth = 0; nth < WRITES; nth++) {
			uint8_t found = atomic_exchange((atomic_uchar *)own.memory + WINDOW + (nth + 1) * PIECE - 1, 0);

			CHECK(!found || found != turn[nth]);
			turn[nth] = found ?: turn[nth];
			if (found && rand() % 500 == 0)
				usleep(50);
		}
}

static void a_write_lands_once(void)
{
	struct card *guest = invite_target(clear_what_lands);

	for (int round = 0; round < 250; round++) {
		memset(own.memory, 1 + round, BURST);
		burst(own.memory, offset(guest->window, WINDOW));
	}
	guest->step = 2;
	see_off(guest);
}

static struct window doomed;

static void write_until_refused(void)
{
	void *contexts[WRITES];

	for (bool is_refused = false; !is_refused; shared->step++) {
		post_burst(contexts, HOST, own.memory, doomed);
		for (int nth = 0; nth < WRITES; nth++) {
			struct completion end = await(contexts[nth]);

			CHECK(end.err ? end.status == STATUS_BAD_ADDRESS : !is_refused);
			is_refused = end.err;
		}
	}
}

enum ending { CLOSED, READ_ONLY, UNMAPPED, UNMAPPED_BY_A_THREAD };

/* In place of a hole, which another mapping could fill. */
static void *unmap(void *memory)
{
	CHECK(mmap(memory, BURST, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
	return NULL;
}

static void *unmap_soon(void *memory)
{
	usleep(500 + rand() % 1000);
	return unmap(memory);
}

static void end_in_mid_stream(enum ending ending)
{
	needs_one_host("between hosts, another thread's unmapping can crash a poll");
	open_node();
	for (int round = 0; round < rounds(20, 500); round++) {
		uint8_t *memory = map(BURST);
		struct fid_mr *mr = register_memory(memory, BURST, REMOTE_ACCESS);
		pthread_t thread;

		doomed = window_of(mr, memory);

		struct card *writer = invite(GUEST, needs_attach, write_until_refused);

		for (int step = 10 + rand() % 20; writer->step < step;)
			fi_cq_read(me.cq, NULL, 0);
		if (ending == CLOSED) {
			OK(fi_close(&mr->fid));
			fill(memory, BURST, 5);
		} else if (ending == READ_ONLY) {
			OK(mprotect(memory, BURST, PROT_READ));
		} else if (ending == UNMAPPED) {
			unmap(memory);
		} else {
			OK(pthread_create(&thread, NULL, unmap_soon, memory));
			while (pthread_tryjoin_np(thread, NULL))
				fi_cq_read(me.cq, NULL, 0);
		}
		see_off(writer);
		if (ending == CLOSED)
			verify(memory, BURST, 5);
		else
			OK(fi_close(&mr->fid));
	}
}

static void closed_in_mid_stream(void)
{
	end_in_mid_stream(CLOSED);
}

static void made_read_only_in_mid_stream(void)
{
	end_in_mid_stream(READ_ONLY);
}

static void unmapped_in_mid_stream(void)
{
	end_in_mid_stream(UNMAPPED);
}

static void unmapped_by_another_thread(void)
{
	end_in_mid_stream(UNMAPPED_BY_A_THREAD);
}

const struct test_case cases[] = {
	CASE(writes_land_in_order_and_only_the_bad_ones_fail, 1),
	CASE(a_stopped_target_holds_up_nothing_and_lands_nothing_later, 1),
	CASE(a_write_lands_once, 1),
	CASE(closed_in_mid_stream, 1),
	CASE(made_read_only_in_mid_stream, 1),
	CASE(unmapped_in_mid_stream, 1),
	CASE(unmapped_by_another_thread, 1),
	{0},
};
