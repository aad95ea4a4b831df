/* Remote keys, ranges and rights are enforced. Rank 0 is the initiator. */
#include "harness.h"

enum { PATTERN = 1, INTRUSION };

static size_t len;
static uint8_t *target;

static void expect_refusal(void *context)
{
	failed(context, FI_EINVAL, STATUS_BAD_ADDRESS);
}

static void write_refused(struct window window, size_t size)
{
	if (rank == 0) {
		expect_refusal(WRITE(1, buffer(size, INTRUSION), size, window));
		expect_refusal(WRITE(1, buffer(size, INTRUSION), size, window, .form = DATA));
	}
}

static void read_refused(struct window window, size_t size)
{
	uint8_t *in = buffer(size, BLANK);

	if (rank == 0)
		expect_refusal(READ(1, in, size, window));
	verify_buffer(in, size, BLANK);
}

static void both_refused(struct window window, size_t size)
{
	write_refused(window, size);
	read_refused(window, size);
}

/* At each size, the attempt must leave the target as it was and the endpoints working. */
static void attempt_each_size(void attempt(struct window good))
{
	START(.caps = FI_RMA);
	for (size_t i = 0; i < COUNT(size_classes); i++) {
		len = size_classes[i];
		note("%zu bytes", len);
		target = buffer(GUARD + len, BLANK) + GUARD;
		fill(target, len, PATTERN);

		struct window good = expose(1, target, len, REMOTE_ACCESS);
		uint8_t *in = buffer(len, BLANK);

		attempt(good);
		if (rank == 0)
			done(READ(1, in, len, good));
		barrier();
		verify_buffer(rank ? target : in, len, PATTERN);
		verify(target - GUARD, GUARD, BLANK);
		swap_messages();
	}
}

static void try_wrong_keys(struct window good)
{
	struct window elsewhere = expose(1, buffer(len, BLANK), len, REMOTE_ACCESS);

	both_refused((struct window){good.addr, good.key ^ 0x5a5a5a5a}, len);
	both_refused((struct window){good.addr, elsewhere.key}, len);
}

static void try_wrong_ranges(struct window good)
{
	both_refused(good, len + 1);
	both_refused(offset(good, 1), len);
	both_refused(offset(good, -1), len);
	both_refused(offset(good, len), 1);
	/* Addresses are virtual, not offsets, and they do not wrap. */
	both_refused((struct window){0, good.key}, len);
	both_refused((struct window){UINT64_MAX - 3, good.key}, len);
}

static void try_missing_rights(struct window good)
{
	(void)good;
	write_refused(expose(1, target, len, FI_REMOTE_READ), len);
	read_refused(expose(1, target, len, FI_REMOTE_WRITE), len);
	both_refused(expose(1, target, len, FI_SEND | FI_RECV), len);
}

/* The key worked once, and the same memory has been registered again since. */
static void try_closed_region(struct window good)
{
	struct fid_mr *mr = register_memory(target, len, REMOTE_ACCESS);
	struct window stale = window_of(mr, target);

	broadcast(1, &stale, sizeof stale);
	if (rank == 0)
		done(READ(1, buffer(len, BLANK), len, stale));
	barrier();
	OK(fi_close(&mr->fid));
	barrier();
	both_refused(stale, len);
	good = expose(1, target, len, REMOTE_ACCESS);
	CHECK(good.key != stale.key);
	both_refused(stale, len);
}

static void try_among_good_ones(struct window good)
{
	struct window bad[] = {offset(good, 1), {good.addr, good.key ^ 0x5a5a5a5a},
			       expose(1, target, len, FI_REMOTE_WRITE)};
	uint8_t *in[3 * COUNT(bad)];
	void *reads[COUNT(in)];

	for (size_t i = 0; rank == 0 && i < COUNT(in); i++) {
		in[i] = buffer(len, BLANK);
		reads[i] = READ(1, in[i], len, i % 3 == 1 ? bad[i / 3] : good);
	}
	for (size_t i = 0; rank == 0 && i < COUNT(in); i++) {
		i % 3 == 1 ? expect_refusal(reads[i]) : (void)done(reads[i]);
		verify_buffer(in[i], len, i % 3 == 1 ? BLANK : PATTERN);
	}
}

static void try_while_target_sleeps(struct window good)
{
	barrier_asleep();
	both_refused(offset(good, 1), len);
	barrier_asleep();
}

#define ATTEMPT(name) \
	static void name(void) \
	{ \
		attempt_each_size(try_##name); \
	}

ATTEMPT(wrong_keys)
ATTEMPT(wrong_ranges)
ATTEMPT(missing_rights)
ATTEMPT(closed_region)
ATTEMPT(among_good_ones)
ATTEMPT(while_target_sleeps)

/* Nothing but an error entry can tell of a refused write that asked for no completion. */
static void silent_writes_report_errors(void)
{
	START(.caps = FI_RMA, .cq_bind = FI_SELECTIVE_COMPLETION);

	struct window window = expose(1, buffer(8, BLANK), 8, FI_REMOTE_READ);

	write_refused(window, 8);
	if (rank == 0) {
		WRITE(1, buffer(8, INTRUSION), 8, window, .form = INJECT);
		expect_refusal(NULL);
	}
}

/* Accesses the window until it is refused. No read may show what came after the close. */
static void hammer(struct window window, bool writing)
{
	uint8_t *local = buffer(len, INTRUSION), *before = buffer(len, PATTERN);
	struct completion c;

	do {
		if (!writing)
			memset(local, 0, len);
		c = await(writing ? WRITE(1, local, len, window) : READ(1, local, len, window));
		if (!writing && memcmp(local, before, len))
			for (size_t at = 0; at < len; at++)
				CHECK(local[at] == before[at] || (c.err && !local[at]));
	} while (!c.err);
	EQUAL(c.status, STATUS_BAD_ADDRESS);
	free(local);
	free(before);
}

static void close_under_fire(void)
{
	START(.caps = FI_RMA);
	for (int round = 0; round < 36; round++) {
		len = size_classes[round % 3];
		note("round %d", round);
		target = buffer(len, PATTERN);

		struct fid_mr *mr = register_memory(target, len, REMOTE_ACCESS);
		struct window window = window_of(mr, target);

		broadcast(1, &window, sizeof window);
		if (rank == 0)
			hammer(window, round % 2);
		else
			usleep(500 + 50 * round);
		OK(fi_close(&mr->fid));
		fill(target, len, BLANK);
		barrier();
		verify_buffer(target, len, BLANK);
		free(target);
	}
}

const struct test_case cases[] = {
	BOTH_FABRICS(wrong_keys, 2),
	BOTH_FABRICS(wrong_ranges, 2),
	BOTH_FABRICS(missing_rights, 2),
	BOTH_FABRICS(closed_region, 2),
	BOTH_FABRICS(among_good_ones, 2),
	BOTH_FABRICS(while_target_sleeps, 2),
	CASE(silent_writes_report_errors, 2),
	BOTH_FABRICS(close_under_fire, 2),
	{0},
};
