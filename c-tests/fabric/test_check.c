/* The checker's rules about peers, batches, queues and closing; its modes; and traced receives. */
#include "check.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

/* Peers */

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
		EQUAL(done(recv).data, variant != DIRECT ? data : (uint32_t)data);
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
	OK(fi_close(&me.domain->fid));
	/* The harness closes it again, as a program may that expects -FI_EBUSY. */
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
