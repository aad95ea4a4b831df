/* The faults no-rdma-write and no-rdma. */
#include "adapter.h"

enum { LEN = 100 };

static bool is_emulated(enum option option)
{
	bool emulated;

	OK(fi_getopt(&me.ep->fid, FI_OPT_ENDPOINT, option, &emulated, &(size_t){sizeof emulated}));
	return emulated;
}

/* Rank 0's device lacks write, and rank 1's read too. */
static void device_without_rdma(void)
{
	struct fi_info *hints = new_hints(), *info;

	setting("FAULTS", rank ? "no-rdma" : "no-rdma-write");
	hints->caps = FI_RMA;
	if (variant == DIRECT) {
		EQUAL(fi_getinfo(API, NULL, NULL, 0, hints, &info), -FI_ENODATA);
		START();
		EQUAL(me.info->ep_attr->max_msg_size, PACKET_SIZE);
		swap_messages();
		return;
	}
	PREPARE(.caps = FI_RMA);
	CHECK(is_emulated(OPT_EMULATED_WRITE));
	EQUAL(is_emulated(OPT_EMULATED_READ), rank);
	EQUAL(SET_OPTION(OPT_USE_DEVICE_RDMA, bool, true), rank ? -FI_EOPNOTSUPP : 0);
	OK(SET_OPTION(OPT_WRITE_IN_ORDER, bool, true));
	OK(SET_OPTION(OPT_WRITE_IN_ORDER, bool, false));
	OK(SET_OPTION(OPT_HOMOGENEOUS_PEERS, bool, true));
	join();

	uint8_t *in = buffer(MIB, BLANK);
	struct window window = expose(0, buffer(MIB, BLANK), MIB, REMOTE_ACCESS);

	if (rank == 0) {
		received(RECV(ANY_RANK, in, MIB), in, MIB, 1);
		return;
	}
	done(WRITE(0, buffer(MIB, 1), MIB, window));
	done(READ(0, in, MIB, window));
	done(SEND(0, in, MIB));
}

static void rdma_goes_missing(void)
{
	uint8_t *buf = buffer(LEN, 1);

	START(.caps = FI_RMA);

	struct window window = expose(0, buffer(LEN, BLANK), LEN, REMOTE_ACCESS);

	set_faults("no-rdma-write");
	EQUAL(await(WRITE(0, buf, LEN, window)).status, variant == DIRECT ? 3 : 0);
	done(READ(0, buf, LEN, window));
	set_faults("no-rdma");
	EQUAL(await(READ(0, buf, LEN, window)).status, variant == DIRECT ? 3 : 0);
	EQUAL(is_emulated(OPT_EMULATED_READ), variant != DIRECT);

	void *recv = RECV(ANY_RANK, buffer(LEN, BLANK), LEN);

	done(SEND(0, buf, LEN));
	done(recv);
}

const struct test_case cases[] = {
	BOTH_FABRICS(device_without_rdma, 2),
	BOTH_FABRICS(rdma_goes_missing, 1),
	{0},
};
