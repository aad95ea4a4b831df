/* Tag matching, and looking at messages before receiving them. */
#include "harness.h"

enum { TAG = 0x1234, CQ_DATA = 0xabcd };

static void start(void)
{
	START(.caps = FI_TAGGED | FI_DIRECTED_RECV);
}

static void expect(int from, uint64_t tag, uint64_t ignore, size_t len, uint64_t sent_tag)
{
	uint8_t *in = buffer(len, BLANK);
	void *recv = RECV(from, in, len, .tag = tag, .ignore = ignore);

	EQUAL(received(recv, in, len, sent_tag).tag, sent_tag);
}

/* The tag is also the pattern's seed. */
static void *send_tag(int to, size_t len, uint64_t tag)
{
	return SEND(to, buffer(len, tag), len, .tag = tag, .form = DATA, .data = CQ_DATA);
}

static void every_tag_bit_counts(void)
{
	start();
	for (int bit = 0; bit < 64; bit++)
		if (rank == 0)
			done(send_tag(1, 16, ~(1ull << bit)));
		else
			expect(0, ~(1ull << (63 - bit)), 0, 16, ~(1ull << (63 - bit)));
}

static void wildcard_takes_the_oldest_match(void)
{
	const uint64_t tags[] = {0x110, 0x221, 0x222, 0x113};

	start();
	if (rank == 0) {
		for (size_t i = 0; i < COUNT(tags); i++)
			done(send_tag(1, 50, tags[i]));
		return;
	}
	expect(0, 0x113, 0, 50, 0x113);
	expect(0, 0x22f, 0x00f, 50, 0x221);
	expect(ANY_RANK, 1, ~0ull, 50, 0x110);
	expect(ANY_RANK, 0xf22, 0xf00, 50, 0x222);
}

/* Exact, wildcard, directed and undirected receives all wait in one line. */
static void oldest_receive_wins(void)
{
	const struct {
		int from;
		uint64_t ignore;
	} posts[] = {{0, 0}, {ANY_RANK, ~0ull}, {ANY_RANK, 0}, {0, 0xff}, {0, 0}, {ANY_RANK, 1}};
	uint8_t *in[COUNT(posts)];
	void *recvs[COUNT(posts)];

	start();
	for (size_t i = 0; rank == 1 && i < COUNT(posts); i++) {
		in[i] = buffer(40, BLANK);
		recvs[i] = RECV(posts[i].from, in[i], 40, .tag = TAG, .ignore = posts[i].ignore);
	}
	barrier();
	for (size_t i = 0; i < COUNT(posts); i++)
		if (rank == 0)
			done(SEND(1, buffer(40, i + 1), 40, .tag = TAG));
		else
			received(recvs[i], in[i], 40, i + 1);
}

static void tagged_and_untagged_do_not_mix(void)
{
	uint8_t *in = buffer(100, BLANK);

	start();

	void *any_tag = RECV(ANY_RANK, in, 100, .tag = 1, .ignore = ~0ull);

	swap_messages();
	CHECK(!has_completed(any_tag));
	barrier();
	done(send_tag(!rank, 100, 1));
	received(any_tag, in, 100, 1);
	done(send_tag(!rank, 100, 2));
	swap_messages();
	expect(ANY_RANK, 2, 0, 100, 2);
}

static size_t length_for(uint64_t tag)
{
	return tag % 128 ? tag : 70000 + tag;
}

static void unexpected_in_reverse(void)
{
	enum { MESSAGES = 1024 };
	void *sends[MESSAGES + 1];

	start();
	for (uint64_t tag = 1; tag <= MESSAGES; tag++)
		sends[tag] = send_tag(!rank, length_for(tag), tag);
	for (uint64_t tag = MESSAGES; tag; tag--)
		expect(!rank, tag, 0, length_for(tag), tag);
	for (uint64_t tag = 1; tag <= MESSAGES; tag++)
		done(sends[tag]);
}

static void expect_miss(int from, uint64_t tag, uint64_t flags)
{
	failed(RECV(from, NULL, 0, .tag = tag, .flags = FI_PEEK | flags), FI_ENOMSG, STATUS_ANY);
}

/* Peeks until rank 0's message is there, and returns the context that found it. */
static void *peek(uint64_t tag, size_t len, uint64_t flags)
{
	struct completion c;

	do
		c = await(RECV(0, NULL, 0, .tag = tag ^ 0x100, .ignore = 0x100,
			       .flags = FI_PEEK | flags));
	while (c.err == FI_ENOMSG);
	OK(c.err);
	EQUAL(c.len, len);
	EQUAL(c.tag, tag);
	EQUAL(c.data, CQ_DATA);
	EQUAL(c.flags & (FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA),
	      FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
	return c.context;
}

/* For each size class, rank 0 sends TAG and rank 1 must get rid of it. */
static void with_each_size(void consume(size_t len))
{
	start();
	for (size_t i = 0; i < COUNT(size_classes); i++) {
		note("%zu bytes", size_classes[i]);
		if (rank == 0) {
			done(send_tag(1, size_classes[i], TAG));
		} else {
			consume(size_classes[i]);
			expect_miss(ANY_RANK, TAG, 0);
		}
		barrier();
	}
	swap_messages();
}

static void peek_then_receive(size_t len)
{
	peek(TAG, len, 0);
	peek(TAG, len, 0);
	expect_miss(0, TAG + 1, 0);
	expect_miss(0, TAG + 1, FI_CLAIM);
	expect_miss(1, TAG, 0);
	expect(0, TAG, 0, len, TAG);
}

static void claim_then_receive(size_t len)
{
	uint8_t *in = buffer(len, BLANK);
	void *claim = peek(TAG, len, FI_CLAIM);
	void *rival = RECV(ANY_RANK, in, len, .tag = TAG);

	expect_miss(0, TAG, 0);
	OK(fi_cancel(&me.ep->fid, rival));
	failed(rival, FI_ECANCELED, STATUS_ANY);
	RECV(0, in, len, .tag = TAG, .flags = FI_CLAIM, .context = claim);
	EQUAL(received(claim, in, len, TAG).tag, TAG);
}

static void claim_then_truncate(size_t len)
{
	uint8_t *in = buffer(10, BLANK);
	void *claim = peek(TAG, len, FI_CLAIM);

	RECV(0, in, 10, .tag = TAG, .flags = FI_CLAIM, .context = claim);
	EQUAL(failed(claim, FI_ETRUNC, STATUS_ANY).olen, len - 10);
	verify_buffer(in, 10, TAG);
}

static void claim_then_discard(size_t len)
{
	void *claim = peek(TAG, len, FI_CLAIM);

	done(RECV(0, NULL, 0, .tag = TAG, .flags = FI_CLAIM | FI_DISCARD, .context = claim));
}

static void discard_at_once(size_t len)
{
	peek(TAG, len, FI_DISCARD);
}

static void peek_leaves_the_message(void)
{
	with_each_size(peek_then_receive);
}

static void claim_reserves_the_message(void)
{
	with_each_size(claim_then_receive);
}

static void claim_truncated(void)
{
	with_each_size(claim_then_truncate);
}

static void claim_and_discard(void)
{
	with_each_size(claim_then_discard);
}

static void peek_and_discard(void)
{
	with_each_size(discard_at_once);
}

static void claims_are_taken_in_any_order(void)
{
	enum { CLAIMS = 3, LEN = 500 };
	void *claims[CLAIMS];

	start();
	for (int i = 0; i < CLAIMS; i++)
		if (rank == 0)
			done(SEND(1, buffer(LEN, i + 1), LEN, .tag = TAG, .form = DATA,
				  .data = CQ_DATA));
		else
			claims[i] = peek(TAG, LEN, FI_CLAIM);
	for (int i = CLAIMS - 1; rank == 1 && i >= 0; i--) {
		uint8_t *in = buffer(LEN, BLANK);

		RECV(0, in, LEN, .tag = TAG, .flags = FI_CLAIM, .context = claims[i]);
		received(claims[i], in, LEN, i + 1);
	}
}

static void cancel_takes_only_its_own(void)
{
	uint8_t *in[3];
	void *recvs[3];

	start();
	for (int i = 0; i < 3; i++) {
		in[i] = buffer(30, BLANK);
		recvs[i] = RECV(!rank, in[i], 30, .tag = TAG);
	}
	OK(fi_cancel(&me.ep->fid, recvs[1]));
	failed(recvs[1], FI_ECANCELED, STATUS_ANY);
	barrier();
	for (int i = 0; i < 3; i += 2) {
		done(SEND(!rank, buffer(30, i + 1), 30, .tag = TAG));
		received(recvs[i], in[i], 30, i + 1);
	}
	verify_buffer(in[1], 30, BLANK);
}

const struct test_case cases[] = {
	CASE(every_tag_bit_counts, 2),
	CASE(wildcard_takes_the_oldest_match, 2),
	CASE(oldest_receive_wins, 2),
	CASE(tagged_and_untagged_do_not_mix, 2),
	CASE(unexpected_in_reverse, 2),
	CASE(peek_leaves_the_message, 2),
	CASE(claim_reserves_the_message, 2),
	CASE(claim_truncated, 2),
	CASE(claim_and_discard, 2),
	CASE(peek_and_discard, 2),
	CASE(claims_are_taken_in_any_order, 2),
	CASE(cancel_takes_only_its_own, 2),
	{0},
};
