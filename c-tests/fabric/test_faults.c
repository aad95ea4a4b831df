/* FI_SOFTEFA_FAULTS. Rank 0 has the faults unless a case says otherwise. */
#include "adapter.h"

enum { BURST = 64 };

static void with(const char *faults, const char *seed)
{
	setting("FAULTS", rank ? NULL : faults);
	setting("SEED", seed);
}

/* Rank 0 sends a burst of numbers. Gives how many arrived before a lower one. */
static int overtakers(void)
{
	uint8_t *buf = buffer(64 * BURST, BLANK);
	void *contexts[BURST];
	int count = 0;
	uint64_t seen = 0;

	for (int i = 0; i < BURST && rank; i++)
		contexts[i] = RECV(ANY_RANK, buf + 64 * i, 64);
	barrier();
	for (int i = 0; i < BURST && !rank; i++) {
		buf[64 * i] = i;
		contexts[i] = SEND(1, buf + 64 * i, 64);
	}
	for (int i = 0; i < BURST; i++) {
		done(contexts[i]);
		count += i && buf[64 * i] < buf[64 * (i - 1)];
		seen |= 1ull << buf[64 * i];
	}
	EQUAL(seen, UINT64_MAX);
	return count;
}

static void chaos_keeps_only_promised_order(void)
{
	with("chaos", "1");
	START();

	int count = overtakers();

	CHECK(!rank || (variant == DIRECT ? count > 0 : count == 0));
}

/* Rank 1 watches its memory while rank 0 writes it. Gives the rounds in which the last byte came
 * before the first, and checks that no block of `grain` bytes ever shows its end before its start. */
static int tails_first(size_t grain)
{
	enum { LEN = 1024 };
	uint8_t *buf = aligned_alloc(128, LEN);
	volatile uint8_t *watched = buf;
	int count = 0;

	memset(buf, 0, LEN);

	struct window window = expose(1, buf, LEN, REMOTE_ACCESS);

	for (int round = 1; round <= 60; round++) {
		barrier();
		if (rank == 0)
			done(WRITE(1, memset(buf, round, LEN), LEN, window));
		while (rank == 1 && watched[LEN - 1] != round)
			progress();
		count += watched[0] != round;
		for (size_t at = 0; at < LEN && grain; at += grain)
			CHECK(watched[at + grain - 1] != round || watched[at] == round);
		barrier();
		CHECK(!memchr(buf, round - 1, LEN));
	}
	return count;
}

static void last_byte_may_come_first(void)
{
	with("split", "1");
	START(.caps = FI_RMA);
	CHECK(tails_first(0) > 0 || rank == 0);
}

static void blocks_of_128_stay_whole(void)
{
	with("split", "1");
	PREPARE(.caps = FI_RMA);
	OK(SET_OPTION(OPT_WRITE_IN_ORDER, bool, true));
	join();
	CHECK(tails_first(128) > 0 || rank == 0);
}

static void source_is_read_late(void)
{
	uint8_t *buf = buffer(64, BLANK);
	int late = 0;

	with("late", "1");
	START();
	for (int i = 0; i < 32; i++) {
		buf[0] = 0;

		void *context = rank ? RECV(ANY_RANK, buf, 64) : SEND(1, buf, 64);

		if (rank == 0)
			buf[0] = 1;
		done(context);
		late += buf[0];
	}
	CHECK(late > 0);
}

/* A bit for each of rank 0's sends that `outcome` picks out. */
static uint64_t pattern_of(bool outcome(void))
{
	uint64_t pattern = 0;

	for (int i = 0; i < 64; i++)
		pattern |= (uint64_t)outcome() << i;
	return pattern;
}

static bool send_fails(void)
{
	return await(SEND(ranks - 1, buffer(8, 1), 8)).err;
}

static bool send_is_refused(void)
{
	void *context = new_context();
		bool refused = false;

	progress();
	POST(fi_send(me.ep, "", 1, NULL, me.peer[ranks - 1], context));
	for (; fi_send(me.ep, "", 1, NULL, me.peer[ranks - 1], context) == -FI_EAGAIN; progress())
		refused = true;
	done(context);
	done(context);
	return refused;
}

/* Ranks 0 and 1 share a seed, and rank 2 has another. */
static void replays(const char *faults, bool outcome(void))
{
	uint64_t patterns[3];

	setting("FAULTS", faults);
	setting("SEED", rank == 2 ? "8" : "7");
	START();
	patterns[rank % 3] = rank < 3 ? pattern_of(outcome) : 0;
	for (int r = 0; r < 3; r++)
		broadcast(r, &patterns[r], sizeof *patterns);
	CHECK(patterns[0] && ~patterns[0] && patterns[0] == patterns[1] && patterns[0] != patterns[2]);
}

static void a_seed_replays_failures(void)
{
	replays("fail=30%", send_fails);
}

static void a_seed_replays_refusals(void)
{
	replays(rank == 1 ? "chaos" : "eagain", send_is_refused);
}

static void start(void)
{
	START();
}

static void a_seed_is_picked_and_printed(void)
{
	with("chaos", NULL);

	const char *said = stderr_of(start);

	SAYS(said, "set FI_SOFTEFA_SEED=");
}

static void a_bad_list_is_refused(void)
{
	with("delay=1us,chaso", NULL);

	const char *said = stderr_of(getinfo_fails);

	SAYS(said, "FI_SOFTEFA_FAULTS: there is no fault \"chaso\"; the choices are");
}

static void nth_operation_fails(void)
{
	with("fail=3, status=9", NULL);
	START();
	for (size_t nth = 1; nth <= 5; nth++) {
		/* On fabric efa, each is several packets. */
		size_t len = variant == DIRECT ? 100 : 30000;
		uint8_t *buf = buffer(len, rank ? BLANK : nth);

		if (rank == 0 && nth == 3)
			failed(SEND(1, buf, len), FI_ENOTCONN, STATUS_BAD_DEST_QPN);
		else if (rank == 0)
			done(SEND(1, buf, len));
		else if (nth != 3)
			received(RECV(ANY_RANK, buf, len), buf, len, nth);
	}
}

/* Only least times are checked, which no slow machine can spoil. */
static void takes_at_least(const char *faults, size_t len, double least)
{
	uint8_t *buf = buffer(len, rank ? BLANK : 1);

	with(faults, "1");
	START(.caps = FI_RMA);

	struct window window = expose(1, buf, len, REMOTE_ACCESS);
	double start = seconds(CLOCK_MONOTONIC);

	if (rank == 0) {
		done(WRITE(1, buf, len, window));
		CHECK(seconds(CLOCK_MONOTONIC) - start >= least);
	}
	barrier();
	verify_buffer(buf, len, 1);
}

static void delay_counts_both_ways(void)
{
	takes_at_least("delay=50ms", 8, 0.1);
}

static void rate_limits_bandwidth(void)
{
	takes_at_least("rate=80Mbps", 1000000, 0.1);
}

static void drops_are_sent_again(void)
{
	with("drop=20%", "1");
	START();

	uint64_t before = counter("retrans_pkts");

	overtakers();
	CHECK(rank || counter("retrans_pkts") > before);
}

static void drops_are_lost(void)
{
	uint8_t *buf = buffer(64 * BURST, BLANK);
	void *receives[BURST];
	int arrived = 0;

	with("drop=50%", "1");
	START();
	for (int i = 0; i < BURST && rank; i++)
		receives[i] = RECV(ANY_RANK, buf + 64 * i, 64);
	barrier();
	for (int i = 0; i < BURST && !rank; i++)
		done(SEND(1, buf, 64));
	barrier();
	linger(0.3);
	while (rank && arrived < BURST && (!arrived || has_completed(receives[arrived])))
		done(receives[arrived++]);
	CHECK(arrived < BURST);
}

static void unreachable_one_way(void)
{
	uint8_t *buf = buffer(8, rank ? 1 : BLANK);

	setting("TIMEOUT", rank ? NULL : "200ms");
	with("unreachable=all", NULL);
	START();
	if (rank == 1)
		return (void)done(SEND(0, buf, 8));
	received(RECV(ANY_RANK, buf, 8), buf, 8, 1);
	failed(SEND(1, buf, 8), FI_EHOSTUNREACH, STATUS_UNREACHABLE);
}

static void quietly(void)
{
	setting("FAULTS", NULL);
	CHECK(freopen("/dev/null", "w", stderr));
}

/* Nothing passes in either direction, and nothing is lost. */
static void port_goes_down_and_up(void)
{
	uint8_t *in = buffer(100, BLANK);

	quietly();
	START();
	swap_messages();
	if (rank == 0)
		set_faults("port=down");
	barrier();

	void *recv = RECV(ANY_RANK, in, 100), *send = SEND(!rank, buffer(100, 1), 100);

	linger(0.1);
	CHECK(!has_completed(recv) && !has_completed(send));
	barrier();
	if (rank == 0)
		set_faults("none");
	done(send);
	received(recv, in, 100, 1);
}

static void port_comes_up_by_itself(void)
{
	with("port=down,for=300ms", NULL);
	START(.wait = FI_WAIT_FD);
	swap_messages();
}

static void port_stays_down(void)
{
	quietly();
	setting("TIMEOUT", "1s");
	START();
	swap_messages();
	barrier();
	if (rank == 0)
		set_faults("port=down");
	barrier();
	failed(SEND(!rank, buffer(8, 1), 8), FI_ECONNABORTED, STATUS_UNRESPONSIVE);
}

static void fatal_error(void)
{
	struct fid_cq *cq;

	quietly();
	START();

	/* On efa-direct it meets receiver-not-ready, and on efa it waits for a receive. */
	size_t len = variant == DIRECT ? 8 : MIB;
	void *pending = rank ? NULL : SEND(1, buffer(len, 1), len);

	if (rank == 0) {
		set_faults("fatal");
		failed(pending, FI_ECANCELED, STATUS_FLUSHED);
		set_faults("none");
		OK(fi_send(me.ep, "", 1, NULL, me.peer[1], pending));
		failed(pending, FI_EINVAL, STATUS_QP_INTERNAL_ERROR);
		EQUAL(fi_cq_open(me.domain, &(struct fi_cq_attr){0}, &cq, NULL), -FI_EIO);
	}
	barrier();
	if (rank == 1)
		failed(SEND(0, buffer(8, 1), 8), FI_ENOTCONN, STATUS_BAD_DEST_QPN);
}

static void resources_run_out(void)
{
	uint8_t *buf = buffer(8, 1);
	struct fid_mr *mr;
	fi_addr_t addr;

	with("max-mr=1,max-qp=1,max-ah=0", NULL);
	PREPARE();
	OK(fi_enable(me.ep));

	struct fid_mr *first = register_memory(buf, 8, FI_SEND);
	struct fid_ep *second = open_endpoint(me.cq);
	struct address address = address_of(0, me.ep);

	EQUAL(fi_mr_reg(me.domain, buf, 8, FI_SEND, 0, 0, 0, &mr, NULL), -FI_ENOMEM);
	OK(fi_close(&first->fid));
	OK(fi_close(&register_memory(buf, 8, FI_SEND)->fid));
	EQUAL(fi_enable(second), -FI_ENOMEM);
	OK(fi_close(&second->fid));
	CHECK(fi_av_insert(me.av, &address, 1, &addr, 0, NULL) != 1);
}

/* Failures come out of order, and more of them than the provider tells its peer of at once. */
static void what_survives_keeps_its_order(void)
{
	enum { SENDS = 2048 };
	static const size_t lens[] = {8, 8, 8, 20000};
	static void *sends[SENDS];
	static bool taken[SENDS];
	uint8_t *buf = buffer(20000, rank ? BLANK : 1);

	setting("SEED", "1");
	setting("FAULTS", rank ? NULL : "fail=60%, reorder");
	START(.caps = FI_TAGGED);
	for (int n = 0; rank == 0 && n < SENDS; n++)
		sends[n] = SEND(1, buf, lens[n % COUNT(lens)], .tag = 1 + n);
	for (int n = 0; rank == 0 && n < SENDS; n++)
		taken[n] = !await(sends[n]).err;
	for (int first = 0; first < SENDS; first += 256)
		broadcast(0, taken + first, 256);
	CHECK(memchr(taken, true, SENDS) && memchr(taken, false, SENDS));
	for (int n = 0; rank == 1 && n < SENDS; n++)
		if (taken[n])
			EQUAL(done(RECV(ANY_RANK, buf, 20000, .tag = 1, .ignore = ~0ull)).tag, 1 + n);
	barrier();
}

/* The first message never arrives, the second overtakes it and completes, and then the route fails. */
static void a_completed_send_outlives_its_route(void)
{
	setting("TIMEOUT", "300ms");
	START(.caps = FI_TAGGED);
	swap_messages();
	if (rank == 0) {
		set_faults("delay=3s");

		void *lost = SEND(1, buffer(8, 1), 8, .tag = 1);

		set_faults("none");
		done(SEND(1, buffer(8, 2), 8, .tag = 1, .flags = FI_TRANSMIT_COMPLETE));
		set_faults("port=down");
		failed(SEND(1, buffer(8, 3), 8, .tag = 1), FI_ECONNABORTED, STATUS_UNRESPONSIVE);
		failed(lost, FI_ECONNABORTED, STATUS_UNRESPONSIVE);
		set_faults("none");
		done(SEND(1, buffer(8, 4), 8, .tag = 1));
	} else {
		for (int seed = 2; seed <= 4; seed += 2) {
			uint8_t *in = buffer(8, BLANK);

			received(RECV(ANY_RANK, in, 8, .tag = 1), in, 8, seed);
		}
	}
	barrier();
}

const struct test_case cases[] = {
	CASE(a_completed_send_outlives_its_route, 2),
	CASE(what_survives_keeps_its_order, 2),
	BOTH_FABRICS(chaos_keeps_only_promised_order, 2),
	BOTH_FABRICS(last_byte_may_come_first, 2),
	BOTH_FABRICS(blocks_of_128_stay_whole, 2),
	BOTH_FABRICS(source_is_read_late, 2),
	CASE(a_seed_replays_failures, 4),
	CASE(a_seed_replays_refusals, 4),
	CASE(a_seed_is_picked_and_printed, 1),
	CASE(a_bad_list_is_refused, 1),
	BOTH_FABRICS(nth_operation_fails, 2),
	CASE(delay_counts_both_ways, 2),
	CASE(rate_limits_bandwidth, 2),
	BOTH_FABRICS(drops_are_sent_again, 2),
	DGRAM_CASE(drops_are_lost, 2),
	BOTH_FABRICS(unreachable_one_way, 2),
	BOTH_FABRICS(port_goes_down_and_up, 2),
	CASE(port_comes_up_by_itself, 2),
	BOTH_FABRICS(port_stays_down, 2),
	BOTH_FABRICS(fatal_error, 2),
	CASE(resources_run_out, 1),
	{0},
};
