/* A channel on one of three devices, and checks of its replies through libibmad's tables. */
#ifndef SOFTEFA_TESTS_MAD_H
#define SOFTEFA_TESTS_MAD_H

#include <endian.h>
#include <infiniband/mad.h>

#include "api.h"

enum {
	SMP = IB_SMP_DATA_OFFS,
	PERF = IB_PC_DATA_OFFS,
	SA = IB_SA_DATA_OFFS,
	/* Where a record holds its NodeInfo or PortInfo. */
	SA_INFO = SA + 4,
	SWITCH_LID = 1,
	SA_BAD_REQUEST = 0x200,
	SA_NO_RECORDS = 0x300,
	SA_TOO_MANY = 0x400,
	SA_TOO_FEW_COMPONENTS = 0x600,
};

static uint8_t request[EFA_MAD_SIZE], reply[EFA_MAD_SIZE], gids[3][16];
static struct efa_mad_channel *channel;

#define FIELD(offset, field) mad_get_field(reply, offset, field)
#define FIELD64(offset, field) mad_get_field64(reply, offset, field)
#define GET(attribute, port) api.efa_mad_get(channel, EFA_MAD_##attribute, port, reply)
#define OPEN_ON(device, ...) open_on(device, (struct efa_mad_channel_attr){ __VA_ARGS__ })
#define OPEN(...) OPEN_ON(0, __VA_ARGS__)

static inline void begin(const char *faults)
{
	set_devices("3");
	OK(setenv("FI_SOFTEFA_FAULTS", faults, 1));
	OK(api.efa_device_init());
	for (int i = 0; i < 3; i++)
		memcpy(gids[i], attr_of(context_at(i)).gid, 16);
}

static inline uint64_t guid_of(int device)
{
	uint64_t guid;

	memcpy(&guid, gids[device] + 8, 8);
	return be64toh(guid);
}

/* In place of the channel before. */
static inline int open_on(int device, struct efa_mad_channel_attr attr)
{
	if (channel)
		OK(api.efa_close_mad_channel(channel));
	channel = NULL;
	return api.efa_open_mad_channel(context_at(device), &attr, sizeof attr, &channel);
}

static inline void check_header(int class, int version, int attribute)
{
	EQUAL(FIELD(0, IB_MAD_BASEVER_F), 1);
	EQUAL(FIELD(0, IB_MAD_MGMTCLASS_F), class);
	EQUAL(FIELD(0, IB_MAD_CLASSVER_F), version);
	EQUAL(FIELD(0, IB_MAD_METHOD_F), IB_MAD_METHOD_GET);
	EQUAL(FIELD(0, IB_MAD_RESPONSE_F), 1);
	EQUAL(FIELD(0, IB_MAD_ATTRID_F), attribute);
	EQUAL(FIELD(0, IB_MAD_STATUS_F), class == IB_SMI_DIRECT_CLASS ? 0x8000 : 0);
}

static inline void check_node_info(int at, int device)
{
	struct efa_device_attr attr = attr_of(context_at(device));

	EQUAL(FIELD(at, IB_NODE_BASE_VERS_F), 1);
	EQUAL(FIELD(at, IB_NODE_CLASS_VERS_F), 1);
	EQUAL(FIELD(at, IB_NODE_TYPE_F), IB_NODE_CA);
	EQUAL(FIELD(at, IB_NODE_NPORTS_F), 1);
	EQUAL(FIELD64(at, IB_NODE_SYSTEM_GUID_F), guid_of(0) | 0xff);
	EQUAL(FIELD64(at, IB_NODE_GUID_F), guid_of(device));
	EQUAL(FIELD64(at, IB_NODE_PORT_GUID_F), guid_of(device));
	EQUAL(FIELD(at, IB_NODE_PARTITION_CAP_F), 1);
	EQUAL(FIELD(at, IB_NODE_DEVID_F), attr.vendor_part_id);
	EQUAL(FIELD(at, IB_NODE_LOCAL_PORT_F), 1);
	EQUAL(FIELD(at, IB_NODE_VENDORID_F), attr.vendor_id);
}

/* Whether libibmad's own report of a PortInfo has this line. */
static inline int port_report_has(int at, const char *name, const char *value)
{
	char report[4096], *line;

	mad_dump_portinfo(report, sizeof report, reply + at, IB_SMP_DATA_SIZE);
	CHECK((line = strstr(report, name)));
	line += strlen(name);
	return !strncmp(line + strspn(line, "."), value, strlen(value));
}

static inline void check_port_info(int at, int lid)
{
	EQUAL(FIELD64(at, IB_PORT_GID_PREFIX_F), IB_DEFAULT_SUBN_PREFIX);
	EQUAL(FIELD(at, IB_PORT_LID_F), lid);
	EQUAL(FIELD(at, IB_PORT_SMLID_F), SWITCH_LID);
	EQUAL(FIELD(at, IB_PORT_CAPMASK_F), lid == SWITCH_LID ? 0x4802 : 0x4800);
	EQUAL(FIELD(at, IB_PORT_GUID_CAP_F), 1);
	CHECK(port_report_has(at, "\nLinkState:", "Active\n"));
	CHECK(port_report_has(at, "PhysLinkState:", "LinkUp\n"));
	CHECK(port_report_has(at, "LinkDownDefState:", "Polling\n"));
	CHECK(port_report_has(at, "LinkWidthActive:", "4X\n"));
	CHECK(port_report_has(at, "LinkSpeedActive:", "10.0 Gbps\n"));
	CHECK(port_report_has(at, "LinkSpeedExtActive:", "25.78125 Gbps\n"));
	CHECK(port_report_has(at, "LinkSpeedExtEnabled:", "25.78125 Gbps\n"));
	CHECK(port_report_has(at, "NeighborMTU:", "4096\n"));
	CHECK(port_report_has(at, "MtuCap:", "4096\n"));
	CHECK(port_report_has(at, "VLCap:", "VL0\n"));
	CHECK(port_report_has(at, "OperVLs:", "VL0\n"));
}

static inline void check_path(int from, int to)
{
	uint8_t gid[16];

	check_header(IB_SA_CLASS, 2, IB_SA_ATTR_PATHRECORD);
	EQUAL(FIELD(0, IB_SA_ATTROFFS_F), IB_SA_PR_RECSZ / 8);
	mad_get_array(reply, SA, IB_SA_PR_SGID_F, gid);
	CHECK(!memcmp(gid, gids[from], 16));
	mad_get_array(reply, SA, IB_SA_PR_DGID_F, gid);
	CHECK(!memcmp(gid, gids[to], 16));
	EQUAL(FIELD(SA, IB_SA_PR_SLID_F), 2 + from);
	EQUAL(FIELD(SA, IB_SA_PR_DLID_F), 2 + to);
	/* libibmad has no fields for these: reversible, the full pkey, and exactly 4096 and 100 Gb/s. */
	CHECK(!memcmp(reply + SA + 49, "\x80\xff\xff\0\0\x85\x90", 7));
}

#endif
