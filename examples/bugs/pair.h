/*
 * What the programs here share: two processes with an endpoint each, on the provider that
 * FI_PROVIDER names. A program exits with 0 only if both ranks reach finish().
 */
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_rma.h>

enum { ROUNDS = 8, TIMEOUT_SECONDS = 60 };
/* EFA's two fabrics. Other providers have one, which stands in for both. */
enum fabric { EFA, EFA_DIRECT };

static int rank;
static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static fi_addr_t peer;
/* The memory given to start(): its region, its descriptor and the peer's key for its own copy. */
static char *memory;
static struct fid_mr *mr;
static void *desc;
static uint64_t key;

/* The ranks meet here, outside the fabric. */
static struct {
	atomic_int barriers;
	char address[256];
	uint64_t key;
} *board;

#define FAIL(...) \
	(fprintf(stderr, "rank %d: ", rank), fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(1))

static inline void check(const char *call, ssize_t result)
{
	if (result < 0)
		FAIL("%s: %s", call, fi_strerror(-result));
}

#define OK(call) check(#call, call)

/* Lets the provider work, and takes no completion. */
static inline void progress(void)
{
	fi_cq_read(cq, NULL, 0);
	sched_yield();
}

/* Makes a data transfer call, again and again while it says -FI_EAGAIN. */
#define POST(call) \
	do { \
		ssize_t result; \
		while ((result = (call)) == -FI_EAGAIN) \
			progress(); \
		check(#call, result); \
	} while (0)

static inline struct fi_cq_data_entry next_completion(void)
{
	struct fi_cq_data_entry entry;
	struct fi_cq_err_entry error = {0};
	ssize_t count;

	while ((count = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN)
		sched_yield();
	if (count == -FI_EAVAIL && fi_cq_readerr(cq, &error, 0) == 1)
		FAIL("an operation failed: %s",
		     fi_cq_strerror(cq, error.prov_errno, error.err_data, NULL, 0));
	check("fi_cq_read", count);
	return entry;
}

static inline void completions(int count)
{
	while (count--)
		next_completion();
}

static inline void barrier(void)
{
	int round = ++board[rank].barriers;

	while (board[!rank].barriers < round)
		progress();
}

/* How RMA names the peer's copy of a place in the memory. */
static inline uint64_t remote(const volatile void *place)
{
	return (uintptr_t)place - (info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? 0 : (uintptr_t)memory);
}

/* Starts a write to the same place at the peer. Its completion means that the bytes are there. */
static inline void write_to_peer(void *place, size_t len, void *context)
{
	struct iovec local = {place, len};
	struct fi_rma_iov target = {remote(place), len, key};
	struct fi_msg_rma write = {&local, &desc, 1, peer, &target, 1, context, 0};

	POST(fi_writemsg(ep, &write, FI_COMPLETION | FI_DELIVERY_COMPLETE));
}

static inline void expect(const char *bytes, size_t len, char value)
{
	for (size_t at = 0; at < len; at++) {
		char got = ((const volatile char *)bytes)[at];

		if (got != value)
			FAIL("wrong data: byte %zu of %zu is %d, not %d", at, len, got, value);
	}
}

static inline struct fid_mr *register_memory(void *start, size_t len)
{
	static uint64_t keys;
	uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
	struct fid_mr *region;

	OK(fi_mr_reg(domain, start, len, access, 0, ++keys, 0, &region, NULL));
	return region;
}

static inline void find_provider(enum fabric choice)
{
	struct fi_info *hints = fi_allocinfo();

	hints->caps = FI_MSG | FI_RMA;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->cq_data_size = 4;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	/* efa-direct is listed first, and only for programs that accept this mode. */
	hints->mode = choice == EFA_DIRECT ? FI_CONTEXT2 : 0;
#ifdef THREADING
	hints->domain_attr->threading = THREADING;
#endif
#ifdef USES_GPU
	hints->caps |= FI_HMEM;
	hints->domain_attr->mr_mode |= FI_MR_HMEM;
	/* Before API 1.18, EFA offers FI_HMEM only with this. */
	setenv("FI_EFA_USE_DEVICE_RDMA", "1", 1);
#endif
	setenv("FI_TCP_IFACE", "lo", 1);
	OK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
	fi_freeinfo(hints);
}

/* Returns in each rank. The first process stays behind, to end one rank if the other fails. */
static inline void fork_ranks(void)
{
	pid_t ranks[2];
	int status, result = 0;

	board = mmap(NULL, 2 * sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (rank = 0; rank < 2; rank++) {
		if (board == MAP_FAILED || (ranks[rank] = fork()) < 0)
			FAIL("cannot start");
		if (!ranks[rank]) {
			alarm(TIMEOUT_SECONDS);
			return;
		}
	}
	for (pid_t ended; (ended = wait(&status)) > 0; result |= status != 0) {
		rank = ended == ranks[1];
		if (WIFSIGNALED(status) && !result)
			fprintf(stderr, "rank %d: %s\n", rank, strsignal(WTERMSIG(status)));
		if (status && ranks[!rank])
			kill(ranks[!rank], SIGKILL);
		ranks[rank] = 0;
	}
	exit(result);
}

static inline void start(enum fabric choice, void *bytes, size_t len)
{
	fork_ranks();
	find_provider(choice);
	OK(fi_fabric(info->fabric_attr, &fabric, NULL));
	OK(fi_domain(fabric, info, &domain, NULL));
	OK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
	OK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_DATA}, &cq, NULL));
	OK(fi_endpoint(domain, info, &ep, NULL));
	OK(fi_ep_bind(ep, &av->fid, 0));
	OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
#ifdef RNR_RETRY
	/* Other providers lack the option. */
	fi_setopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_EFA_RNR_RETRY, &(size_t){RNR_RETRY}, sizeof(size_t));
#endif
	OK(fi_enable(ep));
	mr = register_memory(memory = bytes, len);
	desc = fi_mr_desc(mr);

	board[rank].key = fi_mr_key(mr);
	OK(fi_getname(&ep->fid, board[rank].address, &(size_t){sizeof board->address}));
	barrier();
	key = board[!rank].key;
	if (fi_av_insert(av, board[!rank].address, 1, &peer, 0, NULL) != 1)
		FAIL("cannot insert the peer's address");

	/* Some providers connect at the first message. */
#ifndef SURVIVES_ERRORS
	struct fi_context2 contexts[2];
	POST(fi_recv(ep, memory, 0, desc, FI_ADDR_UNSPEC, &contexts[0]));
	barrier();
	POST(fi_send(ep, memory, 0, desc, peer, &contexts[1]));
	completions(2);
#endif
	barrier();
}

static inline int finish(void)
{
	barrier();
	OK(fi_close(&ep->fid));
	OK(fi_close(&mr->fid));
	OK(fi_close(&cq->fid));
	OK(fi_close(&av->fid));
	OK(fi_close(&domain->fid));
	OK(fi_close(&fabric->fid));
	fi_freeinfo(info);
	return 0;
}
