/* FI_MULTI_RECV: one buffer takes messages until too little of it is left. */
#include "harness.h"

static void start(size_t minimum, uint64_t rx_flags)
{
	START(.caps = FI_MULTI_RECV, .rx_flags = rx_flags);
	OK(SET_OPTION(FI_OPT_MIN_MULTI_RECV, size_t, minimum));
}

/*
 * Expects `count` messages of `len` bytes, whose CQ data and seeds count up from `first`, packed
 * in order. The buffer is released by its last entry, which need not carry a message.
 */
static void expect_packed(void *context, uint8_t *buf, size_t len, size_t count, uint64_t first)
{
	uint64_t seen = 0;
	struct completion c;

	do {
		c = done(context);
		if (!(c.flags & FI_RECV))
			continue;

		size_t n = c.data - first;

		CHECK(n < count && !(seen >> n & 1));
		seen |= 1ull << n;
		EQUAL(c.len, len);
		EQUAL((uint8_t *)c.buf - buf, n * len);
		verify(c.buf, len, c.data);
	} while (!(c.flags & FI_MULTI_RECV));
	EQUAL(seen, (1ull << count) - 1);
	verify(buf + count * len, GUARD, BLANK);
}

/* Two buffers take five messages each, and then have one byte less than the minimum. */
static void fill_two_buffers(size_t len, bool expected)
{
	enum { EACH = 5 };
	size_t room = (EACH + 1) * len - 1;
	uint8_t *bufs[] = {buffer(room, BLANK), buffer(room, BLANK)};
	void *ops[2 * EACH];

	note("%zu bytes", len);
	OK(SET_OPTION(FI_OPT_MIN_MULTI_RECV, size_t, len));
	for (int turn = 0; turn < 2; turn++) {
		for (int i = 0; rank == (turn != expected) && i < (rank ? 2 : 2 * EACH); i++)
			ops[i] = rank ? RECV(ANY_RANK, bufs[i], room, .flags = FI_MULTI_RECV)
				      : SEND(1, buffer(len, i + 1), len, .form = DATA,
					     .data = i + 1);
		barrier();
		settle();
	}
	for (int i = 0; i < (rank ? 2 : 2 * EACH); i++)
		rank ? expect_packed(ops[i], bufs[i], len, EACH, 1 + i * EACH) : (void)done(ops[i]);
}

static void posted_early(void)
{
	start(1, 0);
	for (size_t i = 0; i < COUNT(size_classes); i++)
		fill_two_buffers(size_classes[i], true);
}

static void posted_late(void)
{
	start(1, 0);
	for (size_t i = 0; i < COUNT(size_classes); i++)
		fill_two_buffers(size_classes[i], false);
}

static void by_default_flags(void)
{
	uint8_t *buf = buffer(300, BLANK);

	start(100, FI_MULTI_RECV);
	for (int i = 1; rank == 0 && i <= 3; i++)
		done(SEND(1, buffer(100, i), 100, .form = DATA, .data = i));
	if (rank == 1)
		expect_packed(RECV(ANY_RANK, buf, 300), buf, 100, 3, 1);
}

/* The buffer is not released while an earlier, slower message is still landing in it. */
static void release_comes_last(void)
{
	uint8_t *buf = buffer(MIB + 8, BLANK);

	start(8, 0);
	if (rank == 0) {
		void *slow = SEND(1, buffer(MIB, 1), MIB);

		done(SEND(1, buffer(8, 2), 8));
		done(slow);
		return;
	}

	void *recv = RECV(ANY_RANK, buf, MIB + 8, .flags = FI_MULTI_RECV);

	size_t landed = 0;

	for (struct completion c = {0}; !(c.flags & FI_MULTI_RECV); landed += c.len)
		c = done(recv);
	EQUAL(landed, MIB + 8);
	verify(buf, MIB, 1);
	verify_buffer(buf + MIB, 8, 2);
}

static void message_longer_than_the_rest(void)
{
	uint8_t *buf = buffer(150, BLANK);

	start(10, 0);
	for (int i = 1; rank == 0 && i <= 2; i++)
		done(SEND(1, buffer(100, i), 100));
	if (rank == 0)
		return;

	void *recv = RECV(ANY_RANK, buf, 150, .flags = FI_MULTI_RECV);
	size_t lost = 0;

	for (struct completion c = {0}; !(c.flags & FI_MULTI_RECV); lost += c.olen) {
		c = await(recv);
		EQUAL(c.err, c.olen ? FI_ETRUNC : 0);
	}
	EQUAL(lost, 50);
	verify(buf, 100, 1);
	verify_buffer(buf + 100, 50, 2);
}

static void cancel_part_used(void)
{
	uint8_t *buf = buffer(1000, BLANK);

	start(100, 0);

	void *recv = RECV(ANY_RANK, buf, 1000, .flags = FI_MULTI_RECV);

	done(SEND(!rank, buffer(100, 1), 100));
	EQUAL(received(recv, buf, 100, 1).flags & FI_MULTI_RECV, 0);
	OK(fi_cancel(&me.ep->fid, recv));
	failed(recv, FI_ECANCELED, STATUS_ANY);
	barrier();
	swap_messages();
	verify_buffer(buf + 100, 900, BLANK);
}

const struct test_case cases[] = {
	CASE(posted_early, 2),
	CASE(posted_late, 2),
	CASE(by_default_flags, 2),
	CASE(release_comes_last, 2),
	CASE(message_longer_than_the_rest, 2),
	CASE(cancel_part_used, 2),
	{0},
};
