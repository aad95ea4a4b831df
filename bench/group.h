/* Processes with one RDM endpoint each, on any libfabric provider, that know each other's address.
 * Under c-tests/hosts, rank r enters the r-th host. */
#ifndef GROUP_H
#define GROUP_H

#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

enum { MAX_RANKS = 65 };

#define DIE(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), _exit(1))
#define OK(call) check(#call, call)
#define POST(call) \
	do { \
		long posted; \
		while ((posted = (call)) == -FI_EAGAIN) \
			reap(); \
		check(#call, posted); \
	} while (0)

struct region {
	char *at;
	/* The same, unless that is on a GPU. */
	char *on_host;
	void *desc;
	uint64_t addr, key;
};

static struct board {
	atomic_long arrivals;
	atomic_bool over;
	struct {
		char name[4096];
		struct region region;
		double figure;
	} of[MAX_RANKS];
} *board;

static int rank, ranks;
static struct fi_info *info;
static struct fid_domain *domain;
static struct fid_cq *cq;
static struct fid_ep *ep;
static fi_addr_t peer[MAX_RANKS];
static long completions;
/* The bits of a tag that receives ignore, and whether the CQ can be slept on. */
static uint64_t ignored;
static bool blocks;

static inline void check(const char *what, long result)
{
	if (result)
		DIE("%s: %s", what, fi_strerror(labs(result)));
}

static inline double seconds(clockid_t clock)
{
	struct timespec t;

	clock_gettime(clock, &t);
	return t.tv_sec + t.tv_nsec * 1e-9;
}

static inline double now(void)
{
	return seconds(CLOCK_MONOTONIC);
}

static inline int ascending(const void *a, const void *b)
{
	return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static inline double median(double *all, size_t count)
{
	qsort(all, count, sizeof *all, ascending);
	return all[count / 2];
}

#ifdef UCX
#include "ucx.h"
#else
static inline void reap(void)
{
	struct fi_cq_tagged_entry entries[16];
	struct fi_cq_err_entry error;
	long count = fi_cq_read(cq, entries, 16);

	if (count > 0)
		completions += count;
	else if (count == -FI_EAVAIL)
		fi_cq_readerr(cq, memset(&error, 0, sizeof error), 0), check("a completion", error.err);
	else if (count != -FI_EAGAIN)
		check("fi_cq_read", count);
}

/* Gives the completions that it will bring. */
static inline int send_tagged(const struct region *from, size_t offset, size_t len, uint64_t tag, int to, void *context)
{
	if (len <= 64) {
		POST(fi_tinject(ep, from->at + offset, len, peer[to], tag));
		return 0;
	}
	POST(fi_tsend(ep, from->at + offset, len, from->desc, peer[to], tag, context));
	return 1;
}

static inline void receive_tagged(const struct region *into, size_t offset, size_t len, uint64_t tag, void *context)
{
	POST(fi_trecv(ep, into->at + offset, len, into->desc, FI_ADDR_UNSPEC, tag, ignored, context));
}
#endif

static inline void await(long count)
{
	while (completions < count)
		reap();
	completions -= count;
}

/* A barrier for the first `count` ranks. The others must not come to a later one. */
static long expected;

static inline void meet(int count, bool polling)
{
	expected += count;
	for (board->arrivals++; board->arrivals < expected;)
		polling ? reap() : (void)usleep(200);
}

static inline void pin(int nth)
{
	cpu_set_t allowed, one;

	sched_getaffinity(0, sizeof allowed, &allowed);
	CPU_ZERO(&one);
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &allowed) && nth-- == 0)
			CPU_SET(cpu, &one);
	sched_setaffinity(0, sizeof one, &one);
}

/* Ranks 0 and 1 get a core each, if `pinned`. */
static inline void split(int count, bool pinned)
{
	char path[32];

	board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	ranks = count;
	for (rank = ranks - 1; rank > 0 && fork(); rank--)
		;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	alarm(120);
	snprintf(path, sizeof path, "/run/netns/%c", 'a' + rank);
	if (getenv("TEST_NETNS") && setns(open(path, O_RDONLY), CLONE_NEWNET))
		DIE("cannot enter %s", path);
	if (pinned && rank < 2)
		pin(rank);
}

static inline struct fi_info *wish(const char *provider, uint64_t caps)
{
	struct fi_info *hints = fi_allocinfo();

	hints->caps = caps;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->domain_attr->threading = blocks || getenv("THREAD_SAFE") ? FI_THREAD_SAFE : FI_THREAD_DOMAIN;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup(provider);
	if (getenv("ON_GPU"))
		hints->caps |= FI_HMEM, hints->domain_attr->mr_mode |= FI_MR_HMEM;
	return hints;
}

static inline void join(struct fi_info *hints)
{
	struct fid_fabric *fabric;
	struct fid_av *av;
	struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_TAGGED, .size = 4096, .wait_obj = blocks ? FI_WAIT_UNSPEC : FI_WAIT_NONE};

#ifdef UCX
	OK(start_ucx(board->of[rank].name, sizeof board->of->name));
	meet(ranks, true);
	return OK(connect_ucx(board->of[!rank].name));
#endif
	OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
	OK(fi_cq_open(domain, &cq_attr, &cq, NULL));
	OK(fi_endpoint(domain, info, &ep, NULL));
	OK(fi_ep_bind(ep, &av->fid, 0));
	OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	OK(fi_enable(ep));
	OK(fi_getname(&ep->fid, board->of[rank].name, &(size_t){sizeof board->of->name}));
	meet(ranks, ranks == 2);
	for (int r = 0; r < ranks; r++)
		if (fi_av_insert(av, board->of[r].name, 1, &peer[r], 0, NULL) != 1)
			DIE("fi_av_insert failed");
}

#define CUDA(name, ...) OK(((int (*)())dlsym(RTLD_DEFAULT, #name))(__VA_ARGS__))

/* Between a region and its `on_host`. */
static inline void copy(void *to, const void *from, size_t size)
{
	if (to != from)
		CUDA(cudaMemcpy, to, from, size, 4 /* cudaMemcpyDefault */);
}

static inline struct region region(size_t size)
{
	static uint64_t next_key;
	struct region r = {.on_host = memset(aligned_alloc(4096, (size + 4096) & ~4095ul), 0, size)};
	struct fid_mr *mr;

	r.at = r.on_host;
	if (getenv("ON_GPU"))
		CUDA(cudaMalloc, &r.at, size);
	copy(r.at, r.on_host, size);
	if (!domain)
		return r;

	struct fi_mr_attr attr = {.mr_iov = &(struct iovec){r.at, size}, .iov_count = 1, .requested_key = ++next_key,
				  .access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE,
				  .iface = r.at == r.on_host ? FI_HMEM_SYSTEM : FI_HMEM_CUDA};

	OK(fi_mr_regattr(domain, &attr, 0, &mr));
	r.desc = fi_mr_desc(mr);
	r.key = fi_mr_key(mr);
	r.addr = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)r.at : 0;
	return r;
}

/* Only rank 0 returns, and only if all the others did well. */
static inline void part(void)
{
	if (ep)
		OK(fi_close(&ep->fid));
	if (rank)
		_exit(0);
	for (int status; wait(&status) > 0;)
		if (status)
			exit(1);
}

#endif
