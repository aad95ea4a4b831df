/* The checker's rules about buffers, contexts and memory regions. */
#include "check.h"

/* Sources */

static void source_changed(void)
{
	uint8_t *out = buffer(LEN, 1);

	watch();
	START();
	for (int round = 0; round < 3; round++) {
		void *recv = recv_anywhere(LEN), *send = SEND(0, out, LEN);

		/* The adapter is long done, but the program cannot know. */
		usleep(20000);
		out[round ? 17 : LEN]++;
		done(send);
		done(recv);
		out[0]++;
		if (!round)
			SILENT();
	}
	reported("a send of 100 bytes", "source buffer was changed", "FI_INJECT");
	SAYS(said(), "(at byte 17)");
}

static void injected_source_is_free(void)
{
	uint8_t *out = buffer(8, 1);

	watch();
	START();

	void *recvs[] = {recv_anywhere(8), recv_anywhere(8)}, *send = SEND(0, out, 8, .flags = FI_INJECT);

	out[0]++;
	SEND(0, out, 8, .form = INJECT);
	out[0]++;
	done(send);
	done(recvs[0]);
	done(recvs[1]);
	SILENT();
}

static void source_unmapped(void)
{
	watch();
	START(.caps = FI_RMA);

	struct window window = expose(0, buffer(LEN, BLANK), LEN, REMOTE_ACCESS);

	for (int early = 0; early < 2; early++) {
		void *out = mmap(NULL, LEN, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		void *write = WRITE(0, out, LEN, window);

		early ? await_unread() : (void)done(write);
		OK(munmap(out, LEN));
		early ? (void)done(write) : progress();
		if (!early)
			SILENT();
	}
	reported("a write of 100 bytes", "changed or freed", "leave the buffer be");
}

static void end_of_huge_source(void)
{
	const size_t len = 20 * MIB + 1;
	uint8_t *out = calloc(1, len);

	watch();
	START(.caps = FI_RMA);

	struct window window = expose(0, calloc(1, len), len, REMOTE_ACCESS);

	done(WRITE(0, out, len, window));
	SILENT();

	void *write = WRITE(0, out, len, window);

	out[len - 1]++;
	done(write);
	reported("a write of 20971521 bytes", "source buffer was changed", "completion");
	SAYS(said(), "(at byte 20971520)");
}

static void result_replaces_its_operand(void)
{
	uint8_t *word = buffer(8, 1);

	watch();
	START(.caps = FI_ATOMIC | FI_RMA);

	struct window window = expose(0, buffer(8, 2), 8, REMOTE_ACCESS);

	POST(fi_fetch_atomic(me.ep, word, 1, NULL, word, NULL, me.peer[0], window.addr, window.key, FI_UINT64, FI_SUM, word));
	done(word);
	verify(word, 8, 2);
	SILENT();
}

static void advice_is_no_new_mapping(void)
{
	uint8_t *in = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	watch();
	START();

	void *desc = region(in, MIB, FI_RECV);

	OK(madvise(in, MIB, MADV_SEQUENTIAL));
	OK(fi_recv(me.ep, in, LEN, desc, FI_ADDR_UNSPEC, in));
	SILENT();
}

/* Rounds 0 and 1 are correct, with and without a CQ entry that is read later. */
static void source_seen_through_a_counter(void)
{
	uint8_t *out = buffer(LEN, 1);
	struct fid_cntr *cntr;

	watch();
	PREPARE(.caps = FI_RMA, .cq_bind = FI_SELECTIVE_COMPLETION);
	OK(fi_cntr_open(me.domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &cntr, NULL));
	close_later(&cntr->fid);
	OK(fi_ep_bind(me.ep, &cntr->fid, FI_WRITE));
	join();

	struct window window = expose(0, buffer(LEN, BLANK), LEN, REMOTE_ACCESS);

	for (int round = 0; round < 3; round++) {
		void *write = WRITE(0, out, LEN, window, .flags = round == 1 ? FI_COMPLETION : 0);

		SILENT();
		out[0] += round == 2;
		OK(fi_cntr_wait(cntr, round + 1, -1));
		out[1]++;
		if (round == 1)
			done(write);
	}
	reported("a write of 100 bytes", "source buffer was changed", "completion");
}

/* With no entry and no counter, the buffer is free once the adapter is done. */
static void source_of_a_silent_write(void)
{
	uint8_t *out = buffer(LEN, 1), *target = buffer(LEN, BLANK);

	watch();
	setting("FAULTS", NULL);
	START(.caps = FI_RMA, .cq_bind = FI_SELECTIVE_COMPLETION);

	struct window window = expose(0, target, LEN, REMOTE_ACCESS);

	WRITE(0, out, LEN, window);
	wait_for_bytes(target, LEN, 1);
	out[0]++;
	settle();
	SILENT();
	set_faults("delay=1s");
	/* Afresh, past the notice of the change. */
	watch();
	WRITE(0, out, LEN, window);
	out[0]++;
	progress();
	reported("a write of 100 bytes", "source buffer was changed", "completion");
}

/* Contexts and receive buffers */

static void context_reused(void)
{
	struct fi_context2 contexts[2];
	uint8_t *in = buffer(4 * LEN, BLANK);

	watch();
	START();
	RECV(ANY_RANK, in, LEN, .context = &contexts[0]);
	RECV(ANY_RANK, in + LEN, LEN, .context = &contexts[1]);
	feed(&contexts[0]);
	RECV(ANY_RANK, in, LEN, .context = &contexts[0]);
	SILENT();
	RECV(ANY_RANK, in + 2 * LEN, LEN, .context = &contexts[1]);
	RECV(ANY_RANK, in + 3 * LEN, LEN, .context = &contexts[1]);
	if (variant == DIRECT)
		reported("a receive of 100 bytes", "context is in use", "struct fi_context2 of its own");
	else
		SILENT();
}

static void context_too_small(void)
{
	struct fi_context contexts[2];

	watch();
	START();
	for (int i = 0; i < 2; i++)
		RECV(ANY_RANK, buffer(LEN, BLANK), LEN, .context = &contexts[i]);
	reported("a receive of 100 bytes", "context is in use", "struct fi_context2");
}

static void receives_overlap(void)
{
	uint8_t *in = buffer(3 * LEN, BLANK);

	watch();
	START();

	void *first = RECV(ANY_RANK, in + LEN, LEN);

	RECV(ANY_RANK, in, LEN);
	RECV(ANY_RANK, in + 2 * LEN, LEN);
	RECV(ANY_RANK, in + 1, 0);
	feed(first);
	RECV(ANY_RANK, in + LEN, LEN);
	SILENT();
	RECV(ANY_RANK, in + LEN - 1, 1);
	RECV(ANY_RANK, in + 1, LEN);
	reported(variant == TAGGED ? "a tagged receive of 1 bytes" : "a receive of 1 bytes", "overlaps",
		 "a buffer of its own");
}

static void scratch_buffer_and_cancel(void)
{
	uint8_t *in = buffer(LEN, BLANK);

	watch();
	START();

	void *recvs[] = {RECV(ANY_RANK, in, LEN, .tag = 1), RECV(ANY_RANK, in, LEN / 2, .tag = 2)};

	for (int i = 0; i < 2; i++)
		OK(fi_cancel(&me.ep->fid, recvs[i]));
	RECV(ANY_RANK, in + 1, LEN - 1);
	for (int i = 0; i < 2; i++)
		failed(recvs[i], FI_ECANCELED, STATUS_ANY);
	SILENT();
}

static void multi_receive_holds_its_buffer(void)
{
	uint8_t *in = buffer(16, BLANK);

	watch();
	PREPARE(.caps = FI_MULTI_RECV);
	OK(SET_OPTION(FI_OPT_MIN_MULTI_RECV, size_t, 8));
	join();

	void *recv = RECV(ANY_RANK, in, 16, .flags = FI_MULTI_RECV);

	feed(recv);
	feed(recv);
	feed(RECV(ANY_RANK, in, 16, .flags = FI_MULTI_RECV));
	SILENT();
	RECV(ANY_RANK, in, 16, .flags = FI_MULTI_RECV);
	reported("a receive of 16 bytes", "overlaps", "after reading its completion");
}

/* Memory regions */

static ssize_t recv_with(uint8_t *in, size_t len, void *desc)
{
	return fi_recv(me.ep, in, len, desc, FI_ADDR_UNSPEC, new_context());
}

static void descriptor_missing(void)
{
	uint8_t *out = buffer(33, 1);
	void *send = new_context();

	watch();
	START();

	void *recv = recv_anywhere(32);

	POST(fi_send(me.ep, out, 32, NULL, me.peer[0], send));
	done(send);
	done(recv);
	SILENT();
	for (int i = 0; i < 2; i++)
		EQUAL(fi_send(me.ep, out, 33, NULL, me.peer[0], send), -FI_EINVAL);
	reported("a send of 33 bytes", "no descriptor", "fi_mr_desc");
}

static void descriptor_stale(void)
{
	uint8_t *in = buffer(3 * LEN, BLANK);

	watch();
	START();

	struct fid_mr *mr = register_memory(in, 3 * LEN, FI_RECV);
	void *stale = fi_mr_desc(mr);

	OK(fi_close(&mr->fid));
	OK(recv_with(in, LEN, region(in, LEN, FI_RECV)));
	OK(recv_with(in, 0, stale));
	SILENT();
	for (int i = 1; i < 3; i++)
		OK(recv_with(in + i * LEN, LEN, stale));
	reported("a receive of 100 bytes", "not that of an open memory region", "fi_mr_desc");
}

static void descriptor_short(void)
{
	uint8_t *in = buffer(3 * LEN, BLANK);

	watch();
	START();

	void *desc = region(in + LEN, LEN, FI_RECV);

	OK(recv_with(in + LEN + 1, LEN - 2, desc));
	SILENT();
	OK(recv_with(in + 2 * LEN - 1, 2, desc));
	OK(recv_with(in + LEN - 1, 2, desc));
	reported("a receive of 2 bytes", "does not cover the buffer", "register the whole buffer");
}

static void descriptor_lacks_the_right(void)
{
	uint8_t *in = buffer(3 * LEN, BLANK);

	watch();
	START();
	/* The device has one right for both. */
	OK(recv_with(in, LEN, region(in, LEN, FI_READ)));
	SILENT();
	for (int i = 1; i < 3; i++)
		OK(recv_with(in + i * LEN, LEN, region(in, 3 * LEN, FI_SEND)));
	reported("a receive of 100 bytes", "lacks the right", "FI_RECV");
}

static void region_closed_under_a_send(void)
{
	uint8_t *out = buffer(8, 1);

	watch();
	START();
	for (int round = 0; round < 3; round++) {
		struct fid_mr *mr = register_memory(out, 8, FI_SEND);
		void *recv = recv_anywhere(8), *send = new_context();

		POST(fi_send(me.ep, out, 8, fi_mr_desc(mr), me.peer[0], send));
		if (!round)
			done(send);
		OK(fi_close(&mr->fid));
		round ? (void)done(send) : SILENT();
		done(recv);
	}
	reported("a send of 8 bytes", "closed while it was in flight", "before closing the region");
}

static void orphan_a_receive(void)
{
	uint8_t *in = buffer(LEN, BLANK);
	struct fid_mr *mr = register_memory(in, LEN, FI_RECV);

	OK(recv_with(in, LEN, fi_mr_desc(mr)));
	OK(fi_close(&mr->fid));
}

static void region_closed_under_a_receive(void)
{
	watch();
	START();
	/* As a program does that is shutting down. */
	orphan_a_receive();
	close_endpoint();
	SILENT();
	me.ep = open_endpoint(me.cq);
	join();
	for (int i = 0; i < 3; i++)
		orphan_a_receive();
	reported("a receive of 100 bytes", "closed while it was in flight", "close the endpoint");
}

const struct test_case cases[] = {
	BOTH_FABRICS(source_changed, 1),
	BOTH_FABRICS(injected_source_is_free, 1),
	CASE(source_unmapped, 1),
	CASE(end_of_huge_source, 1),
	CASE(result_replaces_its_operand, 1),
	CASE(advice_is_no_new_mapping, 1),
	BOTH_FABRICS(source_seen_through_a_counter, 1),
	BOTH_FABRICS(source_of_a_silent_write, 1),
	BOTH_FABRICS(context_reused, 1),
	DIRECT_CASE(context_too_small, 1),
	BOTH_FABRICS(receives_overlap, 1),
	TAGGED_CASE(receives_overlap, 1),
	TAGGED_CASE(scratch_buffer_and_cancel, 1),
	CASE(multi_receive_holds_its_buffer, 1),
	DIRECT_CASE(descriptor_missing, 1),
	BOTH_FABRICS(descriptor_stale, 1),
	BOTH_FABRICS(descriptor_short, 1),
	BOTH_FABRICS(descriptor_lacks_the_right, 1),
	BOTH_FABRICS(region_closed_under_a_send, 1),
	BOTH_FABRICS(region_closed_under_a_receive, 1),
	{0},
};
