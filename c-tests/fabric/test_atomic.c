/* Atomics, checked against a model of each operation. Rank 1 is the target. */
#include "harness.h"

#include <complex.h>

enum family { UPDATE, FETCH, COMPARE };

static const size_t widths[FI_FLOAT_COMPLEX + 1] = {1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 8};

/* What the real provider takes: no type that is wider than 8 bytes. */
static bool supported(enum family family, enum fi_datatype type, enum fi_op op)
{
	bool bitwise = op == FI_BOR || op == FI_BAND || op == FI_BXOR || op == FI_MSWAP;
	bool ordering = op == FI_MIN || op == FI_MAX || (op >= FI_CSWAP_LE && op <= FI_CSWAP_GT);

	if ((family == COMPARE) != (op >= FI_CSWAP) || (family == UPDATE && op == FI_ATOMIC_READ))
		return false;
	return type <= (bitwise ? FI_UINT64 : ordering ? FI_DOUBLE : FI_FLOAT_COMPLEX);
}

/* The model */

/* One element: an integer in `bits`, widened by its sign, or any other type in `number`. */
struct value {
	uint64_t bits;
	double complex number;
};

static bool is_signed(enum fi_datatype type)
{
	return type == FI_INT8 || type == FI_INT16 || type == FI_INT32 || type == FI_INT64;
}

static struct value load(enum fi_datatype type, const void *array, size_t i)
{
	switch (type) {
#define LOAD(name, field, c_type) \
	case name: \
		return (struct value){.field = ((const c_type *)array)[i]}
		LOAD(FI_INT8, bits, int8_t);
		LOAD(FI_UINT8, bits, uint8_t);
		LOAD(FI_INT16, bits, int16_t);
		LOAD(FI_UINT16, bits, uint16_t);
		LOAD(FI_INT32, bits, int32_t);
		LOAD(FI_UINT32, bits, uint32_t);
		LOAD(FI_FLOAT, number, float);
		LOAD(FI_DOUBLE, number, double);
		LOAD(FI_FLOAT_COMPLEX, number, float complex);
	default:
		return (struct value){.bits = ((const uint64_t *)array)[i]};
	}
}

static void store(enum fi_datatype type, void *array, size_t i, struct value v)
{
	if (type == FI_FLOAT)
		((float *)array)[i] = creal(v.number);
	else if (type == FI_DOUBLE)
		((double *)array)[i] = creal(v.number);
	else if (type == FI_FLOAT_COMPLEX)
		((float complex *)array)[i] = v.number;
	else /* little-endian, as every EFA host is */
		memcpy((uint8_t *)array + i * widths[type], &v.bits, widths[type]);
}

static bool less(enum fi_datatype type, struct value a, struct value b)
{
	if (type >= FI_FLOAT)
		return creal(a.number) < creal(b.number);
	return is_signed(type) ? (int64_t)a.bits < (int64_t)b.bits : a.bits < b.bits;
}

static struct value truth(bool b)
{
	return (struct value){b, b};
}

static struct value apply(enum fi_datatype type, enum fi_op op, struct value old,
			  struct value operand, struct value compare)
{
	uint64_t a = old.bits, b = operand.bits, mask = compare.bits;
	bool p = a || old.number != 0, q = b || operand.number != 0;
	bool equal = mask == a && compare.number == old.number;

	switch (op) {
	case FI_MIN: return less(type, operand, old) ? operand : old;
	case FI_MAX: return less(type, old, operand) ? operand : old;
	case FI_SUM: return (struct value){a + b, old.number + operand.number};
	case FI_PROD: return (struct value){a * b, old.number * operand.number};
	case FI_LOR: return truth(p || q);
	case FI_LAND: return truth(p && q);
	case FI_LXOR: return truth(p != q);
	case FI_BOR: return (struct value){.bits = a | b};
	case FI_BAND: return (struct value){.bits = a & b};
	case FI_BXOR: return (struct value){.bits = a ^ b};
	case FI_ATOMIC_WRITE: return operand;
	case FI_CSWAP: return equal ? operand : old;
	case FI_CSWAP_NE: return equal ? old : operand;
	case FI_CSWAP_LE: return less(type, old, compare) ? old : operand;
	case FI_CSWAP_LT: return less(type, compare, old) ? operand : old;
	case FI_CSWAP_GE: return less(type, compare, old) ? old : operand;
	case FI_CSWAP_GT: return less(type, old, compare) ? operand : old;
	case FI_MSWAP: return (struct value){.bits = (b & mask) | (a & ~mask)};
	default: return old;
	}
}

/* Posting */

struct atomic {
	enum family family;
	enum form form;
	enum fi_datatype type;
	enum fi_op op;
	size_t count;
	void *operand, *compare, *result;
	struct window window;
};

/* The vector calls get each array in two pieces, cut at a place of its own. */
static size_t cut(const struct atomic *a, void *array, size_t first, struct fi_ioc pieces[2])
{
	pieces[0] = (struct fi_ioc){array, first && array ? first : a->count};
	if (pieces[0].count == a->count)
		return 1;
	pieces[1] = (struct fi_ioc){(uint8_t *)array + first * widths[a->type], a->count - first};
	return 2;
}

static ssize_t try_atomic(const struct atomic *a, void *context)
{
	struct fi_ioc in[2], cmp[2], out[2];
	size_t ins = cut(a, a->operand, a->count / 2, in);
	size_t cmps = cut(a, a->compare, a->count / 3, cmp);
	size_t outs = cut(a, a->result, a->count / 4, out);
	uint64_t addr = a->window.addr, key = a->window.key;
	struct fi_rma_ioc remote = {addr, a->count, key};
	struct fi_msg_atomic msg = {in, NULL, ins, me.peer[1], &remote, 1, a->type, a->op, context,
				    0};

#define WHERE me.peer[1], addr, key, a->type, a->op
	switch (a->family) {
	case UPDATE:
		return a->form == SIMPLE ? fi_atomic(me.ep, a->operand, a->count, NULL, WHERE,
						     context)
		       : a->form == VECTOR ? fi_atomicv(me.ep, in, NULL, ins, WHERE, context)
		       : a->form == INJECT ? fi_inject_atomic(me.ep, a->operand, a->count, WHERE)
					   : fi_atomicmsg(me.ep, &msg, FI_DELIVERY_COMPLETE);
	case FETCH:
		if (a->form == SIMPLE)
			return fi_fetch_atomic(me.ep, a->operand, a->count, NULL, a->result, NULL,
					       WHERE,
					       context);
		if (a->form == VECTOR)
			return fi_fetch_atomicv(me.ep, in, NULL, ins, out, NULL, outs, WHERE,
						context);
		return fi_fetch_atomicmsg(me.ep, &msg, out, NULL, outs, 0);
	default:
		if (a->form == SIMPLE)
			return fi_compare_atomic(me.ep, a->operand, a->count, NULL, a->compare,
						 NULL,
						 a->result, NULL, WHERE, context);
		if (a->form == VECTOR)
			return fi_compare_atomicv(me.ep, in, NULL, ins, cmp, NULL, cmps, out, NULL,
						  outs,
						  WHERE, context);
		return fi_compare_atomicmsg(me.ep, &msg, cmp, NULL, cmps, out, NULL, outs, 0);
	}
}

static void *post_atomic(struct atomic a)
{
	void *context = new_context();

	POST(try_atomic(&a, context));
	return context;
}

#define ON_WORDS(family, op, n, ...) \
	AT(post_atomic((struct atomic){family, SIMPLE, FI_UINT64, op, n, __VA_ARGS__}))

static int valid_count(enum family family, enum fi_datatype type, enum fi_op op, size_t *count)
{
	return family == UPDATE  ? fi_atomicvalid(me.ep, type, op, count)
	       : family == FETCH ? fi_fetch_atomicvalid(me.ep, type, op, count)
				 : fi_compare_atomicvalid(me.ep, type, op, count);
}

static void start(void)
{
	START(.caps = FI_ATOMIC, .tx_flags = FI_DELIVERY_COMPLETE);
}

/* Cases */

#define FOR_EACH_OPERATION(last_type) \
	for (enum family family = UPDATE; family <= COMPARE; family++) \
		for (enum fi_datatype type = FI_INT8; type <= last_type; type++) \
			for (enum fi_op op = FI_MIN; op <= FI_MSWAP; op++)

static void validity(void)
{
	const uint64_t flags[] = {0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC};
	struct fi_atomic_attr attr;
	size_t count;

	start();
	FOR_EACH_OPERATION(FI_UINT128) {
		int want = supported(family, type, op) ? 0 : -FI_EOPNOTSUPP;

		note("family %d, type %d, op %d", family, type, op);
		EQUAL(valid_count(family, type, op, &count), want);
		EQUAL(fi_query_atomic(me.domain, type, op, &attr, flags[family]), want);
		if (want)
			continue;
		EQUAL(attr.size, widths[type]);
		EQUAL(attr.count, count);
		CHECK(count * attr.size >= 4096 && count * attr.size <= PACKET_SIZE);
	}
	CHECK(fi_query_atomic(me.domain, FI_INT8, FI_SUM, &attr, flags[1] | flags[2]) < 0);
	CHECK(fi_query_atomic(me.domain, FI_INT8, FI_SUM, &attr, FI_TAGGED) < 0);
	CHECK(fi_atomicvalid(me.ep, 999, FI_SUM, &count) < 0);
	CHECK(fi_atomicvalid(me.ep, FI_INT8, 999, &count) < 0);
}

enum { SAMPLES = 5, ELEMENTS = SAMPLES * SAMPLES * SAMPLES };

/* With periods of 1, SAMPLES and SAMPLES squared, three arrays hold every triple of samples. */
static uint8_t *samples(enum fi_datatype type, size_t period)
{
	const struct value values[SAMPLES] = {
		{0, 0}, {1, 1}, {-3, -3.5 + I}, {100, 2 * I + 100}, {0x7edcba9876543210, 0.25 - I}};
	uint8_t *array = buffer(ELEMENTS * widths[type], BLANK);

	for (size_t i = 0; i < ELEMENTS; i++)
		store(type, array, i, values[i / period % SAMPLES]);
	return array;
}

static void check_operation(struct atomic a, uint8_t *target)
{
	size_t len = ELEMENTS * widths[a.type];
	uint8_t *old = samples(a.type, 1), *operand = samples(a.type, SAMPLES);

	a.count = ELEMENTS;
	a.operand = a.op == FI_ATOMIC_READ ? NULL : operand;
	a.compare = samples(a.type, SAMPLES * SAMPLES);
	a.result = buffer(len, BLANK);
	memcpy(target, old, len + GUARD);
	barrier();
	if (rank == 0) {
		EQUAL(done(post_atomic(a)).flags,
		      FI_ATOMIC | (a.family == UPDATE ? FI_WRITE : FI_READ));
		a.family == UPDATE ? verify_buffer(a.result, len, BLANK)
				   : OK(memcmp(a.result, old, len + GUARD));
	}
	barrier();
	for (size_t i = 0; rank == 1 && i < ELEMENTS; i++) {
		store(a.type, old, i, apply(a.type, a.op, load(a.type, old, i),
					    load(a.type, operand, i), load(a.type, a.compare, i)));

		struct value got = load(a.type, target, i), want = load(a.type, old, i);

		if (got.bits != want.bits || got.number != want.number)
			fail("element %zu is wrong", i);
	}
	verify(target + len, GUARD, BLANK);
}

static void every_operation(void)
{
	uint8_t *target = buffer(ELEMENTS * 8, BLANK);

	start();

	struct window window = expose(1, target, ELEMENTS * 8, REMOTE_ACCESS);

	FOR_EACH_OPERATION(FI_FLOAT_COMPLEX) {
		struct atomic a = {family, (type + op) % 3, type, op, .window = window};

		note("family %d, form %d, type %d, op %d", family, a.form, type, op);
		if (supported(family, type, op))
			check_operation(a, target);
	}
}

static void largest_counts(void)
{
	const enum fi_op ops[] = {FI_ATOMIC_WRITE, FI_ATOMIC_WRITE, FI_CSWAP};

	start();
	for (enum family family = UPDATE; family <= COMPARE; family++) {
		size_t count;

		OK(valid_count(family, FI_UINT8, ops[family], &count));

		uint8_t *target = buffer(count, 1);
		struct atomic a = {family, SIMPLE, FI_UINT8, ops[family], count, buffer(count, 2),
				   buffer(count, 1), buffer(count, BLANK),
				   expose(1, target, count, REMOTE_ACCESS)};

		if (rank == 0) {
			done(post_atomic(a));
			verify_buffer(a.result, count, family == UPDATE ? BLANK : 1);
			a.count++;
			CHECK(try_atomic(&a, new_context()) < 0);
			a.count = 1;
			a.op = family == COMPARE ? FI_SUM : FI_CSWAP;
			CHECK(try_atomic(&a, new_context()) < 0);
		}
		barrier();
		verify_buffer(target, count, rank ? 2 : 1);
	}
}

/* Injected writes and fetching reads, with no wait between them, take effect in order. */
static void in_order(void)
{
	enum { STEPS = 500 };
	static uint64_t word, seen[STEPS];
	void *reads[STEPS];

	start();

	struct window window = expose(1, &word, sizeof word, REMOTE_ACCESS);

	for (uint64_t i = 0; rank == 0 && i < STEPS; i++) {
		uint64_t value = i + 1;

		post_atomic((struct atomic){UPDATE, INJECT, FI_UINT64, FI_ATOMIC_WRITE, 1, &value,
					    .window = window});
		value = 0;
		reads[i] = ON_WORDS(FETCH, FI_ATOMIC_READ, 1, .result = &seen[i], .window = window);
	}
	for (int i = 0; rank == 0 && i < STEPS; i++) {
		done(reads[i]);
		EQUAL(seen[i], i + 1);
	}
}

/* Every rank, the target too, draws tickets from one word and raises another by swapping. */
static void contended(void)
{
	enum { DRAWS = 300 };
	static struct {
		uint64_t next, swapped, drawn[MAX_RANKS * DRAWS];
	} shared;
	uint64_t one = 1, ticket, guess = 0;

	start();

	struct window window = expose(1, &shared, sizeof shared, REMOTE_ACCESS);

	for (int i = 0; i < DRAWS; i++) {
		done(ON_WORDS(FETCH, FI_SUM, 1, &one, .result = &ticket, .window = window));
		done(ON_WORDS(UPDATE, FI_SUM, 1, &one, .window = offset(window, 16 + 8 * ticket)));
		for (uint64_t found;; guess = found) {
			done(ON_WORDS(COMPARE, FI_CSWAP, 1, &(uint64_t){guess + 1}, &guess, &found,
				      offset(window, 8)));
			if (found == guess)
				break;
		}
	}
	barrier();
	if (rank != 1)
		return;
	EQUAL(shared.next, ranks * DRAWS);
	EQUAL(shared.swapped, ranks * DRAWS);
	for (int i = 0; i < ranks * DRAWS; i++)
		EQUAL(shared.drawn[i], 1);
}

static void keys_are_enforced(void)
{
	uint8_t *target = buffer(16, 1), *operand = buffer(16, 2), *result = buffer(16, BLANK);

	start();

	struct window good = expose(1, target, 16, REMOTE_ACCESS);
	struct window bad[] = {{good.addr, good.key ^ 0x5a5a5a5a}, offset(good, 8),
			       offset(good, -8),
			       expose(1, target, 16, FI_REMOTE_READ)};

	for (size_t i = 0; rank == 0 && i < 3 * COUNT(bad); i++) {
		note("window %zu, family %zu", i / 3, i % 3);
		failed(ON_WORDS(i % 3, i % 3 == COMPARE ? FI_CSWAP_NE : FI_SUM, 2, operand, operand,
				result, bad[i / 3]),
		       FI_EINVAL, STATUS_BAD_ADDRESS);
		verify_buffer(result, 16, BLANK);
	}
	if (rank == 0)
		done(ON_WORDS(FETCH, FI_ATOMIC_READ, 2, .result = result, .window = good));
	barrier();
	verify_buffer(rank ? target : result, 16, 1);
}

/* A route's later atomics take a shorter way than its first. */
static void cq_data_reaches_the_target(void)
{
	uint64_t word = 0, one = 1, old = 0;

	start();

	struct window window = expose(1, &word, sizeof word, REMOTE_ACCESS);
	struct fi_ioc in = {&one, 1}, out = {&old, 1};
	struct fi_rma_ioc remote = {window.addr, 1, window.key};

	for (uint64_t i = 0; i < 6; i++) {
		struct fi_msg_atomic msg = {&in, NULL, 1, me.peer[1], &remote, 1, FI_UINT64, FI_SUM, new_context(), 0xfffffff0 + i};
		bool fetches = i % 2;

		if (rank == 0) {
			POST(fetches ? fi_fetch_atomicmsg(me.ep, &msg, &out, NULL, 1, FI_REMOTE_CQ_DATA) :
				       fi_atomicmsg(me.ep, &msg, FI_REMOTE_CQ_DATA));
			done(msg.context);
			CHECK(!fetches || old == i);
		} else {
			struct completion c = done(NULL);

			EQUAL(c.flags, FI_ATOMIC | FI_REMOTE_CQ_DATA | (fetches ? FI_REMOTE_READ : FI_REMOTE_WRITE));
			EQUAL(c.data, msg.data);
			EQUAL(c.len, sizeof word);
		}
		barrier();
	}
}

/* Each fails once, whether its target had taken it or not. */
static void unanswered_when_the_target_dies(void)
{
	uint64_t word = 0, one = 1, old[4];
	void *fetches[COUNT(old)];

	start();

	struct window window = expose(1, &word, sizeof word, REMOTE_ACCESS);

	for (int i = 0; rank == 0 && i < 2; i++)
		done(ON_WORDS(FETCH, FI_SUM, 1, &one, .result = old, .window = window));
	barrier();
	barrier_asleep();
	for (size_t i = 0; rank == 0 && i < 2; i++)
		fetches[i] = ON_WORDS(FETCH, FI_SUM, 1, &one, .result = &old[i], .window = window);
	if (rank == 0)
		settle();
	barrier_asleep();
	if (rank == 1)
		die();
	barrier_asleep();
	for (size_t i = 2; i < COUNT(old); i++)
		fetches[i] = ON_WORDS(FETCH, FI_SUM, 1, &one, .result = &old[i], .window = window);
	for (size_t i = 0; i < COUNT(old); i++)
		CHECK(await(fetches[i]).err);
}

const struct test_case cases[] = {
	CASE(validity, 1),
	CASE(every_operation, 2),
	CASE(largest_counts, 2),
	CASE(in_order, 2),
	CASE(contended, 4),
	CASE(keys_are_enforced, 2),
	CASE(cq_data_reaches_the_target, 2),
	CASE(unanswered_when_the_target_dies, 2),
	{0},
};
