/*
 * The provider and the C API in one process. libfabric is loaded with RTLD_LOCAL, as a Python
 * extension would load it, and finds the plugin through FI_PROVIDER_PATH.
 */
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include "api.h"

enum { MESSAGES = 10, SIZE = 1000 };

struct provider {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
};

/* These symbol versions exist in every libfabric from 1.17 on. */
#define CORE(name, version) ((__typeof__(name) *)core_function(#name, version))

static void *core_function(const char *name, const char *version)
{
	void *libfabric = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
	void *function = libfabric ? dlvsym(libfabric, name, version) : NULL;

	if (!function)
		FAIL("%s", dlerror());
	return function;
}

static struct provider open_provider(void)
{
	struct fi_info *hints = CORE(fi_dupinfo, "FABRIC_1.3")(NULL);
	struct provider p;

	CHECK(hints);
	hints->caps = FI_MSG;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup("softefa");
	hints->fabric_attr->name = strdup("efa");
	OK(CORE(fi_getinfo, "FABRIC_1.3")(FI_VERSION(1, 17), NULL, NULL, 0, hints, &p.info));
	CORE(fi_freeinfo, "FABRIC_1.3")(hints);
	OK(CORE(fi_fabric, "FABRIC_1.1")(p.info->fabric_attr, &p.fabric, NULL));
	OK(fi_domain(p.fabric, p.info, &p.domain, NULL));
	return p;
}

static void close_provider(struct provider p)
{
	OK(fi_close(&p.domain->fid));
	OK(fi_close(&p.fabric->fid));
	CORE(fi_freeinfo, "FABRIC_1.3")(p.info);
}

static struct fid_ep *open_endpoint(struct provider p, struct fid_av *av, struct fid_cq *cq,
				    fi_addr_t *address)
{
	char name[64];
	size_t length = sizeof name;
	struct fid_ep *ep;

	OK(fi_endpoint(p.domain, p.info, &ep, NULL));
	OK(fi_ep_bind(ep, &av->fid, 0));
	OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(ep));
	OK(fi_getname(&ep->fid, name, &length));
	EQUAL(fi_av_insert(av, name, 1, address, 0, NULL), 1);
	return ep;
}

/* Sends MESSAGES messages of SIZE bytes from one new endpoint to another. */
static void move_data(struct provider p)
{
	struct fi_av_attr av_attr = { .type = FI_AV_TABLE };
	struct fi_cq_attr cq_attr = { .format = FI_CQ_FORMAT_CONTEXT };
	struct fid_av *av;
	struct fid_cq *cq;
	fi_addr_t to;

	OK(fi_av_open(p.domain, &av_attr, &av, NULL));
	OK(fi_cq_open(p.domain, &cq_attr, &cq, NULL));

	struct fid_ep *sender = open_endpoint(p, av, cq, &to);
	struct fid_ep *receiver = open_endpoint(p, av, cq, &to);

	for (int i = 0; i < MESSAGES; i++) {
		uint8_t out[SIZE], in[SIZE] = { 0 };
		struct fi_cq_entry entry;
		ssize_t result;

		for (int j = 0; j < SIZE; j++)
			out[j] = (i + j) % 251;
		OK(fi_recv(receiver, in, SIZE, NULL, FI_ADDR_UNSPEC, in));
		while ((result = fi_send(sender, out, SIZE, NULL, to, out)) == -FI_EAGAIN)
			fi_cq_read(cq, NULL, 0);
		OK(result);
		for (int completions = 0; completions < 2; completions++) {
			while ((result = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN)
				;
			EQUAL(result, 1);
		}
		CHECK(!memcmp(in, out, SIZE));
	}
	OK(fi_close(&sender->fid));
	OK(fi_close(&receiver->fid));
	OK(fi_close(&cq->fid));
	OK(fi_close(&av->fid));
}

static void same_devices(void)
{
	set_devices("3");
	OK(api.efa_device_init());

	struct provider p = open_provider();
	int count = 0;

	for (struct fi_info *info = p.info; info; info = info->next) {
		char domain[128];

		snprintf(domain, sizeof domain, "%s-rdm", attr_of(context_at(count++)).name);
		if (strcmp(info->domain_attr->name, domain))
			FAIL("the domain is %s, not %s", info->domain_attr->name, domain);
	}
	EQUAL(count, 3);
	close_provider(p);
	OK(api.efa_device_free());
}

static void program_leaves_first(void)
{
	OK(api.efa_device_init());

	struct provider p = open_provider();

	OK(api.efa_device_free());
	move_data(p);
	close_provider(p);
}

static void provider_leaves_first(void)
{
	struct provider p = open_provider();
	struct efa_pd *pd;

	/* The provider's devices are the program's too, so the new setting goes unread. */
	set_devices("7");
	OK(api.efa_device_init());
	EQUAL(context_count(), 1);
	OK(api.efa_alloc_pd(context_at(0), &pd));
	move_data(p);
	close_provider(p);
	EQUAL(attr_of(context_at(0)).dev_idx, 0);
	OK(api.efa_dealloc_pd(pd));
	OK(api.efa_device_free());
}

static void one_free_too_many_spares_the_provider(void)
{
	struct provider p = open_provider();

	CHECK(api.efa_device_free() < 0);
	move_data(p);
	close_provider(p);
}

static uint64_t read_counter(const char *name)
{
	uint64_t value;

	OK(api.efa_device_init());
	OK(api.efa_read_counter(context_at(0), name, &value));
	OK(api.efa_device_free());
	return value;
}

/* The counters are the host's, and other programs may add to them, so there is no upper bound. */
static void expect_counted(void (*traffic)(void))
{
	static const struct {
		const char *name;
		uint64_t least;
	} counters[] = {
		{ "tx_pkts", MESSAGES }, { "tx_bytes", MESSAGES * SIZE },
		{ "rx_pkts", MESSAGES }, { "rx_bytes", MESSAGES * SIZE },
		{ "send_wrs", MESSAGES }, { "send_bytes", MESSAGES * SIZE },
		{ "recv_wrs", MESSAGES }, { "recv_bytes", MESSAGES * SIZE },
	};
	uint64_t before[COUNT(counters)];

	for (size_t i = 0; i < COUNT(counters); i++)
		before[i] = read_counter(counters[i].name);
	traffic();
	for (size_t i = 0; i < COUNT(counters); i++)
		if (read_counter(counters[i].name) < before[i] + counters[i].least)
			FAIL("%s missed the traffic", counters[i].name);
}

static void traffic_here(void)
{
	struct provider p = open_provider();

	move_data(p);
	close_provider(p);
}

static void traffic_in_a_child(void)
{
	pid_t child = fork();
	int status;

	CHECK(child >= 0);
	if (child == 0) {
		alarm(CASE_SECONDS);
		traffic_here();
		exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child);
	EQUAL(status, 0);
}

static void counters_show_provider_traffic(void)
{
	expect_counted(traffic_here);
}

static void counters_outlive_the_process(void)
{
	expect_counted(traffic_in_a_child);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(same_devices),
		CASE(program_leaves_first),
		CASE(provider_leaves_first),
		CASE(one_free_too_many_spares_the_provider),
		CASE(counters_show_provider_traffic),
		CASE(counters_outlive_the_process),
	};

	return RUN_CASES(cases, argc, argv);
}
