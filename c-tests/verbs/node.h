/* Shared by the tests of libibverbs and libefa. They link with the real ones, and run under `softefa run --verbs`. */
#ifndef SOFTEFA_TESTS_NODE_H
#define SOFTEFA_TESTS_NODE_H

#include <arpa/inet.h>
#include <infiniband/efadv.h>
#include <sys/mman.h>

#include "../api/api.h"

enum { MEMORY = 1 << 20, QKEY = 0x1234, DEPTH = 32, INLINE = 32 };
enum { RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE };
enum { SENDS = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM };
enum { RDMA = IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM };

#define REFUSED(call, error) (errno = 0, CHECK(!(call)), EQUAL(errno, error))

struct options {
	bool ud, no_ah, channel;
	int efa_flags, cq_size;
};

/* A context with one of each object. Its QP is in RTS, and its AH is for its own device. */
struct node {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq_ex *cqx;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_qp_ex *qpx;
	struct ibv_ah *ah;
	struct ibv_mr *mr;
	uint8_t *memory;
};

static inline struct ibv_context *open_context(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);

	CHECK(list && *list);
	struct ibv_context *context = ibv_open_device(*list);

	CHECK(context);
	ibv_free_device_list(list);
	return context;
}

static inline struct ibv_ah *ah_to_self(struct ibv_pd *pd)
{
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = 1 };

	OK(ibv_query_gid(pd->context, 1, 0, &attr.grh.dgid));
	return ibv_create_ah(pd, &attr);
}

static inline struct ibv_qp_init_attr_ex srd_attr(const struct node *node)
{
	return (struct ibv_qp_init_attr_ex){
		.send_cq = node->cq, .recv_cq = node->cq, .cap = { DEPTH, DEPTH, 2, 2, INLINE }, .qp_type = IBV_QPT_DRIVER,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = node->pd,
		.send_ops_flags = SENDS | RDMA,
	};
}

static inline struct ibv_qp *create_srd(struct ibv_qp_init_attr_ex *attr, int flags)
{
	struct efadv_qp_init_attr efa = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD, .flags = flags };

	return efadv_create_qp_ex(attr->pd->context, attr, &efa, sizeof efa);
}

static inline int move(struct ibv_qp *qp, enum ibv_qp_state state, int mask)
{
	return ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state, .port_num = 1, .qkey = QKEY }, IBV_QP_STATE | mask);
}

static inline void raise_to_rts(struct ibv_qp *qp)
{
	OK(move(qp, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	OK(move(qp, IBV_QPS_RTR, 0));
	OK(move(qp, IBV_QPS_RTS, IBV_QP_SQ_PSN));
}

#define OPEN_NODE(...) open_node((struct options){ __VA_ARGS__ })

static inline struct node open_node(struct options options)
{
	struct node node = { .context = open_context() };
	struct efadv_cq_init_attr efa = { .wc_flags = EFADV_WC_EX_WITH_SGID | EFADV_WC_EX_WITH_IS_UNSOLICITED };

	CHECK(node.pd = ibv_alloc_pd(node.context));
	CHECK(!options.channel || (node.channel = ibv_create_comp_channel(node.context)));
	struct ibv_cq_init_attr_ex cq = { .cqe = options.cq_size ?: 2 * DEPTH, .cq_context = node.pd, .channel = node.channel,
					  .wc_flags = IBV_WC_STANDARD_FLAGS };

	CHECK(node.cqx = efadv_create_cq(node.context, &cq, &efa, sizeof efa));
	node.cq = ibv_cq_ex_to_cq(node.cqx);

	struct ibv_qp_init_attr_ex qp = srd_attr(&node);

	if (options.ud)
		qp.qp_type = IBV_QPT_UD, qp.send_ops_flags = SENDS;
	CHECK(node.qp = options.ud ? ibv_create_qp_ex(node.context, &qp) : create_srd(&qp, options.efa_flags));
	CHECK(node.qpx = ibv_qp_to_qp_ex(node.qp));
	raise_to_rts(node.qp);
	CHECK(options.no_ah || (node.ah = ah_to_self(node.pd)));
	node.memory = mmap(NULL, MEMORY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(node.mr = ibv_reg_mr(node.pd, node.memory, MEMORY, RIGHTS));
	return node;
}

static inline void fill(uint8_t *bytes, size_t len, int seed)
{
	for (size_t i = 0; i < len; i++)
		bytes[i] = (i + seed) % 251 + 1;
}

static inline struct ibv_sge sge(const struct node *node, size_t offset, uint32_t len)
{
	return (struct ibv_sge){ (uintptr_t)node->memory + offset, len, node->mr->lkey };
}

static inline int post_recv(const struct node *node, uint64_t id, struct ibv_sge into)
{
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &into, .num_sge = 1 }, *bad;

	return ibv_post_recv(node->qp, &wr, &bad);
}

static inline struct ibv_send_wr send_wr(const struct node *from, const struct node *to, uint64_t id, struct ibv_sge *bytes)
{
	return (struct ibv_send_wr){ .wr_id = id, .sg_list = bytes, .num_sge = 1, .opcode = IBV_WR_SEND,
				     .send_flags = IBV_SEND_SIGNALED, .wr.ud = { from->ah, to->qp->qp_num, QKEY } };
}

static inline int post_wr(const struct node *from, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;

	return ibv_post_send(from->qp, &wr, &bad);
}

static inline int post_send(const struct node *from, const struct node *to, uint64_t id, struct ibv_sge bytes)
{
	return post_wr(from, send_wr(from, to, id, &bytes));
}

/* Starts a batch. The caller names the operation and its bytes, and then calls `complete`. */
static inline struct ibv_qp_ex *start(const struct node *node, uint64_t id)
{
	ibv_wr_start(node->qpx);
	node->qpx->wr_id = id;
	node->qpx->wr_flags = IBV_SEND_SIGNALED;
	return node->qpx;
}

static inline int complete(const struct node *from, const struct node *to)
{
	ibv_wr_set_ud_addr(from->qpx, from->ah, to->qp->qp_num, QKEY);
	return ibv_wr_complete(from->qpx);
}

/* A write to the start of the target's memory. */
static inline int post_write(const struct node *from, const struct node *to, uint64_t id, struct ibv_sge bytes, uint32_t rkey)
{
	ibv_wr_rdma_write(start(from, id), rkey, (uintptr_t)to->memory);
	ibv_wr_set_sge_list(from->qpx, 1, &bytes);
	return complete(from, to);
}

static inline struct ibv_wc next(const struct node *node)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(node->cq, 1, &wc)))
		;
	EQUAL(count, 1);
	return wc;
}

#define EXPECT(node, id, wanted) \
	({ \
		struct ibv_wc wc_ = next(node); \
		EQUAL(wc_.wr_id, id); \
		EQUAL(wc_.status, IBV_WC_##wanted); \
		wc_; \
	})

static inline long long counter(const char *name)
{
	uint64_t value;

	OK(api.efa_device_init());
	OK(api.efa_read_counter(context_at(0), name, &value));
	OK(api.efa_device_free());
	return value;
}

#endif
