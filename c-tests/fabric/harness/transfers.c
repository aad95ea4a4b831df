/* Posting a transfer in each of the forms that libfabric has for it. */
#include "internal.h"

/* A transfer's arguments, in each of the shapes that the calls take. */
struct call {
	struct vector vector;
	void *desc[MAX_PIECES];
	struct fi_rma_iov remote;
	struct fi_msg msg;
	struct fi_msg_tagged tmsg;
	struct fi_msg_rma rma;
	fi_addr_t addr;
	bool tagged;
};

static void prepare_call(struct transfer *t, struct call *c)
{
	struct iovec *iov = c->vector.iov;

	if (t->flags)
		t->form = MESSAGE;
	if (!t->context)
		t->context = new_context();
	c->vector = t->vector ? *t->vector : (struct vector){{{t->buf, t->len}}, t->buf != NULL};
	c->addr = t->peer == ANY_RANK ? FI_ADDR_UNSPEC : me.peer[t->peer];
	c->tagged = variant == TAGGED || t->tag;
	t->len = 0;
	c->desc[0] = NULL;

	size_t count = c->vector.count;

	for (size_t i = 0; i < count; i++) {
		/* Device memory cannot be injected. */
		if ((t->form >= INJECT || t->flags & FI_INJECT) && for_libfabric(iov[i].iov_base) != iov[i].iov_base)
			iov[i].iov_base = memcpy(allocate(iov[i].iov_len + 1), iov[i].iov_base, iov[i].iov_len);
		c->desc[i] = descriptor(iov[i].iov_base, iov[i].iov_len);
		iov[i].iov_base = for_libfabric(iov[i].iov_base);
		t->len += iov[i].iov_len;
	}
	t->buf = iov[0].iov_base;
	c->remote = (struct fi_rma_iov){t->window.addr, t->len, t->window.key};
	c->msg = (struct fi_msg){iov, c->desc, count, c->addr, t->context, t->data};
	c->tmsg = (struct fi_msg_tagged){iov, c->desc, count, c->addr, t->tag, t->ignore,
					 t->context, t->data};
	c->rma = (struct fi_msg_rma){iov, c->desc, count, c->addr, &c->remote, 1, t->context,
				     t->data};
}

static ssize_t try_tsend(struct transfer t, const struct call *c)
{
	switch (t.form) {
	case SIMPLE:
		return fi_tsend(me.ep, t.buf, t.len, *c->desc, c->addr, t.tag, t.context);
	case VECTOR:
		return fi_tsendv(me.ep, c->vector.iov, c->msg.desc, c->vector.count, c->addr, t.tag,
				 t.context);
	case DATA:
		return fi_tsenddata(me.ep, t.buf, t.len, *c->desc, t.data, c->addr, t.tag,
				    t.context);
	case INJECT:
		return fi_tinject(me.ep, t.buf, t.len, c->addr, t.tag);
	case INJECT_DATA:
		return fi_tinjectdata(me.ep, t.buf, t.len, t.data, c->addr, t.tag);
	default:
		return fi_tsendmsg(me.ep, &c->tmsg, t.flags);
	}
}

static ssize_t try_send(struct transfer t, const struct call *c)
{
	if (c->tagged)
		return try_tsend(t, c);
	switch (t.form) {
	case SIMPLE:
		return fi_send(me.ep, t.buf, t.len, *c->desc, c->addr, t.context);
	case VECTOR:
		return fi_sendv(me.ep, c->vector.iov, c->msg.desc, c->vector.count, c->addr,
				t.context);
	case DATA:
		return fi_senddata(me.ep, t.buf, t.len, *c->desc, t.data, c->addr, t.context);
	case INJECT:
		return fi_inject(me.ep, t.buf, t.len, c->addr);
	case INJECT_DATA:
		return fi_injectdata(me.ep, t.buf, t.len, t.data, c->addr);
	default:
		return fi_sendmsg(me.ep, &c->msg, t.flags);
	}
}

static ssize_t try_recv(struct transfer t, const struct call *c)
{
	switch (t.form) {
	case SIMPLE:
		return c->tagged ? fi_trecv(me.ep, t.buf, t.len, *c->desc, c->addr, t.tag, t.ignore,
					    t.context)
				 : fi_recv(me.ep, t.buf, t.len, *c->desc, c->addr, t.context);
	case VECTOR:
		return c->tagged ? fi_trecvv(me.ep, c->vector.iov, c->msg.desc, c->vector.count,
					     c->addr, t.tag, t.ignore, t.context)
				 : fi_recvv(me.ep, c->vector.iov, c->msg.desc, c->vector.count,
					    c->addr, t.context);
	default:
		return c->tagged ? fi_trecvmsg(me.ep, &c->tmsg, t.flags)
				 : fi_recvmsg(me.ep, &c->msg, t.flags);
	}
}

static ssize_t try_write(struct transfer t, const struct call *c)
{
	uint64_t addr = t.window.addr, key = t.window.key;

	switch (t.form) {
	case SIMPLE:
		return fi_write(me.ep, t.buf, t.len, *c->desc, c->addr, addr, key, t.context);
	case VECTOR:
		return fi_writev(me.ep, c->vector.iov, c->msg.desc, c->vector.count, c->addr, addr,
				 key, t.context);
	case DATA:
		return fi_writedata(me.ep, t.buf, t.len, *c->desc, t.data, c->addr, addr, key,
				    t.context);
	case INJECT:
		return fi_inject_write(me.ep, t.buf, t.len, c->addr, addr, key);
	case INJECT_DATA:
		return fi_inject_writedata(me.ep, t.buf, t.len, t.data, c->addr, addr, key);
	default:
		return fi_writemsg(me.ep, &c->rma, t.flags);
	}
}

static ssize_t try_read(struct transfer t, const struct call *c)
{
	uint64_t addr = t.window.addr, key = t.window.key;

	switch (t.form) {
	case SIMPLE:
		return fi_read(me.ep, t.buf, t.len, *c->desc, c->addr, addr, key, t.context);
	case VECTOR:
		return fi_readv(me.ep, c->vector.iov, c->msg.desc, c->vector.count, c->addr, addr,
				key, t.context);
	default:
		return fi_readmsg(me.ep, &c->rma, t.flags);
	}
}

static void *post(ssize_t attempt(struct transfer, const struct call *), struct transfer transfer)
{
	struct call call;

	prepare_call(&transfer, &call);
	POST(attempt(transfer, &call));
	return transfer.context;
}

void *post_send(struct transfer t)
{
	return post(try_send, t);
}

void *post_recv(struct transfer t)
{
	return post(try_recv, t);
}

void *post_write(struct transfer t)
{
	return post(try_write, t);
}

void *post_read(struct transfer t)
{
	return post(try_read, t);
}
