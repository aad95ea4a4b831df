/*
 * Management datagrams. libibmad encodes the raw requests and decodes the replies, so the layouts
 * are checked against its tables and not our own. It opens no port.
 */
#include <sys/mman.h>

#include "mad.h"
#include "private_host.h"
#include "verbs.h"

static void the_port_itself(void)
{
	begin("");
	OK(OPEN_ON(1, .route = "0"));
	OK(GET(NODE_INFO, 0));
	check_header(IB_SMI_DIRECT_CLASS, 1, IB_ATTR_NODE_INFO);
	check_node_info(SMP, 1);
	EQUAL(FIELD(0, IB_DRSMP_HOPCNT_F), 0);

	uint64_t first = FIELD64(0, IB_MAD_TRID_F);

	OK(GET(PORT_INFO, 0));
	check_header(IB_SMI_DIRECT_CLASS, 1, IB_ATTR_PORT_INFO);
	check_port_info(SMP, 3);
	CHECK(FIELD64(0, IB_MAD_TRID_F) != first);
	OK(GET(NODE_DESCRIPTION, 0));
	CHECK(!strcmp((char *)reply + SMP, "efa_1"));
}

static void directed_routes(void)
{
	uint8_t path[IB_SUBNET_PATH_HOPS_MAX];

	begin("");
	OK(OPEN_ON(1, .route = "0,1"));
	OK(GET(NODE_INFO, 0));
	EQUAL(FIELD(SMP, IB_NODE_TYPE_F), IB_NODE_SWITCH);
	EQUAL(FIELD(SMP, IB_NODE_NPORTS_F), 3);
	EQUAL(FIELD(SMP, IB_NODE_LOCAL_PORT_F), 2);
	for (int port = 0; port <= 3; port++) {
		OK(GET(PORT_INFO, port));
		EQUAL(FIELD(0, IB_MAD_ATTRMOD_F), port);
		check_port_info(SMP, SWITCH_LID);
	}

	OK(OPEN_ON(1, .route = " 0, 1 ,3,\r\n"));
	OK(GET(NODE_INFO, 0));
	check_node_info(SMP, 2);
	EQUAL(FIELD(0, IB_DRSMP_HOPCNT_F), 2);
	EQUAL(FIELD(0, IB_DRSMP_DRSLID_F), 0xffff);
	EQUAL(FIELD(0, IB_DRSMP_DRDLID_F), 0xffff);
	mad_get_array(reply, 0, IB_DRSMP_PATH_F, path);
	CHECK(!memcmp(path, "\0\1\3\0", 4));
	mad_get_array(reply, 0, IB_DRSMP_RPATH_F, path);
	CHECK(!memcmp(path, "\0\2\1\0", 4));
}

static void bad_routes(void)
{
	static const char *const malformed[] = { "", "1", "0,,1", "0,256", "0,-1", "0 1", "zero", "0,\xff" };
	static const char *const leading_nowhere[] = { "0,0", "0,2", "0,1,0", "0,1,4", "0,1,2,1" };
	char longest[2 * 65] = "0";

	begin("");
	for (size_t i = 0; i < COUNT(malformed); i++) {
		EQUAL(OPEN(.route = malformed[i]), -EINVAL);
		CHECK(last_error_mentions("0,1,2"));
	}
	for (size_t i = 0; i < COUNT(leading_nowhere); i++) {
		OK(OPEN(.route = leading_nowhere[i]));
		EQUAL(GET(NODE_INFO, 0), -EREMOTEIO);
		CHECK(last_error_mentions("0x001c") && last_error_mentions(leading_nowhere[i]));
	}
	for (int hop = 0; hop < 63; hop++)
		strcat(longest, ",1");
	OK(OPEN(.route = longest));
	EQUAL(GET(NODE_INFO, 0), -EREMOTEIO);
	EQUAL(OPEN(.route = strcat(longest, ",1")), -EINVAL);

	OK(OPEN(.route = "0,1"));
	EQUAL(GET(PORT_INFO, 4), -EREMOTEIO);
	EQUAL(GET(PORT_COUNTERS, 4), -EREMOTEIO);
	OK(OPEN(.route = "0"));
	EQUAL(GET(PORT_INFO, 2), -EREMOTEIO);
}

static void a_gid(void)
{
	begin("");
	OK(OPEN_ON(1, .gid = gids[2]));
	OK(GET(NODE_INFO, 0));
	check_header(IB_SMI_CLASS, 1, IB_ATTR_NODE_INFO);
	check_node_info(SMP, 2);
	OK(GET(PORT_INFO, 1));
	check_port_info(SMP, 4);
	OK(GET(PATH_RECORD, 0));
	check_path(1, 2);
}

static void a_failed_resolution_leaves_nothing_open(void)
{
	uint8_t gid[16] = { 0 };
	struct footprint before = footprint();

	begin("");
	EQUAL(OPEN(.gid = gid), -EINVAL);
	memcpy(gid, gids[0], 16);
	gid[15] = 3;
	EQUAL(OPEN(.gid = gid), -EHOSTUNREACH);
	CHECK(last_error_mentions("no records"));
	EQUAL(OPEN(.route = "0", .sa_gid = gid), -EHOSTUNREACH);
	EQUAL(OPEN(.route = "0", .sa_route = "0,1,9"), -EHOSTUNREACH);
	/* Another host's, of the kind that no network leads to. */
	gid[9] ^= 1;
	EQUAL(OPEN(.gid = gid), -EHOSTUNREACH);
	CHECK(!channel && last_error_mentions("another host"));
	OK(api.efa_device_free());
	SAME_FOOTPRINT(before);
}

static void through_the_administrator(void)
{
	const struct efa_mad_channel_attr ways[] = {
		{ .route = "0,1,3" },
		{ .gid = gids[2] },
		{ .gid = gids[2], .sa_route = "0,1" },
		{ .route = "0,1,3", .sa_gid = gids[1] },
	};
	char description[64];

	begin("");
	for (size_t i = 0; i < COUNT(ways); i++) {
		struct efa_mad_channel_attr attr = ways[i];

		attr.flags = EFA_MAD_THROUGH_SA;
		OK(open_on(0, attr));
		OK(GET(NODE_INFO, 0));
		check_header(IB_SA_CLASS, 2, IB_SA_ATTR_NODERECORD);
		check_node_info(SA_INFO, 2);
		EQUAL(FIELD(SA, IB_SA_NR_LID_F), 4);
		EQUAL(FIELD64(SA, IB_SA_NR_PORT_GUID_F), guid_of(2));
		mad_get_array(reply, SA, IB_SA_NR_NODEDESC_F, description);
		CHECK(!strcmp(description, "efa_2"));

		OK(GET(PORT_INFO, 0));
		check_header(IB_SA_CLASS, 2, IB_SA_ATTR_PORTINFORECORD);
		CHECK(!memcmp(reply + SA, "\0\4\1", 3));
		check_port_info(SA_INFO, 4);
		EQUAL(GET(PORT_INFO, 2), -EREMOTEIO);
		OK(GET(PORT_COUNTERS, 0));
		check_header(IB_PERFORMANCE_CLASS, 1, IB_GSI_PORT_COUNTERS);
		OK(GET(PATH_RECORD, 0));
		check_path(0, 2);
	}
	OK(OPEN(.route = "0,1"));
	OK(GET(NODE_RECORD, 0));
	EQUAL(FIELD(SA, IB_SA_NR_TYPE_F), IB_NODE_SWITCH);
}

/* Has libibmad build a request. */
static void encode(int class, int method, int attribute, ib_dr_path_t *route)
{
	ib_rpc_t rpc = { .mgtclass = class, .method = method, .attr.id = attribute, .trid = 0x0123456789abcdef };

	memset(request, 0, sizeof request);
	CHECK(mad_encode(request, &rpc, route, NULL));
}

static int status_from(int lid)
{
	OK(api.efa_mad_transact(channel, lid, request, reply));
	EQUAL(FIELD64(0, IB_MAD_TRID_F), 0x0123456789abcdef);
	EQUAL(FIELD(0, IB_MAD_RESPONSE_F), 1);
	return FIELD(0, IB_DRSMP_STATUS_F);
}

static void raw_requests_with_no_target(void)
{
	ib_dr_path_t route = { .cnt = 2, .p = { 0, 1, 2 } };

	begin("");
	OK(OPEN(.timeout_ms = 1));
	EQUAL(GET(NODE_INFO, 0), -EDESTADDRREQ);
	encode(IB_SMI_DIRECT_CLASS, IB_MAD_METHOD_GET, IB_ATTR_NODE_INFO, &route);
	EQUAL(status_from(0), IB_MAD_STS_OK);
	check_node_info(SMP, 1);
	mad_set_field(request, 0, IB_DRSMP_HOPCNT_F, 64);
	EQUAL(status_from(0), IB_MAD_STS_INV_ATTR_VALUE);

	encode(IB_SMI_CLASS, IB_MAD_METHOD_GET, IB_ATTR_NODE_INFO, NULL);
	EQUAL(status_from(4), IB_MAD_STS_OK);
	check_node_info(SMP, 2);
	EQUAL(api.efa_mad_transact(channel, 0, request, reply), -EDESTADDRREQ);
	EQUAL(api.efa_mad_transact(channel, 5, request, reply), -ETIMEDOUT);
	EQUAL(api.efa_mad_transact(channel, 4, reply, reply), -EINVAL);

	OK(OPEN(.route = "0,1,2"));
	OK(api.efa_mad_transact(channel, 0, request, request));
	EQUAL(mad_get_field64(request, SMP, IB_NODE_GUID_F), guid_of(1));
}

static void bad_requests_get_their_status(void)
{
	static const struct {
		int class, method, attribute, status;
	} table[] = {
		{ IB_SMI_CLASS, IB_MAD_METHOD_GET, IB_ATTR_SLVL_TABLE, IB_MAD_STS_METHOD_ATTR_NOT_SUPPORTED },
		{ IB_SMI_CLASS, IB_MAD_METHOD_SET, IB_ATTR_PORT_INFO, IB_MAD_STS_METHOD_ATTR_NOT_SUPPORTED },
		{ IB_SMI_CLASS, IB_MAD_METHOD_DELETE, IB_ATTR_NODE_INFO, IB_MAD_STS_METHOD_NOT_SUPPORTED },
		{ IB_PERFORMANCE_CLASS, IB_MAD_METHOD_GET, 0x11, IB_MAD_STS_METHOD_ATTR_NOT_SUPPORTED },
		{ IB_CM_CLASS, IB_MAD_METHOD_GET, IB_ATTR_NODE_INFO, IB_MAD_STS_BAD_BASE_VER_OR_CLASS },
		{ IB_SA_CLASS, IB_MAD_METHOD_GET_TABLE, IB_SA_ATTR_NODERECORD, IB_MAD_STS_METHOD_NOT_SUPPORTED },
		{ IB_SA_CLASS, IB_MAD_METHOD_GET, IB_SA_ATTR_NODERECORD, SA_TOO_MANY },
		{ IB_SA_CLASS, IB_MAD_METHOD_GET, IB_SA_ATTR_PATHRECORD, SA_TOO_FEW_COMPONENTS },
	};

	begin("");
	OK(OPEN(0));
	for (size_t i = 0; i < COUNT(table); i++) {
		encode(table[i].class, table[i].method, table[i].attribute, NULL);
		EQUAL(status_from(SWITCH_LID), table[i].status);
	}
	encode(IB_SMI_CLASS, IB_MAD_METHOD_GET, IB_ATTR_NODE_INFO, NULL);
	mad_set_field(request, 0, IB_MAD_CLASSVER_F, 2);
	EQUAL(status_from(2), IB_MAD_STS_BAD_BASE_VER_OR_CLASS);
}

static void records_by_their_components(void)
{
	begin("");
	OK(OPEN(0));
	encode(IB_SA_CLASS, IB_MAD_METHOD_GET, IB_SA_ATTR_NODERECORD, NULL);
	mad_set_field(request, SA, IB_SA_NR_LID_F, 3);
	mad_set_field(request, SA, IB_SA_NR_TYPE_F, IB_NODE_SWITCH);
	mad_set_field64(request, 0, IB_SA_COMPMASK_F, 1 << 0);
	EQUAL(status_from(0), IB_MAD_STS_OK);
	check_node_info(SA_INFO, 1);
	mad_set_field64(request, 0, IB_SA_COMPMASK_F, 1 << 4);
	EQUAL(status_from(0), IB_MAD_STS_OK);
	EQUAL(FIELD(SA, IB_SA_NR_LID_F), SWITCH_LID);
	mad_set_field64(request, 0, IB_SA_COMPMASK_F, 1 << 0 | 1 << 4);
	EQUAL(status_from(0), SA_NO_RECORDS);
	mad_set_field64(request, 0, IB_SA_COMPMASK_F, 1ULL << 40);
	EQUAL(status_from(0), SA_BAD_REQUEST);

	encode(IB_SA_CLASS, IB_MAD_METHOD_GET, IB_SA_ATTR_PATHRECORD, NULL);
	mad_set_field(request, SA, IB_SA_PR_DLID_F, 3);
	mad_set_field(request, SA, IB_SA_PR_SLID_F, 4);
	mad_set_field64(request, 0, IB_SA_COMPMASK_F, 1 << 4 | 1 << 5);
	EQUAL(status_from(0), IB_MAD_STS_OK);
	check_path(2, 1);
}

static int saved_stderr;

static void start_capture(void)
{
	int file = memfd_create("stderr", 0);

	saved_stderr = dup(STDERR_FILENO);
	dup2(file, STDERR_FILENO);
	close(file);
}

static const char *end_capture(void)
{
	static char text[16384];
	ssize_t size = pread(STDERR_FILENO, text, sizeof text - 1, 0);

	dup2(saved_stderr, STDERR_FILENO);
	close(saved_stderr);
	CHECK(size >= 0);
	text[size] = 0;
	return text;
}

static const char *trace_of_node_info(int result)
{
	start_capture();

	int got = GET(NODE_INFO, 0);
	const char *trace = end_capture();

	EQUAL(got, result);
	return trace;
}

static int occurrences(const char *text, const char *part)
{
	int count = 0;

	for (; (text = strstr(text, part)); text++)
		count++;
	return count;
}

static void two_levels_of_tracing(void)
{
	begin("");
	OK(OPEN(.route = "0,1"));
	CHECK(!*trace_of_node_info(0));
	OK(OPEN(.route = "0,1", .trace = 1));
	CHECK(!strcmp(trace_of_node_info(0), "softefa: efa_0 SubnDirected Get(NodeInfo) to route 0,1, try 1: ok\n"));
	OK(OPEN(.route = "0,1", .trace = 2));

	const char *dump = trace_of_node_info(0);

	CHECK(strstr(dump, " 00: 01 81 01 01 ") && strstr(dump, " 00: 01 81 01 81 80 00 "));
	CHECK(occurrences(dump, " f0: ") == 2 && occurrences(dump, " switch\n") == 1);
}

static void a_port_that_is_down(void)
{
	begin("port=down");
	OK(OPEN(.route = "0"));
	OK(GET(PORT_INFO, 0));
	CHECK(port_report_has(SMP, "\nLinkState:", "Down\n") && port_report_has(SMP, "PhysLinkState:", "Polling\n"));
	OK(GET(PORT_COUNTERS, 0));

	OK(OPEN(.route = "0,1", .timeout_ms = 1, .trace = 1));
	EQUAL(occurrences(trace_of_node_info(-ETIMEDOUT), "timed out\n"), 3);
	OK(OPEN(.route = "0,1,2", .timeout_ms = 1, .tries = 7, .trace = 1));
	EQUAL(occurrences(trace_of_node_info(-ETIMEDOUT), "timed out\n"), 7);
	CHECK(last_error_mentions("port is down"));
	OK(OPEN(.route = "0", .flags = EFA_MAD_THROUGH_SA, .timeout_ms = 1));
	EQUAL(GET(NODE_INFO, 0), -ETIMEDOUT);
	EQUAL(OPEN(.gid = gids[1], .timeout_ms = 1), -ETIMEDOUT);
	OK(api.efa_device_free());
}

/* A try that did not wait out its timeout would use them all up before the port is back. */
static void retries_outlast_an_outage(void)
{
	begin("port=down,for=500ms");
	OK(OPEN(.route = "0,1,2", .timeout_ms = 50, .tries = 20));
	OK(GET(NODE_INFO, 0));
	check_node_info(SMP, 1);
}

static void a_dead_device(void)
{
	begin("fatal");
	OK(OPEN(.route = "0"));
	EQUAL(GET(NODE_INFO, 0), -ENODEV);
}

static void check_counters(int port, uint64_t bytes_out, uint64_t out, uint64_t bytes_in, uint64_t in)
{
	OK(GET(PORT_COUNTERS, port));
	EQUAL(FIELD(PERF, IB_PC_PORT_SELECT_F), port);
	EQUAL(FIELD(PERF, IB_PC_XMT_BYTES_F), bytes_out / 4);
	EQUAL(FIELD(PERF, IB_PC_XMT_PKTS_F), out);
	EQUAL(FIELD(PERF, IB_PC_RCV_BYTES_F), bytes_in / 4);
	EQUAL(FIELD(PERF, IB_PC_RCV_PKTS_F), in);
	OK(GET(PORT_COUNTERS_EXT, port));
	check_header(IB_PERFORMANCE_CLASS, 1, IB_GSI_PORT_COUNTERS_EXT);
	EQUAL(FIELD64(PERF, IB_PC_EXT_XMT_BYTES_F), bytes_out / 4);
	EQUAL(FIELD64(PERF, IB_PC_EXT_XMT_PKTS_F), out);
	EQUAL(FIELD64(PERF, IB_PC_EXT_XMT_UPKTS_F), out);
	EQUAL(FIELD64(PERF, IB_PC_EXT_RCV_BYTES_F), bytes_in / 4);
	EQUAL(FIELD64(PERF, IB_PC_EXT_RCV_PKTS_F), in);
	EQUAL(FIELD64(PERF, IB_PC_EXT_RCV_UPKTS_F), in);
}

enum { BYTES = 20000, PACKETS = 3 };

static struct node node_facing(int device, int peer_device)
{
	struct node node = OPEN_NODE(.device = device);

	OK(api.efa_destroy_ah(node.ah));
	OK(api.efa_create_ah(node.pd, gids[peer_device], &node.ah));
	return node;
}

static void write_from_efa_1_to_efa_2(int socket)
{
	begin("");

	struct node from = node_facing(1, 2), to = node_facing(2, 1);

	meet(socket);
	OK(post_op(&from, to.at, EFA_WR_RDMA_WRITE, 1, BYTES));
	EXPECT(&from, 1, OK);
	close_both(&from, &to);
}

static void counters_show_another_process_s_traffic(void)
{
	CHECK(enter_private_host(""));

	struct peer peer = start_peer(write_from_efa_1_to_efa_2);

	begin("");
	OK(OPEN(.route = "0,1,2"));
	check_counters(1, 0, 0, 0, 0);
	meet(peer.socket);
	finish_peer(peer);
	check_counters(1, BYTES, PACKETS, 0, 0);
	OK(OPEN(.gid = gids[2], .flags = EFA_MAD_THROUGH_SA));
	check_counters(1, 0, 0, BYTES, PACKETS);
	OK(OPEN(.route = "0,1"));
	check_counters(1, 0, 0, 0, 0);
	check_counters(2, 0, 0, BYTES, PACKETS);
	check_counters(3, BYTES, PACKETS, 0, 0);
}

static void fields_by_name(void)
{
	uint64_t value;

	begin("");
	for (uint32_t flags = 0; flags <= EFA_MAD_THROUGH_SA; flags++) {
		OK(OPEN(.gid = gids[2], .flags = flags));
		OK(GET(NODE_INFO, 0));
		OK(api.efa_mad_field(reply, "Port_GUID", &value));
		EQUAL(value, guid_of(2));
		OK(api.efa_mad_field(reply, "tid", &value));
		EQUAL(value, FIELD64(0, IB_MAD_TRID_F));
		EQUAL(api.efa_mad_field(reply, "sm_lid", &value), -ENOENT);
	}
	EQUAL(api.efa_mad_field(reply, "description", &value), -EOVERFLOW);
}

static void bad_arguments(void)
{
	struct efa_mad_channel_attr attr = { .route = "0" };
	uint64_t value;

	begin("");
	EQUAL(OPEN(.route = "0", .gid = gids[0]), -EINVAL);
	EQUAL(OPEN(.flags = 2), -EOPNOTSUPP);
	EQUAL(OPEN(.trace = 3), -EINVAL);
	EQUAL(api.efa_open_mad_channel(NULL, &attr, sizeof attr, &channel), -EINVAL);
	EQUAL(api.efa_open_mad_channel(context_at(0), NULL, sizeof attr, &channel), -EINVAL);
	EQUAL(api.efa_open_mad_channel(context_at(0), &attr, sizeof attr, NULL), -EINVAL);
	OK(api.efa_open_mad_channel(context_at(0), &attr, sizeof attr.route, &channel));
	EQUAL(api.efa_mad_get(channel, 0, 0, reply), -EOPNOTSUPP);
	EQUAL(GET(PORT_INFO, 257), -EINVAL);
	EQUAL(api.efa_mad_get(channel, EFA_MAD_NODE_INFO, 0, NULL), -EINVAL);
	EQUAL(api.efa_mad_get(NULL, EFA_MAD_NODE_INFO, 0, reply), -EINVAL);
	EQUAL(api.efa_mad_transact(channel, 0, NULL, reply), -EINVAL);
	EQUAL(api.efa_mad_transact(channel, 0, request, NULL), -EINVAL);
	EQUAL(api.efa_mad_field(NULL, "tid", &value), -EINVAL);
	EQUAL(api.efa_mad_field(reply, NULL, &value), -EINVAL);
	EQUAL(api.efa_mad_field(reply, "tid", NULL), -EINVAL);
	EQUAL(api.efa_close_mad_channel(NULL), -EINVAL);

	EQUAL(api.efa_device_free(), -EBUSY);
	OK(api.efa_close_mad_channel(channel));
	EQUAL(GET(NODE_INFO, 0), -EBADF);
	OK(api.efa_device_free());
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(the_port_itself),
		CASE(directed_routes),
		CASE(bad_routes),
		CASE(a_gid),
		CASE(a_failed_resolution_leaves_nothing_open),
		CASE(through_the_administrator),
		CASE(raw_requests_with_no_target),
		CASE(bad_requests_get_their_status),
		CASE(records_by_their_components),
		CASE(two_levels_of_tracing),
		CASE(a_port_that_is_down),
		CASE(retries_outlast_an_outage),
		CASE(a_dead_device),
		CASE(fields_by_name),
		CASE(bad_arguments),
	};
	static const struct test_case private_cases[] = {
		CASE(counters_show_another_process_s_traffic),
	};
	int failed = RUN_CASES(cases, argc, argv);

	return failed | RUN_PRIVATE_CASES(private_cases, argc, argv);
}
