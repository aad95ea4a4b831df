/*
 * Support for black-box tests that reach the provider through stock libfabric.
 *
 * A program is a table of cases. Each case runs in freshly forked ranks under a timeout, and the
 * first rank to fail or skip decides it. The ranks meet in shared memory, never over the fabric.
 * When a case returns, a completion that nobody asked for fails it, as does any fi_close error.
 *
 *   test_x [CASE...]   runs the named cases, or all
 *   TEST_PROVIDER      the provider to test (default softefa)
 *   TEST_CASE_TIMEOUT  the seconds that a case may take (default 40)
 *   TEST_MEMORY=device  buffers lie on a GPU, under `softefa run --gpus 1`
 *   TEST_NETNS=A,B     even ranks enter /run/netns/A and odd ranks /run/netns/B
 */
#ifndef HARNESS_H
#define HARNESS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define API FI_VERSION(1, 17)
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

/* EFA's constants. The option numbers are spelled out because older headers lack them. */

enum { ADDRESS_SIZE = 32, PACKET_SIZE = 8928 };

enum status {
	STATUS_ANY = -1,
	STATUS_FLUSHED = 1,
	STATUS_QP_INTERNAL_ERROR = 2,
	STATUS_INVALID_LKEY = 5,
	STATUS_LOCAL_BAD_LENGTH = 6,
	STATUS_BAD_ADDRESS = 7,
	STATUS_BAD_DEST_QPN = 9,
	STATUS_RNR = 10,
	STATUS_REMOTE_BAD_LENGTH = 11,
	STATUS_UNRESPONSIVE = 13,
	STATUS_UNKNOWN_PEER = 14,
	STATUS_UNREACHABLE = 15,
};

enum option {
	OPT_CUDA_API_PERMITTED = 10,
	OPT_SHARED_MEMORY_PERMITTED,
	OPT_MAX_MSG_SIZE,
	OPT_MAX_TAGGED_SIZE,
	OPT_MAX_RMA_SIZE,
	OPT_MAX_ATOMIC_SIZE,
	OPT_INJECT_MSG_SIZE,
	OPT_INJECT_TAGGED_SIZE,
	OPT_INJECT_RMA_SIZE,
	OPT_INJECT_ATOMIC_SIZE,
	OPT_RNR_RETRY = -(0xefa << 16),
	OPT_EMULATED_READ,
	OPT_EMULATED_WRITE,
	OPT_EMULATED_ATOMICS,
	OPT_USE_DEVICE_RDMA,
	OPT_SENDRECV_IN_ORDER,
	OPT_WRITE_IN_ORDER,
	OPT_HOMOGENEOUS_PEERS,
	OPT_USE_UNSOLICITED_WRITE_RECV,
};

/* Cases */

enum { MAX_RANKS = 4 };

/* What a case talks: fabric efa (TAGGED with the tagged calls), efa-direct, or datagrams. */
enum variant { PLAIN, TAGGED, DIRECT, DGRAM };

struct test_case {
	const char *name;
	void (*run)(void);
	int ranks;
	enum variant variant;
};

#define CASE(run, ranks) {#run, run, ranks, PLAIN}
#define TAGGED_CASE(run, ranks) {"tagged_" #run, run, ranks, TAGGED}
#define DIRECT_CASE(run, ranks) {"direct_" #run, run, ranks, DIRECT}
#define DGRAM_CASE(run, ranks) {"dgram_" #run, run, ranks, DGRAM}
#define BOTH_FABRICS(run, ranks) CASE(run, ranks), DIRECT_CASE(run, ranks)

/* Each program defines this table, which ends with {0}. */
extern const struct test_case cases[];

extern int rank, ranks;
extern enum variant variant;
extern const char *provider;

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void skip(const char *why);
/* Says what this rank is trying, for the report of a failure or a timeout. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
void mark(int line);
void expect_equal(const char *what, int64_t got, int64_t want);

#define CHECK(condition) AT((condition) ? (void)0 : fail("%s is false", #condition))
#define EQUAL(got, want) AT(expect_equal(#got, (int64_t)(got), (int64_t)(want)))
#define OK(call) AT(expect_equal(#call, (call), 0))
#define SAME_TEXT(got, want) \
	AT((got) && !strcmp(got, want) ? (void)0 : fail("%s is not \"%s\"", #got, want))
/* Makes a data transfer call succeed, polling for as long as it says -FI_EAGAIN. */
#define POST(call) \
	do { \
		ssize_t posted_; \
		while ((posted_ = AT(call)) == -FI_EAGAIN) \
			progress(); \
		expect_equal(#call, posted_, 0); \
	} while (0)

/* Ranks */

void barrier(void);
/* A barrier at which this rank makes no libfabric call. */
void barrier_asleep(void);
/* Replaces `value`, of up to 256 bytes, with rank `root`'s. Every rank calls it. */
void broadcast(int root, void *value, size_t size);
/* Kills this rank. The others pass their next barrier only once it is gone. */
_Noreturn void die(void);
/* Moves this thread to the host of that rank, if TEST_NETNS is set. */
void enter_host(int host);
double seconds(clockid_t clock);
/* What `action` prints on the standard error. */
const char *stderr_of(void action(void));

/* Objects */

/* What a case may choose. Zero leaves the choice to the harness or the provider. */
struct setup {
	int none; /* C11 has no empty initializer */
	uint32_t api;
	uint64_t caps, mode, tx_flags, rx_flags, cq_bind;
	const char *domain;
	enum fi_threading threading;
	enum fi_resource_mgmt resource_mgmt;
	enum fi_av_type av_type;
	enum fi_cq_format cq_format;
	enum fi_wait_obj wait;
	size_t cq_size;
};

struct address {
	uint8_t bytes[128];
};

/* This rank's objects. The harness closes those that are not NULL at the end of a case. */
extern struct node {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	fi_addr_t peer[MAX_RANKS];
} me;

/* Hints that choose the variant's fabric and allow the modes that it needs. */
struct fi_info *new_hints(void);
/* Opens everything in `me` but the endpoint. */
void open_domain(struct setup setup);
/* Opens an endpoint, binds it to me.av and `cq`, and leaves it disabled. */
struct fid_ep *open_endpoint(struct fid_cq *cq);
struct fid_cq *open_cq(struct fi_cq_attr attr);
/* The address of rank `root`'s `ep`. Every rank calls it. */
struct address address_of(int root, struct fid_ep *ep);
fi_addr_t insert(struct address address);
/* Enables me.ep and fills me.peer with every rank. */
void join(void);
void close_endpoint(void);
void close_later(struct fid *fid);

#define OPEN_DOMAIN(...) AT(open_domain((struct setup){.none = 0, __VA_ARGS__}))
#define PREPARE(...) (OPEN_DOMAIN(__VA_ARGS__), (void)(me.ep = open_endpoint(me.cq)))
#define START(...) (PREPARE(__VA_ARGS__), join())
#define SET_OPTION(name, type, value) \
	fi_setopt(&me.ep->fid, FI_OPT_ENDPOINT, name, &(type){value}, sizeof(type))

/* Memory. Each seed gives its own pattern; buffers live until the rank exits. */

enum { BLANK = 0, GUARD = 64, MAX_PIECES = 4 };

/* Lengths around each protocol's limits, rising. */
extern const size_t sizes[20];
/* One length for each way that a message travels. */
extern const size_t size_classes[3];

void fill(void *buf, size_t len, uint64_t seed);
void verify(const void *buf, size_t len, uint64_t seed);
/* `len` bytes of a pattern, followed by GUARD blank ones. */
uint8_t *buffer(size_t len, uint64_t seed);
/* What libfabric is to call a buffer: under TEST_MEMORY, its device pointer. */
void *for_libfabric(void *buf);
/* Verifies a buffer's first `len` bytes, and that the GUARD after them are blank. */
void verify_buffer(const void *buf, size_t len, uint64_t seed);
/* Compares memory that a transfer may still be writing. */
bool has_landed(const uint8_t *buf, const uint8_t *want, size_t len);

struct vector {
	struct iovec iov[MAX_PIECES];
	size_t count;
};

/* A pattern spread over `count` separate buffers of unequal length. */
struct vector scatter(size_t len, size_t count, uint64_t seed);
void verify_vector(const struct vector *vector, uint64_t seed);

#define LOCAL_ACCESS (FI_SEND | FI_RECV | FI_READ | FI_WRITE)
#define REMOTE_ACCESS (FI_REMOTE_READ | FI_REMOTE_WRITE)

struct window {
	uint64_t addr, key;
};

/* The caller closes the region. */
struct fid_mr *register_memory(void *buf, size_t len, uint64_t access);
/* A descriptor for the rest of the case, or NULL where the fabric needs none. */
void *descriptor(void *buf, size_t len);
struct window window_of(struct fid_mr *mr, void *buf);
/* Registers rank `root`'s buffer for the rest of the case. Every rank calls it. */
struct window expose(int root, void *buf, size_t len, uint64_t access);
struct window offset(struct window window, int64_t by);

/* Transfers */

enum { ANY_RANK = -1 };

/* Which call of a family: fi_send, fi_sendv, fi_sendmsg, fi_senddata, fi_inject, ... */
enum form { SIMPLE, VECTOR, MESSAGE, DATA, INJECT, INJECT_DATA };

struct transfer {
	int peer;
	void *buf;
	size_t len;
	const struct vector *vector; /* stands in for buf and len */
	enum form form;
	uint64_t flags; /* any flag implies MESSAGE */
	uint64_t tag;   /* any tag implies the tagged calls */
	uint64_t ignore, data;
	struct window window;
	void *context; /* a fresh one if NULL */
};

/* Each posts on me.ep and returns the operation's context. */
void *post_send(struct transfer t);
void *post_recv(struct transfer t);
void *post_write(struct transfer t);
void *post_read(struct transfer t);

#define TRANSFER(p, b, n, ...) ((struct transfer){.peer = p, .buf = b, .len = n, __VA_ARGS__})
#define SEND(...) AT(post_send(TRANSFER(__VA_ARGS__)))
#define RECV(...) AT(post_recv(TRANSFER(__VA_ARGS__)))
#define WRITE(p, b, n, w, ...) AT(post_write(TRANSFER(p, b, n, .window = w, __VA_ARGS__)))
#define READ(p, b, n, w, ...) AT(post_read(TRANSFER(p, b, n, .window = w, __VA_ARGS__)))

/* Completions. They are kept until asked for by context, so no test depends on their order. */

struct completion {
	void *context, *buf;
	uint64_t flags, data, tag;
	size_t len, olen;
	int err, status;
	fi_addr_t source;
};

void *new_context(void);
/* Reads me.cq until it is empty, and yields the processor if it already was. */
void progress(void);
/* Polls for long enough that whatever can happen has happened. */
void settle(void);
bool has_completed(void *context);
/* Waits for the oldest entry with this context; done and failed also check how it ended. */
struct completion await(void *context);
struct completion done(void *context);
struct completion failed(void *context, int err, enum status status);
/* Waits for a receive, and verifies its length and its buffer. */
struct completion received(void *context, const void *buf, size_t len, uint64_t seed);
/* Polls until a buffer holds its pattern, for transfers that give this rank no completion. */
void wait_for_bytes(const uint8_t *buf, size_t len, uint64_t seed);
/* Shows that the endpoints still work: ranks 0 and 1 swap a message. */
void swap_messages(void);

/* A report names the last line of the test program that went through AT. */
#ifdef HARNESS_IMPLEMENTATION
#define AT(expression) (expression)
#else
#define AT(expression) (mark(__LINE__), expression)
#define await(...) AT(await(__VA_ARGS__))
#define barrier() AT(barrier())
#define barrier_asleep() AT(barrier_asleep())
#define done(...) AT(done(__VA_ARGS__))
#define failed(...) AT(failed(__VA_ARGS__))
#define received(...) AT(received(__VA_ARGS__))
#define swap_messages() AT(swap_messages())
#define verify(...) AT(verify(__VA_ARGS__))
#define verify_buffer(...) AT(verify_buffer(__VA_ARGS__))
#define verify_vector(...) AT(verify_vector(__VA_ARGS__))
#define wait_for_bytes(...) AT(wait_for_bytes(__VA_ARGS__))
#endif

#endif
