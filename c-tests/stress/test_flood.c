/* More messages than anyone has asked for. */
#include "stress.h"

#define BOUND (512 * MIB)
#define SLACK (16 * MIB)
enum { MILLION = 1000000, FLOOD_LEN = 4096, LAST_TAG = ECHO_TAG + 1 };

static void send_a_million(void)
{
	for (uint64_t i = 0; i < MILLION; i++)
		POST(fi_tinject(me.ep, &i, sizeof i, me.peer[HOST], i));
	done(SEND(HOST, NULL, 0, .tag = LAST_TAG, .flags = FI_DELIVERY_COMPLETE));
}

static void take(void *buf, size_t len, uint64_t tag, uint64_t ignore, uint64_t want_tag)
{
	static struct fi_context2 context;

	OK(fi_trecv(me.ep, buf, len, NULL, FI_ADDR_UNSPEC, tag, ignore, &context));

	struct completion c = done(&context);

	EQUAL(c.len, len);
	EQUAL(c.tag, want_tag);
}

static void a_million_are_held_and_matched(void)
{
	open_node();

	size_t before = resident(own.pid);
	struct card *guest = invite(GUEST, NULL, send_a_million);

	done(RECV(ANY_RANK, NULL, 0, .tag = LAST_TAG));
	see_off(guest);
	for (uint64_t i = MILLION, got; i--;) {
		take(&got, sizeof got, i, 0, i);
		EQUAL(got, i);
	}
	CHECK(resident(own.pid) < before + SLACK);
}

enum { FLOOD = (BOUND + 64 * MIB) / FLOOD_LEN };

/* Its step counts the messages that it has posted. */
static void send_past_the_bound(void)
{
	for (int i = 0; i < FLOOD; i++, shared->step++)
		POST(fi_tinject(me.ep, own.memory, FLOOD_LEN, me.peer[HOST], i));
	done(SEND(HOST, NULL, 0, .tag = LAST_TAG, .flags = FI_DELIVERY_COMPLETE));
}

static void speak_late(void)
{
	usleep(100000);
	done(SEND(HOST, own.memory, 8, .tag = ECHO_TAG));
}

static void back_pressure(void)
{
	uint8_t *in = buffer(FLOOD_LEN, BLANK);
	struct fi_cq_tagged_entry entry;

	open_node();

	size_t before = resident(own.pid);
	struct card *guest = invite(GUEST, NULL, send_past_the_bound);

	reach(guest, BOUND / (FLOOD_LEN + 256));
	for (int seen = 0; seen != guest->step; linger(0.2))
		seen = guest->step;
	CHECK(guest->step < FLOOD);
	CHECK(resident(own.pid) < before + BOUND + 4 * SLACK);

	note("a message that has a receive still comes, even to a sleeper");
	void *recv = RECV(ANY_RANK, in, 8, .tag = ECHO_TAG);
	struct card *bystander = invite(BYSTANDER, NULL, speak_late);

	if (!has_completed(recv))
		sleep_for(recv);
	else
		done(recv);
	see_off(bystander);

	note("waiting is not an error, and the flood stays bounded meanwhile");
	EQUAL(fi_cq_sread(me.cq, &entry, 1, NULL, 200), -FI_EAGAIN);
	CHECK(guest->step < FLOOD);

	for (int i = 0; i < FLOOD; i++)
		take(in, FLOOD_LEN, 0, ~0ull, i);
	verify_buffer(in, FLOOD_LEN, WINDOW_SEED);
	done(RECV(ANY_RANK, NULL, 0, .tag = LAST_TAG));
	see_off(guest);
	CHECK(resident(own.pid) < before + SLACK);
}

struct numbered {
	struct fi_context2 context;
	uint64_t number;
	int completions;
};

static size_t reap_some(void)
{
	struct fi_cq_data_entry entry;
	ssize_t count = fi_cq_read(me.cq, &entry, 1);

	if (count == -FI_EAGAIN)
		return 0;
	EQUAL(count, 1);
	EQUAL(++((struct numbered *)entry.op_context)->completions, 1);
	return 1;
}

/* The CQ is read only when neither queue takes more. */
static void ten_times_the_depth(void)
{
	START(.cq_size = 2, .cq_format = FI_CQ_FORMAT_DATA);

	size_t count = 10 * me.info->tx_attr->size, sent = 0, posted = 0, completed = 0;
	struct numbered *out = calloc(2 * count, sizeof *out), *in = out + count;
	void *desc = descriptor(out, 2 * count * sizeof *out);
	uint64_t sum = 0;

	for (size_t i = 0; i < count; i++)
		out[i].number = i;
	while (completed < 2 * count) {
		ssize_t result = 0;

		while (sent < count &&
		       !(result = fi_send(me.ep, &out[sent].number, 8, desc, me.peer[!rank], &out[sent])))
			sent++;
		CHECK(!result || result == -FI_EAGAIN);
		while (posted < count &&
		       !(result = fi_recv(me.ep, &in[posted].number, 8, desc, FI_ADDR_UNSPEC, &in[posted])))
			posted++;
		CHECK(!result || result == -FI_EAGAIN);
		while (reap_some())
			completed++;
		sched_yield();
	}
	/* The device alone keeps no order. */
	for (size_t i = 0; i < count; sum += in[i++].number)
		CHECK(variant == DIRECT || in[i].number == i);
	EQUAL(sum, count * (count - 1) / 2);
}

const struct test_case cases[] = {
	CASE(a_million_are_held_and_matched, 1),
	CASE(back_pressure, 1),
	BOTH_FABRICS(ten_times_the_depth, 2),
	{0},
};
