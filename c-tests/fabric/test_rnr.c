/* Receiver-not-ready. Rank 0 sends while rank 1 makes no libfabric call. */
#include "harness.h"

enum { LEN = 32, FOREVER = 7 };

static void start(enum fi_resource_mgmt management, size_t retries)
{
	PREPARE(.resource_mgmt = management);
	OK(SET_OPTION(OPT_RNR_RETRY, size_t, retries));
	join();
}

static void *send_numbered(size_t n)
{
	return SEND(1, buffer(LEN, n + 1), LEN);
}

static void expect_numbered(size_t n)
{
	uint8_t *in = buffer(LEN, BLANK);

	received(RECV(ANY_RANK, in, LEN), in, LEN, n + 1);
	free(in);
}

/* A refused message is gone for good, and the endpoint goes on working. */
static void retries_run_out(size_t retries)
{
	uint8_t *in = buffer(LEN, BLANK);

	start(FI_RM_DISABLED, retries);
	barrier_asleep();
	if (rank == 0)
		failed(send_numbered(0), FI_ENORX, STATUS_RNR);
	barrier_asleep();

	void *recv = rank ? RECV(ANY_RANK, in, LEN) : NULL;

	barrier();
	rank ? received(recv, in, LEN, 2) : done(send_numbered(1));
}

static void no_retries(void)
{
	retries_run_out(0);
}

static void most_finite_retries(void)
{
	retries_run_out(FOREVER - 1);
}

static void only_the_excess_is_refused(void)
{
	enum { POSTED = 10, SENT = 15 };
	void *ops[SENT];
	uint8_t *in[POSTED];
	int refused = 0;

	start(FI_RM_DISABLED, 0);
	for (int i = 0; rank == 1 && i < POSTED; i++) {
		in[i] = buffer(LEN, BLANK);
		ops[i] = RECV(ANY_RANK, in[i], LEN);
	}
	barrier_asleep();
	for (int i = 0; rank == 0 && i < SENT; i++)
		ops[i] = send_numbered(0);
	for (int i = 0; rank == 0 && i < SENT; i++)
		refused += await(ops[i]).err == FI_ENORX;
	barrier_asleep();
	EQUAL(refused, rank ? 0 : SENT - POSTED);
	for (int i = 0; rank == 1 && i < POSTED; i++)
		received(ops[i], in[i], LEN, 1);
}

static void retries_forever_by_default(void)
{
	START();

	void *send = rank ? NULL : send_numbered(0);

	barrier();
	for (int i = 0; i < 5; i++)
		settle();
	CHECK(!has_completed(send));
	barrier();
	rank ? expect_numbered(0) : (void)done(send);
}

/* The device keeps trying without the sender's help. */
static void retries_while_sender_sleeps(void)
{
	START();

	void *send = rank ? NULL : send_numbered(0);

	barrier_asleep();
	if (rank == 1) {
		usleep(20000);
		expect_numbered(0);
	}
	barrier_asleep();
	if (rank == 0)
		done(send);
}

/* Fabric efa posts receives of its own, so it takes more than they hold to run out. */
static void unmanaged_overrun_is_refused(void)
{
	start(FI_RM_DISABLED, 0);

	size_t count = 2 * me.info->rx_attr->size, refused = 0, delivered = 0;

	barrier_asleep();
	for (size_t n = 0; rank == 0 && n < count && refused < 8; n++) {
		struct completion c = await(send_numbered(n));

		if (c.err) {
			EQUAL(c.err, FI_ENORX);
			EQUAL(c.status, STATUS_RNR);
			refused++;
		}
		delivered += !refused;
	}
	CHECK(rank == 1 || refused);
	barrier_asleep();

	/* Everything before the first refusal must arrive. */
	broadcast(0, &delivered, sizeof delivered);
	for (size_t n = 0; rank == 1 && n < delivered; n++)
		expect_numbered(n);
}

/* More refusals than the send queue holds must not stop the sender, nor hold up what it sends later. */
static void many_refusals_block_nothing(void)
{
	start(FI_RM_DISABLED, 0);

	size_t count = me.info->rx_attr->size + 3 * me.info->tx_attr->size, refused = 0;
	bool *taken = calloc(count, sizeof *taken);
	void *sends[256];

	barrier_asleep();
	for (size_t first = 0; rank == 0 && first < count; first += COUNT(sends)) {
		for (size_t i = 0; i < COUNT(sends); i++)
			sends[i] = send_numbered(first + i);
		for (size_t i = 0; i < COUNT(sends); i++)
			refused += !(taken[first + i] = !await(sends[i]).err);
	}
	CHECK(rank == 1 || refused > me.info->tx_attr->size);
	barrier_asleep();
	for (size_t first = 0; first < count; first += COUNT(sends))
		broadcast(0, taken + first, COUNT(sends));
	for (size_t n = 0; rank == 1 && n < count; n++)
		if (taken[n])
			expect_numbered(n);
	barrier();
	rank ? expect_numbered(count) : (void)done(send_numbered(count));
	barrier();
}

static void managed_overrun_loses_nothing(void)
{
	start(FI_RM_ENABLED, 0);

	size_t count = 2 * me.info->rx_attr->size;
	void **sends = calloc(count, sizeof *sends);

	barrier_asleep();
	if (rank == 1)
		usleep(200000);
	for (size_t n = 0; n < count; n++)
		rank ? expect_numbered(n) : (void)(sends[n] = send_numbered(n));
	for (size_t n = 0; rank == 0 && n < count; n++)
		done(sends[n]);
}

const struct test_case cases[] = {
	DIRECT_CASE(no_retries, 2),
	DIRECT_CASE(most_finite_retries, 2),
	DIRECT_CASE(only_the_excess_is_refused, 2),
	DIRECT_CASE(retries_forever_by_default, 2),
	DIRECT_CASE(retries_while_sender_sleeps, 2),
	CASE(unmanaged_overrun_is_refused, 2),
	CASE(many_refusals_block_nothing, 2),
	CASE(managed_overrun_loses_nothing, 2),
	{0},
};
