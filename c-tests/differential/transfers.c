/* Data transfer calls, in every form. Each has memory of its own, so that none races with another. */
#include "differential.h"

enum form { PLAIN, VECTOR, MSG, DATA, INJECT, INJECT_DATA };
static const char *const forms[] = { "", "v", "msg", "data", "inject", "injectdata" };

/* A call's local buffers. */
struct buffers {
	struct iovec iov[4];
	void *desc[4];
	size_t count, len;
	char text[64];
};

size_t multi_len, multi_least;
static struct node *open_batch;

static size_t any_length(void)
{
	if (flavor == RDM)
		return ONE_IN(5) ? RARELY(12, ANY(20000, 65536, 65537, 200000), 1 << 20) : ANY(8, 0, 1, 100, 100, 4096, 4097, 8000, 9000);
	return ANY(8, 0, 32, 33, 100, 4000, 4096, 8928, 8929);
}

static struct fid_mr *any_mr(struct node *node, int odds, int *index)
{
	*index = RARELY(odds, 0, 1, 1, 2, 3, 3);
	return node->mrs[*index] ?: node->mrs[*index = 0];
}

static bool has_long_message(struct node *to)
{
	for (struct operation *op = operations; op < operations + operation_count; op++)
		if (op->peer == to && op->is_message && !op->is_over && (op->len > 16384 || op->awaits_delivery))
			return true;
	return false;
}

static struct buffers take_buffers(struct operation *op, size_t len, size_t most, bool is_source)
{
	struct node *node = op->node;
	struct buffers buffers = { .count = 1 + CHOOSE(most), .len = len };
	size_t prefix = op->is_message ? node->prefix : 0;
	uint8_t *at = take_memory(node, prefix + len);
	int mr;
	/* How much of a send arrives before a later packet fails is left to chance. */
	bool is_torn = flavor == RDM && is_source && op->is_message && buffers.count > 1 && len > 8000;
	bool may_strand = op->is_receive && AVOIDS(long_message) && has_long_message(node);
	void *desc = fi_mr_desc(is_torn || may_strand ? node->mrs[mr = 0] : any_mr(node, 12, &mr));
	bool may_lack = flavor == RDM && !(node->info->domain_attr->mr_mode & FI_MR_LOCAL) && !(node->info->mode & FI_LOCAL_MR);

	if (ONE_IN(may_lack ? 2 : 30))
		desc = NULL, mr = -1;
	for (size_t i = 0; is_source && i < len; i++)
		at[prefix + i] = (i + 7 * number_of(op)) % 61 + 1;
	op->len = len, op->has_odd_mr = mr > 0;
	op->fills[0] = (struct iovec){ at, is_source ? 0 : prefix + len };
	for (size_t i = 0; i < buffers.count; i++) {
		/* In whole elements of any atomic. */
		size_t part = i + 1 == buffers.count ? len : len / 16 * 8;

		buffers.iov[i] = (struct iovec){ at, part + prefix }, buffers.desc[i] = desc;
		at += part + prefix, len -= part, prefix = 0;
	}
	snprintf(buffers.text, sizeof buffers.text, "%zu bytes in %zu, MR %d", buffers.len, buffers.count, mr);
	return buffers;
}

static void *context_of(struct operation *op)
{
	return ONE_IN(40) ? NULL : &op->context;
}

static uint64_t ignored_flags(void)
{
	return RARELY(15, 0, FI_FENCE, FI_MATCH_COMPLETE, FI_COMMIT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_INJECT_COMPLETE, FI_SEND);
}

/* AWS's provider gives "try again" while it backs off from a peer, which is by chance. `settle` outlasts that. */
#define POST(op, call, format, ...) \
	(op->is_over = CALL(call, "%c #%d " format, op->node->name, number_of(op), __VA_ARGS__) != 0)

static void probe(struct node *node, uint64_t tag, uint64_t ignore, fi_addr_t from)
{
	struct operation *op = new_operation(node);
	bool may_discard = !AVOIDS(long_message) || !has_long_message(node);
	uint64_t flags = FI_PEEK | ANY(0, FI_CLAIM, FI_CLAIM, may_discard ? FI_DISCARD : 0);
	struct fi_msg_tagged msg = { .addr = from, .tag = tag, .ignore = ignore, .context = &op->context };

	op->is_peek = true;
	POST(op, fi_trecvmsg(node->ep, &msg, flags), "fi_trecvmsg(tag %" PRIu64 "/%" PRIu64 ", from %" PRId64 ", flags %#" PRIx64 ")",
	     tag, ignore, from, flags);
	if (!(flags & FI_CLAIM) || (settle(NULL), op->has_failed))
		return;
	struct buffers buffers = take_buffers(op, may_discard ? any_length() : 1 << 20, 2, false);

	flags = FI_CLAIM | (may_discard ? RARELY(3, 0, FI_DISCARD) : 0) | RARELY(4, FI_COMPLETION, 0);
	op->is_peek = flags & FI_DISCARD;
	msg.msg_iov = buffers.iov, msg.desc = buffers.desc, msg.iov_count = buffers.count;
	POST(op, fi_trecvmsg(node->ep, &msg, flags), "claims(%s, flags %#" PRIx64 ")", buffers.text, flags);
}

void receive(struct node *node)
{
	bool is_tagged = flavor == RDM ? CHOOSE(2) : FATALLY();
	uint64_t tag = CHOOSE(2), ignore = RARELY(3, 0, 1);
	fi_addr_t from = RARELY(4, FI_ADDR_UNSPEC, node->peers[0], node->peers[1]);

	if (flavor == RDM && is_tagged && ONE_IN(4))
		return probe(node, tag, ignore, from);
	for (struct operation *op = operations; op < operations + operation_count && AVOIDS(directed_receives); op++)
		if (op->node == node && op->is_receive && !op->is_over && op->is_tagged == is_tagged &&
		    (op->from == FI_ADDR_UNSPEC) != (from == FI_ADDR_UNSPEC))
			from = op->from;
	struct operation *op = new_operation(node);
	enum form form = ANY(PLAIN, VECTOR, MSG, MSG);
	uint64_t flags = form != MSG ? 0 : RARELY(3, FI_COMPLETION, 0) | ignored_flags();

	if (form == MSG && !is_tagged && multi_len && ONE_IN(2))
		flags |= FI_MULTI_RECV;
	bool is_multi = flavor == RDM && !is_tagged && (flags | (form == MSG ? 0 : node->info->rx_attr->op_flags)) & FI_MULTI_RECV;
	size_t len = is_multi ? multi_len ?: 9000 : ONE_IN(2) ? any_length() : flavor == RDM ? 1 << 20 : 8928;

	op->is_message = op->is_receive = true;
	if (AVOIDS(long_message) && has_long_message(node) && !is_multi)
		len = 1 << 20;
	struct buffers b = take_buffers(op, len, form == PLAIN || is_multi ? 1 : flavor == RDM ? 4 : 3, false);
	struct iovec one = *b.iov;
	void *context = context_of(op);
	struct fi_msg msg = { b.iov, b.desc, b.count, from, context, 0 };
	struct fi_msg_tagged tagged = { b.iov, b.desc, b.count, from, tag, ignore, context, 0 };

	op->is_multi = is_multi, op->is_tagged = is_tagged, op->from = from;
	POST(op, !is_tagged ? (form == PLAIN ? fi_recv(node->ep, one.iov_base, one.iov_len, *b.desc, from, context) :
			       form == VECTOR ? fi_recvv(node->ep, b.iov, b.desc, b.count, from, context) :
						fi_recvmsg(node->ep, &msg, flags)) :
		 form == PLAIN ? fi_trecv(node->ep, one.iov_base, one.iov_len, *b.desc, from, tag, ignore, context) :
		 form == VECTOR ? fi_trecvv(node->ep, b.iov, b.desc, b.count, from, tag, ignore, context) :
				  fi_trecvmsg(node->ep, &tagged, flags),
	     "fi_%srecv%s(%s, tag %" PRIu64 "/%" PRIu64 ", from %" PRId64 ", flags %#" PRIx64 "%s)", is_tagged ? "t" : "", forms[form],
	     b.text, tag, ignore, from, flags, context ? "" : ", no context");
}

/* What all transmissions have. */
struct transmission {
	struct operation *op;
	struct fid_ep *ep;
	enum form form;
	uint64_t flags, data;
	fi_addr_t to;
	void *context;
	char text[96];
};

static size_t shortest_receive(struct node *at)
{
	size_t least = SIZE_MAX;

	for (struct operation *op = operations; op < operations + operation_count; op++)
		if (op->node == at && op->is_receive && !op->is_over)
			least = op->is_multi || op->has_odd_mr ? 0 : op->len < least ? op->len : least;
	return least;
}

static bool has_met(struct node *from, struct node *to)
{
	for (struct operation *op = operations; op < operations + operation_count; op++)
		if (op->node == from && op->peer == to && (from != to || op->is_message) && op->was_waiting && op->was_posted && !op->has_failed)
			return true;
	return false;
}

static bool is_inject(const struct transmission *t)
{
	return t->form >= INJECT || t->flags & FI_INJECT;
}

static void send_message(struct transmission t)
{
	bool is_tagged = flavor == RDM && CHOOSE(2);
	uint64_t tag = CHOOSE(2);
	size_t len = is_inject(&t) ? RARELY(5, 8, 0, 32, 33, 4096, 4097, 8000) : any_length();

	if (AVOIDS(long_message) && len > 16384 && len > shortest_receive(t.op->peer))
		len = 100;
	if (AVOIDS(handshake_count) && len > 65537 && t.op->peer == t.op->node && !has_met(t.op->node, t.op->node))
		len = 65537;
	if (AVOIDS(multi_recv_overrun) && multi_len && !is_tagged && (len > multi_len || len > multi_least || len > 8760))
		len = multi_least < 100 ? multi_least : 100;
	t.op->awaits_delivery = t.flags & FI_DELIVERY_COMPLETE || t.op->node->has_default_delivery;
	t.op->is_message = true;
	struct buffers b = take_buffers(t.op, len, t.form == VECTOR || t.form == MSG ? (flavor == RDM ? 4 : 2) : 1, true);
	void *at = b.iov->iov_base;
	struct fi_msg msg = { b.iov, b.desc, b.count, t.to, t.context, t.data };
	struct fi_msg_tagged tagged = { b.iov, b.desc, b.count, t.to, tag, 0, t.context, t.data };

	len = b.iov->iov_len;
	POST(t.op, !is_tagged ? (t.form == PLAIN ? fi_send(t.ep, at, len, *b.desc, t.to, t.context) :
				 t.form == VECTOR ? fi_sendv(t.ep, b.iov, b.desc, b.count, t.to, t.context) :
				 t.form == MSG ? fi_sendmsg(t.ep, &msg, t.flags) :
				 t.form == DATA ? fi_senddata(t.ep, at, len, *b.desc, t.data, t.to, t.context) :
				 t.form == INJECT ? fi_inject(t.ep, at, len, t.to) : fi_injectdata(t.ep, at, len, t.data, t.to)) :
		   t.form == PLAIN ? fi_tsend(t.ep, at, len, *b.desc, t.to, tag, t.context) :
		   t.form == VECTOR ? fi_tsendv(t.ep, b.iov, b.desc, b.count, t.to, tag, t.context) :
		   t.form == MSG ? fi_tsendmsg(t.ep, &tagged, t.flags) :
		   t.form == DATA ? fi_tsenddata(t.ep, at, len, *b.desc, t.data, t.to, tag, t.context) :
		   t.form == INJECT ? fi_tinject(t.ep, at, len, t.to, tag) : fi_tinjectdata(t.ep, at, len, t.data, t.to, tag),
	     "fi_%ssend%s(%s, tag %" PRIu64 ", %s)", is_tagged ? "t" : "", forms[t.form], b.text, tag, t.text);
	if (is_inject(&t))
		memset(at, 0, len);
}

/* Memory at the peer, in one or two ranges. Gives their count. */
static size_t take_target(struct transmission *t, size_t len, int odds, bool may_split, struct fi_rma_iov ranges[2])
{
	uint8_t *at = take_memory(t->op->peer, len);
	int mr;
	uint64_t key = fi_mr_key(any_mr(t->op->peer, odds, &mr));
	/* With an MR of its own domain that does not allow it, AWS's provider applies an atomic at an address left to chance. */
	if (t->op->is_atomic && mr != 3)
		key = fi_mr_key(t->op->peer->mrs[mr = 0]);
	size_t first = t->form == MSG && flavor == RDM && len >= 16 && may_split && !(is_one_sided && AVOIDS(poll_count)) && ONE_IN(6) ? len / 16 * 8 : len;

	for (size_t i = 0; i < len; i++)
		at[i] = (i + number_of(t->op)) % 53 + 1;
	t->op->fills[1] = (struct iovec){ at, len };
	ranges[0] = (struct fi_rma_iov){ (uintptr_t)at, first, key };
	ranges[1] = (struct fi_rma_iov){ (uintptr_t)at + first, len - first, key };
	sprintf(strchr(t->text, '\0'), ", %d of its MR %d", 1 + (first < len), mr);
	return 1 + (first < len);
}

/* Whether AWS's provider may carry out RMA in software, where a bad key is fatal to the target. */
static bool may_emulate(const struct transmission *t, size_t parts)
{
	bool reads = false, writes = false;

	for (int i = 0; i < 2; i++) {
		bool answers[2] = { false, false };

		for (int which = 0; which < 2 && nodes[i].ep; which++)
			fi_getopt(&nodes[i].ep->fid, FI_OPT_ENDPOINT, OPT_EMULATED_READ + which, &answers[which], &(size_t){ 1 });
		reads |= answers[0] || nodes[i].has_set_options, writes |= answers[1];
	}
	return flavor == RDM && (reads || writes || (t->flags & FI_REMOTE_CQ_DATA && parts > 1));
}

static void rma(struct transmission t)
{
	bool is_silent = !t.context || (t.op->node->is_selective && !(t.flags & FI_COMPLETION));
	bool is_read = t.form <= MSG && ONE_IN(2) && !(flavor == DIRECT && is_silent && AVOIDS(miscount));
	size_t len = is_inject(&t) && !is_read ? RARELY(5, 8, 0, 4096, 4097) : flavor == RDM ? any_length() : ANY(8, 0, 100, 100000);
	bool has_parts = (t.form == VECTOR || t.form == MSG) && !is_inject(&t);
	struct buffers b = take_buffers(t.op, len, !has_parts ? 1 : flavor == RDM ? 4 : 1 + (ONE_IN(8) && !(t.flags & FI_MORE && AVOIDS(batch))), !is_read);
	struct fi_rma_iov far[2];
	size_t count = take_target(&t, len, may_emulate(&t, 2) ? 1500 : 8, true, far);
	struct fi_msg_rma msg = { b.iov, b.desc, b.count, t.to, far, count, t.context, t.data };
	void *at = b.iov->iov_base;

	if (flavor == RDM ? t.form >= INJECT && t.op->node->has_cntrs && AVOIDS(miscount) : t.form == INJECT_DATA && !len && AVOIDS(empty_inject_data))
		return (void)(t.op->is_over = true);
	POST(t.op, is_read ? (t.form == PLAIN ? fi_read(t.ep, at, len, *b.desc, t.to, far->addr, far->key, t.context) :
			      t.form == VECTOR ? fi_readv(t.ep, b.iov, b.desc, b.count, t.to, far->addr, far->key, t.context) :
						 fi_readmsg(t.ep, &msg, t.flags)) :
		   t.form == PLAIN ? fi_write(t.ep, at, len, *b.desc, t.to, far->addr, far->key, t.context) :
		   t.form == VECTOR ? fi_writev(t.ep, b.iov, b.desc, b.count, t.to, far->addr, far->key, t.context) :
		   t.form == MSG ? fi_writemsg(t.ep, &msg, t.flags) :
		   t.form == DATA ? fi_writedata(t.ep, at, len, *b.desc, t.data, t.to, far->addr, far->key, t.context) :
		   t.form == INJECT ? fi_inject_write(t.ep, at, len, t.to, far->addr, far->key) :
				      fi_inject_writedata(t.ep, at, len, t.data, t.to, far->addr, far->key),
	     "fi_%s%s(%s, %s)", is_read ? "read" : "write", forms[t.form], b.text, t.text);
	if (is_inject(&t) && !is_read)
		memset(at, 0, len);
}

static void atomic(struct transmission t)
{
	static const size_t sizes[] = { 1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 8 };
	int family = t.form >= INJECT ? 0 : CHOOSE(3), type = (FI_UINT64 + CHOOSE(11)) % 11;
	int op = family == 2 ? FI_CSWAP + CHOOSE(7) : (FI_SUM + CHOOSE(12)) % 12;
	uint64_t kind = family == 2 ? FI_COMPARE_ATOMIC : family ? FI_FETCH_ATOMIC : 0;

	if (fi_query_atomic(t.op->node->domain, type, op, NULL, kind) && !FATALLY())
		op = family == 2 ? FI_CSWAP : FI_SUM;
	size_t size = sizes[type], len = ANY(8, 16, 64, 4000);
	struct buffers b = take_buffers(t.op, len, t.form == VECTOR || t.form == MSG ? 2 : 1, true);
	struct fi_rma_iov far[2];
	t.op->is_atomic = true;
	size_t count = take_target(&t, len, 1500, family != 2 || !AVOIDS(split_compare), far);
	struct fi_ioc in[2] = { { b.iov[0].iov_base, b.iov[0].iov_len / size }, { b.iov[1].iov_base, b.iov[1].iov_len / size } };
	struct fi_ioc result = { take_memory(t.op->node, len), len / size }, compare = { take_memory(t.op->node, len), len / size };
	struct fi_rma_ioc targets[] = { { far[0].addr, far[0].len / size, far[0].key }, { far[1].addr, far[1].len / size, far[1].key } };
	struct fi_msg_atomic msg = { in, b.desc, b.count, t.to, targets, count, type, op, t.context, t.data };
	void **descs = FATALLY() ? NULL : b.desc;

	memcpy(compare.addr, t.op->fills[1].iov_base, len / 2);
	t.op->fills[0] = (struct iovec){ result.addr, len };
#define AT t.to, far->addr, far->key, type, op
	POST(t.op, t.form >= INJECT ? fi_inject_atomic(t.ep, in->addr, in->count, AT) :
		   t.form == MSG ? (family == 0 ? fi_atomicmsg(t.ep, &msg, t.flags) :
				    family == 1 ? fi_fetch_atomicmsg(t.ep, &msg, &result, descs, 1, t.flags) :
						  fi_compare_atomicmsg(t.ep, &msg, &compare, b.desc, 1, &result, descs, 1, t.flags)) :
		   t.form == VECTOR ? (family == 0 ? fi_atomicv(t.ep, in, b.desc, b.count, AT, t.context) :
				       family == 1 ? fi_fetch_atomicv(t.ep, in, b.desc, b.count, &result, descs, 1, AT, t.context) :
				       fi_compare_atomicv(t.ep, in, b.desc, b.count, &compare, b.desc, 1, &result, descs, 1, AT, t.context)) :
		   family == 0 ? fi_atomic(t.ep, in->addr, in->count, *b.desc, AT, t.context) :
		   family == 1 ? fi_fetch_atomic(t.ep, in->addr, in->count, *b.desc, result.addr, *b.desc, AT, t.context) :
		   fi_compare_atomic(t.ep, in->addr, in->count, *b.desc, compare.addr, *b.desc, result.addr, *b.desc, AT, t.context),
	     "fi_%satomic%s(type %d, op %d, %s, %s%s)", family == 2 ? "compare_" : family ? "fetch_" : "", forms[t.form], type, op,
	     b.text, t.text, descs ? "" : ", no descriptors");
}

/* The device keeps no order, so on its own only one send at a time has a certain outcome. */
static bool is_sending(struct node *to)
{
	for (struct operation *op = operations; op < operations + operation_count; op++)
		if ((op->peer == to || flavor == DGRAM) && op->may_wait)
			return true;
	return false;
}

void transmit(struct node *from)
{
	struct node *to = ONE_IN(8) ? from : &nodes[from == nodes];
	struct transmission t = { .ep = from->ep, .form = ANY(PLAIN, VECTOR, MSG, MSG, MSG, DATA, INJECT, INJECT_DATA),
				  .to = from->peers[to - nodes] };
	int kind = flavor == RDM ? ANY(0, 0, 1, 1, 2) : RARELY(flavor == DIRECT ? 2 : 20, 0, 1, 1, 1, 1, 1, 1, 2);

	if (from->is_silenced || (t.to == FI_ADDR_NOTAVAIL && !FATALLY()) || (flavor != RDM && is_sending(to)))
		return;
	for (struct operation *op = operations; op < operations + operation_count; op++)
		if (flavor == RDM && op->may_wait && op->has_odd_mr && op->is_message && AVOIDS(failed_send))
			return;
	/* Between unexpected messages from a known and an unknown sender, no order is promised. */
	if (kind == 0 && to == from && from->peers[from == nodes] == FI_ADDR_NOTAVAIL)
		return;
	if (kind == 1 && flavor == RDM && !to->ep && AVOIDS(closed_peer))
		return;
	if (kind == 2 && !to->ep && from->has_cntrs && AVOIDS(miscount))
		return;
	bool may_batch = flavor != RDM || has_met(from, to) || !AVOIDS(early_batch);

	t.op = new_operation(from), t.op->peer = to, t.context = context_of(t.op);
	if (t.form == MSG)
		t.flags = RARELY(3, FI_COMPLETION, 0) | RARELY(3, 0, FI_REMOTE_CQ_DATA) | RARELY(4, 0, FI_DELIVERY_COMPLETE) |
			  RARELY(6, 0, FI_INJECT) | RARELY(8, 0, may_batch ? FI_MORE : 0) | ignored_flags();
	if ((t.flags & FI_INJECT || (flavor == DGRAM && from->is_stopped)) && AVOIDS(batch))
		t.flags &= ~FI_MORE;
	/* Where entries have no flags, that of a write cannot be told from others. */
	if (kind == 1 && flavor == RDM && to->entry_size == 8 && AVOIDS(stale_fields))
		t.flags &= ~FI_REMOTE_CQ_DATA, t.form = t.form == DATA || t.form == INJECT_DATA ? PLAIN : t.form;
	if (t.form == MSG || t.form == DATA || t.form == INJECT_DATA)
		t.data = RARELY(4, 0x1234, 0x1122334455667788);
	snprintf(t.text, sizeof t.text, "to %c, flags %#" PRIx64 ", data %#" PRIx64 "%s", to->name, t.flags, t.data,
		 t.context ? "" : ", no context");
	(kind == 0 ? send_message : kind == 1 ? rma : atomic)(t);
	t.op->was_posted = t.op->may_wait = !t.op->is_over;
	open_batch = t.flags & FI_MORE ? from : open_batch;
}

/* On fabric efa, any packet of the protocol's own would start a batch, at a time that is left to chance. */
void end_batches(void)
{
	struct node *node = open_batch;

	open_batch = NULL;
	for (int i = 0; node && flavor == RDM && i < 2; i++)
		if (node->peers[i] != FI_ADDR_NOTAVAIL)
			return (void)CALL(fi_tinject(node->ep, NULL, 0, node->peers[i], 100), "%c ends its batch", node->name);
}

void flood(struct node *from)
{
	struct node *to = &nodes[from == nodes];
	uint8_t *bytes = take_memory(from, from->prefix + 8);
	long taken = 0, error = 0;

	if (from->peers[to - nodes] == FI_ADDR_NOTAVAIL || from->is_silenced || is_sending(to) || !to->ep)
		return;
	while (taken < 5000 && !(error = fi_inject(from->ep, bytes, from->prefix + 8, from->peers[to - nodes])))
		taken++;
	CALL(error, "%c injects until it cannot", from->name), answer(" after %ld", taken);
}
