/* Two SRD queue pairs on one device: a send with immediate data, an RDMA read, and a flush. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <softefa.h>

enum { QKEY = 0x1234 };

static int must(int result)
{
	if (result < 0) {
		fprintf(stderr, "%s\n", efa_last_error());
		exit(1);
	}
	return result;
}

static struct efa_qp *ready_qp(struct efa_pd *pd, struct efa_cq *cq)
{
	struct efa_qp_init_attr init = {
		.qp_type = EFA_QPT_SRD, .send_cq = cq, .recv_cq = cq, .max_send_wr = 4, .max_recv_wr = 4,
	};
	struct efa_qp_attr attr = { .qp_state = EFA_QPS_INIT, .port_num = 1, .qkey = QKEY };
	struct efa_qp *qp;

	must(efa_create_qp(pd, &init, sizeof init, &qp));
	must(efa_modify_qp(qp, &attr, sizeof attr, EFA_QP_STATE | EFA_QP_PKEY_INDEX | EFA_QP_PORT | EFA_QP_QKEY));
	attr.qp_state = EFA_QPS_RTR;
	must(efa_modify_qp(qp, &attr, sizeof attr, EFA_QP_STATE));
	attr.qp_state = EFA_QPS_RTS;
	must(efa_modify_qp(qp, &attr, sizeof attr, EFA_QP_STATE | EFA_QP_SQ_PSN));
	return qp;
}

/* Sleeps until the CQ has a completion, and ends the program unless it has this status. */
static void expect(struct efa_channel *channel, struct efa_cq *cq, uint32_t status)
{
	struct efa_wc wc;

	while (!must(efa_poll_cq(cq, &wc, 1, sizeof wc))) {
		must(efa_arm_cq(cq));
		must(efa_get_cq_event(channel, 60000, &cq, NULL));
	}
	printf("request %d on QP %u: %u bytes, %s\n", (int)wc.wr_id, wc.qp_num, wc.byte_len,
	       efa_status_text(wc.status));
	if (wc.status != status)
		exit(1);
}

int main(void)
{
	static struct { char greeting[16], received[16], fetched[16]; } memory = { .greeting = "hello" };
	struct efa_device_attr device;
	struct efa_channel *channel;
	struct efa_pd *pd;
	struct efa_mr *mr;
	struct efa_ah *ah;
	struct efa_cq *cq;
	uint32_t key;
	int count;

	must(efa_device_init());
	struct efa_context **contexts = efa_device_get_context_list(&count);

	must(efa_query_device(contexts[0], &device, sizeof device));
	must(efa_alloc_pd(contexts[0], &pd));
	must(efa_reg_mr(pd, &memory, sizeof memory, (uintptr_t)&memory,
			EFA_ACCESS_LOCAL_WRITE | EFA_ACCESS_REMOTE_READ, &mr));
	must(efa_mr_key(mr, &key));
	must(efa_create_ah(pd, device.gid, &ah));
	must(efa_create_channel(contexts[0], &channel));
	struct efa_cq_init_attr cq_attr = { .cqe = 16, .channel = channel };

	must(efa_create_cq(contexts[0], &cq_attr, sizeof cq_attr, &cq));
	struct efa_qp *from = ready_qp(pd, cq), *to = ready_qp(pd, cq);

	struct efa_sge into = { (uintptr_t)memory.received, sizeof memory.received, key };
	struct efa_recv_wr recv = { .wr_id = 1, .sg_list = &into, .num_sge = 1 };

	must(efa_post_recv(to, &recv, 1, sizeof recv));

	/* Every request names its destination: an AH, a QP number and that QP's qkey. */
	struct efa_sge local = { (uintptr_t)memory.greeting, sizeof "hello", key };
	struct efa_send_wr wr = {
		.wr_id = 2, .opcode = EFA_WR_SEND_WITH_IMM, .imm_data = 42, .sg_list = &local, .num_sge = 1,
		.ah = ah, .remote_qp_num = must(efa_qp_num(to)), .remote_qkey = QKEY,
	};

	must(efa_post_send(from, &wr, 1, sizeof wr));
	expect(channel, cq, EFA_STATUS_OK);
	expect(channel, cq, EFA_STATUS_OK);

	local.addr = (uintptr_t)memory.fetched;
	wr.wr_id = 3;
	wr.opcode = EFA_WR_RDMA_READ;
	wr.remote_addr = (uintptr_t)memory.received;
	wr.rkey = key;
	must(efa_post_send(from, &wr, 1, sizeof wr));
	expect(channel, cq, EFA_STATUS_OK);
	printf("read back \"%s\"\n", memory.fetched);

	/* ERR hands back what is still posted. */
	struct efa_qp_attr error = { .qp_state = EFA_QPS_ERR };

	recv.wr_id = 4;
	must(efa_post_recv(to, &recv, 1, sizeof recv));
	must(efa_modify_qp(to, &error, sizeof error, EFA_QP_STATE));
	expect(channel, cq, EFA_STATUS_FLUSHED);

	must(efa_destroy_qp(from));
	must(efa_destroy_qp(to));
	must(efa_destroy_cq(cq));
	must(efa_destroy_channel(channel));
	must(efa_destroy_ah(ah));
	must(efa_dereg_mr(mr));
	must(efa_dealloc_pd(pd));
	efa_device_free_context_list(contexts);
	must(efa_device_free());
	return strcmp(memory.fetched, "hello") != 0;
}
