/* Sends, RDMA, their failures, and events. No case relies on an order, so all pass under chaos too. */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

#include "node.h"

static void a_send_has_efas_completions(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE();
	struct ibv_sge parts[] = { sge(&a, 0, 928), sge(&a, 928, 8000) };
	struct ibv_send_wr wr = send_wr(&a, &b, 1, parts);
	long long before = counter("send_bytes");
	struct efadv_ah_attr ah;

	fill(a.memory, 8928, 1);
	wr.num_sge = 2, wr.opcode = IBV_WR_SEND_WITH_IMM, wr.imm_data = htonl(77);
	OK(post_recv(&b, 2, sge(&b, 0, MEMORY)));
	OK(post_wr(&a, wr));
	struct ibv_wc sent = EXPECT(&a, 1, SUCCESS), got = EXPECT(&b, 2, SUCCESS);

	EQUAL(sent.opcode, IBV_WC_SEND);
	EQUAL(got.opcode, IBV_WC_RECV);
	EQUAL(got.byte_len, 8928);
	EQUAL(got.wc_flags, IBV_WC_WITH_IMM);
	EQUAL(ntohl(got.imm_data), 77);
	EQUAL(got.qp_num, b.qp->qp_num);
	EQUAL(got.src_qp, a.qp->qp_num);
	OK(efadv_query_ah(b.ah, &ah, sizeof ah));
	EQUAL(got.slid, ah.ahn);
	OK(memcmp(a.memory, b.memory, 8928));
	EQUAL(counter("send_bytes") - before, 8928);
}

static void start_poll(const struct node *node)
{
	int error;

	while ((error = ibv_start_poll(node->cqx, &(struct ibv_poll_cq_attr){ 0 })) == ENOENT)
		;
	OK(error);
}

static void an_inline_send_is_copied_and_a_stranger_shows_its_gid(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE(.no_ah = true);
	char text[] = "inline";
	union ibv_gid gid;

	OK(post_recv(&b, 2, sge(&b, 0, 64)));
	ibv_wr_send(start(&a, 1));
	ibv_wr_set_inline_data(a.qpx, text, sizeof text);
	memset(text, 0, sizeof text);
	OK(complete(&a, &b));
	start_poll(&b);
	EQUAL(b.cqx->wr_id, 2);
	EQUAL(ibv_wc_read_byte_len(b.cqx), sizeof text);
	EQUAL(ibv_wc_read_slid(b.cqx), 0xffff);
	OK(efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(b.cqx), &gid));
	EQUAL(gid.global.interface_id, ibv_get_device_guid(a.context->device));
	EQUAL(ibv_next_poll(b.cqx), ENOENT);
	ibv_end_poll(b.cqx);
	OK(strcmp((char *)b.memory, "inline"));
}

static void a_datagram_lands_after_the_prefix(void)
{
	struct node a = OPEN_NODE(.ud = true), b = OPEN_NODE(.ud = true);
	struct ibv_wc wc;

	fill(a.memory, 100, 1);
	OK(post_recv(&b, 2, sge(&b, 0, 140)));
	do {
		OK(post_send(&a, &b, 1, sge(&a, 0, 100)));
		EXPECT(&a, 1, SUCCESS);
	} while (!ibv_poll_cq(b.cq, 1, &wc));
	EQUAL(wc.status, IBV_WC_SUCCESS);
	EQUAL(wc.byte_len, 140);
	EQUAL(wc.wc_flags, 0);
	OK(memcmp(a.memory, b.memory + 40, 100));
}

static void reads_and_writes_count_from_the_iova(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE();
	struct ibv_mr *local = ibv_reg_mr_iova(a.pd, a.memory, MEMORY, 0, RIGHTS);
	struct ibv_mr *remote = ibv_reg_mr_iova(b.pd, b.memory, MEMORY, 1 << 30, RIGHTS);

	fill(a.memory, MEMORY / 2, 1);
	ibv_wr_rdma_write(start(&a, 1), remote->rkey, (1 << 30) + 5);
	ibv_wr_set_sge(a.qpx, local->lkey, 0, MEMORY / 2);
	OK(complete(&a, &b));
	EQUAL(EXPECT(&a, 1, SUCCESS).opcode, IBV_WC_RDMA_WRITE);
	OK(memcmp(a.memory, b.memory + 5, MEMORY / 2));

	ibv_wr_rdma_read(start(&a, 2), remote->rkey, (1 << 30) + 5);
	ibv_wr_set_sge(a.qpx, local->lkey, MEMORY / 2, MEMORY / 2);
	OK(complete(&a, &b));
	EQUAL(EXPECT(&a, 2, SUCCESS).opcode, IBV_WC_SEND);
	OK(memcmp(a.memory, a.memory + MEMORY / 2, MEMORY / 2));
}

static void a_write_with_immediate_data_uses_a_receive_unless_unsolicited(void)
{
	for (int unsolicited = 0; unsolicited < 2; unsolicited++) {
		int flags = unsolicited ? EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV : 0;
		struct node a = OPEN_NODE(.efa_flags = flags), b = OPEN_NODE(.efa_flags = flags);

		fill(a.memory, 100000, 1);
		OK(post_recv(&b, 2, sge(&b, 0, 0)));
		ibv_wr_rdma_write_imm(start(&a, 1), b.mr->rkey, (uintptr_t)b.memory, htonl(9));
		ibv_wr_set_sge(a.qpx, a.mr->lkey, (uintptr_t)a.memory, 100000);
		OK(complete(&a, &b));
		start_poll(&b);
		EQUAL(ibv_wc_read_opcode(b.cqx), IBV_WC_RECV_RDMA_WITH_IMM);
		EQUAL(ibv_wc_read_byte_len(b.cqx), 100000);
		EQUAL(ntohl(ibv_wc_read_imm_data(b.cqx)), 9);
		EQUAL(efadv_wc_is_unsolicited(efadv_cq_from_ibv_cq_ex(b.cqx)), unsolicited);
		EQUAL(b.cqx->wr_id, unsolicited ? 0 : 2);
		ibv_end_poll(b.cqx);
		OK(memcmp(a.memory, b.memory, 100000));
	}
}

/* As ib_write_lat does it: the target makes no call. */
static void a_spinning_target_sees_an_inline_write(void)
{
	for (int is_asked_for = 0; is_asked_for < 2; is_asked_for++) {
		struct node a = OPEN_NODE(.efa_flags = is_asked_for ? EFADV_QP_FLAGS_INLINE_WRITE : 0), b = OPEN_NODE();

		ibv_wr_rdma_write(start(&a, 1), b.mr->rkey, (uintptr_t)b.memory);
		ibv_wr_set_inline_data(a.qpx, "x", 1);
		EQUAL(complete(&a, &b), is_asked_for ? 0 : EINVAL);
		while (is_asked_for && *(volatile uint8_t *)b.memory != 'x')
			;
	}
}

static void failures_have_efas_statuses(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE(), stranger = OPEN_NODE(.no_ah = true);
	struct ibv_sge bytes = sge(&a, 0, 64);
	struct ibv_send_wr wr = send_wr(&a, &b, 5, &bytes);

	OK(post_send(&a, &b, 1, sge(&a, MEMORY - 8, 64)));
	EQUAL(EXPECT(&a, 1, LOC_PROT_ERR).vendor_err, 5);
	OK(post_send(&a, &b, 2, sge(&a, 0, 8929)));
	EQUAL(EXPECT(&a, 2, LOC_LEN_ERR).vendor_err, 6);
	OK(post_write(&a, &b, 3, bytes, a.mr->rkey));
	EQUAL(EXPECT(&a, 3, REM_ACCESS_ERR).vendor_err, 7);
	OK(post_write(&a, &stranger, 4, bytes, stranger.mr->rkey));
	EQUAL(EXPECT(&a, 4, REM_OP_ERR).vendor_err, 14);
	wr.wr.ud.ah = b.ah;
	OK(post_wr(&a, wr));
	EQUAL(EXPECT(&a, 5, LOC_QP_OP_ERR).vendor_err, 4);
	OK(post_recv(&b, 0, sge(&b, 0, 8)));
	OK(post_send(&a, &b, 6, bytes));
	EQUAL(EXPECT(&a, 6, REM_INV_REQ_ERR).vendor_err, 11);
	OK(move(b.qp, IBV_QPS_ERR, 0));
	OK(post_send(&a, &b, 7, bytes));
	EQUAL(EXPECT(&a, 7, REM_INV_RD_REQ_ERR).vendor_err, 9);
	OK(post_recv(&a, 8, bytes));
	OK(move(a.qp, IBV_QPS_ERR, 0));
	EQUAL(EXPECT(&a, 8, WR_FLUSH_ERR).vendor_err, 1);
}

static void a_list_stops_at_a_bad_request_and_a_batch_fails_whole(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE();
	struct ibv_sge bytes = sge(&a, 0, 8);
	struct ibv_send_wr first = send_wr(&a, &b, 1, &bytes), second = first, *bad = NULL;

	OK(post_recv(&b, 0, sge(&b, 0, 8)));
	first.next = &second, second.send_flags = 0;
	EQUAL(ibv_post_send(a.qp, &first, &bad), EINVAL);
	CHECK(bad == &second);
	EXPECT(&a, 1, SUCCESS);
	second.send_flags = IBV_SEND_SIGNALED, second.opcode = IBV_WR_RDMA_WRITE;
	EQUAL(post_wr(&a, second), EINVAL);

	ibv_wr_send(start(&a, 2));
	ibv_wr_set_ud_addr(a.qpx, a.ah, b.qp->qp_num, QKEY);
	a.qpx->wr_flags |= IBV_SEND_FENCE;
	ibv_wr_send(a.qpx);
	EQUAL(complete(&a, &b), EINVAL);

	/* The whole queue is free, and only polling frees it again. */
	for (int i = 0; i < DEPTH; i++)
		OK(post_write(&a, &b, 3, bytes, b.mr->rkey));
	EQUAL(post_write(&a, &b, 4, bytes, b.mr->rkey), ENOMEM);
	EXPECT(&a, 3, SUCCESS);
	OK(post_write(&a, &b, 4, bytes, b.mr->rkey));
}

/* AWS's provider closes straight after an inject. On hardware, the send is faster than the command. */
static void a_send_outruns_the_destruction_of_its_ah_and_qp(void)
{
	OK(setenv("FI_SOFTEFA_FAULTS", "delay=5ms", 0));
	struct node a = OPEN_NODE(), b = OPEN_NODE();

	OK(post_recv(&b, 2, sge(&b, 0, 8)));
	OK(post_send(&a, &b, 1, sge(&a, 0, 8)));
	OK(ibv_destroy_ah(a.ah));
	OK(ibv_destroy_qp(a.qp));
	EXPECT(&b, 2, SUCCESS);
}

static bool has_event(const struct node *node, int milliseconds)
{
	return poll(&(struct pollfd){ .fd = node->channel->fd, .events = POLLIN }, 1, milliseconds);
}

static void arming_waits_for_the_next_completion(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE(.channel = true);
	struct ibv_cq *cq;
	void *context;

	for (int i = 0; i < 3; i++)
		OK(post_recv(&b, 2, sge(&b, 0, 8)));
	for (int i = 0; i < 3; i++) {
		OK(ibv_req_notify_cq(b.cq, 0));
		CHECK(!has_event(&b, 20));
		OK(post_send(&a, &b, 1, sge(&a, 0, 8)));
		OK(ibv_get_cq_event(b.channel, &cq, &context));
		CHECK(cq == b.cq && context == b.pd);
	}
	OK(fcntl(b.channel->fd, F_SETFL, O_NONBLOCK));
	EQUAL(ibv_get_cq_event(b.channel, &cq, &context), -1);
	EQUAL(errno, EAGAIN);
	ibv_ack_cq_events(b.cq, 3);

	/* An event that nobody has read goes with its CQ. */
	OK(ibv_req_notify_cq(b.cq, 0));
	OK(post_write(&b, &a, 3, sge(&b, 64, 8), a.mr->rkey));
	CHECK(has_event(&b, -1));
	OK(ibv_destroy_qp(b.qp));
	OK(ibv_destroy_cq(b.cq));
	CHECK(!has_event(&b, 0));
}

enum { THREADS = 3, EACH = 2000 };
static atomic_int seen[THREADS * EACH], taken, done;

static void *post_and_poll(void *shared)
{
	struct node *node = shared;
	struct ibv_wc wc;

	for (int id = taken++; done < THREADS * EACH;) {
		if (id < THREADS * EACH && !post_write(node, node, id, sge(node, 64, 8), node->mr->rkey))
			id = taken++;
		if (ibv_poll_cq(node->cq, 1, &wc) == 1) {
			seen[wc.wr_id] += wc.status == IBV_WC_SUCCESS;
			done++;
		}
	}
	return NULL;
}

static void threads_share_a_qp_and_a_cq(void)
{
	struct node node = OPEN_NODE();
	pthread_t threads[THREADS];

	for (int i = 0; i < THREADS; i++)
		OK(pthread_create(&threads[i], NULL, post_and_poll, &node));
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));
	for (int id = 0; id < THREADS * EACH; id++)
		EQUAL(seen[id], 1);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(a_send_has_efas_completions),
		CASE(an_inline_send_is_copied_and_a_stranger_shows_its_gid),
		CASE(a_datagram_lands_after_the_prefix),
		CASE(reads_and_writes_count_from_the_iova),
		CASE(a_write_with_immediate_data_uses_a_receive_unless_unsolicited),
		CASE(a_spinning_target_sees_an_inline_write),
		CASE(failures_have_efas_statuses),
		CASE(a_list_stops_at_a_bad_request_and_a_batch_fails_whole),
		CASE(a_send_outruns_the_destruction_of_its_ah_and_qp),
		CASE(arming_waits_for_the_next_completion),
		CASE(threads_share_a_qp_and_a_cq),
	};

	return RUN_CASES(cases, argc, argv);
}
