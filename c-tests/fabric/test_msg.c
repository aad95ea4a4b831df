/* What untagged and tagged messages have in common. */
#include "harness.h"

#include <sys/mman.h>

#define CQ_DATA 0xfeedc0deu

static uint64_t kind(void)
{
	return variant == TAGGED ? FI_TAGGED : FI_MSG;
}

static size_t largest(void)
{
	return variant == DIRECT ? PACKET_SIZE : SIZE_MAX;
}

static void send_in_form(enum form form, size_t len, uint64_t seed)
{
	bool gathers = form == VECTOR || form == MESSAGE;
	struct vector out = scatter(len, gathers ? me.info->tx_attr->iov_limit : 1, seed);
	void *send = SEND(1, NULL, 0, .vector = &out, .form = form, .data = CQ_DATA,
			  .flags = form == MESSAGE ? FI_REMOTE_CQ_DATA : 0);

	if (form >= INJECT)
		fill(out.iov[0].iov_base, len, BLANK);
	else
		EQUAL(done(send).flags, kind() | FI_SEND);
}

static void receive_in_form(enum form form, size_t len, uint64_t seed, bool with_data)
{
	struct vector in = scatter(len, form == SIMPLE ? 1 : 3, BLANK);
	struct completion c = done(RECV(ANY_RANK, NULL, 0, .vector = &in, .form = form));

	EQUAL(c.flags, kind() | FI_RECV | (with_data ? FI_REMOTE_CQ_DATA : 0));
	EQUAL(c.len, len);
	if (with_data)
		EQUAL(c.data, CQ_DATA);
	verify_vector(&in, seed);
}

/* Every send call at every size. The receive calls take turns. */
static void call_forms(void)
{
	uint64_t seed = 0;

	START();
	for (enum form form = SIMPLE; form <= INJECT_DATA; form++) {
		size_t limit = form >= INJECT ? me.info->tx_attr->inject_size : largest();
		bool with_data = form == MESSAGE || form == DATA || form == INJECT_DATA;

		for (size_t i = 0; i < COUNT(sizes) && sizes[i] <= limit; i++) {
			note("form %d, %zu bytes", form, sizes[i]);
			if (rank == 0)
				send_in_form(form, sizes[i], ++seed);
			else
				receive_in_form((i + form) % 3, sizes[i], ++seed, with_data);
			barrier();
		}
	}
}

/* Rank 0 sends `count` messages, and rank 1 must get them in order, posted early or late. */
static void stream(size_t count, size_t length(size_t), bool expected)
{
	void **ops = calloc(count, sizeof *ops);
	uint8_t **in = calloc(count, sizeof *in);

	for (int turn = 0; turn < 2; turn++) {
		for (size_t i = 0; rank == (turn != expected) && i < count; i++) {
			size_t len = length(i);

			in[i] = buffer(rank ? len + 9 : len, rank ? BLANK : i + 1);
			ops[i] = rank ? RECV(ANY_RANK, in[i], len + 9) : SEND(1, in[i], len);
		}
		barrier();
		settle();
	}
	for (size_t i = 0; i < count; i++) {
		note("message %zu, %zu bytes", i, length(i));
		rank ? received(ops[i], in[i], length(i), i + 1) : done(ops[i]);
	}
}

/* Long and short messages alternate, so that a short one has the chance to overtake. */
static size_t mixed_length(size_t i)
{
	return sizes[i * 9 % COUNT(sizes)];
}

static size_t short_length(size_t i)
{
	return 8 + i % 150;
}

static void order_expected(void)
{
	START();
	stream(60, mixed_length, true);
}

static void order_unexpected(void)
{
	START();
	stream(60, mixed_length, false);
}

static void small_cq_loses_nothing(void)
{
	START(.cq_size = 4);
	stream(1000, short_length, true);
	stream(1000, short_length, false);
}

/* More than any queue holds, in both directions at once. */
static void flood(void)
{
	enum { ROUNDS = 20, BURST = 1000, LEN = 200 };
	static uint8_t in[BURST][LEN];
	uint8_t out[LEN];
	void *recvs[BURST];

	START();
	for (int i = 0; i < ROUNDS * BURST; i++) {
		fill(out, LEN, i + 1);
		SEND(!rank, out, short_length(i), .form = INJECT);
	}
	for (int first = 0; first < ROUNDS * BURST; first += BURST) {
		for (int i = 0; i < BURST; i++)
			recvs[i] = RECV(ANY_RANK, in[i], LEN);
		for (int i = 0; i < BURST; i++) {
			EQUAL(done(recvs[i]).len, short_length(first + i));
			verify(in[i], short_length(first + i), first + i + 1);
		}
	}
}

/* Each rank sends to every rank, itself included, and receives by source. */
static void all_to_all(void)
{
	START(.caps = FI_DIRECTED_RECV);
	for (size_t i = 0; i < COUNT(size_classes); i++) {
		size_t len = size_classes[i];
		void *sends[MAX_RANKS];

		for (int r = 0; r < ranks; r++)
			sends[r] = SEND(r, buffer(len, 1 + rank * ranks + r), len);
		for (int r = ranks - 1; r >= 0; r--) {
			uint8_t *in = buffer(len, BLANK);

			received(RECV(r, in, len), in, len, 1 + r * ranks + rank);
		}
		for (int r = 0; r < ranks; r++)
			done(sends[r]);
	}
}

static void to_self(void)
{
	START();
	for (size_t i = 0; i < COUNT(sizes) && sizes[i] <= largest(); i++) {
		size_t len = sizes[i];
		uint8_t *in = buffer(len, BLANK);
		void *recv = RECV(ANY_RANK, in, len);

		done(SEND(0, buffer(len, i + 1), len));
		received(recv, in, len, i + 1);
	}
}

static void directed_receive_waits_for_its_source(void)
{
	uint8_t *from_two = buffer(64, BLANK), *from_any = buffer(64, BLANK);
	void *directed = NULL;

	START(.caps = FI_DIRECTED_RECV);
	if (rank == 0)
		directed = RECV(2, from_two, 64);
	barrier();
	if (rank == 0) {
		received(RECV(ANY_RANK, from_any, 64), from_any, 64, 1);
		CHECK(!has_completed(directed));
	} else if (rank == 1) {
		done(SEND(0, buffer(64, 1), 64));
	}
	barrier();
	if (rank == 0)
		received(directed, from_two, 64, 2);
	else if (rank == 2)
		done(SEND(0, buffer(64, 2), 64));
}

static void source_is_ignored_without_directed_recv(void)
{
	uint8_t *in = buffer(64, BLANK);

	START();
	if (rank == 0)
		done(SEND(1, buffer(64, 1), 64));
	else
		received(RECV(1, in, 64), in, 64, 1);
}

static void null_buffers(void)
{
	START();
	for (enum form form = SIMPLE; form <= MESSAGE; form++) {
		void *recv = RECV(ANY_RANK, NULL, 0, .form = form);

		done(SEND(!rank, NULL, 0, .form = form));
		EQUAL(done(recv).len, 0);
	}
}

static void read_only_source(void)
{
	uint8_t *out = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	uint8_t *in = buffer(MIB, BLANK);

	fill(out, MIB - 1, 1);
	OK(mprotect(out, MIB, PROT_READ));
	START();
	if (rank == 0)
		done(SEND(1, out, MIB - 1));
	else
		received(RECV(ANY_RANK, in + 1, MIB - 1), in + 1, MIB - 1, 1);
}

/* The descriptor covers one byte. The first send finds the way to the peer, and later ones know it. */
static void descriptor_counts_unless_injected(void)
{
	enum { LEN = 5000 };
	uint8_t *out = buffer(LEN, 1);

	START();

	struct fid_mr *mr = register_memory(out, 1, LOCAL_ACCESS);
	struct fi_msg msg = {&(struct iovec){for_libfabric(out), LEN}, &(void *){fi_mr_desc(mr)}, 1, me.peer[!rank], NULL, 0};

	close_later(&mr->fid);
	for (int i = 0; i < 3; i++) {
		uint8_t *in = buffer(LEN, BLANK);
		void *recv = RECV(ANY_RANK, in, LEN);

		msg.context = new_context();
		POST(fi_sendmsg(me.ep, &msg, FI_COMPLETION | FI_INJECT));
		done(msg.context);
		received(recv, in, LEN, 1);
		POST(fi_sendmsg(me.ep, &msg, FI_COMPLETION));
		failed(msg.context, FI_EINVAL, STATUS_INVALID_LKEY);
	}
}

static void truncate_one(size_t len, size_t room, bool expected)
{
	uint8_t *in = buffer(room, BLANK);
	uint64_t tag = variant == TAGGED ? 77 : 0;
	void *op = NULL;

	note("%zu bytes into %zu, expected %d", len, room, expected);
	for (int turn = 0; turn < 2; turn++) {
		if (rank == (turn != expected))
			op = rank ? RECV(ANY_RANK, in, room, .tag = tag)
				  : SEND(1, buffer(len, 1), len, .form = DATA, .data = 9,
					 .tag = tag);
		barrier();
	}
	if (rank == 0) {
		done(op);
		return;
	}

	struct completion c = failed(op, FI_ETRUNC, STATUS_ANY);

	EQUAL(c.len, room);
	EQUAL(c.olen, len - room);
	EQUAL(c.tag, tag);
	EQUAL(c.data, 9);
	EQUAL(c.flags & (kind() | FI_RECV), kind() | FI_RECV);
	verify_buffer(in, room, 1);
}

static void truncation(void)
{
	START();
	for (size_t i = 0; i < 2 * COUNT(size_classes); i++) {
		size_t len = size_classes[i / 2];

		truncate_one(len, 0, i % 2);
		truncate_one(len, len / 3, i % 2);
		truncate_one(len, len - 1, i % 2);
	}
	swap_messages();
}

static void cancel(void)
{
	uint8_t *in = buffer(100, BLANK);

	START();

	void *recv = RECV(ANY_RANK, in, 100);

	OK(fi_cancel(&me.ep->fid, recv));
	CHECK(failed(recv, FI_ECANCELED, STATUS_ANY).flags & FI_RECV);
	/* Cancelling what is no longer there must give no second entry. */
	fi_cancel(&me.ep->fid, recv);
	barrier();
	swap_messages();
	verify_buffer(in, 100, BLANK);
}

/* The operations without FI_COMPLETION would be left over as stray completions. */
static void selective_completion(void)
{
	START(.cq_bind = FI_SELECTIVE_COMPLETION);
	for (size_t i = 0; i < COUNT(size_classes); i++) {
		size_t len = size_classes[i];
		uint8_t *bufs[3];
		void *last = NULL;

		for (int n = 0; n < 3; n++) {
			struct transfer t = TRANSFER(!rank, buffer(len, rank ? BLANK : n + 1), len,
						     .form = n ? MESSAGE : SIMPLE,
						     .flags = n == 2 ? FI_COMPLETION : 0);

			bufs[n] = t.buf;
			last = rank ? post_recv(t) : post_send(t);
		}
		done(last);
		for (int n = 0; rank && n < 3; n++)
			wait_for_bytes(bufs[n], len, n + 1);
		barrier();
	}
}

static void selective_completion_by_default_flags(void)
{
	START(.cq_bind = FI_SELECTIVE_COMPLETION, .tx_flags = FI_COMPLETION,
	      .rx_flags = FI_COMPLETION);
	swap_messages();

	/* A message call takes its own flags, not the defaults. */
	void *recv = RECV(ANY_RANK, NULL, 0);

	SEND(!rank, NULL, 0, .form = MESSAGE);
	done(recv);
}

static void selective_completion_reports_errors(void)
{
	START(.cq_bind = FI_SELECTIVE_COMPLETION);
	SEND(!rank, buffer(20, 1), 20);
	failed(RECV(ANY_RANK, buffer(10, BLANK), 10), FI_ETRUNC, STATUS_ANY);
}

static void send_flags(void)
{
	const uint64_t flags[] = {FI_INJECT, FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE,
				  FI_DELIVERY_COMPLETE};

	START();
	for (size_t i = 0; i < COUNT(flags); i++) {
		uint8_t *out = buffer(32, i + 1), *in = buffer(32, BLANK);
		void *recv = RECV(ANY_RANK, in, 32);
		void *send = SEND(!rank, out, 32, .flags = flags[i]);

		if (flags[i] == FI_INJECT)
			fill(out, 32, BLANK);
		done(send);
		received(recv, in, 32, i + 1);
	}

	void *recvs[] = {RECV(ANY_RANK, buffer(8, BLANK), 8), RECV(ANY_RANK, buffer(8, BLANK), 8)};
	void *first = SEND(!rank, buffer(8, 1), 8, .flags = FI_MORE);

	done(SEND(!rank, buffer(8, 1), 8));
	done(first);
	done(recvs[0]);
	done(recvs[1]);
}

static void medium_send_completes_while_target_sleeps(void)
{
	uint8_t *in = buffer(64 * KIB, BLANK);

	START();
	barrier_asleep();
	if (rank == 0) {
		uint8_t *out = buffer(64 * KIB, 1);

		done(SEND(1, out, 64 * KIB));
		fill(out, 64 * KIB, BLANK);
	}
	barrier_asleep();
	if (rank == 1)
		received(RECV(ANY_RANK, in, 64 * KIB), in, 64 * KIB, 1);
}

static void waits_for_match(size_t len, uint64_t flags)
{
	uint8_t *buf = buffer(len, rank ? BLANK : 1);
	void *send = rank ? NULL : SEND(1, buf, len, .flags = flags);

	note("%zu bytes", len);
	barrier();
	settle();
	CHECK(!has_completed(send));
	barrier();
	rank ? received(RECV(ANY_RANK, buf, len), buf, len, 1) : done(send);
}

static void long_and_delivery_sends_wait_for_the_match(void)
{
	START();
	waits_for_match(64 * KIB + 1, 0);
	waits_for_match(0, FI_DELIVERY_COMPLETE);
	waits_for_match(20000, FI_DELIVERY_COMPLETE);
}

#define BOTH_KINDS(run, ranks) CASE(run, ranks), TAGGED_CASE(run, ranks)
#define ALL(run, ranks) BOTH_KINDS(run, ranks), DIRECT_CASE(run, ranks)

const struct test_case cases[] = {
	ALL(call_forms, 2),
	ALL(to_self, 1),
	ALL(send_flags, 2),
	BOTH_KINDS(order_expected, 2),
	BOTH_KINDS(order_unexpected, 2),
	BOTH_KINDS(small_cq_loses_nothing, 2),
	BOTH_KINDS(flood, 2),
	BOTH_KINDS(all_to_all, 4),
	BOTH_KINDS(directed_receive_waits_for_its_source, 3),
	BOTH_KINDS(source_is_ignored_without_directed_recv, 2),
	BOTH_KINDS(null_buffers, 2),
	CASE(read_only_source, 2),
	CASE(descriptor_counts_unless_injected, 2),
	BOTH_KINDS(truncation, 2),
	BOTH_KINDS(cancel, 2),
	BOTH_KINDS(selective_completion, 2),
	BOTH_KINDS(selective_completion_by_default_flags, 2),
	BOTH_KINDS(selective_completion_reports_errors, 2),
	BOTH_KINDS(medium_send_completes_while_target_sleeps, 2),
	BOTH_KINDS(long_and_delivery_sends_wait_for_the_match, 2),
	{0},
};
