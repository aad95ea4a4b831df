/* FI_EP_DGRAM. Both sides' buffers begin with a prefix that belongs to the provider. */
#include "harness.h"

enum { PREFIX = 40 };

static uint8_t *datagram(size_t len, uint64_t seed)
{
	uint8_t *buf = buffer(PREFIX + len, BLANK);

	fill(buf + PREFIX, len, seed);
	return buf;
}

static struct completion expect_datagram(void *recv, uint8_t *in, size_t len, uint64_t seed)
{
	struct completion c = done(recv);

	EQUAL(c.len, PREFIX + len);
	verify_buffer(in + PREFIX, len, seed);
	return c;
}

static void exchange(enum form form, size_t len, uint64_t seed)
{
	uint8_t *in = datagram(len, BLANK);
	void *recv = RECV(ANY_RANK, in, PREFIX + len, .form = seed % 3);

	note("form %d, %zu bytes", form, len);
	barrier();

	void *send = SEND(!rank, datagram(len, seed), PREFIX + len, .form = form, .data = seed);
	struct completion c = expect_datagram(recv, in, len, seed);
	bool with_data = form == DATA || form == INJECT_DATA;

	EQUAL(c.flags, FI_MSG | FI_RECV | (with_data ? FI_REMOTE_CQ_DATA : 0));
	EQUAL(c.source, me.peer[!rank]);
	if (with_data)
		EQUAL(c.data, seed);
	if (form < INJECT)
		EQUAL(done(send).flags, FI_MSG | FI_SEND);
}

static void call_forms(void)
{
	START(.caps = FI_SOURCE);
	for (enum form form = SIMPLE; form <= INJECT_DATA; form++)
		for (size_t i = 0; sizes[i] <= (form < INJECT ? PACKET_SIZE : 32); i++)
			exchange(form, sizes[i], 1 + i + form);
}

static void prefix_in_its_own_buffer(void)
{
	struct vector in = {{{buffer(PREFIX, BLANK), PREFIX}, {buffer(500, BLANK), 500}}, 2};
	struct vector out = {{{buffer(PREFIX, BLANK), PREFIX}, {buffer(500, 1), 500}}, 2};

	START();

	void *recv = RECV(ANY_RANK, NULL, 0, .vector = &in, .form = VECTOR);

	barrier();
	done(SEND(!rank, NULL, 0, .vector = &out, .form = VECTOR));
	EQUAL(done(recv).len, PREFIX + 500);
	verify_buffer(in.iov[1].iov_base, 500, 1);
}

static void lost_without_a_receive(void)
{
	START(.caps = FI_SOURCE);
	done(SEND(!rank, datagram(100, 1), PREFIX + 100));
	barrier();
	settle();
	exchange(SIMPLE, 100, 2);
}

static void too_long(void)
{
	START(.caps = FI_SOURCE);
	failed(SEND(!rank, datagram(PACKET_SIZE + 1, 1), PREFIX + PACKET_SIZE + 1), FI_EMSGSIZE,
	       STATUS_LOCAL_BAD_LENGTH);
	exchange(SIMPLE, 100, 2);
}

static void shorter_than_the_prefix(void)
{
	uint8_t *buf = datagram(0, BLANK);

	START();
	EQUAL(fi_send(me.ep, buf, PREFIX - 1, descriptor(buf, PREFIX), me.peer[0], new_context()),
	      -FI_EINVAL);
}

/* Nothing is acknowledged, so the sender cannot know. */
static void to_a_closed_endpoint(void)
{
	START();
	if (rank == 1)
		close_endpoint();
	barrier();
	if (rank == 0)
		done(SEND(1, datagram(100, 1), PREFIX + 100));
}

const struct test_case cases[] = {
	DGRAM_CASE(call_forms, 2),
	DGRAM_CASE(prefix_in_its_own_buffer, 2),
	DGRAM_CASE(lost_without_a_receive, 2),
	DGRAM_CASE(too_long, 2),
	DGRAM_CASE(shorter_than_the_prefix, 1),
	DGRAM_CASE(to_a_closed_endpoint, 2),
	{0},
};
