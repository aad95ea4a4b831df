/* What fi_getinfo offers, and how hints narrow it. */
#include "harness.h"

#include <arpa/inet.h>

#define COMM (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define BASIC_MR (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
#define ORDER \
	(FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | \
	 FI_ORDER_ATOMIC_WAW)

static struct fi_info *query(const struct fi_info *hints)
{
	struct fi_info *info;

	OK(fi_getinfo(API, NULL, NULL, 0, hints, &info));
	return info;
}

static struct fi_info *with_caps(uint64_t caps)
{
	struct fi_info *hints = new_hints();

	hints->caps = caps;
	return query(hints);
}

/* Changes one hint, which must rule the variant's entry out. */
#define REFUSED(field, value) \
	do { \
		struct fi_info *hints = new_hints(), *info; \
		hints->field = value; \
		EQUAL(fi_getinfo(API, NULL, NULL, 0, hints, &info), -FI_ENODATA); \
	} while (0)

/* Changes one hint, which must come back as it was asked for. */
#define GRANTED(field, value) \
	do { \
		struct fi_info *hints = new_hints(); \
		hints->field = value; \
		EQUAL(query(hints)->field, value); \
	} while (0)

static void listing(void)
{
	const char *const want[][2] = {
		{"efa-direct", "efa_0-rdm"}, {"efa", "efa_0-rdm"}, {"efa", "efa_0-dgrm"}};
	struct fi_info *all;
	size_t seen = 0;

	/* With every provider loaded, a utility provider has the chance to stack on this one. */
	unsetenv("FI_PROVIDER");
	unsetenv("FI_SOFTEFA_DEVICES");
	OK(fi_getinfo(fi_version(), NULL, NULL, 0, NULL, &all));
	for (struct fi_info *info = all; info; info = info->next) {
		if (!strstr(info->fabric_attr->prov_name, provider))
			continue;
		CHECK(seen < COUNT(want));
		SAME_TEXT(info->fabric_attr->prov_name, provider);
		SAME_TEXT(info->fabric_attr->name, want[seen][0]);
		SAME_TEXT(info->domain_attr->name, want[seen][1]);
		EQUAL(info->ep_attr->type, ++seen < 3 ? FI_EP_RDM : FI_EP_DGRAM);
		CHECK(strstr(fi_tostr(info, FI_TYPE_INFO), "FI_PROTO_EFA"));
	}
	EQUAL(seen, COUNT(want));
	fi_freeinfo(all);
}

static void attributes(void)
{
	bool full = variant == PLAIN, dgram = variant == DGRAM;
	uint64_t caps = FI_MSG | FI_SOURCE | COMM | (dgram ? 0 : FI_RMA) |
			(full ? FI_TAGGED | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV : 0);
	struct fi_info *info = with_caps(caps);

	EQUAL(info->caps & caps, caps);
	EQUAL(info->mode, full ? 0 : FI_CONTEXT2 | (dgram ? FI_MSG_PREFIX : 0));
	EQUAL(info->addr_format, FI_ADDR_EFA);
	EQUAL(info->src_addrlen, ADDRESS_SIZE);
	CHECK(info->src_addr);

	EQUAL(info->ep_attr->protocol, FI_PROTO_EFA);
	EQUAL(info->ep_attr->max_msg_size, full ? SIZE_MAX : dgram ? PACKET_SIZE : GIB);
	EQUAL(info->ep_attr->msg_prefix_size, dgram ? 40 : 0);
	EQUAL(info->ep_attr->mem_tag_format >> 63, full);

	EQUAL(info->tx_attr->inject_size, full ? 4096 : 32);
	EQUAL(info->tx_attr->size, 4096);
	EQUAL(info->rx_attr->size, 8192);
	EQUAL(info->tx_attr->iov_limit, full ? 4 : 2);
	EQUAL(info->rx_attr->iov_limit, full ? 4 : 3);
	EQUAL(info->tx_attr->rma_iov_limit, !dgram);

	EQUAL(info->domain_attr->mr_mode, BASIC_MR | (full ? 0 : FI_MR_LOCAL));
	EQUAL(info->domain_attr->threading, dgram ? FI_THREAD_DOMAIN : FI_THREAD_SAFE);
	EQUAL(info->domain_attr->resource_mgmt, dgram ? FI_RM_DISABLED : FI_RM_ENABLED);
	EQUAL(info->domain_attr->data_progress, full ? FI_PROGRESS_MANUAL : FI_PROGRESS_AUTO);
	EQUAL(info->domain_attr->mr_key_size, 4);
	EQUAL(info->domain_attr->cq_data_size, 4);
	EQUAL(info->domain_attr->mr_iov_limit, 1);
	EQUAL(info->domain_attr->ep_cnt, 256);
	EQUAL(info->domain_attr->cq_cnt, 512);
	EQUAL(info->domain_attr->mr_cnt, 262144);
	EQUAL(info->domain_attr->max_ep_tx_ctx, 1);
	EQUAL(info->domain_attr->max_ep_rx_ctx, 1);
	EQUAL(info->domain_attr->max_ep_stx_ctx, 0);
}

/* The description must outlive the entry that it was copied from. */
static void nic(void)
{
	struct fi_info *original = with_caps(FI_MSG), *info = fi_dupinfo(original);
	struct fid_nic *nic = info->nic;

	fi_freeinfo(original);
	CHECK(nic && nic->device_attr && nic->bus_attr && nic->link_attr);
	SAME_TEXT(nic->device_attr->name, "efa_0");
	SAME_TEXT(nic->device_attr->vendor_id, "0x1d0f");
	SAME_TEXT(nic->device_attr->device_id, "0xefa1");
	SAME_TEXT(nic->link_attr->network_type, "Ethernet");
	EQUAL(nic->bus_attr->bus_type, FI_BUS_UNKNOWN);
	EQUAL(nic->link_attr->state, FI_LINK_UP);
	EQUAL(nic->link_attr->speed, 100000000000);
	CHECK(nic->link_attr->mtu && nic->link_attr->address);
	CHECK(strstr(fi_tostr(info, FI_TYPE_INFO), "0x1d0f"));
	fi_freeinfo(info);
}

static void refused_everywhere(void)
{
	REFUSED(caps, FI_MSG | FI_HMEM);
	REFUSED(caps, FI_MSG | FI_FENCE);
	REFUSED(caps, FI_RMA | FI_RMA_EVENT);
	REFUSED(caps, FI_MSG | FI_SOURCE | FI_SOURCE_ERR);
	REFUSED(caps, FI_MSG | FI_MULTICAST);
	REFUSED(caps, FI_MSG | FI_TRIGGER);
	REFUSED(caps, FI_COLLECTIVE);
	REFUSED(addr_format, FI_SOCKADDR_IN);
	REFUSED(ep_attr->type, FI_EP_MSG);
	REFUSED(ep_attr->protocol, FI_PROTO_UDP);
	REFUSED(ep_attr->tx_ctx_cnt, 2);
	REFUSED(fabric_attr->name, "other");
	REFUSED(domain_attr->name, "efa_99-rdm");
	REFUSED(domain_attr->cq_data_size, 8);
	REFUSED(tx_attr->msg_order, FI_ORDER_RMA_WAW);
	REFUSED(tx_attr->inject_size, MIB);
	REFUSED(tx_attr->iov_limit, 5);
	REFUSED(tx_attr->rma_iov_limit, 2);
	REFUSED(tx_attr->size, MIB);
	REFUSED(rx_attr->iov_limit, 5);
	REFUSED(rx_attr->size, MIB);
}

static void refused_on_thin_endpoints(void)
{
	REFUSED(caps, FI_TAGGED);
	REFUSED(caps, FI_ATOMIC);
	REFUSED(caps, FI_MSG | FI_DIRECTED_RECV);
	REFUSED(caps, FI_MSG | FI_MULTI_RECV);
	REFUSED(mode, FI_MSG_PREFIX | FI_CONTEXT);
	REFUSED(domain_attr->mr_mode, BASIC_MR);
	REFUSED(tx_attr->msg_order, FI_ORDER_SAS);
	REFUSED(ep_attr->max_msg_size, GIB + 1);
	if (variant == DGRAM) {
		REFUSED(caps, FI_RMA);
		REFUSED(mode, FI_CONTEXT2);
	} else {
		EQUAL(with_caps(FI_MSG)->ep_attr->max_msg_size, PACKET_SIZE);
	}
}

static void granted(void)
{
	GRANTED(domain_attr->threading, FI_THREAD_DOMAIN);
	GRANTED(domain_attr->threading, FI_THREAD_COMPLETION);
	GRANTED(domain_attr->threading, FI_THREAD_SAFE);
	GRANTED(domain_attr->av_type, FI_AV_MAP);
	GRANTED(domain_attr->av_type, FI_AV_TABLE);
	GRANTED(domain_attr->data_progress, FI_PROGRESS_MANUAL);
	GRANTED(domain_attr->resource_mgmt, FI_RM_DISABLED);
	GRANTED(domain_attr->resource_mgmt, FI_RM_ENABLED);
	GRANTED(tx_attr->op_flags, FI_COMPLETION | FI_DELIVERY_COMPLETE);
	GRANTED(rx_attr->op_flags, FI_COMPLETION);
	GRANTED(addr_format, FI_ADDR_EFA);
	if (variant == PLAIN) {
		GRANTED(tx_attr->msg_order, ORDER);
		GRANTED(rx_attr->msg_order, ORDER);
	}
}

static void primary_caps_only_when_asked(void)
{
	const uint64_t primary = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV;
	const uint64_t transmit = FI_SEND | FI_READ | FI_WRITE;
	const uint64_t receive = FI_RECV | REMOTE_ACCESS;
	struct fi_info *info = with_caps(FI_TAGGED | FI_RMA);

	EQUAL(info->caps & primary, FI_TAGGED | FI_RMA);
	EQUAL(info->tx_attr->caps & (primary | transmit | receive), FI_TAGGED | FI_RMA | transmit);
	EQUAL(info->rx_attr->caps & (primary | transmit | receive), FI_TAGGED | FI_RMA | receive);
	EQUAL(with_caps(FI_MSG | FI_SEND)->caps & (primary | transmit | receive), FI_MSG | FI_SEND);
	EQUAL(with_caps(FI_RMA | FI_READ)->caps & (primary | transmit | receive), FI_RMA | FI_READ);
}

static void offered_modes_are_not_demanded(void)
{
	struct fi_info *hints = new_hints();

	hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV | FI_RX_CQ_DATA;
	hints->domain_attr->mr_mode = ~(FI_MR_BASIC | FI_MR_SCALABLE);
	EQUAL(query(hints)->mode, 0);
	/* The real provider takes up an offer of local registration, and nothing else. */
	EQUAL(query(hints)->domain_attr->mr_mode, BASIC_MR | FI_MR_LOCAL);
	hints->domain_attr->mr_mode = FI_MR_BASIC;
	query(hints);
}

static void rma_needs_every_basic_mode(void)
{
	const int modes[] = {FI_MR_VIRT_ADDR, FI_MR_ALLOCATED, FI_MR_PROV_KEY};

	for (size_t i = 0; i < COUNT(modes); i++) {
		struct fi_info *hints = new_hints(), *info;

		hints->caps = FI_RMA;
		hints->domain_attr->mr_mode &= ~modes[i];
		EQUAL(fi_getinfo(API, NULL, NULL, 0, hints, &info), -FI_ENODATA);
	}
}

/* The hints of an MPI's tagged transport: an old version, and no registration modes. */
static void messages_need_no_mr_mode(void)
{
	struct fi_info *hints = new_hints(), *info;

	free(hints->fabric_attr->name);
	hints->fabric_attr->name = NULL;
	hints->caps = FI_TAGGED | FI_DIRECTED_RECV | COMM;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->domain_attr->mr_mode = 0;
	OK(fi_getinfo(FI_VERSION(1, 5), NULL, NULL, 0, hints, &info));
	SAME_TEXT(info->fabric_attr->name, "efa");
	EQUAL(info->domain_attr->mr_mode, 0);
}

static void sparse_hints(void)
{
	struct fi_fabric_attr fabric = {.prov_name = (char *)provider};
	struct fi_info hints = {.caps = FI_TAGGED, .fabric_attr = &fabric};

	SAME_TEXT(query(&hints)->fabric_attr->name, "efa");
}

static void an_answer_works_as_hints(void)
{
	struct fi_info *first = with_caps(FI_MSG), *second = query(fi_dupinfo(first));

	EQUAL(second->caps, first->caps);
	SAME_TEXT(second->fabric_attr->name, first->fabric_attr->name);
	SAME_TEXT(second->domain_attr->name, first->domain_attr->name);
}

static void open_objects_in_hints(void)
{
	struct fi_info *hints = new_hints();

	OPEN_DOMAIN();
	hints->fabric_attr->fabric = me.fabric;
	hints->domain_attr->domain = me.domain;
	CHECK(query(hints)->fabric_attr->fabric == me.fabric);
	CHECK(query(hints)->domain_attr->domain == me.domain);
}

static void node_and_service(void)
{
	struct fi_info *hints = new_hints(), *local = query(hints), *info;
	char gid[INET6_ADDRSTRLEN];

	inet_ntop(AF_INET6, local->src_addr, gid, sizeof gid);
	OK(fi_getinfo(API, gid, NULL, FI_SOURCE, hints, &info));
	OK(memcmp(info->src_addr, local->src_addr, 16));
	OK(fi_getinfo(API, NULL, "1234", FI_SOURCE, hints, &info));
	OK(fi_getinfo(API, gid, "7", 0, hints, &info));
	EQUAL(info->dest_addrlen, ADDRESS_SIZE);
	OK(memcmp(info->dest_addr, local->src_addr, 16));
	EQUAL(((uint16_t *)info->dest_addr)[8], 7);
	EQUAL(fi_getinfo(API, "127.0.0.1", "7", FI_SOURCE, hints, &info), -FI_ENODATA);
	EQUAL(fi_getinfo(API, "127.0.0.1", "7", 0, hints, &info), -FI_ENODATA);

	hints->addr_format = FI_ADDR_EFA;
	hints->src_addr = local->src_addr;
	hints->src_addrlen = ADDRESS_SIZE;
	query(hints);
	hints->src_addrlen = 16;
	EQUAL(fi_getinfo(API, NULL, NULL, 0, hints, &info), -FI_ENODATA);
}

static void ask_for_too_much(void)
{
	REFUSED(tx_attr->inject_size, MIB);
}

static void log_names_the_hint(void)
{
	setenv("FI_LOG_LEVEL", "info", 1);
	CHECK(strstr(stderr_of(ask_for_too_much), "inject_size"));
	/* libfabric has more to say at exit. */
	CHECK(freopen("/dev/null", "w", stderr));
}

static void log_is_quiet_by_default(void)
{
	unsetenv("FI_LOG_LEVEL");
	SAME_TEXT(stderr_of(ask_for_too_much), "");
}

#define ALL(run) CASE(run, 1), DIRECT_CASE(run, 1), DGRAM_CASE(run, 1)

const struct test_case cases[] = {
	CASE(listing, 1),
	ALL(attributes),
	ALL(nic),
	ALL(refused_everywhere),
	DIRECT_CASE(refused_on_thin_endpoints, 1),
	DGRAM_CASE(refused_on_thin_endpoints, 1),
	CASE(granted, 1),
	DIRECT_CASE(granted, 1),
	CASE(primary_caps_only_when_asked, 1),
	CASE(offered_modes_are_not_demanded, 1),
	BOTH_FABRICS(rma_needs_every_basic_mode, 1),
	CASE(messages_need_no_mr_mode, 1),
	CASE(sparse_hints, 1),
	ALL(an_answer_works_as_hints),
	CASE(open_objects_in_hints, 1),
	CASE(node_and_service, 1),
	CASE(log_names_the_hint, 1),
	CASE(log_is_quiet_by_default, 1),
	{0},
};
