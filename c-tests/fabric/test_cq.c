/* Completion queues, read directly: formats, batches, error entries and sharing. */
#include "harness.h"

#include <sched.h>
#include <stddef.h>

enum { BATCH = 5, LEN = 48, TAG = 0x7a6 };

static ssize_t read_some(struct fid_cq *cq, void *entries, size_t count)
{
	ssize_t got;

	while ((got = fi_cq_read(cq, entries, count)) == -FI_EAGAIN)
		sched_yield();
	return got;
}

/* Each of four ranks takes one format, and reads the completions of messages to itself. */
static void formats(void)
{
	const size_t entry_sizes[] = {
		[FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
		[FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
		[FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
		[FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
	};
	enum fi_cq_format format = FI_CQ_FORMAT_CONTEXT + rank;
	size_t size = entry_sizes[format];
	uint8_t *entries = buffer(BATCH * size, BLANK), *in = buffer(LEN, BLANK);
	struct fi_context2 contexts[BATCH];
	unsigned seen = 0;

	START(.cq_format = format);
	for (int i = 0; i < BATCH; i++)
		RECV(ANY_RANK, in, LEN, .tag = TAG, .context = &contexts[i]);
	for (int i = 0; i < BATCH; i++)
		SEND(rank, in + LEN, i + 1, .tag = TAG, .form = INJECT_DATA, .data = 100 + i);
	for (size_t got = 0; got < BATCH;) {
		size_t room = got ? BATCH - got : 2;
		ssize_t count = read_some(me.cq, entries + got * size, room);

		CHECK(count > 0 && (size_t)count <= room);
		got += count;
		verify(entries + got * size, GUARD, BLANK);
	}
	for (int i = 0; i < BATCH; i++) {
		struct fi_cq_tagged_entry entry = {0};

		memcpy(&entry, entries + i * size, size);

		size_t n = (struct fi_context2 *)entry.op_context - contexts;

		CHECK(n < BATCH);
		seen |= 1 << n;
		EQUAL(entry.len, format >= FI_CQ_FORMAT_MSG ? n + 1 : 0);
		EQUAL(entry.data, format >= FI_CQ_FORMAT_DATA ? 100 + n : 0);
		EQUAL(entry.tag, format >= FI_CQ_FORMAT_TAGGED ? TAG : 0);
	}
	EQUAL(seen, (1 << BATCH) - 1);
}

/* Each rank has traffic both ways with two peers, and reads fewer entries at a time than are due. */
static void short_reads_lose_nothing(void)
{
	enum { EACH = 40, ALL = 4 * EACH };
	struct fi_context2 contexts[ALL];
	uint8_t *in[ALL], *out = buffer(LEN, 1);

	START(.threading = FI_THREAD_DOMAIN, .cq_format = FI_CQ_FORMAT_CONTEXT, .caps = FI_TAGGED);
	for (size_t room = 1; room <= 3; room++) {
		struct fi_cq_entry *entries = (void *)buffer(room * sizeof *entries, BLANK);
		bool has_ended[ALL] = {0};

		for (int i = 0; i < ALL; i += 2)
			RECV(ANY_RANK, in[i] = buffer(LEN, BLANK), LEN, .tag = TAG, .context = &contexts[i]);
		barrier_asleep();
		for (int i = 1; i < ALL; i += 2)
			SEND((rank + 1 + i / 2 % 2) % 3, out, LEN, .tag = TAG, .context = &contexts[i]);

		int left = ALL;

		/* A post that was refused has polled. */
		for (int i = 0; i < ALL; i++)
			if ((has_ended[i] = has_completed(&contexts[i])))
				done(&contexts[i]), left--;
		while (left) {
			ssize_t count = read_some(me.cq, entries, room);

			CHECK(count > 0 && (size_t)count <= room);
			verify(entries + room, GUARD, BLANK);
			for (left -= count; count--;) {
				size_t n = (struct fi_context2 *)entries[count].op_context - contexts;

				CHECK(n < ALL && !has_ended[n]);
				has_ended[n] = true;
				if (n % 2 == 0)
					verify_buffer(in[n], LEN, 1);
			}
		}
	}
}

static void wide_data_survives_only_in_a_packet(void)
{
	uint8_t *in = buffer(LEN, BLANK);

	START();

	void *recv = RECV(ANY_RANK, in, LEN);

	done(SEND(!rank, buffer(LEN, 1), LEN, .form = DATA, .data = 0x1122334455667788));
	EQUAL(received(recv, in, LEN, 1).data, variant != DIRECT ? 0x1122334455667788 : 0x55667788);
}

/* On fabric efa a context is only a number, and many operations may share one. */
static void contexts_are_opaque(void)
{
	void *number = (void *)7;

	START();
	for (size_t i = 0; i < COUNT(size_classes); i++) {
		size_t len = size_classes[i];
		uint8_t *in = buffer(len, BLANK);

		RECV(ANY_RANK, in, len, .context = number);
		SEND(!rank, buffer(len, 1), len, .context = number);
		EQUAL(done(number).flags ^ done(number).flags, FI_SEND | FI_RECV);
		verify_buffer(in, len, 1);
	}
}

/* Leaves an error entry with a remote status at the head of the queue. */
static void *provoke_error(uint32_t api)
{
	struct fi_cq_tagged_entry entry;

	START(.api = api, .caps = FI_RMA);

	void *context = READ(0, buffer(LEN, BLANK), LEN, ((struct window){4096, 12345}));

	EQUAL(read_some(me.cq, &entry, 1), -FI_EAVAIL);
	EQUAL(fi_cq_read(me.cq, &entry, 1), -FI_EAVAIL);
	return context;
}

static void error_text(void)
{
	struct fi_cq_err_entry error = {0};
	void *context = provoke_error(API);
	char text[512], *brief = (char *)buffer(8, BLANK);

	EQUAL(fi_cq_readerr(me.cq, &error, 0), 1);
	CHECK(error.op_context == context);
	EQUAL(error.flags, FI_RMA | FI_READ);
	EQUAL(error.prov_errno, STATUS_BAD_ADDRESS);

	const char *result = fi_cq_strerror(me.cq, error.prov_errno, error.err_data, text,
					    sizeof text);

	CHECK(result && strlen(result) > 8);
	CHECK(!strncmp(text, result, 8));
	CHECK(strcmp(text, fi_cq_strerror(me.cq, STATUS_RNR, NULL, NULL, 0)));
	CHECK(fi_cq_strerror(me.cq, 99999, NULL, NULL, 0));
	fi_cq_strerror(me.cq, error.prov_errno, NULL, brief, 8);
	CHECK(memchr(brief, '\0', 8));
	verify(brief + 8, GUARD, BLANK);
	EQUAL(fi_cq_readerr(me.cq, &(struct fi_cq_err_entry){0}, 0), -FI_EAGAIN);
}

static void error_data_fits_the_callers_buffer(void)
{
	uint8_t *room = buffer(4, BLANK);
	struct fi_cq_err_entry error = {.err_data = room, .err_data_size = 4};

	provoke_error(API);
	EQUAL(fi_cq_readerr(me.cq, &error, 0), 1);
	CHECK(error.err_data_size <= 4);
	CHECK(!error.err_data_size || error.err_data == room);
	verify(room + 4, GUARD, BLANK);
}

/* A program that expects only FI_ENOMSG may pass an entry that it never set. */
static void plain_errors_follow_no_pointer(void)
{
	struct fi_cq_err_entry error = {.err_data = (void *)8, .err_data_size = 4096};

	START();

	void *context = RECV(ANY_RANK, NULL, 0, .tag = 1, .flags = FI_PEEK);

	EQUAL(fi_cq_readerr(me.cq, &error, 0), 1);
	CHECK(error.op_context == context);
	EQUAL(error.err, FI_ENOMSG);
	EQUAL(error.err_data_size, 0);
}

/* The error entry gained a source address in 1.20. An older program has no room for it. */
static void error_entry_of(uint32_t api)
{
	size_t old_size = offsetof(struct fi_cq_err_entry, err_data_size) + sizeof(size_t);
	size_t size = old_size + (api >= FI_VERSION(1, 20) ? sizeof(fi_addr_t) : 0);
	struct fi_cq_err_entry *error = memset(buffer(size, BLANK), 0, old_size);
	void *context = provoke_error(api);

	EQUAL(fi_cq_readerr(me.cq, error, 0), 1);
	CHECK(error->op_context == context);
	EQUAL(error->err, FI_EINVAL);
	verify((uint8_t *)error + size, GUARD, BLANK);
	if (size > old_size) {
		fi_addr_t source = *(fi_addr_t *)((uint8_t *)error + old_size);

		CHECK(source == FI_ADDR_NOTAVAIL || source == me.peer[0]);
	}
}

static void error_entry_of_old_api(void)
{
	error_entry_of(FI_VERSION(1, 5));
}

static void error_entry_of_newest_api(void)
{
	error_entry_of(fi_version());
}

/* Reading only the queue of the other direction must be enough to move a long message. */
static void separate_queues(void)
{
	uint8_t *buf = buffer(MIB, rank ? BLANK : 1);
	struct fi_cq_entry entry;

	OPEN_DOMAIN();

	struct fid_cq *busy = open_cq((struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT});

	close_later(&busy->fid);
	OK(fi_endpoint(me.domain, me.info, &me.ep, NULL));
	OK(fi_ep_bind(me.ep, &me.av->fid, 0));
	OK(fi_ep_bind(me.ep, &busy->fid, rank ? FI_RECV : FI_TRANSMIT));
	OK(fi_ep_bind(me.ep, &me.cq->fid, rank ? FI_TRANSMIT : FI_RECV));
	join();
	for (int patient = 0; patient < 2; patient++) {
		void *context = rank ? RECV(ANY_RANK, buf, MIB) : SEND(1, buf, MIB);

		if (rank == patient)
			barrier();
		EQUAL(read_some(busy, &entry, 1), 1);
		CHECK(entry.op_context == context);
		verify_buffer(buf, MIB, 1);
		if (rank != patient)
			barrier();
	}
}

static void empty_read_makes_progress(void)
{
	uint8_t *in = buffer(MIB, BLANK), *out = buffer(MIB, 1);

	START();

	void *recv = RECV(ANY_RANK, in, MIB), *send = SEND(!rank, out, MIB);

	while (!has_landed(in, out, MIB)) {
		ssize_t count = fi_cq_read(me.cq, NULL, 0);

		CHECK(count == 0 || count == -FI_EAGAIN);
		sched_yield();
	}
	received(recv, in, MIB, 1);
	done(send);
}

static void endpoints_share_a_queue(void)
{
	enum { ENDPOINTS = 8 };
	struct fid_ep *eps[ENDPOINTS];
	struct address names[2][ENDPOINTS];
	uint8_t *in[ENDPOINTS];
	void *recvs[ENDPOINTS];

	OPEN_DOMAIN();
	for (int i = 0; i < ENDPOINTS; i++) {
		me.ep = eps[i] = open_endpoint(me.cq);
		OK(fi_enable(me.ep));
		in[i] = buffer(LEN, BLANK);
		recvs[i] = RECV(ANY_RANK, in[i], LEN);
		for (int r = 0; r < 2; r++)
			names[r][i] = address_of(r, me.ep);
	}
	for (int i = 0; i < ENDPOINTS; i++) {
		me.ep = eps[ENDPOINTS - 1 - i];
		me.peer[!rank] = insert(names[!rank][i]);
		done(SEND(!rank, buffer(LEN, i + 1), LEN));
		close_later(&me.ep->fid);
	}
	me.ep = NULL;
	for (int i = 0; i < ENDPOINTS; i++)
		received(recvs[i], in[i], LEN, i + 1);
}

const struct test_case cases[] = {
	TAGGED_CASE(formats, 4),
	TAGGED_CASE(short_reads_lose_nothing, 3),
	BOTH_FABRICS(wide_data_survives_only_in_a_packet, 2),
	CASE(contexts_are_opaque, 2),
	BOTH_FABRICS(error_text, 1),
	CASE(error_data_fits_the_callers_buffer, 1),
	TAGGED_CASE(plain_errors_follow_no_pointer, 1),
	BOTH_FABRICS(error_entry_of_old_api, 1),
	BOTH_FABRICS(error_entry_of_newest_api, 1),
	CASE(separate_queues, 2),
	CASE(empty_read_makes_progress, 2),
	BOTH_FABRICS(endpoints_share_a_queue, 2),
	{0},
};
