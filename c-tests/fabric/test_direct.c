/* The rules that only efa-direct has. Other programs run their direct_ cases on it too. */
#include "harness.h"

enum { LEN = 100 };

static void *local_region(void *buf, size_t len, uint64_t access)
{
	struct fid_mr *mr = register_memory(buf, len, access);

	close_later(&mr->fid);
	return fi_mr_desc(mr);
}

static void a_descriptor_is_required(void)
{
	uint8_t *buf = buffer(LEN, 1);

	START(.caps = FI_RMA);

	struct window w = expose(1, buf, LEN, REMOTE_ACCESS);

	EQUAL(fi_send(me.ep, buf, LEN, NULL, me.peer[1], new_context()), -FI_EINVAL);
	EQUAL(fi_recv(me.ep, buf, LEN, NULL, FI_ADDR_UNSPEC, new_context()), -FI_EINVAL);
	EQUAL(fi_write(me.ep, buf, LEN, NULL, me.peer[1], w.addr, w.key, new_context()), -FI_EINVAL);
	EQUAL(fi_read(me.ep, buf, LEN, NULL, me.peer[1], w.addr, w.key, new_context()), -FI_EINVAL);
	swap_messages();
}

static void descriptors_are_enforced(void)
{
	uint8_t *buf = buffer(LEN, 1), *target = buffer(LEN, 2);
	void *context = new_context();

	START(.caps = FI_RMA);

	struct window w = expose(1, target, LEN, REMOTE_ACCESS);
	void *wrong[] = {descriptor(buf, LEN - 1), descriptor(buf + 1, LEN),
			 descriptor(target, LEN)};

	for (size_t i = 0; rank == 0 && i < COUNT(wrong); i++) {
		note("descriptor %zu", i);
		POST(fi_send(me.ep, buf, LEN, wrong[i], me.peer[1], context));
		failed(context, FI_EINVAL, STATUS_INVALID_LKEY);
		POST(fi_write(me.ep, buf, LEN, wrong[i], me.peer[1], w.addr, w.key, context));
		failed(context, FI_EINVAL, STATUS_INVALID_LKEY);
		POST(fi_read(me.ep, buf, LEN, wrong[i], me.peer[1], w.addr, w.key, context));
		failed(context, FI_EINVAL, STATUS_INVALID_LKEY);
	}
	if (rank == 0) {
		note("a read into memory that the device may not write");
		POST(fi_read(me.ep, buf, LEN, local_region(buf, LEN, FI_SEND), me.peer[1], w.addr,
			     w.key, context));
		failed(context, FI_EINVAL, STATUS_INVALID_LKEY);
	}
	swap_messages();
	verify_buffer(buf, LEN, 1);
	verify_buffer(target, LEN, 2);
}

/* What the sender sees then is not public, so only the receiver is checked. */
static void receive_descriptor_is_enforced(void)
{
	uint8_t *in = buffer(LEN, BLANK);
	void *context = new_context();

	START();
	if (rank == 1) {
		POST(fi_recv(me.ep, in, LEN, local_region(in, LEN, FI_SEND), FI_ADDR_UNSPEC,
			     context));
		RECV(ANY_RANK, buffer(LEN, BLANK), LEN, .context = in);
		failed(context, FI_EINVAL, STATUS_INVALID_LKEY);
	}

	int lost = rank == 0 && await(SEND(1, buffer(LEN, 1), LEN)).err;

	if (lost)
		done(SEND(1, buffer(LEN, 1), LEN));
	if (rank == 1)
		done(in);
	verify_buffer(in, LEN, BLANK);
}

/* With FI_RMA the endpoint reports 1 GiB, which holds for RDMA alone. */
static void sends_stop_at_one_packet(void)
{
	START(.caps = FI_RMA);
	EQUAL(me.info->ep_attr->max_msg_size, GIB);
	failed(SEND(!rank, buffer(PACKET_SIZE + 1, 1), PACKET_SIZE + 1), FI_EMSGSIZE,
	       STATUS_LOCAL_BAD_LENGTH);
	swap_messages();
}

static void short_receive_fails_the_sender(void)
{
	uint8_t *in = buffer(LEN, BLANK);

	START();

	void *recv = RECV(ANY_RANK, in, LEN);

	failed(SEND(!rank, buffer(LEN + 1, 1), LEN + 1), FI_EMSGSIZE, STATUS_REMOTE_BAD_LENGTH);
	barrier();
	verify_buffer(in, LEN, BLANK);
	barrier();
	done(SEND(!rank, buffer(LEN, 2), LEN));
	received(recv, in, LEN, 2);
}

static void send_completes_while_target_sleeps(void)
{
	uint8_t *in = buffer(PACKET_SIZE, BLANK);

	START();

	void *recv = rank ? RECV(ANY_RANK, in, PACKET_SIZE) : NULL;

	barrier_asleep();
	if (rank == 0)
		done(SEND(1, buffer(PACKET_SIZE, 1), PACKET_SIZE));
	barrier_asleep();
	if (rank == 1)
		received(recv, in, PACKET_SIZE, 1);
}

/* Messages may arrive in any order, but each exactly once. */
static void many_senders(void)
{
	enum { EACH = 1500 };
	static void *ops[MAX_RANKS * EACH];
	static bool seen[MAX_RANKS * EACH];
	int count = rank ? EACH : (ranks - 1) * EACH;
	uint8_t *bufs = buffer(count * LEN, BLANK);

	START(.caps = FI_SOURCE);
	for (int i = 0; i < count; i++) {
		uint8_t *buf = bufs + i * LEN;

		if (rank)
			fill(buf, LEN, rank * EACH + i);
		ops[i] = rank ? SEND(0, buf, LEN, .form = DATA, .data = rank * EACH + i)
			      : RECV(ANY_RANK, buf, LEN);
	}
	for (int i = 0; i < count; i++) {
		struct completion c = done(ops[i]);

		if (rank)
			continue;
		CHECK(c.data < COUNT(seen) && !seen[c.data]);
		seen[c.data] = true;
		EQUAL(c.source, me.peer[c.data / EACH]);
		verify(bufs + i * LEN, LEN, c.data);
	}
}

static void full_receive_queue(void)
{
	uint8_t *in = buffer(LEN, BLANK);

	START();

	void *desc = descriptor(in, LEN);

	/* The device rounds the number of descriptors, of which each receive may take 3, up to a power of two. */
	for (size_t i = 0; i < me.info->rx_attr->size * 4 / 3; i++)
		OK(fi_recv(me.ep, in, LEN, desc, FI_ADDR_UNSPEC, new_context()));
	EQUAL(fi_recv(me.ep, in, LEN, desc, FI_ADDR_UNSPEC, new_context()), -FI_EAGAIN);
}

static void rdma_needs_the_initiator_in_the_av(void)
{
	uint8_t *target = buffer(LEN, 1), *in = buffer(LEN, BLANK);

	PREPARE(.caps = FI_RMA);
	OK(fi_enable(me.ep));

	struct address names[] = {address_of(0, me.ep), address_of(1, me.ep)};
	struct window window = expose(1, target, LEN, REMOTE_ACCESS);

	if (rank == 0) {
		me.peer[1] = insert(names[1]);
		failed(WRITE(1, buffer(LEN, 2), LEN, window), FI_ENOTCONN, STATUS_UNKNOWN_PEER);
		failed(READ(1, in, LEN, window), FI_ENOTCONN, STATUS_UNKNOWN_PEER);
		verify_buffer(in, LEN, BLANK);
	}
	barrier();
	if (rank == 1)
		insert(names[0]);
	barrier();
	if (rank == 0)
		done(READ(1, in, LEN, window));
	verify_buffer(rank ? target : in, LEN, 1);
}

static void write_data_can_use_up_a_receive(void)
{
	uint8_t *target = buffer(MIB, BLANK), *in = buffer(8, BLANK);

	PREPARE(.caps = FI_RMA, .mode = FI_RX_CQ_DATA);
	OK(SET_OPTION(OPT_USE_UNSOLICITED_WRITE_RECV, bool, false));
	OK(SET_OPTION(OPT_RNR_RETRY, size_t, 0));
	join();

	struct window window = expose(1, target, MIB, REMOTE_ACCESS);
	void *recv = rank ? RECV(ANY_RANK, in, 8) : NULL;

	barrier();
	if (rank == 0) {
		done(WRITE(1, buffer(MIB, 1), MIB, window, .form = DATA, .data = 7));
		failed(WRITE(1, buffer(8, 1), 8, window, .form = DATA), FI_ENORX, STATUS_RNR);
		return;
	}

	struct completion c = received(recv, target, MIB, 1);

	EQUAL(c.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
	EQUAL(c.data, 7);
	verify_buffer(in, 8, BLANK);
}

const struct test_case cases[] = {
	DIRECT_CASE(a_descriptor_is_required, 2),
	DIRECT_CASE(descriptors_are_enforced, 2),
	DIRECT_CASE(receive_descriptor_is_enforced, 2),
	DIRECT_CASE(sends_stop_at_one_packet, 2),
	DIRECT_CASE(short_receive_fails_the_sender, 2),
	DIRECT_CASE(send_completes_while_target_sleeps, 2),
	DIRECT_CASE(many_senders, 4),
	DIRECT_CASE(full_receive_queue, 1),
	DIRECT_CASE(rdma_needs_the_initiator_in_the_av, 2),
	DIRECT_CASE(write_data_can_use_up_a_receive, 2),
	{0},
};
