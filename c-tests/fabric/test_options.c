/* Endpoint options and the domain extension. */
#include "harness.h"

#define GET_OPTION(name, type, want) \
	do { \
		type value; \
		size_t len = sizeof value; \
		memset(&value, (want) == 0, sizeof value); \
		OK(fi_getopt(&me.ep->fid, FI_OPT_ENDPOINT, name, &value, &len)); \
		EQUAL(len, sizeof value); \
		EQUAL(value, want); \
	} while (0)

static int get_status(int level, int name, size_t len)
{
	size_t value;

	return fi_getopt(&me.ep->fid, level, name, &value, &len);
}

static void size_limits(void)
{
	bool direct = variant == DIRECT;
	const struct {
		int name;
		size_t value;
		bool known;
	} limits[] = {
		{OPT_MAX_MSG_SIZE, direct ? PACKET_SIZE : SIZE_MAX, true},
		{OPT_MAX_RMA_SIZE, direct ? GIB : SIZE_MAX, true},
		{OPT_INJECT_MSG_SIZE, direct ? 32 : 4096, true},
		{OPT_INJECT_RMA_SIZE, direct ? 0 : 4096, true},
		{OPT_MAX_TAGGED_SIZE, SIZE_MAX, !direct},
		{OPT_INJECT_TAGGED_SIZE, 4096, !direct},
		{OPT_INJECT_ATOMIC_SIZE, 4096, !direct},
	};

	PREPARE(.caps = FI_RMA | (direct ? 0 : FI_TAGGED | FI_ATOMIC));
	for (size_t i = 0; i < COUNT(limits); i++) {
		int name = limits[i].name;
		size_t limit = limits[i].value;

		note("option %d", name);
		if (!limits[i].known) {
			EQUAL(get_status(FI_OPT_ENDPOINT, name, sizeof limit), -FI_ENOPROTOOPT);
			continue;
		}
		GET_OPTION(name, size_t, limit);
		/* Without shm, AWS's provider can inject all that a packet holds. */
		if (limit < SIZE_MAX)
			EQUAL(SET_OPTION(name, size_t, direct ? limit + 1 : 8761), -FI_EINVAL);
		OK(SET_OPTION(name, size_t, limit / 2));
		GET_OPTION(name, size_t, limit / 2);
	}
	if (direct)
		return;
	OK(SET_OPTION(OPT_MAX_ATOMIC_SIZE, size_t, 64));
	GET_OPTION(OPT_MAX_ATOMIC_SIZE, size_t, 64);
	OK(SET_OPTION(FI_OPT_MIN_MULTI_RECV, size_t, 16384));
	GET_OPTION(FI_OPT_MIN_MULTI_RECV, size_t, 16384);
}

static void rnr_retry(void)
{
	PREPARE();
	GET_OPTION(OPT_RNR_RETRY, size_t, variant == DIRECT ? 7 : 3);
	OK(SET_OPTION(OPT_RNR_RETRY, size_t, 5));
	join();
	EQUAL(SET_OPTION(OPT_RNR_RETRY, size_t, 1), -FI_EINVAL);
	GET_OPTION(OPT_RNR_RETRY, size_t, 5);
}

static void emulation(void)
{
	PREPARE(.caps = FI_RMA);
	for (int enabled = 0; enabled < 2; enabled++) {
		GET_OPTION(OPT_EMULATED_READ, bool, false);
		GET_OPTION(OPT_EMULATED_WRITE, bool, false);
		if (variant == DIRECT)
			EQUAL(get_status(FI_OPT_ENDPOINT, OPT_EMULATED_ATOMICS, 1),
			      -FI_ENOPROTOOPT);
		else
			GET_OPTION(OPT_EMULATED_ATOMICS, bool, true);
		if (!enabled)
			join();
	}
}

static void switches(void)
{
	bool direct = variant == DIRECT;

	PREPARE(.caps = FI_RMA);
	OK(SET_OPTION(OPT_CUDA_API_PERMITTED, bool, false));
	OK(SET_OPTION(OPT_SHARED_MEMORY_PERMITTED, bool, false));
	OK(SET_OPTION(FI_OPT_FI_HMEM_P2P, int, FI_HMEM_P2P_ENABLED));
	OK(SET_OPTION(OPT_WRITE_IN_ORDER, bool, true));
	EQUAL(SET_OPTION(OPT_SENDRECV_IN_ORDER, bool, true), direct ? 0 : -FI_EOPNOTSUPP);
	OK(SET_OPTION(OPT_USE_UNSOLICITED_WRITE_RECV, bool, true));
	/* Turning it off on efa-direct needs FI_RX_CQ_DATA, which this endpoint did not offer. */
	EQUAL(SET_OPTION(OPT_USE_UNSOLICITED_WRITE_RECV, bool, false), direct ? -FI_EOPNOTSUPP : 0);
	join();
	OK(SET_OPTION(OPT_HOMOGENEOUS_PEERS, bool, true));
	swap_messages();
}

static void device_rdma(void)
{
	if (fi_version() < FI_VERSION(1, 18) && variant != DIRECT)
		skip("the option needs libfabric 1.18");
	PREPARE(.api = fi_version(), .caps = FI_RMA);
	EQUAL(SET_OPTION(OPT_USE_DEVICE_RDMA, bool, false), variant == DIRECT ? -FI_EOPNOTSUPP : 0);
	OK(SET_OPTION(OPT_USE_DEVICE_RDMA, bool, true));
}

static void misuse(void)
{
	PREPARE();
	EQUAL(get_status(FI_OPT_ENDPOINT, 12345, 8), -FI_ENOPROTOOPT);
	EQUAL(get_status(12345, OPT_RNR_RETRY, 8), -FI_ENOPROTOOPT);
	EQUAL(get_status(FI_OPT_ENDPOINT, OPT_RNR_RETRY, 4), -FI_ETOOSMALL);
	EQUAL(SET_OPTION(12345, size_t, 0), -FI_ENOPROTOOPT);
	EQUAL(SET_OPTION(OPT_EMULATED_READ, bool, true), -FI_ENOPROTOOPT);
	EQUAL(SET_OPTION(OPT_RNR_RETRY, uint32_t, 0), -FI_EINVAL);
	EQUAL(SET_OPTION(OPT_WRITE_IN_ORDER, size_t, 1), -FI_EINVAL);
}

static void default_flags(void)
{
	uint64_t flags = FI_TRANSMIT;

	START(.cq_bind = FI_SELECTIVE_COMPLETION, .rx_flags = FI_COMPLETION);
	OK(fi_control(&me.ep->fid, FI_GETOPSFLAG, &flags));
	EQUAL(flags & FI_COMPLETION, 0);
	OK(fi_control(&me.ep->fid, FI_SETOPSFLAG, &(uint64_t){FI_TRANSMIT | FI_COMPLETION}));
	swap_messages();
}

/* The layouts are those of the real provider's fi_ext_efa.h. */
static void query_mr(void)
{
	struct interconnects {
		uint16_t valid, recv, rdma_read, rdma_recv;
	} *attr = (void *)buffer(sizeof *attr, BLANK);
	struct {
		int (*query_mr)(struct fid_mr *, struct interconnects *);
	} *ops;

	OPEN_DOMAIN();

	struct fid_mr *mr = register_memory(buffer(64, 1), 64, LOCAL_ACCESS);

	close_later(&mr->fid);
	OK(fi_open_ops(&me.domain->fid, "efa domain ops", 0, (void **)&ops, NULL));
	OK(ops->query_mr(mr, attr));
	EQUAL(attr->valid & ~7, 0);
	verify(attr + 1, GUARD, BLANK);
	CHECK(fi_open_ops(&me.domain->fid, "no such ops", 0, (void **)&ops, NULL) < 0);
}

const struct test_case cases[] = {
	BOTH_FABRICS(size_limits, 1),
	BOTH_FABRICS(rnr_retry, 1),
	BOTH_FABRICS(emulation, 1),
	BOTH_FABRICS(switches, 2),
	BOTH_FABRICS(device_rdma, 1),
	BOTH_FABRICS(misuse, 1),
	CASE(default_flags, 2),
	BOTH_FABRICS(query_mr, 1),
	{0},
};
