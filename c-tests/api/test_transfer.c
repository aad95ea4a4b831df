/* Sends, receives and RDMA, their completions, and the queues and channels that carry them. */
#include "verbs.h"

static const uint8_t no_gid[16];

static void send_gathers_and_receive_scatters(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE();
	struct efa_sge from[] = { sge_at(&a, 0, 100), sge_at(&a, 1000, 200) };
	struct efa_sge into[] = { sge_at(&b, 0, 50), sge_at(&b, 500, 150), sge_at(&b, 900, 400) };
	struct efa_recv_wr recv = { .wr_id = UINT64_MAX, .sg_list = into, .num_sge = 3 };
	struct efa_send_wr wr = wr_to(&a, b.at, EFA_WR_SEND_WITH_IMM, 7, from);

	fill(a.memory, 100, 0);
	fill(a.memory + 1000, 200, 100);
	wr.num_sge = 2;
	wr.imm_data = 0xfeedbeef;
	OK(api.efa_post_recv(b.qp, &recv, 1, sizeof recv));
	OK(post(&a, wr));

	struct efa_wc got = EXPECT(&b, UINT64_MAX, OK), sent = EXPECT(&a, 7, OK);

	CHECK(sent.opcode == EFA_WC_SEND && sent.byte_len == 300);
	CHECK(got.opcode == EFA_WC_RECV && got.byte_len == 300);
	CHECK(got.flags == EFA_WC_WITH_IMM && got.imm_data == 0xfeedbeef);
	EQUAL(got.src_qp_num, a.at.qp_num);
	EQUAL(got.src_ah, api.efa_ah_num(b.ah));
	CHECK(!memcmp(got.src_gid, no_gid, 16));
	CHECK(is_filled(b.memory, 50, 0) && is_filled(b.memory + 500, 150, 50) && is_filled(b.memory + 900, 100, 200));
	CHECK(!b.memory[50] && !b.memory[650] && !b.memory[1000]);

	OK(post_recv(&b, 1, 0, 0));
	OK(post(&a, wr_to(&a, b.at, EFA_WR_SEND, 2, NULL)));
	got = EXPECT(&b, 1, OK);
	CHECK(got.byte_len == 0 && got.flags == 0);
	close_both(&a, &b);
}

static void unknown_sender_is_named_by_gid(void)
{
	set_devices("2");
	struct node a = OPEN_NODE(), b = OPEN_NODE(.device = 1);
	struct efa_ah *back;

	OK(api.efa_destroy_ah(a.ah));
	OK(api.efa_create_ah(a.pd, attr_of(b.context).gid, &a.ah));
	OK(post_recv(&b, 1, 0, 8));
	OK(post_op(&a, b.at, EFA_WR_SEND, 2, 8));
	struct efa_wc got = EXPECT(&b, 1, OK);

	EXPECT(&a, 2, OK);
	EQUAL(got.src_ah, EFA_AH_NONE);
	CHECK(!memcmp(got.src_gid, attr_of(a.context).gid, 16));
	OK(post_op(&a, b.at, EFA_WR_RDMA_WRITE, 3, 8));
	EXPECT(&a, 3, REMOTE_UNKNOWN_PEER);

	OK(api.efa_create_ah(b.pd, got.src_gid, &back));
	OK(post_recv(&b, 4, 0, 8));
	OK(post_op(&a, b.at, EFA_WR_RDMA_WRITE_WITH_IMM, 5, 8));
	EXPECT(&a, 5, OK);
	EQUAL(EXPECT(&b, 4, OK).src_ah, api.efa_ah_num(back));
	OK(api.efa_destroy_ah(back));
	close_both(&a, &b);
}

static void inline_data_is_copied_by_the_post(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE();
	uint8_t bytes[33];
	struct efa_sge sge = { (uintptr_t)bytes, 33, 0 };
	struct efa_send_wr wr = wr_to(&a, b.at, EFA_WR_SEND, 1, &sge);

	fill(bytes, 33, 5);
	wr.flags = EFA_SEND_INLINE;
	EQUAL(post(&a, wr), -EINVAL);
	sge.length = 32;
	OK(move_to(&a, EFA_QPS_SQD));
	OK(post(&a, wr));
	memset(bytes, 0, sizeof bytes);
	OK(post_recv(&b, 2, 0, 64));
	OK(move_to(&a, EFA_QPS_RTS));
	EQUAL(EXPECT(&b, 2, OK).byte_len, 32);
	CHECK(is_filled(b.memory, 32, 5));
	close_both(&a, &b);
}

/* It makes no call while its peer reads and writes its memory. */
static void passive_target(int socket)
{
	struct node node = OPEN_NODE();

	fill(node.memory, MEMORY, 1);
	OK(post_recv(&node, 1, 0, 0));
	struct address peer = swap_addresses(socket, &node);

	meet(socket);
	struct efa_wc wc = EXPECT(&node, 1, OK);

	CHECK(wc.opcode == EFA_WC_RECV_RDMA_WITH_IMM && wc.flags == EFA_WC_WITH_IMM);
	CHECK(wc.imm_data == 99 && wc.byte_len == 1000 && wc.src_qp_num == peer.qp_num);
	EXPECT_EMPTY(&node);
	CHECK(is_filled(node.memory, 1000, 3) && is_filled(node.memory + 1000, MEMORY - 1000, 1002));
	OK(post_op(&node, peer, EFA_WR_SEND, 2, 8928));
	EXPECT(&node, 2, OK);
	close_node(&node);
}

static void rdma_and_send_between_processes(void)
{
	struct peer peer = start_peer(passive_target);
	struct node node = OPEN_NODE();
	struct address target = swap_addresses(peer.socket, &node);
	struct efa_sge sge = sge_at(&node, 0, 1000);
	struct efa_send_wr wr = wr_to(&node, target, EFA_WR_RDMA_WRITE_WITH_IMM, 3, &sge);

	OK(post_op(&node, target, EFA_WR_RDMA_READ, 1, MEMORY));
	EQUAL(EXPECT(&node, 1, OK).opcode, EFA_WC_RDMA_READ);
	CHECK(is_filled(node.memory, MEMORY, 1));
	fill(node.memory, MEMORY, 2);
	OK(post_op(&node, target, EFA_WR_RDMA_WRITE, 2, MEMORY));
	EQUAL(EXPECT(&node, 2, OK).opcode, EFA_WC_RDMA_WRITE);
	fill(node.memory, 1000, 3);
	wr.imm_data = 99;
	OK(post(&node, wr));
	EXPECT(&node, 3, OK);

	OK(post_recv(&node, 4, 10000, 8928));
	meet(peer.socket);
	EQUAL(EXPECT(&node, 4, OK).byte_len, 8928);
	CHECK(is_filled(node.memory + 10000, 1000, 3));
	finish_peer(peer);
	OK(post_op(&node, target, EFA_WR_SEND, 5, 8));
	EXPECT(&node, 5, REMOTE_BAD_DEST_QPN);
	close_node(&node);
}

static void unsolicited_write_uses_no_receive(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE(.flags = EFA_QP_UNSOLICITED_WRITE_RECV);

	OK(post_recv(&b, 1, 0, 8));
	OK(post_op(&a, b.at, EFA_WR_RDMA_WRITE_WITH_IMM, 2, 500));
	struct efa_wc wc = EXPECT(&b, 0, OK);

	CHECK(wc.opcode == EFA_WC_RECV_RDMA_WITH_IMM && wc.byte_len == 500);
	EQUAL(wc.flags, EFA_WC_WITH_IMM | EFA_WC_UNSOLICITED);
	OK(post_op(&a, b.at, EFA_WR_SEND, 3, 8));
	EXPECT(&b, 1, OK);
	close_both(&a, &b);
}

static void datagrams(void)
{
	struct node a = OPEN_NODE(.type = EFA_QPT_UD), b = OPEN_NODE(.type = EFA_QPT_UD);

	fill(a.memory, 100, 0);
	OK(post_recv(&b, 1, 0, 140));
	OK(post_op(&a, b.at, EFA_WR_SEND, 2, 100));
	EXPECT(&a, 2, OK);
	EQUAL(EXPECT(&b, 1, OK).byte_len, 140);
	CHECK(is_filled(b.memory + 40, 100, 0));
	/* Nothing is posted, and the sender never learns. */
	OK(post_op(&a, b.at, EFA_WR_SEND, 3, 100));
	EXPECT(&a, 3, OK);
	EQUAL(post_op(&a, b.at, EFA_WR_RDMA_WRITE, 4, 100), -EOPNOTSUPP);
	close_both(&a, &b);
}

static void errors_leave_an_srd_qp_usable(void)
{
	struct node a = OPEN_NODE(.in_reset = 1), b = OPEN_NODE();
	struct efa_qp_attr attr = { .qp_state = EFA_QPS_RTS, .rnr_retry = 1 };
	struct efa_sge bad[] = { { a.at.memory, 8, 0 }, { a.at.memory, 8, a.at.key ^ 1 }, sge_at(&a, MEMORY - 4, 8) };
	struct address wrong = b.at;

	raise_to(&a, EFA_QPS_RTR);
	OK(api.efa_modify_qp(a.qp, &attr, sizeof attr, EFA_QP_STATE | EFA_QP_SQ_PSN | EFA_QP_RNR_RETRY));
	for (size_t i = 0; i < COUNT(bad); i++) {
		OK(post(&a, wr_to(&a, b.at, EFA_WR_SEND, i, &bad[i])));
		EXPECT(&a, i, LOCAL_INVALID_LKEY);
	}
	OK(post_op(&a, b.at, EFA_WR_SEND, 1, 8929));
	EXPECT(&a, 1, LOCAL_BAD_LENGTH);
	OK(post_op(&a, b.at, EFA_WR_SEND, 2, 8));
	EXPECT(&a, 2, REMOTE_RNR);
	wrong.key ^= 1;
	OK(post_op(&a, wrong, EFA_WR_RDMA_READ, 3, 8));
	EXPECT(&a, 3, REMOTE_BAD_ADDRESS);
	wrong.qkey ^= 1;
	OK(post_op(&a, wrong, EFA_WR_SEND, 4, 8));
	EXPECT(&a, 4, REMOTE_BAD_DEST_QPN);
	OK(post_recv(&b, 5, 0, 4));
	OK(post_op(&a, b.at, EFA_WR_SEND, 6, 8));
	EXPECT(&a, 6, REMOTE_BAD_LENGTH);
	OK(post_op(&a, b.at, EFA_WR_SEND, 7, 4));
	EXPECT(&a, 7, OK);
	EXPECT(&b, 5, OK);
	EQUAL(state_of(&a), EFA_QPS_RTS);
	CHECK(strstr(api.efa_status_text(EFA_STATUS_REMOTE_RNR), "not ready") && api.efa_status_text(1234));
	close_both(&a, &b);
}

static void a_key_keeps_to_its_rights_and_its_life(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE();
	struct address window = b.at;
	struct efa_mr *mr;

	fill(b.memory, 200, 0);
	window.memory = 0x1000;
	OK(api.efa_reg_mr(b.pd, b.memory + 100, 100, window.memory, EFA_ACCESS_REMOTE_READ, &mr));
	OK(api.efa_mr_key(mr, &window.key));
	OK(post_op(&a, window, EFA_WR_RDMA_READ, 1, 100));
	EXPECT(&a, 1, OK);
	CHECK(is_filled(a.memory, 100, 100));
	OK(post_op(&a, window, EFA_WR_RDMA_READ, 2, 101));
	EXPECT(&a, 2, REMOTE_BAD_ADDRESS);
	OK(post_op(&a, window, EFA_WR_RDMA_WRITE, 3, 1));
	EXPECT(&a, 3, REMOTE_BAD_ADDRESS);

	struct efa_sge read_only = { b.at.memory + 100, 100, window.key };
	struct efa_recv_wr recv = { .wr_id = 4, .sg_list = &read_only, .num_sge = 1 };

	OK(api.efa_post_recv(b.qp, &recv, 1, sizeof recv));
	OK(post_op(&a, b.at, EFA_WR_SEND, 5, 8));
	EXPECT(&b, 4, LOCAL_INVALID_LKEY);
	EXPECT(&a, 5, REMOTE_ABORT);
	OK(api.efa_dereg_mr(mr));
	OK(post_op(&a, window, EFA_WR_RDMA_READ, 6, 1));
	EXPECT(&a, 6, REMOTE_BAD_ADDRESS);
	close_both(&a, &b);
}

static void a_device_without_rdma(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE();
	struct efa_mr *mr;

	EQUAL(attr_of(a.context).caps, EFA_DEVICE_RDMA_READ | EFA_DEVICE_RDMA_WRITE);
	OK(api.efa_set_faults(a.context, "no-rdma-write"));
	EQUAL(attr_of(a.context).caps, EFA_DEVICE_RDMA_READ);
	EQUAL(api.efa_reg_mr(a.pd, a.memory, 8, 0, ALL_ACCESS, &mr), -EOPNOTSUPP);
	OK(post_op(&a, b.at, EFA_WR_RDMA_WRITE, 1, 8));
	EXPECT(&a, 1, LOCAL_UNSUPPORTED_OP);
	OK(post_op(&a, b.at, EFA_WR_RDMA_READ, 2, 8));
	EXPECT(&a, 2, OK);

	OK(api.efa_set_faults(a.context, "no-rdma"));
	EQUAL(attr_of(a.context).caps, 0);
	EQUAL(api.efa_reg_mr(a.pd, a.memory, 8, 0, EFA_ACCESS_REMOTE_READ, &mr), -EOPNOTSUPP);
	OK(post_op(&a, b.at, EFA_WR_RDMA_READ, 3, 8));
	EXPECT(&a, 3, LOCAL_UNSUPPORTED_OP);
	exchange(&a, &b);
	close_both(&a, &b);
}

static void destroying_a_qp_does_not_cancel_what_a_fault_delays(void)
{
	static const char *const faults[] = { "delay=1h", "chaos", "efa-timing" };

	for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) {
		struct node a = OPEN_NODE(), b = OPEN_NODE();

		OK(api.efa_set_faults(a.context, faults[i]));
		for (int n = 0; n < 8; n++)
			OK(post_recv(&b, n, 0, 8));
		usleep(1000 * QUIET_MS);
		for (int n = 0; n < 8; n++)
			OK(post_op(&a, b.at, EFA_WR_SEND, n, 8));
		drop_qp(&a);
		expect_all(&b, 0, 8, EFA_STATUS_OK);
		close_both(&a, &b);
	}
}

static void a_batch_is_all_or_nothing(void)
{
	struct node a = OPEN_NODE(.depth = 4), b = OPEN_NODE(.depth = 4);
	struct efa_sge sge = sge_at(&b, 0, 8);
	struct efa_send_wr wrs[5];
	struct efa_recv_wr recvs[5];

	for (int i = 0; i < 5; i++) {
		wrs[i] = wr_to(&a, b.at, EFA_WR_SEND, i, NULL);
		recvs[i] = (struct efa_recv_wr){ .wr_id = i, .sg_list = &sge, .num_sge = 1 };
	}
	EQUAL(api.efa_post_recv(b.qp, recvs, 5, sizeof *recvs), -ENOMEM);
	recvs[3].num_sge = 4;
	EQUAL(api.efa_post_recv(b.qp, recvs, 4, sizeof *recvs), -EINVAL);
	recvs[3].num_sge = 1;
	OK(api.efa_post_recv(b.qp, recvs, 4, sizeof *recvs));

	EQUAL(api.efa_post_send(a.qp, wrs, 5, sizeof *wrs), -ENOMEM);
	wrs[2].opcode = 77;
	EQUAL(api.efa_post_send(a.qp, wrs, 4, sizeof *wrs), -EOPNOTSUPP);
	CHECK(last_error_mentions("work request 2"));
	wrs[2].opcode = EFA_WR_SEND;
	EXPECT_QUIET(&b);
	OK(api.efa_post_send(a.qp, wrs, 4, sizeof *wrs));
	expect_all(&a, 0, 4, EFA_STATUS_OK);
	expect_all(&b, 0, 4, EFA_STATUS_OK);
	close_both(&a, &b);
}

static void await_cq_event(const struct node *node)
{
	struct efa_cq *cq;
	uint64_t user_data;

	CHECK(is_readable(api.efa_channel_fd(node->channel), -1));
	OK(api.efa_get_cq_event(node->channel, 0, &cq, &user_data));
	CHECK(cq == node->cq && user_data == node->at.memory + 1);
}

static void polling_frees_the_place_and_the_ah(void)
{
	struct node a = OPEN_NODE(.depth = 1), b = OPEN_NODE(.depth = 1);

	OK(api.efa_arm_cq(a.cq));
	OK(post_recv(&b, 1, 0, 8));
	OK(post_op(&a, b.at, EFA_WR_SEND, 2, 8));
	await_cq_event(&a);
	EQUAL(post_op(&a, b.at, EFA_WR_SEND, 3, 8), -ENOMEM);
	EQUAL(post_recv(&b, 4, 0, 8), -ENOMEM);
	EQUAL(api.efa_destroy_ah(a.ah), -EBUSY);
	EXPECT(&a, 2, OK);
	EXPECT(&b, 1, OK);
	exchange(&a, &b);
	OK(api.efa_destroy_ah(a.ah));
	a.ah = NULL;
	close_both(&a, &b);
}

static void sender_on_request(int socket)
{
	struct node node = OPEN_NODE();
	struct address to = swap_addresses(socket, &node);

	for (int i = 0; i < 2; i++) {
		meet(socket);
		OK(post_op(&node, to, EFA_WR_SEND, i, 8));
		EXPECT(&node, i, OK);
	}
	close_node(&node);
}

static void a_channel_fires_once_for_each_arming(void)
{
	struct peer peer = start_peer(sender_on_request);
	struct node node = OPEN_NODE();
	int fd = api.efa_channel_fd(node.channel);
	struct efa_cq *cq;

	swap_addresses(peer.socket, &node);
	OK(post_recv(&node, 1, 0, 8));
	OK(post_recv(&node, 2, 0, 8));
	OK(api.efa_arm_cq(node.cq));
	EXPECT_EMPTY(&node);
	EQUAL(api.efa_get_cq_event(node.channel, QUIET_MS, &cq, NULL), -EAGAIN);
	meet(peer.socket);
	await_cq_event(&node);
	meet(peer.socket);
	finish_peer(peer);
	EXPECT(&node, 1, OK);
	CHECK(!is_readable(fd, QUIET_MS));

	/* The second completion is there already. Destroying the CQ takes its event back. */
	OK(api.efa_arm_cq(node.cq));
	CHECK(is_readable(fd, 0));
	drop_qp(&node);
	EXPECT_EMPTY(&node);
	OK(api.efa_destroy_cq(node.cq));
	node.cq = NULL;
	CHECK(!is_readable(fd, 0));
	close_node(&node);
}

static void each_queue_has_its_own_cq(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE(), both = a;
	struct efa_qp_init_attr attr = init_attr(&a, (struct shape){ 0 });

	attr.recv_cq = b.cq;
	OK(api.efa_create_qp(a.pd, &attr, sizeof attr, &both.qp));
	both.at.qp_num = api.efa_qp_num(both.qp);
	raise_to(&both, EFA_QPS_RTS);
	OK(post_recv(&both, 1, 0, 8));
	OK(post_op(&both, both.at, EFA_WR_SEND, 2, 8));
	EXPECT(&both, 2, OK);
	both.cq = b.cq;
	EXPECT(&both, 1, OK);
	drop_qp(&both);
	close_both(&a, &b);
}

enum { THREADS = 4, EACH = 300 };

static struct node shared;
static atomic_int completed[THREADS * EACH], next_id, polled;

static void reap(void)
{
	struct efa_wc wcs[8];
	int count = api.efa_poll_cq(shared.cq, wcs, COUNT(wcs), sizeof *wcs);

	CHECK(count >= 0);
	for (int i = 0; i < count; i++)
		CHECK(wcs[i].status == 0 && wcs[i].wr_id < COUNT(completed) && !completed[wcs[i].wr_id]++);
	polled += count;
	if (!count)
		usleep(100);
}

static void *post_and_poll(void *unused)
{
	for (int i = 0, result; i < EACH; i++) {
		int id = next_id++;

		while ((result = post_op(&shared, shared.at, EFA_WR_RDMA_WRITE, id, 64)) == -ENOMEM)
			reap();
		OK(result);
	}
	while (polled < THREADS * EACH)
		reap();
	return unused;
}

static void threads_share_a_qp_and_a_cq(void)
{
	pthread_t threads[THREADS];

	shared = OPEN_NODE();
	for (int i = 0; i < THREADS; i++)
		OK(pthread_create(&threads[i], NULL, post_and_poll, NULL));
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));
	EXPECT_EMPTY(&shared);
	close_node(&shared);
}

/* A program built against a newer header has longer structs in its arrays. */
static void arrays_keep_to_their_stride(void)
{
	struct node node = OPEN_NODE();
	struct { struct efa_send_wr wr; uint64_t newer; } wrs[2] = { 0 };
	struct { struct efa_wc wc; uint64_t newer; } wcs[2];

	for (int i = 0; i < 2; i++)
		wrs[i].wr = wr_to(&node, node.at, EFA_WR_SEND, 10 + i, NULL);
	wrs[1].newer = 1;
	EQUAL(api.efa_post_send(node.qp, &wrs->wr, 2, sizeof *wrs), -EOPNOTSUPP);
	wrs[1].newer = 0;
	OK(api.efa_post_send(node.qp, &wrs->wr, 2, sizeof *wrs));
	OK(move_to(&node, EFA_QPS_ERR));
	memset(wcs, 0xff, sizeof wcs);
	EQUAL(api.efa_poll_cq(node.cq, &wcs->wc, 2, sizeof *wcs), 2);
	CHECK(wcs[0].wc.wr_id + wcs[1].wc.wr_id == 21 && !wcs[0].newer && !wcs[1].newer);
	close_node(&node);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(send_gathers_and_receive_scatters),
		CASE(unknown_sender_is_named_by_gid),
		CASE(inline_data_is_copied_by_the_post),
		CASE(rdma_and_send_between_processes),
		CASE(unsolicited_write_uses_no_receive),
		CASE(datagrams),
		CASE(errors_leave_an_srd_qp_usable),
		CASE(a_key_keeps_to_its_rights_and_its_life),
		CASE(a_device_without_rdma),
		CASE(destroying_a_qp_does_not_cancel_what_a_fault_delays),
		CASE(a_batch_is_all_or_nothing),
		CASE(polling_frees_the_place_and_the_ah),
		CASE(a_channel_fires_once_for_each_arming),
		CASE(each_queue_has_its_own_cq),
		CASE(threads_share_a_qp_and_a_cq),
		CASE(arrays_keep_to_their_stride),
	};

	return RUN_CASES(cases, argc, argv);
}
