/* The life of each object, the event queue, and calls that must be turned down. */
#include "harness.h"

#include <dirent.h>
#include <poll.h>
#include <sys/mman.h>

static struct fid_eq *open_eq(enum fi_wait_obj wait)
{
	struct fi_eq_attr attr = {.size = 32, .flags = FI_WRITE, .wait_obj = wait};
	struct fid_eq *eq;

	OK(fi_eq_open(me.fabric, &attr, &eq, NULL));
	close_later(&eq->fid);
	return eq;
}

static void in_use_is_busy(void)
{
	struct fid_cntr *cntr;

	PREPARE();

	struct fid_eq *eq = open_eq(FI_WAIT_NONE);

	OK(fi_cntr_open(me.domain, &(struct fi_cntr_attr){0}, &cntr, NULL));
	close_later(&cntr->fid);
	OK(fi_ep_bind(me.ep, &cntr->fid, FI_READ));
	join();
	OK(fi_ep_bind(me.ep, &eq->fid, 0));

	struct fid *busy[] = {&me.fabric->fid, &me.cq->fid, &eq->fid};

	for (size_t i = 0; i < COUNT(busy); i++) {
		note("object %zu", i);
		EQUAL(fi_close(busy[i]), -FI_EBUSY);
	}
	swap_messages();
}

static void each_child_holds_its_fabric(void)
{
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_eq *eq;
	int cookie;

#define HOLDS(child, open) \
	OK(open); \
	CHECK(child->fid.context == &cookie); \
	EQUAL(fi_close(&fabric->fid), -FI_EBUSY); \
	OK(fi_close(&child->fid))

	OPEN_DOMAIN();
	OK(fi_fabric(me.info->fabric_attr, &fabric, NULL));
	HOLDS(eq, fi_eq_open(fabric, &(struct fi_eq_attr){0}, &eq, &cookie));
	HOLDS(domain, fi_domain(fabric, me.info, &domain, &cookie));
	OK(fi_close(&fabric->fid));
}

/* AWS's provider returns 0 and leaks the domain. Its children must stay usable, and close later. */
static void children_outlive_their_domain(void)
{
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_cntr *cntr;
	struct fid_mr *mr;
	struct fid_ep *ep;
	int cookie;

	OPEN_DOMAIN();
	OK(fi_fabric(me.info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, me.info, &domain, NULL));
	OK(fi_av_open(domain, &(struct fi_av_attr){0}, &av, &cookie));
	OK(fi_cq_open(domain, &(struct fi_cq_attr){0}, &cq, &cookie));
	OK(fi_cntr_open(domain, &(struct fi_cntr_attr){0}, &cntr, &cookie));
	OK(fi_mr_reg(domain, buffer(8, 1), 8, FI_SEND, 0, 0, 0, &mr, &cookie));
	OK(fi_endpoint(domain, me.info, &ep, &cookie));
	OK(fi_close(&domain->fid));
	EQUAL(fi_close(&fabric->fid), -FI_EBUSY);
	EQUAL(fi_cq_read(cq, NULL, 0), -FI_EAGAIN);

	struct fid *children[] = {&ep->fid, &mr->fid, &cntr->fid, &cq->fid, &av->fid};

	for (size_t i = 0; i < COUNT(children); i++) {
		CHECK(children[i]->context == &cookie);
		OK(fi_close(children[i]));
	}
}

static void endpoint_states(void)
{
	struct address address;
	struct fid_ep *bare;
	size_t len = sizeof address;

	PREPARE();
	OK(fi_endpoint(me.domain, me.info, &bare, NULL));
	close_later(&bare->fid);
	CHECK(fi_enable(bare) < 0);
	OK(fi_ep_bind(bare, &me.cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(bare));
	EQUAL(fi_inject(bare, "", 0, 0), -FI_EOPBADSTATE);
	CHECK(fi_ep_bind(bare, &me.domain->fid, 0) < 0);
	CHECK(fi_ep_bind(me.ep, &me.av->fid, 0) < 0);

	OK(fi_getname(&me.ep->fid, &address, &len));
	OK(memcmp(&address, (char[ADDRESS_SIZE]){0}, ADDRESS_SIZE));
	EQUAL(fi_inject(me.ep, "", 0, 0), -FI_EOPBADSTATE);
	join();
	len = 0;
	EQUAL(fi_getname(&me.ep->fid, NULL, &len), -FI_ETOOSMALL);
	EQUAL(len, ADDRESS_SIZE);
	fill(&address, sizeof address, BLANK);
	len = sizeof address;
	OK(fi_getname(&me.ep->fid, &address, &len));
	EQUAL(len, ADDRESS_SIZE);
	OK(memcmp(&address, me.info->src_addr, 16));
	verify(address.bytes + len, sizeof address - len, BLANK);
}

static int open_descriptors(void)
{
	DIR *dir = opendir("/proc/self/fd");
	int count = 0;

	while (readdir(dir))
		count++;
	closedir(dir);
	return count;
}

/* More endpoints than the device has queue pairs, each closed with work still posted. */
static void closing_frees_resources(void)
{
	uint8_t *in = buffer(8, BLANK), *out = buffer(8, 1);
	int descriptors = 0;

	OPEN_DOMAIN();
	for (int i = 0; i < 300; i++) {
		me.ep = open_endpoint(me.cq);
		join();

		void *recv = RECV(ANY_RANK, in, 8);

		done(SEND(0, out, 8));
		received(recv, in, 8, 1);
		RECV(ANY_RANK, in, 8);
		close_endpoint();
		OK(fi_av_remove(me.av, me.peer, 1, 0));
		if (i == 10)
			descriptors = open_descriptors();
	}
	settle();
	CHECK(open_descriptors() <= descriptors + 4);
}

static void eq_events(void)
{
	struct fi_eq_entry entry = {0};
	uint32_t event;

	OPEN_DOMAIN();

	struct fid_eq *eq = open_eq(FI_WAIT_UNSPEC);

	EQUAL(fi_eq_read(eq, &event, &entry, sizeof entry, 0), -FI_EAGAIN);
	EQUAL(fi_eq_readerr(eq, &(struct fi_eq_err_entry){0}, 0), -FI_EAGAIN);
	EQUAL(fi_eq_sread(eq, &event, &entry, sizeof entry, 10, 0), -FI_EAGAIN);
	for (entry.data = 0; entry.data < 5; entry.data++)
		EQUAL(fi_eq_write(eq, FI_NOTIFY, &entry, sizeof entry, 0), sizeof entry);
	for (int i = 0; i < 10; i++) {
		entry.data = event = 99;
		EQUAL(i % 2 ? fi_eq_sread(eq, &event, &entry, sizeof entry, -1, 0)
			    : fi_eq_read(eq, &event, &entry, sizeof entry, FI_PEEK),
		      sizeof entry);
		EQUAL(event, FI_NOTIFY);
		EQUAL(entry.data, i / 2);
	}
	EQUAL(fi_eq_read(eq, &event, &entry, sizeof entry, 0), -FI_EAGAIN);
}

static void eq_wait_descriptor(void)
{
	struct pollfd ready = {.events = POLLIN};
	struct fi_eq_entry entry = {0};
	uint32_t event;

	OPEN_DOMAIN();

	struct fid_eq *eq = open_eq(FI_WAIT_FD);
	struct fid *fid = &eq->fid;

	OK(fi_control(fid, FI_GETWAIT, &ready.fd));
	for (int i = 0; i < 2; i++) {
		OK(fi_trywait(me.fabric, &fid, 1));
		EQUAL(poll(&ready, 1, 0), 0);
		EQUAL(fi_eq_write(eq, FI_NOTIFY, &entry, sizeof entry, 0), sizeof entry);
		EQUAL(poll(&ready, 1, -1), 1);
		EQUAL(fi_trywait(me.fabric, &fid, 1), -FI_EAGAIN);
		EQUAL(fi_eq_read(eq, &event, &entry, sizeof entry, 0), sizeof entry);
	}
}

static void registration(void)
{
	uint8_t *buf = buffer(4096, 1);
	struct iovec iov[] = {{buf, 100}, {buf + 200, 100}};
	struct fi_mr_attr attr = {.mr_iov = iov, .iov_count = 1, .access = REMOTE_ACCESS};
	struct fid_mr *mr[3], *refused;

	/* All three ask for key 0, and the provider chooses for itself. */
	OPEN_DOMAIN(.caps = FI_RMA);
	OK(fi_mr_reg(me.domain, buf, 100, REMOTE_ACCESS, 0, 0, 0, &mr[0], NULL));
	OK(fi_mr_regv(me.domain, iov, 1, REMOTE_ACCESS, 0, 0, 0, &mr[1], NULL));
	OK(fi_mr_regattr(me.domain, &attr, 0, &mr[2]));
	for (int i = 0; i < 3; i++) {
		CHECK(fi_mr_desc(mr[i]));
		CHECK(fi_mr_key(mr[i]) <= UINT32_MAX);
		CHECK(fi_mr_key(mr[i]) != fi_mr_key(mr[(i + 1) % 3]));
		close_later(&mr[i]->fid);
	}
	CHECK(fi_mr_regv(me.domain, iov, 2, REMOTE_ACCESS, 0, 0, 0, &refused, NULL) < 0);
	attr.iface = FI_HMEM_CUDA;
	CHECK(fi_mr_regattr(me.domain, &attr, 0, &refused) < 0);
}

static void registration_checks_the_pages(void)
{
	const uint64_t writing[] = {FI_RECV, FI_READ, FI_REMOTE_WRITE};
	size_t page = getpagesize();
	uint8_t *map = mmap(NULL, 3 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct fid_mr *mr;

	OPEN_DOMAIN(.caps = FI_RMA);
	close_later(&register_memory(map, page, FI_SEND | FI_WRITE | FI_REMOTE_READ)->fid);
	for (size_t i = 0; i < COUNT(writing); i++)
		CHECK(fi_mr_reg(me.domain, map, page, writing[i], 0, 0, 0, &mr, NULL) < 0);
	OK(munmap(map + page, page));
	CHECK(fi_mr_reg(me.domain, map, 3 * page, FI_REMOTE_READ, 0, 0, 0, &mr, NULL) < 0);
	CHECK(fi_mr_reg(me.domain, NULL, SIZE_MAX, REMOTE_ACCESS, 0, 0, 0, &mr, NULL) < 0);
}

#define UNSUPPORTED(call) EQUAL(call, -FI_ENOSYS)

static void unsupported_calls(void)
{
	struct fid_pep *pep;
	struct fid_ep *ep;
	struct fid_stx *stx;
	struct fid_mc *mc;
	struct address address = {0};
	void *ops;

	START();
	UNSUPPORTED(fi_passive_ep(me.fabric, me.info, &pep, NULL));
	UNSUPPORTED(fi_scalable_ep(me.domain, me.info, &ep, NULL));
	UNSUPPORTED(fi_stx_context(me.domain, me.info->tx_attr, &stx, NULL));
	UNSUPPORTED(fi_tx_context(me.ep, 0, NULL, &ep, NULL));
	UNSUPPORTED(fi_rx_context(me.ep, 0, NULL, &ep, NULL));
	UNSUPPORTED(fi_connect(me.ep, &address, NULL, 0));
	UNSUPPORTED(fi_accept(me.ep, NULL, 0));
	UNSUPPORTED(fi_shutdown(me.ep, 0));
	UNSUPPORTED(fi_getpeer(me.ep, &address, &(size_t){sizeof address}));
	UNSUPPORTED(fi_join(me.ep, &address, 0, &mc, NULL));
	UNSUPPORTED(fi_barrier(me.ep, 0, NULL));
	UNSUPPORTED(fi_av_insertsym(me.av, "node", 1, "1", 1, me.peer, 0, NULL));
	UNSUPPORTED(fi_control(&me.av->fid, 12345, NULL));
	UNSUPPORTED(fi_open_ops(&me.cq->fid, "no such ops", 0, &ops, NULL));
	if (variant == PLAIN)
		return;
	UNSUPPORTED(fi_tinject(me.ep, "", 0, me.peer[0], 1));
	UNSUPPORTED(fi_trecv(me.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 1, 0, new_context()));
	UNSUPPORTED(fi_inject_atomic(me.ep, "", 1, me.peer[0], 0, 0, FI_UINT8, FI_SUM));
	UNSUPPORTED(fi_cancel(&me.ep->fid, new_context()));
}

#define REJECTED(call) \
	do { \
		ssize_t status = AT(call); \
		if (status >= 0 || status == -FI_EAGAIN) \
			fail("%s gave %zd", #call, status); \
	} while (0)

static void bad_attributes(void)
{
	struct fid_domain *domain;
	struct fid_ep *ep;
	struct fid_cq *cq;
	struct fid_av *av;
	struct fid_cntr *cntr;

	OPEN_DOMAIN();
	REJECTED(fi_cq_open(me.domain, &(struct fi_cq_attr){.format = 99}, &cq, NULL));
	REJECTED(fi_cq_open(me.domain, &(struct fi_cq_attr){.wait_obj = 99}, &cq, NULL));
	REJECTED(fi_av_open(me.domain, &(struct fi_av_attr){.name = "shared"}, &av, NULL));
	REJECTED(fi_av_open(me.domain, NULL, &av, NULL));
	REJECTED(fi_cntr_open(me.domain, &(struct fi_cntr_attr){.wait_obj = 99}, &cntr, NULL));
	REJECTED(fi_endpoint(me.domain, NULL, &ep, NULL));

	struct fi_info *info = fi_dupinfo(me.info);

	info->ep_attr->type = FI_EP_MSG;
	REJECTED(fi_endpoint(me.domain, info, &ep, NULL));
	info = fi_dupinfo(me.info);
	info->domain_attr->name = "efa_99-rdm";
	REJECTED(fi_domain(me.fabric, info, &domain, NULL));
}

static void bad_transfers(void)
{
	uint8_t *buf = buffer(128 * KIB, 1);
	void *context = new_context(), *desc[5];
	struct iovec iov[5];

	START(.caps = FI_RMA);
	for (size_t i = 0; i < COUNT(iov); i++) {
		iov[i] = (struct iovec){buf, 8};
		desc[i] = descriptor(buf, 8);
	}

	fi_addr_t peer = me.peer[!rank];
	struct fi_rma_iov remote[5] = {{1, 8, 1}};
	struct fi_msg_rma rma = {iov, desc, 1, peer, remote, COUNT(remote), context, 0};
	size_t too_long = variant == DIRECT ? me.info->tx_attr->inject_size + 1 : 128 * KIB;

	REJECTED(fi_send(me.ep, buf, 8, *desc, 12345, context));
	REJECTED(fi_send(me.ep, buf, 8, *desc, FI_ADDR_UNSPEC, context));
	REJECTED(fi_read(me.ep, buf, 8, *desc, 12345, 1, 1, context));
	REJECTED(fi_sendv(me.ep, iov, desc, me.info->tx_attr->iov_limit + 1, peer, context));
	REJECTED(fi_recvv(me.ep, iov, desc, me.info->rx_attr->iov_limit + 1, peer, context));
	REJECTED(fi_sendv(me.ep, NULL, desc, 1, peer, context));
	REJECTED(fi_sendmsg(me.ep, NULL, 0));
	REJECTED(fi_recvmsg(me.ep, NULL, 0));
	REJECTED(fi_inject(me.ep, buf, too_long, peer));
	REJECTED(fi_inject_write(me.ep, buf, too_long, peer, 1, 1));
	REJECTED(fi_writemsg(me.ep, &rma, 0));
	swap_messages();
}

static void claim_without_peek(void)
{
	struct fi_msg_tagged msg = {.addr = FI_ADDR_UNSPEC, .context = new_context()};

	START();
	REJECTED(fi_trecvmsg(me.ep, &msg, FI_CLAIM));
}

const struct test_case cases[] = {
	BOTH_FABRICS(in_use_is_busy, 2),
	BOTH_FABRICS(each_child_holds_its_fabric, 1),
	BOTH_FABRICS(children_outlive_their_domain, 1),
	BOTH_FABRICS(endpoint_states, 1),
	BOTH_FABRICS(closing_frees_resources, 1),
	CASE(eq_events, 1),
	CASE(eq_wait_descriptor, 1),
	BOTH_FABRICS(registration, 1),
	BOTH_FABRICS(registration_checks_the_pages, 1),
	BOTH_FABRICS(unsupported_calls, 1),
	DGRAM_CASE(unsupported_calls, 1),
	CASE(bad_attributes, 1),
	BOTH_FABRICS(bad_transfers, 2),
	TAGGED_CASE(claim_without_peek, 1),
	{0},
};
