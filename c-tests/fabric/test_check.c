/*
 * FI_SOFTEFA_CHECK. Each case first comes as near to breaking its rule as a correct program may,
 * and then breaks it twice. Most have one rank, which talks to itself.
 */
#include "adapter.h"

#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { LEN = 100 };

static int capture;

/* Turns the checker on, and takes the rank's standard error. */
static void watch(void)
{
	setting("CHECK", "1");
	capture = memfd_create("stderr", 0);
	CHECK(dup2(capture, STDERR_FILENO) >= 0);
}

static const char *said(void)
{
	static char text[1 << 12];
	ssize_t len = pread(capture, text, sizeof text - 1, 0);

	CHECK(len >= 0);
	text[len] = '\0';
	return text;
}

#define SILENT() AT(*said() ? fail("a false alarm: %s", said()) : (void)0)

/* There is one line, and it has all its parts. */
static void reported(const char *operation, const char *rule, const char *remedy)
{
	const char *text = said();
	char start[128], place[64] = "on efa_0 of process";

	snprintf(start, sizeof start, "softefa: misuse: %s", operation);
	if (me.ep) {
		uint16_t name[ADDRESS_SIZE / 2];

		OK(fi_getname(&me.ep->fid, name, &(size_t){sizeof name}));
		snprintf(place, sizeof place, "on efa_0 QP %d of process %d: ", name[8], getpid());
	}
	SAYS(text, start);
	SAYS(text, place);
	SAYS(text, rule);
	SAYS(text, ". Remedy: ");
	SAYS(strstr(text, ". Remedy: "), remedy);
	CHECK(strchr(text, '\n') == text + strlen(text) - 1);
}

static void *recv_anywhere(size_t len)
{
	return RECV(ANY_RANK, buffer(len, BLANK), len);
}

static void feed(void *recv)
{
	done(SEND(0, buffer(8, 1), 8));
	done(recv);
}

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

/* Until the CQ has an entry, which is left there. */
static void await_unread(void)
{
	while (fi_cq_read(me.cq, NULL, 0))
		sched_yield();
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

/* Rounds 0 and 1 are correct, with and without a CQ entry that is read later. */
static void source_seen_through_a_counter(void)
{
	uint8_t *out = buffer(LEN, 1);
	struct fid_cntr *cntr;

	watch();
	PREPARE(.caps = FI_RMA, .cq_bind = FI_SELECTIVE_COMPLETION);
	OK(fi_cntr_open(me.domain, &(struct fi_cntr_attr){0}, &cntr, NULL));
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

static void *region(void *buf, size_t len, uint64_t access)
{
	struct fid_mr *mr = register_memory(buf, len, access);

	close_later(&mr->fid);
	return fi_mr_desc(mr);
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

static void remote_key(void)
{
	watch();
	START(.caps = FI_RMA);

	struct window window = expose(0, buffer(LEN, BLANK), LEN, REMOTE_ACCESS);

	done(WRITE(0, buffer(LEN, 1), LEN, window));
	SILENT();
	for (int i = 0; i < 2; i++)
		failed(WRITE(0, buffer(LEN, 1), LEN, offset(window, 1)), FI_EINVAL, STATUS_BAD_ADDRESS);
	reported("a write of 100 bytes", "no open memory region with that key", "virtual address");
}

static void injected_failure_is_no_misuse(void)
{
	watch();
	setting("FAULTS", "fail=1,status=14");
	START(.caps = FI_RMA);
	failed(WRITE(0, buffer(LEN, 1), LEN, expose(0, buffer(LEN, BLANK), LEN, REMOTE_ACCESS)),
	       FI_ENOTCONN, STATUS_UNKNOWN_PEER);
	SILENT();
}

/* Fabric efa shakes hands, and so needs no insertion. */
static void initiator_not_inserted(void)
{
	watch();
	PREPARE(.caps = FI_RMA);
	OK(fi_enable(me.ep));

	struct address target = address_of(1, me.ep);
	struct window window = expose(1, buffer(LEN, BLANK), LEN, REMOTE_ACCESS);

	if (rank == 1)
		return;
	me.peer[1] = insert(target);
	for (int i = 0; i < 2; i++)
		await(READ(1, buffer(LEN, BLANK), LEN, window));
	if (variant == DIRECT)
		reported("a read of 100 bytes", "has not inserted", "fi_av_insert");
	else
		SILENT();
}

static void wide_data(void)
{
	watch();
	START();
	for (uint64_t data = UINT32_MAX; data < UINT32_MAX + 3ull; data++) {
		void *recv = recv_anywhere(8);

		done(SEND(0, buffer(8, 1), 8, .form = DATA, .data = data));
		EQUAL(done(recv).data, (uint32_t)data);
		if (data == UINT32_MAX)
			SILENT();
	}
	reported("a send of 8 bytes", "wider than the 32 bits", "cq_data_size");
	SAYS(said(), "data 0x100000000");
}

/* Batches */

static void *send_more(void)
{
	return SEND(0, buffer(8, 1), 8, .flags = FI_MORE);
}

static void batch_polled_for(void)
{
	watch();
	START();

	void *recvs[] = {recv_anywhere(8), recv_anywhere(8)}, *first = send_more();

	progress();
	CHECK(!has_completed(first));
	usleep(1500000);
	progress();
	feed(recvs[1]);
	done(first);
	done(recvs[0]);
	SILENT();
	for (int i = 0; i < 2; i++) {
		void *recv = recv_anywhere(8);

		done(send_more());
		done(recv);
	}
	reported("a send of 8 bytes", "it has FI_MORE", "leave FI_MORE off");
}

static void batch_slept_on(void)
{
	struct fi_cq_tagged_entry entry;

	watch();
	START(.caps = FI_RMA, .wait = FI_WAIT_UNSPEC);

	struct window window = expose(0, buffer(8, BLANK), 8, REMOTE_ACCESS);

	WRITE(0, buffer(8, 1), 8, window, .flags = FI_MORE);
	EQUAL(fi_cq_sread(me.cq, &entry, 1, NULL, 1), -FI_EAGAIN);
	WRITE(0, buffer(8, 1), 8, window);
	for (int i = 0; i < 2; i++)
		EQUAL(fi_cq_sread(me.cq, &entry, 1, NULL, -1), 1);
	SILENT();

	void *write = WRITE(0, buffer(8, 1), 8, window, .flags = FI_MORE);

	EQUAL(fi_cq_sread(me.cq, &entry, 1, NULL, -1), 1);
	CHECK(entry.op_context == write);
	EQUAL(entry.flags, FI_RMA | FI_WRITE);
	reported("a write of 8 bytes", "it has FI_MORE", "before a wait");
}

static void batch_closed_on(void)
{
	watch();
	START();
	send_more();
	SILENT();
	close_endpoint();
	SAYS(said(), "it has FI_MORE");
}

/* Only on efa-direct is a receive a work request. */
static void batch_of_receives(void)
{
	watch();
	START();
	feed(RECV(ANY_RANK, buffer(8, BLANK), 8, .flags = FI_MORE));
	if (variant == DIRECT)
		reported("a receive of 8 bytes", "it has FI_MORE", "leave FI_MORE off");
	else
		SILENT();
}

/* Queues */

/* Fabric efa has a large CQ on the device, and its own grows. */
static void cq_overflow(void)
{
	enum { SIZE = 8 };
	void *writes[SIZE + 1];

	watch();
	setting("FAULTS", NULL);
	START(.caps = FI_RMA, .cq_size = SIZE);

	struct window window = expose(0, buffer(8, BLANK), 8, REMOTE_ACCESS);

	for (int round = 0; round < 3; round++) {
		for (int i = 0; i < SIZE + !!round; i++)
			writes[i] = WRITE(0, buffer(8, 1), 8, window);
		for (int i = 0; i < SIZE + !!round; i++)
			done(writes[i]);
		if (!round || variant != DIRECT)
			SILENT();
	}
	if (variant == DIRECT)
		reported("a read of a CQ of 8 entries", "would overflow", "read it more often");
}

/* Nothing holds back writes with data, which use no receive. */
static void cq_flooded_by_a_peer(void)
{
	uint8_t *out = buffer(8, 1);
	struct fi_cq_tagged_entry entry;

	watch();
	setting("FAULTS", NULL);
	START(.caps = FI_RMA, .cq_size = 64);

	struct window window = expose(1, buffer(8, BLANK), 8, REMOTE_ACCESS);

	for (int round = 0; round < 2; round++) {
		int count = (variant == DIRECT ? 64 : 16384) + round;

		barrier_asleep();
		for (int i = 0; i < count && rank == 0; i += 64) {
			void *writes[64];

			for (int j = 0; j < 64 && i + j < count; j++)
				writes[j] = WRITE(1, out, 8, window, .form = DATA);
			for (int j = 0; j < 64 && i + j < count; j++)
				done(writes[j]);
		}
		barrier_asleep();
		while (rank == 1 && count)
			count -= fi_cq_read(me.cq, &entry, 1) == 1;
		if (!round || rank == 0)
			SILENT();
	}
	if (rank == 1)
		reported("a read of a CQ", "would overflow", "room for all");
}

static void stuck_on_receiver_not_ready(void)
{
	watch();
	START();

	void *send = SEND(0, buffer(8, 1), 8);

	progress();
	done(recv_anywhere(8));
	done(send);
	SILENT();
	send = SEND(0, buffer(8, 1), 8);
	while (!*said())
		progress();
	linger(0.1);
	reported("a send of 8 bytes", "stuck on receiver-not-ready", "post the receive");
	done(recv_anywhere(8));
	done(send);
}

static void retrying_without_reading(void)
{
	uint8_t *out = buffer(8, 1);

	watch();
	setting("FAULTS", "eagain");
	setting("SEED", "1");
	START();
	for (int i = 0; i < 100; i++)
		POST(fi_inject(me.ep, out, 8, me.peer[0]));
	SILENT();
	while (!*said())
		fi_inject(me.ep, out, 8, me.peer[0]);
	EQUAL(fi_inject(me.ep, out, 8, me.peer[0]), -FI_EAGAIN);
	reported("a post that gave -FI_EAGAIN", "no read of the CQ", "fi_cq_read");
}

/* Beginnings and ends */

static void leaked_objects(void)
{
	watch();
	OPEN_DOMAIN();
	OK(fi_close(&register_memory(buffer(8, BLANK), 8, FI_SEND)->fid));
	for (int i = 0; i < 2; i++)
		region(buffer(8, BLANK), 8, FI_SEND);
	SILENT();
	EQUAL(fi_close(&me.domain->fid), -FI_EBUSY);
	EQUAL(fi_close(&me.fabric->fid), -FI_EBUSY);
	reported("fi_close of a domain with 2 MRs, 1 CQ, 1 AV", "still open", "then the domain");
}

static void closing_gives_everything_back(void)
{
	uint8_t *out = buffer(LEN, 1), *in = buffer(LEN, BLANK);
	void *context = new_context();
	struct fi_cq_tagged_entry entry;

	watch();
	START(.caps = FI_RMA);
	RECV(ANY_RANK, in, LEN, .context = context);
	WRITE(0, out, LEN, expose(0, buffer(LEN, BLANK), LEN, REMOTE_ACCESS));
	await_unread();
	close_endpoint();
	out[0]++;
	EQUAL(fi_cq_read(me.cq, &entry, 1), 1);
	EQUAL(entry.flags, FI_RMA | FI_WRITE);
	me.ep = open_endpoint(me.cq);
	join();
	RECV(ANY_RANK, in, LEN, .context = context);
	SILENT();
}

static int status_of_child(void action(void))
{
	int status;
	pid_t child = fork();

	if (!child) {
		prctl(PR_SET_DUMPABLE, 0);
		action();
		exit(0);
	}
	EQUAL(waitpid(child, &status, 0), child);
	return status;
}

static void close_what_was_inherited(void)
{
	close_endpoint();
	OK(fi_close(&me.domain->fid));
}

static void leave_all_open(void)
{
	START();
	recv_anywhere(LEN);
}

static void fork_and_exit(void)
{
	watch();
	OK(status_of_child(leave_all_open));
	START();

	void *recvs[] = {recv_anywhere(8), recv_anywhere(8)}, *send = send_more();

	OK(status_of_child(close_what_was_inherited));
	feed(recvs[1]);
	done(send);
	done(recvs[0]);
	SILENT();
}

static void send_wide_data(void)
{
	START();
	done(SEND(0, buffer(8, 1), 8, .form = DATA, .data = UINT64_MAX));
}

static void off_and_abort(void)
{
	watch();
	setting("CHECK", NULL);
	OK(status_of_child(send_wide_data));
	SILENT();
	setting("CHECK", "abort");

	int status = status_of_child(send_wide_data);

	CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
	SAYS(said(), "wider than the 32 bits");
}

/* What shares the checker's tracking */

static void receives_are_traced(void)
{
	char path[64], want[128];

	/* The trace takes the place of the standard error. */
	capture = memfd_create("trace", 0);
	snprintf(path, sizeof path, "/proc/self/fd/%d", capture);
	setting("TRACE", path);
	setting("FAULTS", NULL);
	START();
	feed(recv_anywhere(LEN));
	recv_anywhere(LEN);
	close_endpoint();
	for (int n = 1; n <= 2; n++) {
		const char *text = said();

		for (int end = 0; end < 2; end++) {
			snprintf(want, sizeof want, "{\"ph\":\"%c\",\"cat\":\"op\",\"name\":\"%s\",", "be"[end],
				 variant == TAGGED ? "trecv" : "recv");
			for (int i = 0; i < (end ? 1 : n); i++) {
				SAYS(text, want);
				text = strstr(text, want) + 1;
			}
		}
		SAYS(text, n == 1 ? "\"received\":8,\"status\":0" : "\"status\":1");
	}
}

const struct test_case cases[] = {
	BOTH_FABRICS(source_changed, 1),
	BOTH_FABRICS(injected_source_is_free, 1),
	CASE(source_unmapped, 1),
	CASE(end_of_huge_source, 1),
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
	BOTH_FABRICS(remote_key, 1),
	CASE(injected_failure_is_no_misuse, 1),
	BOTH_FABRICS(initiator_not_inserted, 2),
	BOTH_FABRICS(wide_data, 1),
	BOTH_FABRICS(batch_polled_for, 1),
	BOTH_FABRICS(batch_slept_on, 1),
	CASE(batch_closed_on, 1),
	BOTH_FABRICS(batch_of_receives, 1),
	BOTH_FABRICS(cq_overflow, 1),
	BOTH_FABRICS(cq_flooded_by_a_peer, 2),
	DIRECT_CASE(stuck_on_receiver_not_ready, 1),
	CASE(retrying_without_reading, 1),
	CASE(leaked_objects, 1),
	BOTH_FABRICS(closing_gives_everything_back, 1),
	CASE(fork_and_exit, 1),
	CASE(off_and_abort, 1),
	BOTH_FABRICS(receives_are_traced, 1),
	TAGGED_CASE(receives_are_traced, 1),
	{0},
};
