/* Calls that move no data. */
#include "differential.h"

static int any_option(void)
{
	return ANY(FI_OPT_MIN_MULTI_RECV, OPT_RNR_RETRY, OPT_HOMOGENEOUS, OPT_DEVICE_RDMA, OPT_UNSOLICITED, FI_OPT_FI_HMEM_P2P,
		   OPT_CUDA_API, OPT_SHARED_MEMORY, OPT_MAX_MSG_SIZE + CHOOSE(8), OPT_MAX_MSG_SIZE + CHOOSE(8), OPT_EMULATED_READ,
		   OPT_EMULATED_WRITE, OPT_EMULATED_ATOMICS, OPT_SENDS_IN_ORDER, OPT_WRITES_IN_ORDER, FI_OPT_CM_DATA_SIZE);
}

static size_t size_of_option(int name)
{
	bool is_size = name == FI_OPT_MIN_MULTI_RECV || name == OPT_RNR_RETRY || name >= OPT_MAX_MSG_SIZE;

	return RARELY(15, name == FI_OPT_FI_HMEM_P2P ? sizeof(int) : is_size ? sizeof(size_t) : sizeof(bool), 1, 4, 8);
}

void set_option(struct node *node)
{
	int name = any_option(), level = RARELY(40, FI_OPT_ENDPOINT, 1);
	size_t len = size_of_option(name);
	uint64_t value = name == OPT_RNR_RETRY ? ANY(7, 0, 3, 8) : name == FI_OPT_FI_HMEM_P2P ? CHOOSE(5) :
			 name == FI_OPT_MIN_MULTI_RECV ? multi_least :
			 size_of_option(name) == 8 && len == 8 ? ANY(64, 0, 1, 32, 4096, 8000, 10000, 1ull << 40) : CHOOSE(2);

	node->has_set_options |= name == OPT_UNSOLICITED || name == OPT_DEVICE_RDMA;
	CALL(fi_setopt(&node->ep->fid, level, name, &value, len), "%c fi_setopt(%d, %d, %" PRIu64 ", %zu)", node->name, level,
	     name < 0 ? name - OPT_RNR_RETRY + 100 : name, value, len);
}

static void get_option(struct node *node)
{
	int name = any_option();
	size_t len = size_of_option(name);
	uint64_t value = 0;

	CALL(fi_getopt(&node->ep->fid, FI_OPT_ENDPOINT, name, &value, &len), "%c fi_getopt(%d, %zu)", node->name,
	     name < 0 ? name - OPT_RNR_RETRY + 100 : name, len);
	answer(" value %" PRIu64 " len %zu", value, len);
}

static void control_flags(struct node *node)
{
	uint64_t flags = ANY(FI_TRANSMIT, FI_RECV, FI_TRANSMIT | FI_RECV, 0) | ANY(0, FI_COMPLETION, FI_FENCE);
	int command = ANY(FI_GETOPSFLAG, FI_SETOPSFLAG, FI_GETOPSFLAG, FI_BACKLOG);

	CALL(fi_control(&node->ep->fid, command, &flags), "%c fi_control(%s, %#" PRIx64 ")", node->name,
	     command == FI_GETOPSFLAG ? "FI_GETOPSFLAG" : command == FI_SETOPSFLAG ? "FI_SETOPSFLAG" : "FI_BACKLOG", flags);
	answer(" %#" PRIx64, flags);
}

/* With addresses that nobody has, since AWS's provider loses count of a peer that is removed and inserted again. */
static void change_av(struct node *node)
{
	uint8_t addresses[3][32], found[40] = { 0 };
	fi_addr_t got[3] = { 9, 9, 9 }, which = 2 + CHOOSE(3);
	size_t count = 1 + CHOOSE(3), len = ANY(32, 40, 8);
	uint64_t flags = RARELY(8, 0, FI_MORE, FI_SYNC_ERR, FI_READ);
	int errors[3] = { 0 };
	char text[80] = "";

	for (size_t i = 0; i < count; i++) {
		memcpy(addresses[i], node->address, 32);
		memcpy(addresses[i] + 16, (uint16_t[]){ 200 + CHOOSE(3), 0, 5, 0 }, 8);
		if (ONE_IN(12))
			memset(addresses[i], 0, 16);
		ask("address %zu", i), answer(" %d", *addresses[i] ? addresses[i][16] : 0);
	}
	size_t room = ANY(sizeof text, 10);

	ask("fi_av_straddr(%zu)", room), fi_av_straddr(node->av, addresses, text, &room), answer(" %s %zu", text, room);
	CALL(fi_av_insert(node->av, addresses, count, got, flags, errors), "%c fi_av_insert(%zu, %#" PRIx64 ")", node->name, count, flags);
	answer(" as %" PRId64 " %" PRId64 " %" PRId64, got[0], got[1], got[2]);
	if (ONE_IN(2)) {
		flags = RARELY(8, 0, FI_MORE);
		CALL(fi_av_remove(node->av, &which, 1, flags), "%c fi_av_remove(%" PRIu64 ", %#" PRIx64 ")", node->name, which, flags);
	}
	CALL(fi_av_lookup(node->av, which, found, &len), "%c fi_av_lookup(%" PRIu64 ", %zu)", node->name, which, len);
	answer(" len %zu QP %d qkey %d", len, found[16], found[20]);
}

static void ask_about_waits(struct node *node)
{
	int kind = ANY(0, 1, 2), value = -1;
	struct fid *fid = kind == 0 ? &node->cqs[0]->fid : kind == 1 ? (struct fid *)node->cntrs[0] : (struct fid *)node->eq;
	uint64_t room[8] = { 0 };

	/* Without a wait object, all but a CQ crash. */
	if (!fid || (kind != 0 && !node->can_wait[kind] && !FATALLY()))
		return;
	CALL(fi_control(fid, FI_GETWAITOBJ, &value), "%c FI_GETWAITOBJ of kind %d", node->name, kind), answer(" %d", value);
	CALL(fi_control(fid, FI_GETWAIT, room), "%c FI_GETWAIT", node->name);
	/* It may say "try again" for no reason. */
	ask("%c fi_trywait", node->name), value = fi_trywait(node->fabric, &fid, 1), answer_status(value == -FI_EAGAIN ? 0 : value);
}

static void read_nothing(struct node *node)
{
	struct fi_cq_err_entry entry = { 0 };

	CALL(fi_cq_readerr(node->cqs[0], &entry, 0), "%c fi_cq_readerr", node->name);
	if (ONE_IN(2))
		CALL(fi_cq_signal(node->cqs[0]), "%c fi_cq_signal", node->name);
	CALL(fi_cq_sread(node->cqs[0], &entry, 1, NULL, 0), "%c fi_cq_sread", node->name);
}

static void use_cntr(struct node *node)
{
	struct fid_cntr *cntr = node->cntrs[0];

	if (!cntr)
		return;
	CALL(ONE_IN(2) ? fi_cntr_add(cntr, 5) : fi_cntr_seterr(cntr, 2), "%c changes a counter", node->name);
	uint64_t threshold = fi_cntr_read(cntr) + CHOOSE(2);
	int timeout = node->can_wait[1] ? 100 : FATALLY() ? 10 : 0;

	if (!AVOIDS(cntr_wait) || node->info->domain_attr->threading == FI_THREAD_DOMAIN) {
		timeout *= !AVOIDS(cntr_wait) || !node->can_wait[1];
		CALL(fi_cntr_wait(cntr, threshold, timeout), "%c fi_cntr_wait(%" PRIu64 ", %d)", node->name, threshold, timeout);
	}
}

static void use_eq(struct node *node)
{
	uint64_t event[2] = { 7, 8 }, flags = RARELY(3, 0, FI_PEEK);
	uint32_t kind = 0;

	if (!node->eq)
		return;
	if (!ONE_IN(3))
		CALL(fi_eq_write(node->eq, FI_NOTIFY, event, sizeof event, 0), "%c fi_eq_write", node->name);
	size_t len = RARELY(4, sizeof event, 8);

	memset(event, 0, sizeof event);
	if (ONE_IN(2))
		CALL(fi_eq_sread(node->eq, &kind, event, len, 0, flags), "%c fi_eq_sread(%zu, %#" PRIx64 ")", node->name, len, flags);
	else
		CALL(fi_eq_read(node->eq, &kind, event, len, flags), "%c fi_eq_read(%zu, %#" PRIx64 ")", node->name, len, flags);
	answer(" kind %u %" PRIu64 " %" PRIu64, kind, event[0], event[1]);
}

static void ask_about_atomics(struct node *node)
{
	int type = CHOOSE(19), op = CHOOSE(21);
	uint64_t flags = RARELY(8, ANY(0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC), FI_TAGGED, FI_READ, FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC);
	struct fi_atomic_attr attr = { 0 };
	size_t count = 0;

	CALL(fi_query_atomic(node->domain, type, op, &attr, flags), "fi_query_atomic(type %d, op %d, %#" PRIx64 ")", type, op, flags);
	answer(" %zu of %zu", attr.count, attr.size);
	CALL(fi_fetch_atomicvalid(node->ep, type, op, &count), "fi_fetch_atomicvalid"), answer(" %zu", count);
}

static void use_sets(struct node *node)
{
	struct fi_wait_attr attr = { ANY(FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_POLLFD, FI_WAIT_YIELD, FI_WAIT_NONE), RARELY(10, 0, 1) };
	struct fid_wait *wait;
	struct fid_poll *poll;
	struct fid_cntr *cntr;
	void *contexts[2];

	if (!CALL(fi_wait_open(node->fabric, &attr, &wait), "fi_wait_open(%d, %" PRIu64 ")", attr.wait_obj, attr.flags)) {
		CALL(fi_wait(wait, 0), "fi_wait");
		if (!CALL(fi_cntr_open(node->domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_SET, .wait_set = wait }, &cntr, NULL),
			  "a counter in it")) {
			CALL(fi_cntr_add(cntr, 1), "fi_cntr_add");
			CALL(fi_wait(wait, 0), "fi_wait again");
			CALL(fi_close(&cntr->fid), "close the counter");
		}
		CALL(fi_close(&wait->fid), "close the wait set");
	}
	if (CALL(fi_poll_open(node->domain, &(struct fi_poll_attr){ RARELY(10, 0, 1) }, &poll), "fi_poll_open"))
		return;
	CALL(fi_poll_add(poll, &node->cqs[0]->fid, 0), "fi_poll_add of a CQ");
	CALL(fi_poll_add(poll, &node->av->fid, 0), "fi_poll_add of an AV");
	if (node->cntrs[0])
		CALL(fi_poll_add(poll, &node->cntrs[0]->fid, 0), "fi_poll_add of a counter");
	for (int i = 0; i < 2; i++)
		if (CALL(fi_poll(poll, contexts, 2), "fi_poll %d", i) > 0)
			answer(" %s", *contexts == &node->cntrs[0] ? "counter" : "CQ");
	CALL(fi_poll_del(poll, &node->cqs[0]->fid, 0), "fi_poll_del");
	CALL(fi_close(&poll->fid), "close the poll set");
}

static void open_ops(struct node *node)
{
	struct { int (*query_mr)(struct fid_mr *, uint16_t *); } *domain_ops;
	struct { bool (*query)(const char *); } *features;
	uint16_t attr[4];
	void *ops;

	if (!CALL(fi_open_ops(&node->domain->fid, "efa domain ops", 0, (void **)&domain_ops, NULL), "efa domain ops"))
		answer_status(domain_ops->query_mr(node->mrs[0], attr)), answer(" %d %d %d %d", attr[0], attr[1], attr[2], attr[3]);
	if (!CALL(fi_open_ops(&node->fabric->fid, "efa feature ops", 0, (void **)&features, NULL), "efa feature ops"))
		answer(" %d %d %d", features->query("mixed_hmem_iov"), features->query("other"), features->query(NULL));
	if (flavor != DIRECT || !AVOIDS(gda))
		CALL(fi_open_ops(&node->domain->fid, "efa gda ops", 0, &ops, NULL), "efa gda ops");
	CALL(fi_open_ops(&node->domain->fid, "other", 0, &ops, NULL), "other ops of the domain");
	CALL(fi_open_ops(&node->fabric->fid, "other", 0, &ops, NULL), "other ops of the fabric");
	CALL(fi_open_ops(&node->ep->fid, "other", 0, &ops, NULL), "other ops of the endpoint");
}

static void ask_for_what_efa_lacks(struct node *node)
{
	uint8_t name[40];
	size_t len = ANY(0, 16, 40);
	void *made;

	CALL(fi_scalable_ep(node->domain, node->info, (struct fid_ep **)&made, NULL), "fi_scalable_ep");
	CALL(fi_srx_context(node->domain, node->info->rx_attr, (struct fid_ep **)&made, NULL), "fi_srx_context");
	CALL(fi_stx_context(node->domain, node->info->tx_attr, (struct fid_stx **)&made, NULL), "fi_stx_context");
	CALL(fi_passive_ep(node->fabric, node->info, (struct fid_pep **)&made, NULL), "fi_passive_ep");
	CALL(fi_setname(&node->ep->fid, node->address, 32), "fi_setname");
	CALL(fi_av_insertsvc(node->av, "fe80::1", "1", NULL, 0, NULL), "fi_av_insertsvc");
	CALL(fi_mr_bind(node->mrs[0], &node->ep->fid, 0), "fi_mr_bind");
	CALL(fi_mr_enable(node->mrs[0]), "fi_mr_enable");
	CALL(fi_getname(&node->ep->fid, name, &len), "fi_getname(%zu)", len), answer(" %zu", len);
}

static void cancel(struct node *node)
{
	struct operation *op = &operations[CHOOSE(operation_count + 1)];

	if (op->is_receive && !op->is_tagged && op->from != FI_ADDR_UNSPEC && flavor == RDM && AVOIDS(directed_receives))
		return;
	CALL(fi_cancel(&node->ep->fid, &op->context), "%c fi_cancel(#%d)", node->name, number_of(op));
}

void control(struct node *node)
{
	static void (*const calls[])(struct node *) = {
		cancel, cancel, cancel, get_option, get_option, set_option, control_flags, change_av, ask_about_waits, read_nothing,
		use_cntr, use_eq, ask_about_atomics, use_sets, open_ops, ask_for_what_efa_lacks,
	};

	calls[CHOOSE(COUNT(calls))](node);
}
