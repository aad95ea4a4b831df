/* Opening, listing, querying and closing devices, and their protection domains. */
#include <stddef.h>

#include "api.h"

static void needs_no_libfabric(void)
{
	OK(api.efa_device_init());
	CHECK(!dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD));
	OK(api.efa_device_free());
}

static void uninitialised(void)
{
	int count = -1;

	CHECK(!api.efa_device_get_context_list(&count));
	EQUAL(count, 0);
	EQUAL(api.efa_device_free(), -EINVAL);
}

static void one_device_by_default(void)
{
	OK(api.efa_device_init());
	EQUAL(context_count(), 1);

	struct efa_device_attr attr = attr_of(context_at(0));
	const uint8_t *gid = (const uint8_t *)&attr.gid;

	EQUAL(attr.dev_idx, 0);
	EQUAL(attr.max_qp, 256);
	CHECK(attr.name[0] && memchr(attr.name, 0, sizeof attr.name));
	CHECK(gid[0] == 0xfe && gid[1] == 0x80);
	OK(api.efa_device_free());
}

static void no_devices(void)
{
	struct footprint before = footprint();

	set_devices("0");
	EQUAL(api.efa_device_init(), -ENODEV);
	uninitialised();
	SAME_FOOTPRINT(before);
}

static void most_devices(void)
{
	struct efa_device_attr attrs[32];

	set_devices("32");
	OK(api.efa_device_init());
	EQUAL(context_count(), 32);
	for (int i = 0; i < 32; i++) {
		attrs[i] = attr_of(context_at(i));
		EQUAL(attrs[i].dev_idx, i);
		for (int j = 0; j < i; j++) {
			CHECK(strcmp(attrs[i].name, attrs[j].name));
			CHECK(memcmp(&attrs[i].gid, &attrs[j].gid, sizeof attrs[i].gid));
		}
	}
	OK(api.efa_device_free());
}

static void bad_device_counts(void)
{
	static const char *const values[] = {
		"33", "-1", "two", "1x", "1.5", "4294967297", "99999999999999999999999", "\xff",
	};

	for (size_t i = 0; i < COUNT(values); i++) {
		set_devices(values[i]);
		if (api.efa_device_init() != -EINVAL)
			FAIL("value %zu did not give -EINVAL", i);
		CHECK(last_error_mentions("FI_SOFTEFA_DEVICES") && last_error_mentions("32"));
		uninitialised();
	}
	set_devices("1");
	OK(api.efa_device_init());
	OK(api.efa_device_free());
}

static void init_is_counted(void)
{
	OK(api.efa_device_init());

	struct efa_context *context = context_at(0);

	OK(api.efa_device_init());
	OK(api.efa_device_init());
	for (int i = 0; i < 3; i++) {
		CHECK(context_at(0) == context);
		EQUAL(attr_of(context).dev_idx, 0);
		OK(api.efa_device_free());
	}
	uninitialised();
}

static void count_is_read_at_each_first_init(void)
{
	set_devices("2");
	OK(api.efa_device_init());
	set_devices("5");
	OK(api.efa_device_init());
	EQUAL(context_count(), 2);
	OK(api.efa_device_free());
	OK(api.efa_device_free());

	OK(api.efa_device_init());
	EQUAL(context_count(), 5);
	OK(api.efa_device_free());
}

static void each_list_is_fresh(void)
{
	int count;

	set_devices("3");
	OK(api.efa_device_init());

	struct efa_context **first = api.efa_device_get_context_list(&count);
	struct efa_context **second = api.efa_device_get_context_list(&count);

	CHECK(first && second && first != second);
	CHECK(!memcmp(first, second, 3 * sizeof *first));
	api.efa_device_free_context_list(first);
	for (int i = 0; i < 3; i++)
		EQUAL(attr_of(second[i]).dev_idx, i);
	/* The array is the caller's, and outlives the devices. */
	OK(api.efa_device_free());
	api.efa_device_free_context_list(second);
}

static void free_leaves_nothing(void)
{
	struct footprint before = footprint();

	set_devices("4");
	for (int i = 0; i < 50; i++) {
		OK(api.efa_device_init());
		OK(api.efa_device_free());
	}
	SAME_FOOTPRINT(before);
}

static int init_with_descriptors(int spare)
{
	struct rlimit usual = limit_descriptors(spare);
	int result = api.efa_device_init();

	OK(setrlimit(RLIMIT_NOFILE, &usual));
	return result;
}

/* An open device holds a descriptor, so each device in turn is the one that fails to open. */
static void failed_open_rolls_back(void)
{
	struct footprint before = footprint();

	set_devices("8");
	for (int spare = 0; spare < 8; spare++) {
		EQUAL(init_with_descriptors(spare), -EMFILE);
		uninitialised();
		SAME_FOOTPRINT(before);

		OK(api.efa_device_init());
		EQUAL(context_count(), 8);
		OK(api.efa_device_free());
		uninitialised();
	}
}

static void free_is_refused_while_a_pd_is_in_use(void)
{
	struct efa_pd *pds[2];

	set_devices("3");
	OK(api.efa_device_init());
	OK(api.efa_alloc_pd(context_at(2), &pds[0]));
	OK(api.efa_alloc_pd(context_at(2), &pds[1]));
	for (int i = 0; i < 2; i++) {
		EQUAL(api.efa_device_free(), -EBUSY);
		/* The refusal closed nothing, not even the idle devices. */
		EQUAL(context_count(), 3);
		EQUAL(attr_of(context_at(0)).dev_idx, 0);
		OK(api.efa_dealloc_pd(pds[i]));
	}
	OK(api.efa_device_free());
	uninitialised();
}

/* One user's PD must not stop another user from leaving. */
static void only_the_last_free_is_refused(void)
{
	struct efa_pd *pd;

	OK(api.efa_device_init());
	OK(api.efa_device_init());
	OK(api.efa_alloc_pd(context_at(0), &pd));
	OK(api.efa_device_free());
	EQUAL(api.efa_device_free(), -EBUSY);
	OK(api.efa_dealloc_pd(pd));
	OK(api.efa_device_free());
}

/* A program built against an older or a newer header passes another size. */
static void query_keeps_to_the_size(void)
{
	union {
		struct efa_device_attr attr;
		uint8_t bytes[sizeof(struct efa_device_attr) + 16];
	} out;
	size_t older = offsetof(struct efa_device_attr, max_qp) + sizeof out.attr.max_qp;

	OK(api.efa_device_init());
	memset(&out, 0xa5, sizeof out);
	OK(api.efa_query_device(context_at(0), &out.attr, older));
	EQUAL(out.attr.max_qp, 256);
	for (size_t i = older; i < sizeof out; i++)
		EQUAL(out.bytes[i], 0xa5);
	OK(api.efa_query_device(context_at(0), &out.attr, sizeof out));
	EQUAL(out.attr.max_qp, 256);
	OK(api.efa_device_free());
}

static void counters_have_efa_names(void)
{
	static const char *const names[] = {
		"tx_bytes", "tx_pkts", "rx_bytes", "rx_pkts", "rx_drops",
		"send_bytes", "send_wrs", "recv_bytes", "recv_wrs",
		"rdma_read_wrs", "rdma_read_bytes", "rdma_read_wr_err", "rdma_read_resp_bytes",
		"rdma_write_wrs", "rdma_write_bytes", "rdma_write_wr_err", "rdma_write_recv_bytes",
	};
	uint64_t value;

	OK(api.efa_device_init());
	for (size_t i = 0; i < COUNT(names); i++) {
		value = UINT64_MAX;
		if (api.efa_read_counter(context_at(0), names[i], &value) || value == UINT64_MAX)
			FAIL("cannot read %s", names[i]);
	}
	CHECK(api.efa_read_counter(context_at(0), "tx_pigeons", &value) < 0);
	CHECK(last_error_mentions("tx_pigeons"));
	CHECK(api.efa_read_counter(context_at(0), "", &value) < 0);
	CHECK(api.efa_read_counter(context_at(0), "\xff", &value) < 0);
	OK(api.efa_device_free());
}

static void null_arguments(void)
{
	struct efa_device_attr attr;
	struct efa_pd *pd;
	uint64_t value;

	OK(api.efa_device_init());

	struct efa_context *context = context_at(0);

	/* The count is optional or the call fails; either way it must not crash. */
	api.efa_device_free_context_list(api.efa_device_get_context_list(NULL));
	api.efa_device_free_context_list(NULL);
	EQUAL(api.efa_query_device(NULL, &attr, sizeof attr), -EINVAL);
	EQUAL(api.efa_query_device(context, NULL, sizeof attr), -EINVAL);
	EQUAL(api.efa_read_counter(NULL, "tx_bytes", &value), -EINVAL);
	EQUAL(api.efa_read_counter(context, NULL, &value), -EINVAL);
	EQUAL(api.efa_read_counter(context, "tx_bytes", NULL), -EINVAL);
	EQUAL(api.efa_alloc_pd(NULL, &pd), -EINVAL);
	EQUAL(api.efa_alloc_pd(context, NULL), -EINVAL);
	EQUAL(api.efa_dealloc_pd(NULL), -EINVAL);
	/* This also shows that no failed call took a use of the PD. */
	OK(api.efa_device_free());
}

static void exit_with_everything_open(void)
{
	struct efa_pd *pd;

	OK(api.efa_device_init());
	OK(api.efa_alloc_pd(context_at(0), &pd));
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(needs_no_libfabric),
		CASE(uninitialised),
		CASE(one_device_by_default),
		CASE(no_devices),
		CASE(most_devices),
		CASE(bad_device_counts),
		CASE(init_is_counted),
		CASE(count_is_read_at_each_first_init),
		CASE(each_list_is_fresh),
		CASE(free_leaves_nothing),
		CASE(failed_open_rolls_back),
		CASE(free_is_refused_while_a_pd_is_in_use),
		CASE(only_the_last_free_is_refused),
		CASE(query_keeps_to_the_size),
		CASE(counters_have_efa_names),
		CASE(null_arguments),
		CASE(exit_with_everything_open),
	};

	return RUN_CASES(cases, argc, argv);
}
