/* The least that a test needs to make one RDMA write. */
#ifndef SOFTEFA_TESTS_RDMA_WRITE_H
#define SOFTEFA_TESTS_RDMA_WRITE_H

#include <sched.h>

#include "api.h"

/* A ready queue pair, and memory that peers know as address 0. Another process can use a copy. */
struct rdma_end {
	struct efa_cq *cq;
	struct efa_qp *qp;
	struct efa_ah *ah;
	struct efa_sge memory;
	uint32_t qp_num;
};

static inline struct rdma_end open_rdma_end(int device, int peer_device, void *bytes, size_t size)
{
	static const uint32_t masks[] = {
		[EFA_QPS_INIT] = EFA_QP_PKEY_INDEX | EFA_QP_PORT | EFA_QP_QKEY,
		[EFA_QPS_RTS] = EFA_QP_SQ_PSN,
	};
	struct rdma_end end = { .memory = { (uintptr_t)bytes, size, 0 } };
	struct efa_device_attr peer = attr_of(context_at(peer_device));
	struct efa_cq_init_attr cq = { .cqe = 4 };
	struct efa_pd *pd;
	struct efa_mr *mr;

	OK(api.efa_alloc_pd(context_at(device), &pd));
	OK(api.efa_reg_mr(pd, bytes, size, 0, EFA_ACCESS_LOCAL_WRITE | EFA_ACCESS_REMOTE_WRITE, &mr));
	OK(api.efa_mr_key(mr, &end.memory.lkey));
	OK(api.efa_create_ah(pd, peer.gid, &end.ah));
	OK(api.efa_create_cq(context_at(device), &cq, sizeof cq, &end.cq));

	struct efa_qp_init_attr init = {
		.qp_type = EFA_QPT_SRD, .send_cq = end.cq, .recv_cq = end.cq, .max_send_wr = 1, .max_recv_wr = 1,
	};

	OK(api.efa_create_qp(pd, &init, sizeof init, &end.qp));
	for (uint32_t state = EFA_QPS_INIT; state <= EFA_QPS_RTS; state++) {
		struct efa_qp_attr attr = { .qp_state = state, .port_num = 1, .qkey = 1 };

		OK(api.efa_modify_qp(end.qp, &attr, sizeof attr, EFA_QP_STATE | masks[state]));
	}
	end.qp_num = api.efa_qp_num(end.qp);
	return end;
}

/* Writes all of one end's memory to the start of the other's, and waits for it. */
static inline void rdma_write(struct rdma_end from, struct rdma_end to)
{
	struct efa_send_wr wr = {
		.opcode = EFA_WR_RDMA_WRITE, .sg_list = &from.memory, .num_sge = 1, .ah = from.ah,
		.remote_qp_num = to.qp_num, .remote_qkey = 1, .rkey = to.memory.lkey,
	};
	struct efa_wc wc;
	int count;

	OK(api.efa_post_send(from.qp, &wr, 1, sizeof wr));
	while (!(count = api.efa_poll_cq(from.cq, &wc, 1, sizeof wc)))
		sched_yield();
	EQUAL(count, 1);
	EQUAL(wc.status, EFA_STATUS_OK);
}

#endif
