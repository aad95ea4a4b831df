/*
 * What `softefa demo hunt` hunts. It writes data and then a flag, and takes the flag to land second. It uses softefa's C
 * API, so that it needs no libfabric, and is its own peer.
 */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <softefa.h>

enum { QKEY = 0x1234, ROUNDS = 8 };

static struct {
	char data[2048];
	atomic_long flag;
} sides[2], *ours = &sides[0], *theirs = &sides[1];

static struct efa_cq *cq;
static struct efa_qp *qp;
static struct efa_ah *ah;
static uint32_t key;

static int must(int result)
{
	if (result < 0) {
		fprintf(stderr, "%s\n", efa_last_error());
		exit(2);
	}
	return result;
}

static void start(void)
{
	struct efa_qp_attr attr = { .qp_state = EFA_QPS_INIT, .port_num = 1, .qkey = QKEY };
	struct efa_device_attr device;
	struct efa_pd *pd;
	struct efa_mr *mr;
	int count;

	must(efa_device_init());
	struct efa_context *context = *efa_device_get_context_list(&count);

	must(efa_query_device(context, &device, sizeof device));
	must(efa_alloc_pd(context, &pd));
	must(efa_reg_mr(pd, sides, sizeof sides, (uintptr_t)sides, EFA_ACCESS_LOCAL_WRITE | EFA_ACCESS_REMOTE_WRITE, &mr));
	must(efa_mr_key(mr, &key));
	must(efa_create_ah(pd, device.gid, &ah));
	must(efa_create_cq(context, &(struct efa_cq_init_attr){ .cqe = 4 }, sizeof(struct efa_cq_init_attr), &cq));
	struct efa_qp_init_attr init = { .qp_type = EFA_QPT_SRD, .send_cq = cq, .recv_cq = cq, .max_send_wr = 4 };

	must(efa_create_qp(pd, &init, sizeof init, &qp));
	must(efa_modify_qp(qp, &attr, sizeof attr, EFA_QP_STATE | EFA_QP_PKEY_INDEX | EFA_QP_PORT | EFA_QP_QKEY));
	attr.qp_state = EFA_QPS_RTR;
	must(efa_modify_qp(qp, &attr, sizeof attr, EFA_QP_STATE));
	attr.qp_state = EFA_QPS_RTS;
	must(efa_modify_qp(qp, &attr, sizeof attr, EFA_QP_STATE | EFA_QP_SQ_PSN));
}

static void post_write(void *to, void *from, uint32_t len)
{
	struct efa_send_wr wr = {
		.opcode = EFA_WR_RDMA_WRITE, .sg_list = &(struct efa_sge){ (uintptr_t)from, len, key }, .num_sge = 1,
		.ah = ah, .remote_qp_num = must(efa_qp_num(qp)), .remote_qkey = QKEY, .remote_addr = (uintptr_t)to, .rkey = key,
	};

	must(efa_post_send(qp, &wr, 1, sizeof wr));
}

static int completions(void)
{
	struct efa_wc wc;

	return must(efa_poll_cq(cq, &wc, 1, sizeof wc));
}

int main(void)
{
	start();
	for (int round = 1; round <= ROUNDS; round++) {
		int pending = 2;

		memset(ours->data, round, sizeof ours->data);
		ours->flag = round;
		post_write(theirs->data, ours->data, sizeof ours->data);
#ifdef FIXED
		while (pending == 2)
			pending -= completions();
#endif
		post_write(&theirs->flag, &ours->flag, sizeof ours->flag);
		while (theirs->flag != round)
			pending -= completions();
		if (memcmp(theirs->data, ours->data, sizeof ours->data)) {
			fprintf(stderr, "round %d: the flag is set, and the data is not there\n", round);
			return 1;
		}
		while (pending)
			pending -= completions();
	}
	return 0;
}
