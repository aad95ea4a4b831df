/* Receives that are taken back or too short, and memory that is taken away. */
#include "stress.h"

static size_t length_of(int nth)
{
	return size_classes[nth % 16 ? nth % 2 : 2];
}

/* Each receive is cancelled at once or after a poll, and every third is too short. */
static void cancel_races_with_sends(void)
{
	uint8_t *buf = buffer(WINDOW, BLANK);
	long cancelled = 0;

	START(.caps = FI_TAGGED);
	for (int nth = 1; nth <= rounds(600, 20000); nth++) {
		size_t len = length_of(nth), room = nth % 3 ? len : len / 2;
		struct completion c;

		note("message %d", nth);
		if (rank == 1) {
			fill(buf, len, nth);
			await(SEND(0, buf, len, .tag = nth, .flags = nth % 5 ? FI_DELIVERY_COMPLETE : 0));
			continue;
		}
		fill(buf + room, GUARD, BLANK);
		do {
			static struct fi_context2 context;

			RECV(ANY_RANK, buf, room, .tag = 1, .ignore = ~0ull, .context = &context);
			if (rand() % 2)
				progress();
			OK(fi_cancel(&me.ep->fid, &context));
			c = await(&context);
			CHECK(!has_completed(&context));
			cancelled += c.err == FI_ECANCELED;
		} while (c.err == FI_ECANCELED);
		EQUAL(c.tag, nth);
		EQUAL(c.err, room < len ? FI_ETRUNC : 0);
		EQUAL(c.len + c.olen, len);
		verify_buffer(buf, room, nth);
	}
	CHECK(rank == 1 || cancelled);
}

/* Replaces whatever is at `at`, if that is not NULL. */
static uint8_t *map_window(void *at, int access)
{
	void *memory = mmap(at, WINDOW, access, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

static void mapped_again_at_the_same_address(void)
{
	uint8_t *buf = NULL;

	START(.caps = FI_RMA);
	for (int nth = 1; nth <= 12; nth++) {
		size_t len = size_classes[nth % COUNT(size_classes)];

		buf = map_window(buf, PROT_READ | PROT_WRITE);
		if (rank == 0) {
			fill(buf, len, nth);
			done(SEND(1, buf, len));
		} else {
			done(RECV(ANY_RANK, buf, len));
			verify(buf, len, nth);
		}
		buf = map_window(buf, PROT_READ | PROT_WRITE);
		fill(buf, len, rank ? 100 + nth : BLANK);

		struct window window = expose(1, buf, WINDOW, REMOTE_ACCESS);

		if (rank == 0) {
			done(READ(1, buf, len, window));
			verify(buf, len, 100 + nth);
		}
		barrier();
	}
}

static void expect_refusal(void *context)
{
	failed(context, FI_EINVAL, STATUS_BAD_ADDRESS);
}

static void registered_range_is_unmapped(void)
{
	uint8_t *memory = map_window(NULL, PROT_READ | PROT_WRITE), *buf = buffer(WINDOW, 1);
	uint64_t one = 1, old;

	START(.caps = FI_RMA | (variant == DIRECT ? 0 : FI_ATOMIC));

	struct window window = expose(1, memory, WINDOW, REMOTE_ACCESS);

	if (rank == 0)
		done(WRITE(1, buf, MIB, window));
	barrier();
	/* A plain hole might be filled by the next mapping that anyone makes. */
	map_window(memory, PROT_NONE);
	barrier();
	for (size_t i = 0; rank == 0 && i < COUNT(size_classes); i++) {
		expect_refusal(WRITE(1, buf, size_classes[i], window));
		expect_refusal(READ(1, buf, size_classes[i], window));
	}
	if (rank == 0 && variant != DIRECT) {
		note("atomics");
		POST(fi_fetch_atomic(me.ep, &one, 1, NULL, &old, NULL, me.peer[1], window.addr, window.key,
				     FI_UINT64, FI_SUM, &old));
		expect_refusal(&old);
		POST(fi_atomic(me.ep, &one, 1, NULL, me.peer[1], window.addr, window.key, FI_UINT64, FI_SUM,
			       &one));
		expect_refusal(&one);
	}
	barrier();
	swap_messages();
}

/* The target makes no call meanwhile, so it is the adapter's own thread that meets the hole. */
static void flicker(void)
{
	uint8_t *memory = map_window(NULL, PROT_READ | PROT_WRITE);

	shared->window = window_of(register_memory(memory, WINDOW, REMOTE_ACCESS), memory);
	for (shared->step = 2; shared->step == 2; usleep(rand() % 200)) {
		map_window(memory, PROT_NONE);
		usleep(rand() % 50);
		map_window(memory, PROT_READ | PROT_WRITE);
	}
}

static void unmapped_under_fire(void)
{
	uint8_t *buf = buffer(WINDOW, 1);

	open_node();

	struct card *guest = invite(GUEST, NULL, flicker);

	reach(guest, 2);
	for (int nth = 0, refusals = 0; refusals < rounds(100, 2000); nth++) {
		size_t len = size_classes[nth % COUNT(size_classes)];
		struct completion c =
			await(nth % 2 ? WRITE(GUEST, buf, len, guest->window) : READ(GUEST, buf, len, guest->window));

		if (c.err)
			EQUAL(c.status, STATUS_BAD_ADDRESS);
		refusals += !!c.err;
	}
	guest->step = 3;
	see_off(guest);
}

const struct test_case cases[] = {
	CASE(cancel_races_with_sends, 2),
	CASE(mapped_again_at_the_same_address, 2),
	BOTH_FABRICS(registered_range_is_unmapped, 2),
	CASE(unmapped_under_fire, 1),
	{0},
};
