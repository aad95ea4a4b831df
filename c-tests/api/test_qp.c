/* A queue pair's life: creation, the seven states, its trace record, and the device's limits. */
#include <time.h>

#include "private_host.h"
#include "verbs.h"

static const char *const state_names[] = { "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR" };

/* Only the device moves a QP to SQE, and only a UD one. */
static void reach(const struct node *node, uint32_t state)
{
	struct efa_sge unregistered = { node->at.memory, 8, 0 };

	OK(move_to(node, EFA_QPS_RESET));
	raise_to(node, state <= EFA_QPS_SQD ? state : EFA_QPS_RTS);
	if (state == EFA_QPS_ERR)
		OK(move_to(node, state));
	if (state == EFA_QPS_SQE) {
		OK(post(node, wr_to(node, node->at, EFA_WR_SEND, 1, &unregistered)));
		EXPECT(node, 1, LOCAL_INVALID_LKEY);
	}
	EQUAL(state_of(node), state);
}

static int try_every_pair(uint32_t type)
{
	static const char *const exists[] = {
		/* To RESET, INIT, RTR, RTS, SQD, SQE, ERR. */
		[EFA_QPS_RESET] = "xx....x",
		[EFA_QPS_INIT]  = "xxx...x",
		[EFA_QPS_RTR]   = "x..x..x",
		[EFA_QPS_RTS]   = "x..xx.x",
		[EFA_QPS_SQD]   = "x..xx.x",
		[EFA_QPS_SQE]   = "x..x..x",
		[EFA_QPS_ERR]   = "x.....x",
	};
	struct node node = OPEN_NODE(.type = type);
	int tried = 0;

	for (uint32_t from = 0; from < 7; from++) {
		if (from == EFA_QPS_SQE && type == EFA_QPT_SRD)
			continue;
		for (uint32_t to = 0; to < 7; to++, tried++) {
			reach(&node, from);
			struct efa_qp_attr before = qp_attr(&node);
			int result = move_to(&node, to), allowed = exists[from][to] == 'x';
			struct efa_qp_attr after = qp_attr(&node);

			if (allowed ? result || after.qp_state != to : result != -EINVAL || memcmp(&before, &after, sizeof after))
				FAIL("%s to %s gave %d", state_names[from], state_names[to], result);
			CHECK(allowed || (last_error_mentions(state_names[from]) && last_error_mentions(state_names[to])));
		}
	}
	close_node(&node);
	return tried;
}

static void all_49_pairs_of_states(void)
{
	EQUAL(try_every_pair(EFA_QPT_UD), 49);
	EQUAL(try_every_pair(EFA_QPT_SRD), 42);
}

static void what_each_state_takes(void)
{
	struct node node = OPEN_NODE(.type = EFA_QPT_UD);

	for (uint32_t state = 0; state < 7; state++) {
		reach(&node, state);
		EQUAL(post_recv(&node, 1, 0, 64), state == EFA_QPS_RESET || state == EFA_QPS_ERR ? -EINVAL : 0);
		EQUAL(post_op(&node, node.at, EFA_WR_SEND, 2, 8), state == EFA_QPS_RTS || state == EFA_QPS_SQD ? 0 : -EINVAL);
	}
	close_node(&node);
}

static void receiving_starts_in_rtr(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE(.in_reset = 1);

	OK(move_to(&b, EFA_QPS_INIT));
	OK(post_recv(&b, 1, 0, 8));
	OK(post_op(&a, b.at, EFA_WR_SEND, 2, 8));
	EXPECT(&a, 2, REMOTE_BAD_DEST_QPN);
	OK(move_to(&b, EFA_QPS_RTR));
	OK(post_op(&a, b.at, EFA_WR_SEND, 3, 8));
	EXPECT(&a, 3, OK);
	EXPECT(&b, 1, OK);
	close_both(&a, &b);
}

#define MODIFY(node, mask, ...) \
	api.efa_modify_qp((node)->qp, &(struct efa_qp_attr){ __VA_ARGS__ }, sizeof(struct efa_qp_attr), mask)

static void attributes_follow_the_mask(void)
{
	const uint32_t place = EFA_QP_STATE | EFA_QP_PKEY_INDEX | EFA_QP_PORT | EFA_QP_QKEY;
	const uint32_t start = EFA_QP_STATE | EFA_QP_SQ_PSN | EFA_QP_RNR_RETRY;
	struct node node = OPEN_NODE(.in_reset = 1, .depth = 5);

	EQUAL(MODIFY(&node, place & ~EFA_QP_QKEY, .qp_state = EFA_QPS_INIT, .port_num = 1), -EINVAL);
	CHECK(last_error_mentions("QKEY"));
	EQUAL(MODIFY(&node, place | EFA_QP_SQ_PSN, .qp_state = EFA_QPS_INIT, .port_num = 1), -EINVAL);
	EQUAL(MODIFY(&node, place, .qp_state = EFA_QPS_INIT, .port_num = 257), -EOPNOTSUPP);
	EQUAL(MODIFY(&node, place, .qp_state = EFA_QPS_INIT, .port_num = 1, .pkey_index = 1 << 16), -EOPNOTSUPP);
	EQUAL(MODIFY(&node, place | 1u << 20, .qp_state = EFA_QPS_INIT, .port_num = 1), -EOPNOTSUPP);
	EQUAL(MODIFY(&node, EFA_QP_STATE, .qp_state = 7), -EINVAL);
	OK(MODIFY(&node, place, .qp_state = EFA_QPS_INIT, .port_num = 1, .qkey = 11));
	OK(MODIFY(&node, EFA_QP_STATE, .qp_state = EFA_QPS_RTR, .qkey = 12));
	EQUAL(MODIFY(&node, start | EFA_QP_QKEY, .qp_state = EFA_QPS_RTS, .rnr_retry = 256, .qkey = 13), -EINVAL);
	EQUAL(MODIFY(&node, start | EFA_QP_CUR_STATE, .qp_state = EFA_QPS_RTS, .cur_qp_state = EFA_QPS_SQD), -EINVAL);
	EQUAL(qp_attr(&node).qkey, 11);
	OK(MODIFY(&node, start, .qp_state = EFA_QPS_RTS, .sq_psn = 500, .rnr_retry = 3));
	OK(MODIFY(&node, EFA_QP_QKEY, .qkey = 14));

	struct efa_qp_attr attr = qp_attr(&node);

	CHECK(attr.qp_state == EFA_QPS_RTS && attr.qkey == 14 && attr.sq_psn == 500 && attr.rnr_retry == 3);
	CHECK(attr.qp_type == EFA_QPT_SRD && attr.port_num == 1);
	CHECK(attr.max_send_wr == 8 && attr.max_recv_wr == 5 && attr.max_send_sge == 2 && attr.max_recv_sge == 3);
	OK(move_to(&node, EFA_QPS_RESET));
	attr = qp_attr(&node);
	CHECK(attr.qkey == 0 && attr.sq_psn == 0 && attr.rnr_retry == 7);
	close_node(&node);
}

static void sqd_finishes_what_started_and_holds_the_rest(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE();

	/* With no receive posted, this one stays in flight. */
	OK(post_op(&a, b.at, EFA_WR_SEND, 1, 8));
	OK(move_to(&a, EFA_QPS_SQD));
	OK(post_op(&a, b.at, EFA_WR_SEND, 2, 16));
	EXPECT_QUIET(&a);
	EXPECT_NO_EVENT(&a);
	EQUAL(qp_attr(&a).sq_draining, 1);

	OK(post_recv(&b, 3, 0, 64));
	OK(post_recv(&b, 4, 0, 64));
	struct efa_event event = EXPECT_EVENT(&a, SQ_DRAINED);

	CHECK(event.qp == a.qp && event.qp_num == a.at.qp_num && event.user_data == a.at.memory && !event.cq);
	EQUAL(qp_attr(&a).sq_draining, 0);
	EXPECT(&a, 1, OK);
	EQUAL(EXPECT(&b, 3, OK).byte_len, 8);
	OK(move_to(&a, EFA_QPS_SQD));
	EXPECT_QUIET(&b);
	exchange(&b, &a);
	OK(move_to(&a, EFA_QPS_RTS));
	EQUAL(EXPECT(&b, 4, OK).byte_len, 16);
	EXPECT(&a, 2, OK);
	OK(MODIFY(&a, EFA_QP_STATE | EFA_QP_EN_SQD_ASYNC_NOTIFY, .qp_state = EFA_QPS_SQD));
	EXPECT_NO_EVENT(&a);
	close_both(&a, &b);
}

static void sqe_flushes_sends_and_keeps_receiving(void)
{
	struct node a = OPEN_NODE(.type = EFA_QPT_UD), b = OPEN_NODE(.type = EFA_QPT_UD);
	struct efa_sge good = sge_at(&a, 0, 8), too_long = sge_at(&a, 0, 9000);
	struct efa_send_wr wrs[] = {
		wr_to(&a, b.at, EFA_WR_SEND, 1, &good),
		wr_to(&a, b.at, EFA_WR_SEND, 2, &too_long),
		wr_to(&a, b.at, EFA_WR_SEND, 3, &good),
	};

	OK(post_recv(&b, 4, 0, 64));
	OK(post_recv(&b, 5, 0, 64));
	OK(api.efa_post_send(a.qp, wrs, 3, sizeof *wrs));
	EXPECT(&a, 1, OK);
	EXPECT(&a, 2, LOCAL_BAD_LENGTH);
	EXPECT(&a, 3, FLUSHED);
	EQUAL(state_of(&a), EFA_QPS_SQE);
	EXPECT(&b, 4, OK);
	EXPECT_QUIET(&b);
	exchange(&b, &a);
	OK(move_to(&a, EFA_QPS_RTS));
	OK(post(&a, wrs[0]));
	EXPECT(&b, 5, OK);
	close_both(&a, &b);
}

/* Leaves one send in flight, one held, and two receives, numbered 1 to 4. */
static void load(const struct node *node, const struct node *silent)
{
	OK(post_op(node, silent->at, EFA_WR_SEND, 1, 8));
	OK(move_to(node, EFA_QPS_SQD));
	OK(post_op(node, silent->at, EFA_WR_SEND, 2, 8));
	OK(post_recv(node, 3, 0, 8));
	OK(post_recv(node, 4, 0, 8));
}

static void err_flushes(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE();

	load(&a, &b);
	OK(move_to(&a, EFA_QPS_ERR));
	expect_all(&a, 1, 4, EFA_STATUS_FLUSHED);
	EXPECT_EMPTY(&a);
	EXPECT_NO_EVENT(&a);
	OK(post_op(&b, a.at, EFA_WR_RDMA_WRITE, 5, 8));
	EXPECT(&b, 5, REMOTE_BAD_DEST_QPN);
	close_both(&a, &b);
}

static void reset_discards_and_starts_afresh(void)
{
	struct node a = OPEN_NODE(.depth = 2, .cqe = 2), b = OPEN_NODE(), c = OPEN_NODE();

	load(&a, &b);
	OK(move_to(&a, EFA_QPS_RESET));
	EXPECT_EMPTY(&a);
	EXPECT_NO_EVENT(&a);
	raise_to(&a, EFA_QPS_RTS);
	exchange(&a, &c);
	exchange(&c, &a);
	load(&a, &b);
	close_both(&a, &b);
	close_node(&c);
}

static void traced_peer(int socket)
{
	struct node node = OPEN_NODE();

	OK(post_recv(&node, 1, 0, 8));
	swap_addresses(socket, &node);
	EXPECT(&node, 1, OK);
	OK(move_to(&node, EFA_QPS_SQD));
	meet(socket);
	pause();
}

static void trace_records_are_host_wide(void)
{
	CHECK(enter_private_host(""));
	uint64_t started = time(NULL);
	struct peer peer = start_peer(traced_peer);
	struct node node = OPEN_NODE();
	struct address theirs = swap_addresses(peer.socket, &node);
	struct efa_qp_trace trace;
	struct efa_qp_peer peers[2];

	EQUAL(api.efa_query_qp_peers(node.context, node.at.qp_num, NULL, 0, 0), 0);
	OK(post_op(&node, theirs, EFA_WR_SEND, 1, 8));
	EXPECT(&node, 1, OK);
	meet(peer.socket);
	OK(api.efa_query_qp_trace(node.context, theirs.qp_num, &trace, sizeof trace));
	CHECK(trace.pid == (uint32_t)peer.pid && trace.qp_num == theirs.qp_num && !trace.flags);
	CHECK(trace.qp_type == EFA_QPT_SRD && trace.qp_state == EFA_QPS_SQD);
	CHECK(trace.created_ns / 1000000000 - started <= CASE_SECONDS);
	CHECK(!memcmp(trace.gid, attr_of(node.context).gid, 16));
	EQUAL(api.efa_query_qp_peers(node.context, theirs.qp_num, peers, 2, sizeof *peers), 1);
	CHECK(peers->qp_num == node.at.qp_num && peers->udp_port == 0 && !memcmp(peers->gid, trace.gid, 16));
	EQUAL(api.efa_query_qp_peers(node.context, node.at.qp_num, peers, 2, sizeof *peers), 1);
	EQUAL(peers->qp_num, theirs.qp_num);

	kill_peer(peer);
	EQUAL(api.efa_query_qp_trace(node.context, theirs.qp_num, &trace, sizeof trace), -ENOENT);
	EQUAL(api.efa_query_qp_trace(node.context, node.at.qp_num + 256, &trace, sizeof trace), -ENOENT);
	drop_qp(&node);
	EQUAL(api.efa_query_qp_trace(node.context, node.at.qp_num, &trace, sizeof trace), -ENOENT);
	close_node(&node);
}

/* Sets up one end of the link between two hosts, and gives a node whose AH is for the other. */
static struct node join_network(int socket, const char *link, int host)
{
	char command[128];

	snprintf(command, sizeof command, "ip address add 10.0.0.%d/24 dev %s && ip link set %s up", host, link, link);
	OK(system(command));
	OK(setenv("FI_SOFTEFA_IFACE", link, 1));
	OK(setenv("FI_SOFTEFA_PORT", "30000", 1));
	OK(setenv("FI_SOFTEFA_KEY", "none", 1));
	struct node node = OPEN_NODE();
	struct efa_device_attr device = attr_of(node.context);

	TELL(socket, device.gid);
	HEAR(socket, device.gid);
	OK(api.efa_destroy_ah(node.ah));
	OK(api.efa_create_ah(node.pd, device.gid, &node.ah));
	return node;
}

static void other_host(int socket)
{
	OK(unshare(CLONE_NEWNET));
	meet(socket);
	meet(socket);
	struct node node = join_network(socket, "far", 2), second = node;

	add_qp(&second, (struct shape){ 0 });
	fill(node.memory, MEMORY, 4);
	swap_addresses(socket, &second);
	meet(socket);
	drop_qp(&second);
	close_node(&node);
}

static void a_peer_on_another_host_is_traced_with_its_port(void)
{
	CHECK(enter_private_host(""));
	struct peer peer = start_peer(other_host);
	struct efa_qp_trace trace;
	struct efa_qp_peer traced;
	char command[128];

	meet(peer.socket);
	snprintf(command, sizeof command, "ip link add near type veth peer name far netns %d", peer.pid);
	OK(system(command));
	meet(peer.socket);
	struct node node = join_network(peer.socket, "near", 1);
	struct address theirs = swap_addresses(peer.socket, &node);

	OK(post_op(&node, theirs, EFA_WR_RDMA_READ, 1, MEMORY));
	EXPECT(&node, 1, OK);
	CHECK(is_filled(node.memory, MEMORY, 4));
	OK(api.efa_query_qp_trace(node.context, node.at.qp_num, &trace, sizeof trace));
	EQUAL(trace.udp_port, 30000);
	EQUAL(api.efa_query_qp_peers(node.context, node.at.qp_num, &traced, 1, sizeof traced), 1);
	CHECK(traced.qp_num == 1 && traced.udp_port == 30001 && memcmp(traced.gid, trace.gid, 16));

	/* No receive is posted there. */
	OK(post_op(&node, theirs, EFA_WR_SEND, 2, 8));
	OK(move_to(&node, EFA_QPS_ERR));
	EXPECT(&node, 2, FLUSHED);
	meet(peer.socket);
	finish_peer(peer);
	close_node(&node);
}

enum kind { QP, CQ, PD, AH, VAR, KINDS };

static int make(const struct node *node, enum kind kind, int serial, void **made)
{
	struct efa_qp_init_attr qp = init_attr(node, (struct shape){ 0 });
	struct efa_cq_init_attr cq = { .cqe = 1 };
	struct efa_device_attr other = attr_of(node->context);

	/* Handles for one GID count once, so each is for another host. None is ever sent to. */
	other.gid[13] ^= (serial + 1) >> 8;
	other.gid[14] ^= serial + 1;
	switch (kind) {
	case QP: return api.efa_create_qp(node->pd, &qp, sizeof qp, (struct efa_qp **)made);
	case CQ: return api.efa_create_cq(node->context, &cq, sizeof cq, (struct efa_cq **)made);
	case PD: return api.efa_alloc_pd(node->context, (struct efa_pd **)made);
	case AH: return api.efa_create_ah(node->pd, other.gid, (struct efa_ah **)made);
	default: return api.efa_alloc_var(node->context, 0, (struct efa_var **)made);
	}
}

static int unmake(enum kind kind, void *made)
{
	switch (kind) {
	case QP: return api.efa_destroy_qp(made);
	case CQ: return api.efa_destroy_cq(made);
	case PD: return api.efa_dealloc_pd(made);
	case AH: return api.efa_destroy_ah(made);
	default: return api.efa_free_var(made);
	}
}

/* How many more can be made. */
static int room_for(const struct node *node, enum kind kind)
{
	static void *made[1025];
	int count = 0, result;

	while (!(result = make(node, kind, count, &made[count])))
		CHECK(++count < (int)COUNT(made));
	EQUAL(result, -ENOMEM);
	for (int i = 0; i < count; i++)
		OK(unmake(kind, made[i]));
	return count;
}

enum { HOARD = 100 };

static void hoarder(int socket)
{
	struct node node = OPEN_NODE();
	void *made;

	/* The node has one of each already, but for a VAR. */
	for (enum kind kind = 0; kind < KINDS; kind++)
		for (int i = kind != VAR; i < HOARD; i++)
			OK(make(&node, kind, i, &made));
	meet(socket);
	pause();
}

static void limits_hold_across_processes_until_one_dies(void)
{
	CHECK(enter_private_host(""));
	struct peer peer = start_peer(hoarder);
	struct node node = OPEN_NODE();
	struct efa_device_attr most = attr_of(node.context);
	int room[] = { most.max_qp - 1, most.max_cq - 1, most.max_pd - 1, most.max_ah - 1, most.max_var };

	meet(peer.socket);
	for (enum kind kind = 0; kind < KINDS; kind++)
		EQUAL(room_for(&node, kind), room[kind] - HOARD);
	kill_peer(peer);
	for (enum kind kind = 0; kind < KINDS; kind++)
		EQUAL(room_for(&node, kind), room[kind]);
	close_node(&node);
}

static int create_with_descriptors(struct node *node, int spare)
{
	struct rlimit usual = limit_descriptors(spare);
	int result = make(node, QP, 0, (void **)&node->qp);

	OK(setrlimit(RLIMIT_NOFILE, &usual));
	return result;
}

/* Each descriptor that a first QP needs is in turn the one that cannot be had. */
static void failed_create_gives_everything_back(void)
{
	CHECK(enter_private_host(""));
	struct node node = OPEN_NODE();
	struct efa_cq_init_attr too_big = { .cqe = attr_of(node.context).max_cqe + 1 };
	struct efa_qp_trace trace;
	struct efa_cq *cq;
	uint64_t failures;
	int spare = 0, result;

	drop_qp(&node);
	struct footprint before = footprint();

	for (; (result = create_with_descriptors(&node, spare)); spare++) {
		EQUAL(result, -EMFILE);
		CHECK(!node.qp);
		SAME_FOOTPRINT(before);
		EQUAL(api.efa_query_qp_trace(node.context, 0, &trace, sizeof trace), -ENOENT);
	}
	CHECK(spare >= 3);
	OK(api.efa_read_counter(node.context, "create_qp_err", &failures));
	EQUAL(failures, spare);
	EQUAL(api.efa_qp_num(node.qp), 0);
	EQUAL(api.efa_create_cq(node.context, &too_big, sizeof too_big, &cq), -EINVAL);
	EQUAL(room_for(&node, CQ), attr_of(node.context).max_cq - 1);
	/* Closing shows that no use of the PD or the CQ was left behind. */
	close_node(&node);
}

#define REFUSED(node, field, value, error) \
	do { \
		struct efa_qp_init_attr attr = init_attr(node, (struct shape){ 0 }); \
		attr.field = value; \
		EQUAL(api.efa_create_qp((node)->pd, &attr, sizeof attr, &(struct efa_qp *){ 0 }), -error); \
	} while (0)

static void bad_requests_are_refused(void)
{
	set_devices("2");
	struct node node = OPEN_NODE(), far = OPEN_NODE(.device = 1);
	struct efa_cq_init_attr cq_attr = { .cqe = 1, .channel = far.channel };
	struct efa_sge sges[3] = { 0 };
	struct efa_send_wr good = wr_to(&node, node.at, EFA_WR_RDMA_WRITE, 1, sges), wr;
	struct efa_cq *cq;

	REFUSED(&node, qp_type, 0, EOPNOTSUPP);
	REFUSED(&node, flags, 2, EOPNOTSUPP);
	REFUSED(&node, send_cq, NULL, EINVAL);
	REFUSED(&node, recv_cq, far.cq, EINVAL);
	REFUSED(&node, max_send_wr, 4097, EINVAL);
	REFUSED(&node, max_recv_wr, 32768 / 3 + 1, EINVAL);
	REFUSED(&node, max_send_sge, 3, EINVAL);
	REFUSED(&node, max_recv_sge, 4, EINVAL);

	EQUAL(api.efa_create_cq(node.context, &cq_attr, sizeof cq_attr, &cq), -EINVAL);
	cq_attr.channel = NULL;
	OK(api.efa_create_cq(node.context, &cq_attr, sizeof cq_attr, &cq));
	EQUAL(api.efa_arm_cq(cq), -EINVAL);
	OK(api.efa_destroy_cq(cq));
	cq_attr.cqe = 0;
	EQUAL(api.efa_create_cq(node.context, &cq_attr, sizeof cq_attr, &cq), -EINVAL);

	EQUAL((wr = good, wr.ah = NULL, post(&node, wr)), -EINVAL);
	EQUAL((wr = good, wr.ah = far.ah, post(&node, wr)), -EINVAL);
	EQUAL((wr = good, wr.sg_list = NULL, post(&node, wr)), -EINVAL);
	EQUAL((wr = good, wr.num_sge = 2, post(&node, wr)), -EINVAL);
	EQUAL((wr = good, wr.remote_qp_num = 1 << 16, post(&node, wr)), -EINVAL);
	EQUAL((wr = good, wr.flags = EFA_SEND_INLINE, post(&node, wr)), -EOPNOTSUPP);
	good.opcode = EFA_WR_SEND;
	EQUAL((wr = good, wr.num_sge = 3, post(&node, wr)), -EINVAL);
	sges->length = 8;
	EQUAL((wr = good, wr.flags = EFA_SEND_INLINE, post(&node, wr)), -EINVAL);
	EXPECT_EMPTY(&node);
	close_both(&node, &far);
}

static void null_arguments(void)
{
	struct node node = OPEN_NODE();
	struct efa_qp_init_attr init = init_attr(&node, (struct shape){ 0 });
	struct efa_cq_init_attr cq = { .cqe = 1 };
	struct efa_qp_attr attr = { 0 };
	struct efa_qp_trace trace;
	struct efa_event event;
	struct efa_wc wc;
	struct node out;
	const int results[] = {
		api.efa_create_channel(NULL, &out.channel), api.efa_create_channel(node.context, NULL),
		api.efa_channel_fd(NULL), api.efa_destroy_channel(NULL),
		api.efa_get_cq_event(NULL, 0, &out.cq, NULL), api.efa_get_cq_event(node.channel, 0, NULL, NULL),
		api.efa_create_cq(NULL, &cq, sizeof cq, &out.cq), api.efa_create_cq(node.context, NULL, sizeof cq, &out.cq),
		api.efa_create_cq(node.context, &cq, sizeof cq, NULL), api.efa_destroy_cq(NULL), api.efa_arm_cq(NULL),
		api.efa_poll_cq(NULL, &wc, 1, sizeof wc), api.efa_poll_cq(node.cq, NULL, 1, sizeof wc),
		api.efa_poll_cq(node.cq, &wc, 1, 0),
		api.efa_create_qp(NULL, &init, sizeof init, &out.qp), api.efa_create_qp(node.pd, NULL, sizeof init, &out.qp),
		api.efa_create_qp(node.pd, &init, sizeof init, NULL), api.efa_destroy_qp(NULL), api.efa_qp_num(NULL),
		api.efa_modify_qp(NULL, &attr, sizeof attr, 0), api.efa_modify_qp(node.qp, NULL, sizeof attr, 0),
		api.efa_query_qp(NULL, &attr, sizeof attr), api.efa_query_qp(node.qp, NULL, sizeof attr),
		api.efa_post_send(NULL, NULL, 0, 0), api.efa_post_send(node.qp, NULL, 1, sizeof(struct efa_send_wr)),
		api.efa_post_recv(NULL, NULL, 0, 0), api.efa_post_recv(node.qp, NULL, 1, sizeof(struct efa_recv_wr)),
		api.efa_reg_mr(NULL, &wc, 8, 0, 0, &out.mr), api.efa_reg_mr(node.pd, NULL, 8, 0, 0, &out.mr),
		api.efa_reg_mr(node.pd, &wc, 8, 0, 0, NULL), api.efa_mr_key(node.mr, NULL), api.efa_dereg_mr(NULL),
		api.efa_create_ah(node.pd, NULL, &out.ah), api.efa_ah_num(NULL), api.efa_destroy_ah(NULL),
		api.efa_event_fd(NULL), api.efa_set_event_handler(NULL, NULL, NULL),
		api.efa_get_event(NULL, 0, &event, sizeof event), api.efa_get_event(node.context, 0, NULL, sizeof event),
		api.efa_set_faults(NULL, "none"), api.efa_set_faults(node.context, NULL),
		api.efa_query_qp_trace(NULL, 0, &trace, sizeof trace), api.efa_query_qp_trace(node.context, 0, NULL, 8),
		api.efa_query_qp_peers(NULL, 0, NULL, 0, 0), api.efa_query_qp_peers(node.context, 0, NULL, 1, 8),
	};

	for (size_t i = 0; i < COUNT(results); i++)
		if (results[i] != -EINVAL)
			FAIL("call %zu gave %d", i, results[i]);
	close_node(&node);
}

static void objects_in_use_stay_and_stale_handles_fail(void)
{
	struct footprint before = footprint();
	struct node node = OPEN_NODE(), old = node;

	EQUAL(api.efa_destroy_cq(node.cq), -EBUSY);
	EQUAL(api.efa_destroy_channel(node.channel), -EBUSY);
	EQUAL(api.efa_dealloc_pd(node.pd), -EBUSY);
	EQUAL(api.efa_device_free(), -EBUSY);
	EQUAL(api.efa_destroy_qp((struct efa_qp *)node.cq), -EBADF);
	OK(post_op(&node, node.at, EFA_WR_RDMA_READ, 1, 8));
	EXPECT(&node, 1, OK);
	close_node(&node);
	SAME_FOOTPRINT(before);
	AWAIT(count_entries("/proc/self/task") == 1);
	EQUAL(api.efa_destroy_qp(old.qp), -EBADF);
	EQUAL(post_recv(&old, 1, 0, 8), -EBADF);
	EQUAL(api.efa_arm_cq(old.cq), -EBADF);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(all_49_pairs_of_states),
		CASE(what_each_state_takes),
		CASE(receiving_starts_in_rtr),
		CASE(attributes_follow_the_mask),
		CASE(sqd_finishes_what_started_and_holds_the_rest),
		CASE(sqe_flushes_sends_and_keeps_receiving),
		CASE(err_flushes),
		CASE(reset_discards_and_starts_afresh),
		CASE(bad_requests_are_refused),
		CASE(null_arguments),
		CASE(objects_in_use_stay_and_stale_handles_fail),
	};
	static const struct test_case private_cases[] = {
		CASE(trace_records_are_host_wide),
		CASE(a_peer_on_another_host_is_traced_with_its_port),
		CASE(limits_hold_across_processes_until_one_dies),
		CASE(failed_create_gives_everything_back),
	};

	return RUN_CASES(cases, argc, argv) | RUN_PRIVATE_CASES(private_cases, argc, argv);
}
