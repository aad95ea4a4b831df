/*
 * FI_SOFTEFA_STRICT between processes, and what the checker says in its place. c-tests/differential has the rest, in one
 * process.
 */
#include "check.h"

static void a_first_write_waits_for_its_target(void)
{
	uint8_t *in = buffer(LEN, BLANK);

	setting("STRICT", "1");
	/* An emulated write would complete before it has landed. */
	setenv("FI_EFA_USE_DEVICE_RDMA", "1", 1);
	START(.caps = FI_RMA);

	struct window window = expose(1, in, LEN, REMOTE_ACCESS);

	barrier_asleep();
	if (rank == 1) {
		barrier_asleep();
		verify(in, LEN, BLANK);
		barrier_asleep();
		barrier();
		verify(in, LEN, 1);
		return;
	}
	EQUAL(fi_inject_write(me.ep, in, 8, me.peer[1], window.addr, window.key), -FI_EAGAIN);

	void *write = WRITE(1, buffer(LEN, 1), LEN, window);

	for (int polls = 0; polls < 100; polls++, usleep(500))
		EQUAL(fi_cq_read(me.cq, NULL, 0), -FI_EAGAIN);
	barrier_asleep();
	barrier_asleep();
	done(write);
	barrier();
}

/* A job may mix the two. */
static void strict_and_lenient_ranks_talk(void)
{
	uint8_t *in = buffer(MIB, BLANK), *target = buffer(LEN, BLANK);

	setting("STRICT", rank ? "1" : "0");
	START(.caps = FI_RMA);

	struct window windows[] = {expose(0, target, LEN, REMOTE_ACCESS), expose(1, target, LEN, REMOTE_ACCESS)};

	done(WRITE(!rank, buffer(LEN, 1), LEN, windows[!rank]));
	for (size_t len = 8; len <= MIB; len *= 5) {
		void *recv = RECV(ANY_RANK, in, len);

		done(SEND(!rank, buffer(len, len), len));
		received(recv, in, len, len);
	}
	barrier();
	verify(target, LEN, 1);
}

static void a_crash_becomes_an_error_and_a_report(void)
{
	struct fid_cntr *cntr;

	watch();
	setting("CHECK", "0");
	setting("STRICT", "1");
	OPEN_DOMAIN();
	OK(fi_cntr_open(me.domain, &(struct fi_cntr_attr){0}, &cntr, NULL));
	close_later(&cntr->fid);
	SILENT();
	EQUAL(fi_cntr_wait(cntr, 1, 10), -FI_EINVAL);
	reported("fi_cntr_wait of an object with FI_WAIT_NONE", "crashes", "mend the call");
}

/* Sandia OpenSHMEM binds its counters so. */
static void a_wait_runs_an_endpoint_that_was_enabled_first(void)
{
	struct fid_cntr *cntr;

	setting("STRICT", "1");
	START();
	OK(fi_cntr_open(me.domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &cntr, NULL));
	close_later(&cntr->fid);
	OK(fi_ep_bind(me.ep, &cntr->fid, FI_SEND));
	OK(fi_inject(me.ep, "", 1, me.peer[0]));
	EQUAL(fi_cntr_read(cntr), 0);
	OK(fi_cntr_wait(cntr, 1, 5000));
}

static void a_refusal_becomes_a_report(void)
{
	struct fid_av *av;

	watch();
	OPEN_DOMAIN();
	SILENT();
	OK(fi_av_open(me.domain, &(struct fi_av_attr){.flags = FI_SYMMETRIC}, &av, NULL));
	close_later(&av->fid);
	reported("fi_av_open", "takes no flags", "FI_SYMMETRIC");
}

/* Rank 1 polls, and rank 2 does not. */
static void a_target_that_never_polls_is_reported(void)
{
	uint8_t *in = buffer(LEN, BLANK);

	watch();
	PREPARE(.caps = FI_RMA);

	/* The harness polls whenever ranks meet, unless it has no CQ. */
	struct fid_cq *cq = me.cq;

	me.cq = NULL;
	join();

	struct window windows[] = {expose(1, in, LEN, REMOTE_ACCESS), expose(2, in, LEN, REMOTE_ACCESS)};

	me.cq = cq;

	for (int target = 1; target <= 2 && rank == 0; target++)
		done(WRITE(target, buffer(LEN, 1), LEN, windows[target - 1]));
	if (rank == 1)
		EQUAL(fi_cq_read(me.cq, NULL, 0), -FI_EAGAIN);
	barrier_asleep();
	OK(fi_close(&me.ep->fid));
	me.ep = NULL;
	if (rank == 2)
		reported("fi_close of an endpoint", "never polled", "read its CQ");
	else
		SILENT();
}

/* Rank 1 posts a receive for the write, and rank 2 does not. */
static void a_write_with_no_receive_is_reported(void)
{
	uint8_t *in = buffer(LEN, BLANK);

	watch();
	START(.caps = FI_RMA, .mode = FI_RX_CQ_DATA);

	struct window windows[] = {expose(1, in, LEN, REMOTE_ACCESS), expose(2, in, LEN, REMOTE_ACCESS)};

	if (rank == 1)
		recv_anywhere(8);
	for (int target = 1; target <= 2 && rank == 0; target++)
		done(WRITE(target, buffer(LEN, 1), LEN, windows[target - 1], .form = DATA, .data = 7));
	if (rank != 0)
		EQUAL(done(NULL).data, 7);
	barrier();
	close_endpoint();
	if (rank == 2)
		reported("fi_close of an endpoint that posted 1 too few", "FI_RX_CQ_DATA", "post a receive");
	else
		SILENT();
}

const struct test_case cases[] = {
	CASE(a_first_write_waits_for_its_target, 2),
	CASE(strict_and_lenient_ranks_talk, 2),
	CASE(a_crash_becomes_an_error_and_a_report, 1),
	CASE(a_wait_runs_an_endpoint_that_was_enabled_first, 1),
	CASE(a_refusal_becomes_a_report, 1),
	CASE(a_target_that_never_polls_is_reported, 3),
	DIRECT_CASE(a_write_with_no_receive_is_reported, 3),
	{0},
};
