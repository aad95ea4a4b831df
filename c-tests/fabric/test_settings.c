/* The FI_SOFTEFA_* variables. Each rank is a fresh process, so it can set them before use. */
#include "harness.h"

static int count_entries(void)
{
	struct fi_info *all;
	int count = 0, status = fi_getinfo(API, NULL, NULL, 0, new_hints(), &all);

	if (status == -FI_ENODATA)
		return 0;
	OK(status);
	for (struct fi_info *info = all; info; info = info->next) {
		char name[32];

		snprintf(name, sizeof name, "efa_%d-rdm", count++);
		SAME_TEXT(info->domain_attr->name, name);
	}
	return count;
}

static void listed_with_help(void)
{
	const char *const names[] = {"FI_SOFTEFA_DEVICES", "FI_SOFTEFA_CMA", "FI_SOFTEFA_AS_EFA"};
	struct fi_param *params;
	int count;

	OK(fi_getparams(&params, &count));
	for (size_t i = 0; i < COUNT(names); i++) {
		int at = 0;

		note("%s", names[i]);
		while (at < count && strcmp(params[at].name, names[i]))
			at++;
		CHECK(at < count);
		CHECK(strlen(params[at].help_string) > 20);
	}
	fi_freeparams(params);
}

static void device_count(void)
{
	const char *const values[] = {NULL, "0", "3", "32"};
	const char *value = values[rank];

	value ? setenv("FI_SOFTEFA_DEVICES", value, 1) : unsetenv("FI_SOFTEFA_DEVICES");
	EQUAL(count_entries(), value ? atoi(value) : 1);
}

static void between_devices(void)
{
	setenv("FI_SOFTEFA_DEVICES", "2", 1);
	START(.domain = rank ? "efa_1-rdm" : "efa_0-rdm");

	struct address first = address_of(0, me.ep), second = address_of(1, me.ep);

	CHECK(memcmp(&first, &second, 16));
	swap_messages();
}

static void expect_no_entries(void)
{
	EQUAL(count_entries(), 0);
}

static void expect_complaint(const char *name, const char *value, const char *takes)
{
	setenv(name, value, 1);

	const char *complaint = stderr_of(expect_no_entries);

	CHECK(strstr(complaint, name));
	CHECK(strstr(complaint, takes));
}

static void bad_device_count(void)
{
	const char *const values[] = {"33", "-1", "many", "2x"};

	expect_complaint("FI_SOFTEFA_DEVICES", values[rank], "32");
}

static void bad_switch(void)
{
	expect_complaint(rank ? "FI_SOFTEFA_CMA" : "FI_SOFTEFA_AS_EFA", "perhaps", "1");
}

/* Only one side of each transfer may use cross-memory attach. */
static void cma_on_one_side(void)
{
	uint8_t *in = buffer(MIB, BLANK), *exposed = buffer(MIB, 10 + rank);

	setenv("FI_SOFTEFA_CMA", rank ? "1" : "0", 1);
	START(.caps = FI_RMA);

	void *recv = RECV(ANY_RANK, in, MIB);

	done(SEND(!rank, buffer(MIB, 1 + rank), MIB));
	received(recv, in, MIB, 1 + !rank);

	struct window windows[2];

	for (int r = 0; r < 2; r++)
		windows[r] = expose(r, exposed, MIB, REMOTE_ACCESS);
	done(READ(!rank, in, MIB, windows[!rank]));
	verify_buffer(in, MIB, 10 + !rank);
}

static void as_efa(void)
{
	setenv("FI_SOFTEFA_AS_EFA", "1", 1);
	unsetenv("FI_PROVIDER");
	EQUAL(count_entries(), 0);
	provider = "efa";
	START();
	SAME_TEXT(me.info->fabric_attr->prov_name, "efa");
	/* Open MPI turns down an efa provider that is older than this. */
	CHECK(me.info->fabric_attr->prov_version >= FI_VERSION(112, 0));
	swap_messages();
}

/* A real EFA may be present, but this plugin must go by its own name alone. */
static void not_efa_by_default(void)
{
	struct fi_info *all;

	rank ? setenv("FI_SOFTEFA_AS_EFA", "0", 1) : unsetenv("FI_SOFTEFA_AS_EFA");
	unsetenv("FI_PROVIDER");
	CHECK(count_entries());
	OK(fi_getinfo(API, NULL, NULL, 0, NULL, &all));
	for (struct fi_info *info = all; info; info = info->next)
		if (!strcmp(info->fabric_attr->prov_name, "efa"))
			OK(access("/sys/class/infiniband", F_OK));
}

const struct test_case cases[] = {
	CASE(listed_with_help, 1),
	CASE(device_count, 4),
	CASE(between_devices, 2),
	DIRECT_CASE(between_devices, 2),
	CASE(bad_device_count, 4),
	CASE(bad_switch, 2),
	CASE(cma_on_one_side, 2),
	CASE(as_efa, 2),
	DIRECT_CASE(as_efa, 2),
	CASE(not_efa_by_default, 2),
	{0},
};
