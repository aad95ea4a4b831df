/* Traffic of every kind and size with one peer, which may fail at any moment. */
#ifndef TRAFFIC_H
#define TRAFFIC_H

#include "stress.h"

enum kind { RECEIVING, SENDING, WRITING, READING, FETCHING, KINDS };

struct traffic {
	int peer;
	struct window window;
	uint64_t tag;
	/* The peer may have spoilt the bytes. */
	bool unchecked;
	long successes, failures;
	struct operation {
		struct fi_context2 context;
		bool pending;
		uint8_t *in;
		size_t len;
	} operations[2 * KINDS];
};

static inline void start_operation(struct traffic *t, struct operation *op, enum kind kind)
{
	static const size_t longest[] = {32, PACKET_SIZE, 64 * KIB, WINDOW};
	static const uint64_t one = 1;
	struct window scratch = offset(t->window, WINDOW);

	op->len = rand() % longest[rand() % COUNT(longest)];
	op->pending = true;
	if (!op->in)
		op->in = malloc(WINDOW);
	/* What the last operation left must not pass for this one's bytes. */
	for (size_t at = 0; (kind == RECEIVING || kind == READING) && at < WINDOW; at += 4 * KIB)
		op->in[at] = ~own.memory[at];

	if (kind == RECEIVING)
		RECV(ANY_RANK, op->in, WINDOW, .tag = t->tag, .context = op);
	else if (kind == SENDING)
		SEND(t->peer, own.memory, op->len, .tag = t->tag, .context = op,
		     .flags = rand() % 2 ? FI_DELIVERY_COMPLETE : 0);
	else if (kind == WRITING)
		WRITE(t->peer, own.memory, op->len, scratch, .context = op);
	else if (kind == READING)
		READ(t->peer, op->in, op->len, t->window, .context = op);
	else
		POST(fi_fetch_atomic(me.ep, &one, 1, NULL, op->in, NULL, me.peer[t->peer], scratch.addr,
				     scratch.key, FI_UINT64, FI_SUM, op));
}

static inline void finish_operation(struct traffic *t, struct operation *op, enum kind kind)
{
	struct completion c = await(op);

	op->pending = false;
	if (c.err) {
		t->failures += c.err != FI_ECANCELED;
		return;
	}
	t->successes++;
	if (!t->unchecked && (kind == RECEIVING || kind == READING))
		CHECK(!memcmp(op->in, own.memory, kind == RECEIVING ? c.len : op->len));
}

/* Takes what has completed, and starts anew the kinds below `renewed`. Gives how many we sent that are pending. */
static inline int churn(struct traffic *t, enum kind renewed)
{
	int pending = 0;

	progress();
	for (size_t i = 0; i < COUNT(t->operations); i++) {
		struct operation *op = &t->operations[i];
		enum kind kind = i % KINDS;

		if (op->pending && has_completed(op))
			finish_operation(t, op, kind);
		if (has_completed(op))
			fail("an operation of kind %d completed twice", kind);
		if (!op->pending && kind < renewed)
			start_operation(t, op, kind);
		pending += op->pending && kind != RECEIVING;
	}
	return pending;
}

/* Waits for all that we sent, and takes back the receives. */
static inline void wind_up(struct traffic *t)
{
	while (churn(t, SENDING))
		;
	for (size_t i = RECEIVING; i < COUNT(t->operations); i += KINDS) {
		OK(fi_cancel(&me.ep->fid, &t->operations[i]));
		finish_operation(t, &t->operations[i], RECEIVING);
	}
}

/* For a guest that is well: nothing may have failed. */
static inline void part_from(struct card *guest, struct traffic *t)
{
	while (churn(t, SENDING))
		;
	EQUAL(t->failures, 0);
	dismiss(GUEST, guest);
	wind_up(t);
}

/* Throws away the messages that no receive took. */
static inline void discard_unexpected(void)
{
	while (!await(RECV(ANY_RANK, NULL, 0, .tag = 1, .ignore = ~0ull, .flags = FI_PEEK | FI_DISCARD)).err)
		;
}

/* The case's own traffic. A guest takes its tag from the copy that it inherits. */
static struct traffic traffic = {.peer = GUEST, .tag = 1};

static inline void aim_at_host(void)
{
	traffic = (struct traffic){HOST, host.window, traffic.tag, .unchecked = traffic.unchecked};
}

/* A guest's body. */
static inline void chatter(void)
{
	aim_at_host();
	while (!traffic.failures)
		churn(&traffic, KINDS);
	fail("an operation of the guest's failed");
}

#endif
