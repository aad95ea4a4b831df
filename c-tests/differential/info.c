/* The environment, hints, and what fi_getinfo makes of them. */
#include <arpa/inet.h>

#include "differential.h"

enum flavor flavor;
uint32_t api_version;

static void set(const char *name, uint64_t value)
{
	if (value && CALL(setenv(name, (char *)value, 1), "%s=%s", name, (char *)value))
		abort();
}

#define TEXT (uintptr_t)

void choose_environment(void)
{
	begin_step(0);
	unsetenv("FI_EFA_ENABLE_SHM_TRANSFER");
	set("FI_EFA_ENABLE_SHM_TRANSFER", RARELY(3, TEXT "0", 0));
	set("FI_EFA_USE_DEVICE_RDMA", RARELY(5, 0, TEXT "0", TEXT "yes"));
	set("FI_EFA_USE_UNSOLICITED_WRITE_RECV", RARELY(8, 0, TEXT "0"));
	set("FI_EFA_USE_ZCPY_RX", RARELY(8, 0, TEXT "0"));
	set("FI_EFA_TX_SIZE", RARELY(8, 0, TEXT "512", TEXT "8192"));
	set("FI_EFA_RX_SIZE", RARELY(8, 0, TEXT "512", TEXT "16384"));
	set("FI_EFA_CQ_SIZE", RARELY(8, 0, TEXT "100", TEXT "20000"));
	set("FI_EFA_TX_QUEUE_SIZE", RARELY(8, 0, TEXT "40"));
	set("FI_EFA_INTER_MAX_MEDIUM_MESSAGE_SIZE", RARELY(8, 0, TEXT "16384"));
	set("FI_EFA_INTER_MIN_READ_MESSAGE_SIZE", RARELY(8, 0, TEXT "131072"));
	set("FI_EFA_IFACE", RARELY(12, 0, TEXT "efa_1", TEXT "efa_0,efa_1"));
	/* With the first and FI_EFA_USE_DEVICE_RDMA on, every program would crash. */
	set("FI_SOFTEFA_FAULTS", RARELY(10, 0, getenv("FI_EFA_USE_DEVICE_RDMA") ? 0 : TEXT "no-rdma", TEXT "no-rdma-write"));
}

static void answer_address(const char *name, const uint8_t *address, size_t len)
{
	char gid[INET6_ADDRSTRLEN];

	if (address)
		answer(" %s %s:%d (%zu)", name, inet_ntop(AF_INET6, address, gid, sizeof gid), address[16], len);
}

#define HEX(attr, field) ((attr)->field ? answer(" " #field " %#" PRIx64, (uint64_t)(attr)->field) : (void)0)
#define POINTER(attr, field) ((attr)->field ? answer(" open " #field) : (void)0)
#define NUMBER(attr, field) ((attr)->field ? answer(" " #field " %" PRIu64, (uint64_t)(attr)->field) : (void)0)

/* Each part is a line of its own, after `title`, or with no title an answer. Zeros are left out. */
static void describe(const struct fi_info *info, const char *title)
{
	const struct fi_tx_attr *tx = info->tx_attr;
	const struct fi_rx_attr *rx = info->rx_attr;
	const struct fi_ep_attr *ep = info->ep_attr;
	const struct fi_domain_attr *domain = info->domain_attr;

#define PART(name) (title ? ask("%s " name, title) : answer("; " name))
	PART("info");
	HEX(info, caps), HEX(info, mode), NUMBER(info, addr_format), POINTER(info, handle);
	answer_address("src", info->src_addr, info->src_addrlen);
	answer_address("dest", info->dest_addr, info->dest_addrlen);
	if (info->fabric_attr) {
		answer(" fabric %s", info->fabric_attr->name ?: "any");
		HEX(info->fabric_attr, api_version), POINTER(info->fabric_attr, fabric);
	}
	if (tx) {
		PART("tx");
		HEX(tx, caps), HEX(tx, mode), HEX(tx, op_flags), HEX(tx, msg_order), HEX(tx, comp_order), NUMBER(tx, inject_size);
		NUMBER(tx, size), NUMBER(tx, iov_limit), NUMBER(tx, rma_iov_limit), NUMBER(tx, tclass);
	}
	if (rx) {
		PART("rx");
		HEX(rx, caps), HEX(rx, mode), HEX(rx, op_flags), HEX(rx, msg_order), HEX(rx, comp_order);
		NUMBER(rx, total_buffered_recv), NUMBER(rx, size), NUMBER(rx, iov_limit);
	}
	if (ep) {
		PART("ep");
		NUMBER(ep, type), NUMBER(ep, protocol), NUMBER(ep, protocol_version), NUMBER(ep, max_msg_size);
		NUMBER(ep, msg_prefix_size), NUMBER(ep, max_order_raw_size), NUMBER(ep, max_order_war_size);
		NUMBER(ep, max_order_waw_size), HEX(ep, mem_tag_format), NUMBER(ep, tx_ctx_cnt), NUMBER(ep, rx_ctx_cnt);
		NUMBER(ep, auth_key_size);
	}
	if (domain) {
		PART("domain");
		answer(" %s", domain->name ?: "any");
		POINTER(domain, domain), NUMBER(domain, threading), NUMBER(domain, control_progress);
		NUMBER(domain, data_progress), NUMBER(domain, resource_mgmt), NUMBER(domain, av_type), HEX(domain, mr_mode);
		NUMBER(domain, mr_key_size), NUMBER(domain, cq_data_size), NUMBER(domain, cq_cnt), NUMBER(domain, ep_cnt);
		NUMBER(domain, tx_ctx_cnt), NUMBER(domain, rx_ctx_cnt), NUMBER(domain, max_ep_tx_ctx);
		NUMBER(domain, max_ep_rx_ctx), NUMBER(domain, max_ep_stx_ctx), NUMBER(domain, max_ep_srx_ctx);
		NUMBER(domain, cntr_cnt), NUMBER(domain, mr_iov_limit), HEX(domain, caps), HEX(domain, mode);
		NUMBER(domain, auth_key_size), NUMBER(domain, max_err_data), NUMBER(domain, mr_cnt), NUMBER(domain, tclass);
	}
	if (info->nic) {
		const struct fi_device_attr *device = info->nic->device_attr;
		const struct fi_link_attr *link = info->nic->link_attr;
		/* The fields that later releases have added to fi_domain_attr. */
		const uint64_t *later = (const void *)(domain + 1);

		answer(" later %" PRIx64 " %x %" PRIx64 " %" PRIx64, later[0], (uint32_t)later[1], later[2], later[3]);
		PART("nic");
		answer(" %s %s %s %s %s %s %s %s", device->name, device->device_id, device->device_version, device->vendor_id,
		       device->driver, device->firmware, link->address, link->network_type);
		NUMBER(link, mtu), NUMBER(link, speed), NUMBER(link, state);
		if (!AVOIDS(pci_address))
			NUMBER(info->nic->bus_attr, bus_type);
	}
}

static uint64_t any_cap(void)
{
	return ANY(FI_MSG, FI_TAGGED, FI_RMA, FI_ATOMIC, FI_SEND, FI_RECV, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE,
		   FI_MULTI_RECV, FI_DIRECTED_RECV, FI_SOURCE, FI_LOCAL_COMM, FI_REMOTE_COMM);
}

static uint64_t some_caps(int odds)
{
	uint64_t caps = 0;

	for (int count = ONE_IN(odds) ? 1 + CHOOSE(4) : 0; count; count--)
		caps |= RARELY(12, any_cap(), FI_HMEM, FI_FENCE, FI_RMA_EVENT, FI_TRIGGER, FI_COLLECTIVE, FI_SOURCE_ERR, FI_SHARED_AV);
	return caps;
}

enum { MR_BITS = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY };
#define ORDERS FI_ORDER_SAS, FI_ORDER_SAS | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAW, FI_ORDER_ATOMIC_WAR, FI_ORDER_RAW
#define VARY(field, ...) (field = RARELY(odds, field, __VA_ARGS__))

/* Changes each field once in so many times, often to what EFA lacks. */
static void vary(struct fi_info *hints, int odds)
{
	struct fi_tx_attr *tx = hints->tx_attr;
	struct fi_rx_attr *rx = hints->rx_attr;
	struct fi_ep_attr *ep = hints->ep_attr;
	struct fi_domain_attr *domain = hints->domain_attr;

	hints->caps ^= some_caps(odds / 4);
	hints->mode ^= RARELY(odds / 4, 0, FI_CONTEXT, FI_CONTEXT2, FI_RX_CQ_DATA, FI_LOCAL_MR, FI_ASYNC_IOV);
	VARY(hints->addr_format, FI_ADDR_EFA, FI_SOCKADDR, FI_ADDR_STR);
	tx->caps ^= some_caps(odds), rx->caps ^= some_caps(odds);
	VARY(tx->mode, FI_CONTEXT, FI_CONTEXT2), VARY(rx->mode, FI_CONTEXT, FI_CONTEXT2, FI_RX_CQ_DATA);
	VARY(tx->op_flags, FI_COMPLETION, FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE);
	VARY(rx->op_flags, FI_COMPLETION, FI_MULTI_RECV, FI_INJECT);
	VARY(tx->msg_order, ORDERS), VARY(rx->msg_order, ORDERS);
	VARY(tx->comp_order, FI_ORDER_STRICT), VARY(rx->comp_order, FI_ORDER_DATA), VARY(rx->total_buffered_recv, 4096);
	VARY(tx->inject_size, 8, 32, 64, 4096, 8000, 9000);
	VARY(tx->size, 300, 4097), VARY(rx->size, 300, 8193);
	VARY(tx->iov_limit, 1, 3, 5), VARY(rx->iov_limit, 1, 4, 5), VARY(tx->rma_iov_limit, 1, 2);
	VARY(tx->tclass, FI_TC_LOW_LATENCY, FI_TC_BULK_DATA), VARY(domain->tclass, FI_TC_LOW_LATENCY);
	VARY(ep->protocol, FI_PROTO_EFA, FI_PROTO_RXM), VARY(ep->protocol_version, 1, 4, 5);
	VARY(ep->max_msg_size, 4096, 8929, 1 << 30, 1ull << 31), VARY(ep->msg_prefix_size, 64);
	VARY(ep->max_order_raw_size, 8, 9000), VARY(ep->max_order_war_size, 8, 9000), VARY(ep->max_order_waw_size, 8, 9000);
	VARY(ep->mem_tag_format, 0xffff, UINT64_MAX), VARY(ep->auth_key_size, 4);
	VARY(ep->tx_ctx_cnt, 1, 2, FI_SHARED_CONTEXT), VARY(ep->rx_ctx_cnt, 1, 2, FI_SHARED_CONTEXT);
	VARY(domain->threading, FI_THREAD_SAFE, FI_THREAD_FID, FI_THREAD_DOMAIN, FI_THREAD_COMPLETION, FI_THREAD_ENDPOINT);
	VARY(domain->control_progress, FI_PROGRESS_AUTO, FI_PROGRESS_MANUAL);
	VARY(domain->data_progress, FI_PROGRESS_AUTO, FI_PROGRESS_MANUAL, 3);
	VARY(domain->resource_mgmt, FI_RM_DISABLED, FI_RM_ENABLED), VARY(domain->av_type, FI_AV_MAP, FI_AV_TABLE);
	domain->mr_mode ^= RARELY(odds / 4, 0, FI_MR_LOCAL, FI_MR_VIRT_ADDR, FI_MR_ALLOCATED, FI_MR_PROV_KEY, FI_MR_ENDPOINT);
	VARY(domain->mr_mode, 0, FI_MR_BASIC, FI_MR_SCALABLE, ~3, FI_MR_LOCAL);
	VARY(domain->mr_key_size, 2, 8), VARY(domain->cq_data_size, 4, 8), VARY(domain->cq_cnt, 1, 1000);
	VARY(domain->ep_cnt, 1, 1000), VARY(domain->tx_ctx_cnt, 1, 1000), VARY(domain->rx_ctx_cnt, 1, 1000);
	VARY(domain->max_ep_tx_ctx, 1, 2), VARY(domain->max_ep_rx_ctx, 1, 2), VARY(domain->max_ep_stx_ctx, 1);
	VARY(domain->max_ep_srx_ctx, 1), VARY(domain->cntr_cnt, 1), VARY(domain->mr_iov_limit, 1, 2);
	VARY(domain->caps, FI_LOCAL_COMM, FI_REMOTE_COMM, FI_SHARED_AV), VARY(domain->mode, FI_RESTRICTED_COMP);
	VARY(domain->auth_key_size, 4), VARY(domain->max_err_data, 64), VARY(domain->mr_cnt, 1, 1 << 20);
}

static uint32_t any_version(void)
{
	return RARELY(2, FI_VERSION(2, 6), FI_VERSION(1, 18), FI_VERSION(1, 17), FI_VERSION(1, 9), FI_VERSION(1, 5),
		      FI_VERSION(1, 20), FI_VERSION(2, 0), FI_VERSION(1, 4));
}

static struct fi_info *get(uint32_t version, const char *node, const char *service, uint64_t flags, struct fi_info *hints,
			   int most)
{
	struct fi_info *found = NULL;
	char title[32];
	int count = 0;

	ask("hints");
	if (hints)
		describe(hints, NULL);
	CALL(fi_getinfo(version, node, service, flags, hints, &found), "fi_getinfo(%#x, %s, %s, %#" PRIx64 ")", version,
	     node ?: "NULL", service ?: "NULL", flags);
	for (struct fi_info *info = found; info && count < most; info = info->next) {
		snprintf(title, sizeof title, "entry %d", count++);
		describe(info, title);
	}
	return found;
}

static void *copy(const void *bytes, size_t len)
{
	return memcpy(malloc(len), bytes, len);
}

void probe_getinfo(void)
{
	struct fi_info *hints = fi_allocinfo(), *all;
	char gid[INET6_ADDRSTRLEN];

	if (fi_getinfo(FI_VERSION(2, 6), NULL, NULL, 0, NULL, &all))
		abort();
	inet_ntop(AF_INET6, all->src_addr, gid, sizeof gid);
	hints->caps = ANY(0, FI_MSG, FI_TAGGED, FI_RMA, FI_MSG | FI_RMA, FI_RMA | FI_ATOMIC);
	hints->mode = ANY(0, FI_CONTEXT2, FI_CONTEXT2 | FI_MSG_PREFIX, FI_CONTEXT2 | FI_LOCAL_MR, UINT64_MAX);
	hints->domain_attr->mr_mode = ANY(MR_BITS | FI_MR_LOCAL, MR_BITS, 0, FI_MR_BASIC);
	hints->ep_attr->type = RARELY(3, FI_EP_UNSPEC, FI_EP_RDM, FI_EP_DGRAM, FI_EP_MSG);
	vary(hints, 40);
	const char *fabric = (char *)RARELY(4, 0, TEXT "efa", TEXT "efa-direct", TEXT "EFA");
	const char *domain = (char *)RARELY(8, 0, TEXT "efa_1-rdm", TEXT "efa_0-dgrm", TEXT "EFA_0-rdm", TEXT "efa_0");

	hints->fabric_attr->name = fabric ? strdup(fabric) : NULL;
	hints->domain_attr->name = domain ? strdup(domain) : NULL;
	if (ONE_IN(12)) {
		hints->src_addr = copy(all->src_addr, 32), hints->src_addrlen = RARELY(4, 32, 16);
		((uint8_t *)hints->src_addr)[RARELY(2, 31, 15, 16)] ^= CHOOSE(2);
	}
	if (ONE_IN(12))
		hints->dest_addr = copy(all->src_addr, 32), hints->dest_addrlen = RARELY(4, 32, 16);
	if (ONE_IN(15))
		free(hints->tx_attr), hints->tx_attr = NULL;
	if (ONE_IN(15))
		free(hints->rx_attr), hints->rx_attr = NULL;
	if (ONE_IN(15))
		free(hints->ep_attr), hints->ep_attr = NULL;
	if (ONE_IN(15))
		free(hints->domain_attr->name), free(hints->domain_attr), hints->domain_attr = NULL;

	const char *node = (char *)RARELY(10, 0, TEXT gid, TEXT "fe80::1", TEXT "127.0.0.1");
	const char *service = (char *)RARELY(15, 0, TEXT "7", TEXT "port");
	uint64_t flags = RARELY(10, 0, FI_SOURCE);

	fi_freeinfo(get(any_version(), node, service, flags, ONE_IN(30) ? NULL : hints, 6));
	fi_freeinfo(hints);
	fi_freeinfo(all);
}

/* Both nodes take the same step here, and so ask for the same, though perhaps of different devices. */
bool get_usable_info(struct node *node)
{
	struct fi_info *hints = fi_allocinfo();
	const char *faults = getenv("FI_SOFTEFA_FAULTS");
	bool is_apart = ONE_IN(3) && node->name == 'B' && !getenv("FI_EFA_IFACE");

	api_version = any_version();
	flavor = ANY(RDM, RDM, RDM, RDM, RDM, DIRECT, DIRECT, DIRECT, DGRAM);
	hints->fabric_attr->name = strdup(flavor == DIRECT ? "efa-direct" : "efa");
	hints->ep_attr->type = flavor == DGRAM ? FI_EP_DGRAM : FI_EP_RDM;
	hints->domain_attr->name = is_apart ? strdup(flavor == DGRAM ? "efa_1-dgrm" : "efa_1-rdm") : NULL;
	hints->caps = FI_MSG | RARELY(2, 0, FI_SOURCE);
	if (flavor == RDM) {
		hints->caps |= RARELY(10, FI_TAGGED | FI_RMA | FI_ATOMIC | FI_MULTI_RECV, FI_RMA) | RARELY(2, 0, FI_DIRECTED_RECV);
		/* Without FI_LOCAL_COMM, AWS's provider leaves its shm provider out. */
		hints->caps |= RARELY(3, FI_REMOTE_COMM, 0);
		hints->domain_attr->mr_mode = MR_BITS | RARELY(3, 0, FI_MR_LOCAL);
		hints->domain_attr->resource_mgmt = RARELY(10, FI_RM_UNSPEC, FI_RM_DISABLED);
		hints->tx_attr->msg_order = hints->rx_attr->msg_order = RARELY(3, FI_ORDER_SAS, 0);
		hints->mode = AVOIDS(prefix) ? 0 : FI_MSG_PREFIX;
	} else {
		hints->caps |= flavor == DIRECT && !faults ? RARELY(10, FI_RMA, 0) : 0;
		hints->domain_attr->mr_mode = MR_BITS | FI_MR_LOCAL;
		hints->mode = FI_CONTEXT2 | (flavor == DGRAM ? FI_MSG_PREFIX : RARELY(3, 0, FI_RX_CQ_DATA));
	}
	if (api_version < FI_VERSION(1, 5))
		hints->domain_attr->mr_mode = FI_MR_BASIC, hints->mode |= FI_LOCAL_MR;
	hints->domain_attr->threading = RARELY(3, FI_THREAD_UNSPEC, FI_THREAD_DOMAIN);
	if (flavor != DGRAM) {
		hints->tx_attr->op_flags = RARELY(4, 0, FI_COMPLETION, FI_DELIVERY_COMPLETE, FI_COMPLETION | FI_DELIVERY_COMPLETE);
		hints->rx_attr->op_flags = RARELY(4, 0, FI_COMPLETION);
	}
	/* AWS's provider takes long to make the buffers for queues of the default size. */
	hints->tx_attr->size = RARELY(100, 64, 0, 250);
	hints->rx_attr->size = RARELY(100, 64, 0, 250);
	vary(hints, 300);
	node->info = get(api_version, NULL, NULL, 0, hints, 1);
	fi_freeinfo(hints);
	return node->info;
}
