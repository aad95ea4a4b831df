/* Opening, joining and closing a node's objects. What is refused is tried again in its plainest form. */
#include <sys/mman.h>
#include <unistd.h>

#include "differential.h"

struct node nodes[2];

static bool open_av(struct node *node, bool is_plain)
{
	struct fi_av_attr attr = { 0 };

	if (!is_plain)
		attr = (struct fi_av_attr){ .type = RARELY(3, FI_AV_TABLE, FI_AV_UNSPEC, FI_AV_MAP), .count = RARELY(8, 0, 2, 20000),
					    .rx_ctx_bits = RARELY(30, 0, 2), .name = ONE_IN(40) ? "named" : NULL,
					    .flags = RARELY(20, 0, FI_SYMMETRIC, FI_EVENT, FI_READ) };
	if (CALL(fi_av_open(node->domain, &attr, &node->av, NULL), "fi_av_open(type %d, count %zu, bits %d, %s, flags %#" PRIx64 ")",
		 attr.type, attr.count, attr.rx_ctx_bits, attr.name ?: "NULL", attr.flags))
		return !is_plain && open_av(node, true);
	ask("its attr"), answer(" type %d count %zu", attr.type, attr.count);
	return true;
}

static enum fi_wait_obj any_wait(int odds)
{
	return RARELY(odds, FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_FD, FI_WAIT_YIELD, FI_WAIT_POLLFD,
		      FI_WAIT_MUTEX_COND, FI_WAIT_SET);
}

static bool open_cq(struct node *node, int index, enum fi_cq_format format, bool is_plain)
{
	struct fi_cq_attr attr = { .format = format };

	if (!is_plain)
		attr = (struct fi_cq_attr){ .size = RARELY(8, 0, 1000, 32768, 32769), .format = format, .wait_obj = any_wait(4),
					    .wait_cond = RARELY(20, FI_CQ_COND_NONE, FI_CQ_COND_THRESHOLD, 2),
					    .flags = RARELY(30, 0, FI_AFFINITY, FI_WRITE) };
	if (CALL(fi_cq_open(node->domain, &attr, &node->cqs[index], &node->cqs[index]),
		 "fi_cq_open(size %zu, format %d, wait %d, cond %d, flags %#" PRIx64 ")", attr.size, attr.format, attr.wait_obj,
		 attr.wait_cond, attr.flags))
		return !is_plain && open_cq(node, index, format, true);
	ask("attr of CQ %d", index), answer(" size %zu format %d wait %d", attr.size, attr.format, attr.wait_obj);
	return true;
}

static bool open_cqs(struct node *node)
{
	static const size_t words[] = { 1, 1, 3, 5, 6 };
	enum fi_cq_format fullest = flavor == RDM ? FI_CQ_FORMAT_TAGGED : FI_CQ_FORMAT_DATA;
	enum fi_cq_format format = RARELY(6, fullest, FI_CQ_FORMAT_UNSPEC, FI_CQ_FORMAT_CONTEXT, FI_CQ_FORMAT_MSG,
					  FI_CQ_FORMAT_DATA, FI_CQ_FORMAT_TAGGED);

	if (!open_cq(node, 0, format, false) && !open_cq(node, 0, format = fullest, true))
		return false;
	node->entry_size = 8 * words[format];
	return !ONE_IN(3) || open_cq(node, 1, format, false);
}

static bool has_shm(struct node *node)
{
	return flavor == RDM && node->info->caps & FI_LOCAL_COMM && !getenv("FI_EFA_ENABLE_SHM_TRANSFER");
}

static void open_cntr(struct node *node, int index)
{
	struct fi_cntr_attr attr = { .events = RARELY(40, FI_CNTR_EVENTS_COMP, 1), .wait_obj = any_wait(has_shm(node) ? 100 : 3),
				     .flags = RARELY(40, 0, FI_WRITE) };

	if (CALL(fi_cntr_open(node->domain, &attr, &node->cntrs[index], &node->cntrs[index]),
		 "fi_cntr_open(events %d, wait %d, flags %#" PRIx64 ")", attr.events, attr.wait_obj, attr.flags) == -FI_ENOSYS)
		run->has_given_up = true, _exit(0);
	node->can_wait[1] |= !index && attr.wait_obj != FI_WAIT_NONE;
}

static bool open_ep(struct node *node, bool is_plain)
{
	struct fi_info *info = fi_dupinfo(node->info);

	/* Programs change the info between fi_getinfo and here. */
	if (!is_plain) {
		info->caps ^= RARELY(25, 0, FI_RMA, FI_ATOMIC, FI_TAGGED, FI_SEND, FI_RECV, FI_FENCE);
		info->mode ^= RARELY(40, 0, FI_RX_CQ_DATA, FI_CONTEXT, FI_CONTEXT2);
		info->tx_attr->op_flags |= RARELY(25, 0, FI_DELIVERY_COMPLETE, FI_COMPLETION, FI_INJECT_COMPLETE);
		info->tx_attr->inject_size = RARELY(40, info->tx_attr->inject_size, 16, 10000);
		info->ep_attr->max_msg_size = RARELY(25, info->ep_attr->max_msg_size, 4096);
		info->ep_attr->tx_ctx_cnt = RARELY(60, 1, 0, 2);
		info->domain_attr->ep_cnt = RARELY(60, info->domain_attr->ep_cnt, 1000);
	}
	long failed = CALL(fi_endpoint(node->domain, info, &node->ep, NULL),
			   "fi_endpoint(caps %#" PRIx64 ", mode %#" PRIx64 ", op_flags %#" PRIx64 ", inject %zu, max %zu, ctx %zu, eps %zu)",
			   info->caps, info->mode, info->tx_attr->op_flags, info->tx_attr->inject_size,
			   info->ep_attr->max_msg_size, info->ep_attr->tx_ctx_cnt, info->domain_attr->ep_cnt);

	node->has_default_delivery = info->tx_attr->op_flags & FI_DELIVERY_COMPLETE;
	fi_freeinfo(info);
	return !failed || (!is_plain && open_ep(node, true));
}

#define BIND(object, flags) CALL(fi_ep_bind(node->ep, &(object)->fid, flags), "fi_ep_bind(" #object ", %#" PRIx64 ")", (uint64_t)(flags))

static void bind_cntr(struct node *node, int index)
{
	uint64_t flags = index == 0 ? FI_SEND : index == 1 ? FI_RECV : FI_READ | FI_WRITE;

	flags ^= RARELY(4, 0, FI_REMOTE_WRITE, FI_REMOTE_READ, FI_WRITE, FI_SEND, FI_SELECTIVE_COMPLETION);
	/* Forbidding shm leaves a counter that is bound for nothing with a dangling pointer. */
	if (node->cntrs[index] && (flags || !has_shm(node)))
		BIND(node->cntrs[index], flags);
}

static bool enable(struct node *node)
{
	struct fid_cq *tx = node->cqs[0], *rx = node->cqs[1] ?: tx;
	uint64_t selective[] = { RARELY(5, 0, FI_SELECTIVE_COMPLETION), RARELY(8, 0, FI_SELECTIVE_COMPLETION) };
	uint64_t odd_flags = RARELY(30, 0, FI_READ, FI_SELECTIVE_COMPLETION);
	bool are_cntrs_late = !has_shm(node) && ONE_IN(8), is_av_late = ONE_IN(40);

	for (int count = RARELY(3, 0, 1, 2, 4); count; count--)
		set_option(node);
	/* Otherwise AWS's provider would leave the adapter out. */
	if (has_shm(node))
		CALL(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, OPT_SHARED_MEMORY, &(bool){ false }, 1), "forbid shm");
	if ((!is_av_late || has_shm(node)) && BIND(node->av, 0))
		return false;
	if (ONE_IN(40))
		BIND(node->av, 0);
	if (odd_flags)
		BIND(tx, odd_flags);
	for (int i = 0; i < COUNTERS && !are_cntrs_late; i++)
		bind_cntr(node, i);
	if (node->eq)
		BIND(node->eq, 0);
	bool lacks_tx = !has_shm(node) && ONE_IN(40), lacks_rx = flavor == RDM ? FATALLY() : ONE_IN(40);

	node->is_selective = selective[0];
	if (!lacks_tx)
		BIND(tx, FI_TRANSMIT | selective[0]);
	if (!lacks_rx)
		BIND(rx, FI_RECV | selective[1]);
	if (!lacks_rx && ONE_IN(40))
		BIND(tx, FI_RECV);
	if (ONE_IN(30))
		CALL(fi_getname(&node->ep->fid, node->address, &(size_t){ 32 }), "fi_getname before fi_enable");
	if (CALL(fi_enable(node->ep), "fi_enable") || lacks_tx || lacks_rx || (is_av_late && !has_shm(node) && BIND(node->av, 0)))
		return false;
	for (int i = 0; i < COUNTERS && are_cntrs_late; i++)
		bind_cntr(node, i);
	return true;
}

static bool register_memory(struct node *node)
{
	uint64_t all = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

	for (int i = 0; i < MRS; i++) {
		struct fid_domain *domain = i == MRS - 1 ? node->other_domain : node->domain;
		uint64_t access = i != 1 ? all : ONE_IN(20) ? FI_TAGGED : CHOOSE(64) << 8;
		uint64_t flags = i != 1 ? 0 : RARELY(20, 0, FI_HMEM_DEVICE_ONLY, FI_RMA_EVENT);
		size_t len = i == 2 ? RARELY(20, 64, 0) : ARENA;

		if (domain && CALL(fi_mr_reg(domain, node->arena, len, access, 0, i, flags, &node->mrs[i], NULL),
				   "fi_mr_reg(MR %d, %zu bytes, access %#" PRIx64 ", flags %#" PRIx64 ")", i, len, access, flags) && !i)
			CALL(fi_mr_reg(domain, node->arena, len, FI_SEND | FI_RECV, 0, 0, 0, &node->mrs[0], NULL), "MR for messages");
	}
	return node->mrs[0];
}

bool open_node(struct node *node)
{
	static uint8_t *arenas[2];
	struct fi_info *info = node->info;
	uint8_t **arena = &arenas[node - nodes];

	node->arena = *arena = *arena ?: mmap(NULL, ARENA, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	node->prefix = info->ep_attr->msg_prefix_size;
	node->borrows_domain = node != nodes && !(info->caps & FI_LOCAL_COMM && flavor == RDM) && ONE_IN(6) &&
			       !strcmp(info->domain_attr->name, nodes->info->domain_attr->name);
	if (node->borrows_domain)
		node->fabric = nodes->fabric, node->domain = nodes->domain;
	else if (CALL(fi_fabric(info->fabric_attr, &node->fabric, NULL), "fi_fabric") ||
		 CALL(fi_domain(node->fabric, info, &node->domain, NULL), "fi_domain"))
		return false;
	if (!(info->caps & FI_LOCAL_COMM && flavor == RDM) && ONE_IN(6))
		CALL(fi_domain(node->fabric, info, &node->other_domain, NULL), "another fi_domain");
	if (ONE_IN(8)) {
		struct fi_eq_attr attr = { .wait_obj = any_wait(2), .flags = RARELY(8, FI_WRITE, 0, FI_AFFINITY, FI_READ) };

		CALL(fi_eq_open(node->fabric, &attr, &node->eq, NULL), "fi_eq_open(wait %d, flags %#" PRIx64 ")", attr.wait_obj, attr.flags);
		node->can_wait[2] = attr.wait_obj != FI_WAIT_NONE;
	}
	node->has_cntrs = ONE_IN(3);
	for (int i = 0; i < COUNTERS && node->has_cntrs; i++)
		open_cntr(node, i);
	return open_av(node, false) && open_cqs(node) && open_ep(node, false) && enable(node) && register_memory(node) &&
	       !CALL(fi_getname(&node->ep->fid, node->address, &(size_t){ 32 }), "fi_getname");
}

void connect_node(struct node *node)
{
	/* An address is a GID, a QP number, padding and a qkey. */
	ask("%c has", node->name), answer(" qkey %s", *(uint32_t *)(node->address + 20) ? "random" : "0");
	for (int i = 0; i < 2; i++) {
		uint8_t address[32];

		memcpy(address, nodes[i].address, sizeof address);
		if (flavor == DGRAM && ONE_IN(4))
			memset(address + 20, CHOOSE(2), 4);
		node->peers[i] = FI_ADDR_NOTAVAIL;
		if (ONE_IN(15))
			continue;
		for (int times = 1 + ONE_IN(10); times; times--) {
			CALL(fi_av_insert(node->av, address, 1, &node->peers[i], 0, NULL), "%c inserts %c", node->name, nodes[i].name);
			answer(" as %" PRId64, node->peers[i]);
		}
	}
}

#define CLOSE(object) ((object) && !CALL(fi_close(&(object)->fid), "%c closes " #object, node->name) && ((object) = NULL))

void close_node(struct node *node)
{
	if (node->ep && ONE_IN(20))
		(void)CLOSE(node->cqs[0]);
	if (node->domain && ONE_IN(40))
		(void)CLOSE(node->fabric);
	if (node->ep && ONE_IN(20))
		(void)CLOSE(node->eq);
	(void)CLOSE(node->ep);
	for (int i = 0; i < MRS; i++)
		(void)CLOSE(node->mrs[i]);
	for (int i = 0; i < COUNTERS; i++)
		(void)CLOSE(node->cntrs[i]);
	(void)CLOSE(node->cqs[1]), (void)CLOSE(node->cqs[0]), (void)CLOSE(node->av), (void)CLOSE(node->eq);
	(void)CLOSE(node->other_domain);
	if (!node->borrows_domain)
		(void)CLOSE(node->domain), (void)CLOSE(node->fabric);
	fi_freeinfo(node->info);
	if (node->arena)
		memset(node->arena, 0, node->used);
}
