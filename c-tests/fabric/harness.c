#define HARNESS_IMPLEMENTATION
#include "harness.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { BLANK_BYTE = 0xee };
enum verdict { PASSED, FAILED, SKIPPED };

/* What the parent and the ranks of a case share. */
static struct board {
	atomic_int verdict;
	atomic_bool concluded; /* perhaps by a rank's child */
	char why[512];
	uint8_t broadcast[256];
	struct {
		atomic_int barriers, line;
		bool dying;
		char note[96];
	} rank[MAX_RANKS];
} *board;

int rank, ranks;
enum variant variant;
const char *provider;
struct node me;

/* Verdicts */

/* The first caller gives the verdict and its reason. Later ones wait to be killed. */
static _Noreturn void conclude(enum verdict verdict, const char *why)
{
	if (!atomic_compare_exchange_strong(&board->verdict, &(int){PASSED}, verdict))
		for (;;)
			pause();
	snprintf(board->why, sizeof board->why, "%s", why);
	board->concluded = true;
	_exit(1);
}

static int print_position(char *text, size_t size, int r)
{
	const char *note = board->rank[r].note;

	return snprintf(text, size, "rank %d, line %d%s%s", r, board->rank[r].line,
			*note ? ", " : "", note);
}

void fail(const char *format, ...)
{
	char why[sizeof board->why];
	int used = print_position(why, sizeof why, rank);
	va_list args;

	used += sprintf(why + used, ": ");
	va_start(args, format);
	vsnprintf(why + used, sizeof why - used, format, args);
	va_end(args);
	conclude(FAILED, why);
}

void skip(const char *why)
{
	conclude(SKIPPED, why);
}

void note(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(board->rank[rank].note, sizeof board->rank[rank].note, format, args);
	va_end(args);
}

void mark(int line)
{
	atomic_store_explicit(&board->rank[rank].line, line, memory_order_relaxed);
}

void expect_equal(const char *what, int64_t got, int64_t want)
{
	if (got != want)
		fail("%s is %" PRId64 " (%#" PRIx64 "), not %" PRId64 " (%#" PRIx64 ")", what, got,
		     got, want, want);
}

/* Ranks */

static void meet(bool polling)
{
	int round = ++board->rank[rank].barriers;

	for (int r = 0; r < ranks; r++)
		while (board->rank[r].barriers < round)
			polling && me.cq ? progress() : (void)usleep(100);
}

void barrier(void)
{
	meet(true);
}

void barrier_asleep(void)
{
	meet(false);
}

void broadcast(int root, void *value, size_t size)
{
	CHECK(size <= sizeof board->broadcast);
	if (rank == root)
		memcpy(board->broadcast, value, size);
	barrier();
	memcpy(value, board->broadcast, size);
	barrier();
}

void die(void)
{
	board->rank[rank].dying = true;
	raise(SIGKILL);
	abort();
}

double seconds(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec + now.tv_nsec * 1e-9;
}

const char *stderr_of(void action(void))
{
	static char text[1 << 16];
	int capture = memfd_create("stderr", MFD_CLOEXEC), saved = dup(STDERR_FILENO);

	dup2(capture, STDERR_FILENO);
	action();
	fflush(stderr);
	dup2(saved, STDERR_FILENO);

	ssize_t len = pread(capture, text, sizeof text - 1, 0);

	CHECK(len >= 0);
	text[len] = '\0';
	close(capture);
	close(saved);
	return text;
}

static void *allocate(size_t size)
{
	void *memory = calloc(1, size);

	CHECK(memory);
	return memory;
}

/* Objects */

static struct setup setup;
static struct fid **closing;
static size_t closing_count;

struct fi_info *new_hints(void)
{
	struct fi_info *hints = fi_allocinfo();

	hints->fabric_attr->prov_name = strdup(provider);
	if (strstr(provider, "efa"))
		hints->fabric_attr->name = strdup(variant == DIRECT ? "efa-direct" : "efa");
	hints->ep_attr->type = variant == DGRAM ? FI_EP_DGRAM : FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	if (variant == DIRECT || variant == DGRAM) {
		hints->mode = FI_CONTEXT2 | (variant == DGRAM ? FI_MSG_PREFIX : 0);
		hints->domain_attr->mr_mode |= FI_MR_LOCAL;
	}
	return hints;
}

void open_domain(struct setup chosen)
{
	struct fi_info *hints = new_hints();

	setup = chosen;
	hints->caps = setup.caps | FI_MSG | (variant == TAGGED ? FI_TAGGED : 0);
	hints->mode |= setup.mode;
	hints->tx_attr->op_flags = setup.tx_flags;
	hints->rx_attr->op_flags = setup.rx_flags;
	if (variant == PLAIN || variant == TAGGED)
		hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->domain_attr->name = setup.domain ? strdup(setup.domain) : NULL;
	hints->domain_attr->threading = setup.threading;
	hints->domain_attr->resource_mgmt = setup.resource_mgmt;
	hints->domain_attr->av_type = setup.av_type;
	OK(fi_getinfo(setup.api ? setup.api : API, NULL, NULL, 0, hints, &me.info));
	fi_freeinfo(hints);

	OK(fi_fabric(me.info->fabric_attr, &me.fabric, NULL));
	OK(fi_domain(me.fabric, me.info, &me.domain, NULL));
	OK(fi_av_open(me.domain, &(struct fi_av_attr){.type = setup.av_type}, &me.av, NULL));
	if (!setup.cq_format)
		setup.cq_format = variant == DIRECT || variant == DGRAM ? FI_CQ_FORMAT_DATA
									: FI_CQ_FORMAT_TAGGED;
	me.cq = open_cq((struct fi_cq_attr){
		.size = setup.cq_size, .format = setup.cq_format, .wait_obj = setup.wait});
}

struct fid_cq *open_cq(struct fi_cq_attr attr)
{
	struct fid_cq *cq;

	OK(fi_cq_open(me.domain, &attr, &cq, NULL));
	return cq;
}

struct fid_ep *open_endpoint(struct fid_cq *cq)
{
	struct fid_ep *ep;

	OK(fi_endpoint(me.domain, me.info, &ep, NULL));
	OK(fi_ep_bind(ep, &me.av->fid, 0));
	OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV | setup.cq_bind));
	return ep;
}

struct address address_of(int root, struct fid_ep *ep)
{
	struct address address = {0};

	if (rank == root)
		OK(fi_getname(&ep->fid, &address, &(size_t){sizeof address}));
	broadcast(root, &address, sizeof address);
	return address;
}

fi_addr_t insert(struct address address)
{
	fi_addr_t addr = FI_ADDR_NOTAVAIL;

	EQUAL(fi_av_insert(me.av, &address, 1, &addr, 0, NULL), 1);
	return addr;
}

void join(void)
{
	OK(fi_enable(me.ep));
	for (int r = 0; r < ranks; r++)
		me.peer[r] = insert(address_of(r, me.ep));
	barrier();
}

#define CLOSE(object) ((object) ? OK(fi_close(&(object)->fid)) : (void)0, (object) = NULL)

void close_endpoint(void)
{
	CLOSE(me.ep);
}

void close_later(struct fid *fid)
{
	closing = realloc(closing, (closing_count + 1) * sizeof *closing);
	CHECK(closing);
	closing[closing_count++] = fid;
}

static void close_all(void)
{
	close_endpoint();
	while (closing_count)
		OK(fi_close(closing[--closing_count]));
	CLOSE(me.cq);
	CLOSE(me.av);
	CLOSE(me.domain);
	CLOSE(me.fabric);
	fi_freeinfo(me.info);
}

/* Memory */

const size_t sizes[] = {
	0, 1, 7, 8, 31, 32, 33, 64, 255, 4095, 4096, 4097, PACKET_SIZE, PACKET_SIZE + 1,
	64 * KIB - 1, 64 * KIB, 64 * KIB + 1, 300001, MIB, 3 * MIB + 5,
};
const size_t size_classes[] = {24, 40000, MIB + 3};

void fill(void *buf, size_t len, uint64_t seed)
{
	if (seed == BLANK) {
		memset(buf, BLANK_BYTE, len);
		return;
	}
	for (size_t at = 0; at < len; at += 8) {
		uint64_t word = (seed * 0x9e3779b97f4a7c15 + at) * 0xbf58476d1ce4e5b9;

		word ^= word >> 29;
		memcpy((uint8_t *)buf + at, &word, MIN(8, len - at));
	}
}

uint8_t *buffer(size_t len, uint64_t seed)
{
	uint8_t *buf = allocate(len + GUARD);

	fill(buf, len, seed);
	fill(buf + len, GUARD, BLANK);
	return buf;
}

static void compare(const uint8_t *got, const uint8_t *want, size_t len)
{
	if (!memcmp(got, want, len))
		return;
	for (size_t at = 0; at < len; at++)
		if (got[at] != want[at])
			fail("byte %zu of %zu is %#x, not %#x", at, len, got[at], want[at]);
	fail("%zu bytes were still changing", len);
}

static void verify_padded(const void *buf, size_t len, uint64_t seed, size_t padding)
{
	uint8_t *want = buffer(len, seed);

	compare(buf, want, len + padding);
	free(want);
}

void verify(const void *buf, size_t len, uint64_t seed)
{
	verify_padded(buf, len, seed, 0);
}

void verify_buffer(const void *buf, size_t len, uint64_t seed)
{
	verify_padded(buf, len, seed, GUARD);
}

/* memcmp will not do: it reads a differing byte twice, and says "equal" if it has since landed. */
bool has_landed(const uint8_t *buf, const uint8_t *want, size_t len)
{
	typedef uint64_t __attribute__((aligned(1), may_alias)) word;
	size_t at = 0;

	while (at + 8 <= len && *(const volatile word *)(buf + at) == *(const word *)(want + at))
		at += 8;
	while (at < len && *(const volatile uint8_t *)(buf + at) == want[at])
		at++;
	return at == len;
}

struct vector scatter(size_t len, size_t count, uint64_t seed)
{
	struct vector vector = {.count = MIN(count, MAX_PIECES)};
	uint8_t *whole = buffer(len, seed);

	for (size_t i = 0, at = 0; i < vector.count; i++) {
		size_t piece = i + 1 == vector.count ? len - at : (len - at) / 3;

		vector.iov[i].iov_base = memcpy(buffer(piece, BLANK), whole + at, piece);
		vector.iov[i].iov_len = piece;
		at += piece;
	}
	free(whole);
	return vector;
}

void verify_vector(const struct vector *vector, uint64_t seed)
{
	size_t len = 0;

	for (size_t i = 0; i < vector->count; i++)
		len += vector->iov[i].iov_len;

	struct vector want = scatter(len, vector->count, seed);

	for (size_t i = 0; i < want.count; i++) {
		compare(vector->iov[i].iov_base, want.iov[i].iov_base, want.iov[i].iov_len + GUARD);
		free(want.iov[i].iov_base);
	}
}

struct fid_mr *register_memory(void *buf, size_t len, uint64_t access)
{
	static atomic_uint next_key;
	struct fid_mr *mr;

	OK(fi_mr_reg(me.domain, buf, MAX(len, 1), access, 0, ++next_key, 0, &mr, NULL));
	return mr;
}

void *descriptor(void *buf, size_t len)
{
	if (!buf || !(me.info->domain_attr->mr_mode & FI_MR_LOCAL))
		return NULL;

	struct fid_mr *mr = register_memory(buf, len, LOCAL_ACCESS);

	close_later(&mr->fid);
	return fi_mr_desc(mr);
}

struct window window_of(struct fid_mr *mr, void *buf)
{
	bool virtual = me.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;

	return (struct window){virtual ? (uintptr_t)buf : 0, fi_mr_key(mr)};
}

struct window expose(int root, void *buf, size_t len, uint64_t access)
{
	struct window window = {0};

	if (rank == root) {
		struct fid_mr *mr = register_memory(buf, len, access);

		close_later(&mr->fid);
		window = window_of(mr, buf);
	}
	broadcast(root, &window, sizeof window);
	return window;
}

struct window offset(struct window window, int64_t by)
{
	return (struct window){window.addr + by, window.key};
}

/* Transfers */

/* A transfer's arguments, in each of the shapes that the calls take. */
struct call {
	struct vector vector;
	void *desc[MAX_PIECES];
	struct fi_rma_iov remote;
	struct fi_msg msg;
	struct fi_msg_tagged tmsg;
	struct fi_msg_rma rma;
	fi_addr_t addr;
	bool tagged;
};

static void prepare_call(struct transfer *t, struct call *c)
{
	struct iovec *iov = c->vector.iov;

	if (t->flags)
		t->form = MESSAGE;
	if (!t->context)
		t->context = new_context();
	c->vector = t->vector ? *t->vector : (struct vector){{{t->buf, t->len}}, t->buf != NULL};
	c->addr = t->peer == ANY_RANK ? FI_ADDR_UNSPEC : me.peer[t->peer];
	c->tagged = variant == TAGGED || t->tag;
	t->buf = iov[0].iov_base;
	t->len = 0;
	c->desc[0] = NULL;

	size_t count = c->vector.count;

	for (size_t i = 0; i < count; i++) {
		c->desc[i] = descriptor(iov[i].iov_base, iov[i].iov_len);
		t->len += iov[i].iov_len;
	}
	c->remote = (struct fi_rma_iov){t->window.addr, t->len, t->window.key};
	c->msg = (struct fi_msg){iov, c->desc, count, c->addr, t->context, t->data};
	c->tmsg = (struct fi_msg_tagged){iov, c->desc, count, c->addr, t->tag, t->ignore,
					 t->context, t->data};
	c->rma = (struct fi_msg_rma){iov, c->desc, count, c->addr, &c->remote, 1, t->context,
				     t->data};
}

static ssize_t try_tsend(struct transfer t, const struct call *c)
{
	switch (t.form) {
	case SIMPLE:
		return fi_tsend(me.ep, t.buf, t.len, *c->desc, c->addr, t.tag, t.context);
	case VECTOR:
		return fi_tsendv(me.ep, c->vector.iov, c->msg.desc, c->vector.count, c->addr, t.tag,
				 t.context);
	case DATA:
		return fi_tsenddata(me.ep, t.buf, t.len, *c->desc, t.data, c->addr, t.tag,
				    t.context);
	case INJECT:
		return fi_tinject(me.ep, t.buf, t.len, c->addr, t.tag);
	case INJECT_DATA:
		return fi_tinjectdata(me.ep, t.buf, t.len, t.data, c->addr, t.tag);
	default:
		return fi_tsendmsg(me.ep, &c->tmsg, t.flags);
	}
}

static ssize_t try_send(struct transfer t, const struct call *c)
{
	if (c->tagged)
		return try_tsend(t, c);
	switch (t.form) {
	case SIMPLE:
		return fi_send(me.ep, t.buf, t.len, *c->desc, c->addr, t.context);
	case VECTOR:
		return fi_sendv(me.ep, c->vector.iov, c->msg.desc, c->vector.count, c->addr,
				t.context);
	case DATA:
		return fi_senddata(me.ep, t.buf, t.len, *c->desc, t.data, c->addr, t.context);
	case INJECT:
		return fi_inject(me.ep, t.buf, t.len, c->addr);
	case INJECT_DATA:
		return fi_injectdata(me.ep, t.buf, t.len, t.data, c->addr);
	default:
		return fi_sendmsg(me.ep, &c->msg, t.flags);
	}
}

static ssize_t try_recv(struct transfer t, const struct call *c)
{
	switch (t.form) {
	case SIMPLE:
		return c->tagged ? fi_trecv(me.ep, t.buf, t.len, *c->desc, c->addr, t.tag, t.ignore,
					    t.context)
				 : fi_recv(me.ep, t.buf, t.len, *c->desc, c->addr, t.context);
	case VECTOR:
		return c->tagged ? fi_trecvv(me.ep, c->vector.iov, c->msg.desc, c->vector.count,
					     c->addr, t.tag, t.ignore, t.context)
				 : fi_recvv(me.ep, c->vector.iov, c->msg.desc, c->vector.count,
					    c->addr, t.context);
	default:
		return c->tagged ? fi_trecvmsg(me.ep, &c->tmsg, t.flags)
				 : fi_recvmsg(me.ep, &c->msg, t.flags);
	}
}

static ssize_t try_write(struct transfer t, const struct call *c)
{
	uint64_t addr = t.window.addr, key = t.window.key;

	switch (t.form) {
	case SIMPLE:
		return fi_write(me.ep, t.buf, t.len, *c->desc, c->addr, addr, key, t.context);
	case VECTOR:
		return fi_writev(me.ep, c->vector.iov, c->msg.desc, c->vector.count, c->addr, addr,
				 key, t.context);
	case DATA:
		return fi_writedata(me.ep, t.buf, t.len, *c->desc, t.data, c->addr, addr, key,
				    t.context);
	case INJECT:
		return fi_inject_write(me.ep, t.buf, t.len, c->addr, addr, key);
	case INJECT_DATA:
		return fi_inject_writedata(me.ep, t.buf, t.len, t.data, c->addr, addr, key);
	default:
		return fi_writemsg(me.ep, &c->rma, t.flags);
	}
}

static ssize_t try_read(struct transfer t, const struct call *c)
{
	uint64_t addr = t.window.addr, key = t.window.key;

	switch (t.form) {
	case SIMPLE:
		return fi_read(me.ep, t.buf, t.len, *c->desc, c->addr, addr, key, t.context);
	case VECTOR:
		return fi_readv(me.ep, c->vector.iov, c->msg.desc, c->vector.count, c->addr, addr,
				key, t.context);
	default:
		return fi_readmsg(me.ep, &c->rma, t.flags);
	}
}

static void *post(ssize_t attempt(struct transfer, const struct call *), struct transfer transfer)
{
	struct call call;

	prepare_call(&transfer, &call);
	POST(attempt(transfer, &call));
	return transfer.context;
}

void *post_send(struct transfer t)
{
	return post(try_send, t);
}

void *post_recv(struct transfer t)
{
	return post(try_recv, t);
}

void *post_write(struct transfer t)
{
	return post(try_write, t);
}

void *post_read(struct transfer t)
{
	return post(try_read, t);
}

/* Completions */

static struct kept {
	struct completion completion;
	struct kept *next;
} *kept, **kept_end = &kept;

void *new_context(void)
{
	return allocate(sizeof(struct fi_context2));
}

static bool read_completion(struct completion *c)
{
	/* Every entry format is a prefix of the error entry, which later versions extend. */
	struct {
		struct fi_cq_err_entry e;
		uint64_t extension;
	} entry = {0};
	struct fi_cq_err_entry *e = &entry.e;
	fi_addr_t source = FI_ADDR_NOTAVAIL;
	ssize_t count = me.info->caps & FI_SOURCE ? fi_cq_readfrom(me.cq, e, 1, &source)
						  : fi_cq_read(me.cq, e, 1);

	if (count == -FI_EAGAIN)
		return false;
	if (count == -FI_EAVAIL) {
		EQUAL(fi_cq_readerr(me.cq, e, 0), 1);
		CHECK(e->err > 0);
	} else {
		expect_equal("fi_cq_read", count, 1);
	}
	*c = (struct completion){e->op_context, e->buf, e->flags, e->data, e->tag,
				 e->len, e->olen, e->err, e->prov_errno, source};
	return true;
}

void progress(void)
{
	struct kept **end = kept_end;

	for (struct completion c; read_completion(&c); kept_end = &(*kept_end)->next) {
		*kept_end = allocate(sizeof **kept_end);
		(*kept_end)->completion = c;
	}
	if (end == kept_end)
		sched_yield();
}

void settle(void)
{
	for (int i = 0; i < 20; i++) {
		progress();
		usleep(1000);
	}
}

/* The link that holds the context's oldest entry, or the empty one at the end. */
static struct kept **find(struct kept **link, void *context)
{
	while (*link && (*link)->completion.context != context)
		link = &(*link)->next;
	return link;
}

bool has_completed(void *context)
{
	return *find(&kept, context);
}

struct completion await(void *context)
{
	struct kept **link = &kept;

	while (!*(link = find(link, context)))
		progress();

	struct kept *entry = *link;
	struct completion c = entry->completion;

	*link = entry->next;
	if (!*link)
		kept_end = link;
	free(entry);
	return c;
}

struct completion done(void *context)
{
	struct completion c = await(context);

	if (c.err)
		fail("the operation failed: %s, status %d", fi_strerror(c.err), c.status);
	return c;
}

struct completion failed(void *context, int err, enum status status)
{
	struct completion c = await(context);

	if (c.err != err || (status != STATUS_ANY && c.status != status))
		fail("the operation gave \"%s\", status %d, not \"%s\", status %d",
		     fi_strerror(c.err), c.status, fi_strerror(err), status);
	return c;
}

struct completion received(void *context, const void *buf, size_t len, uint64_t seed)
{
	struct completion c = done(context);

	EQUAL(c.len, len);
	verify_buffer(buf, len, seed);
	return c;
}

void wait_for_bytes(const uint8_t *buf, size_t len, uint64_t seed)
{
	uint8_t *want = buffer(len, seed);

	while (!has_landed(buf, want, len))
		progress();
	verify_buffer(buf, len, seed);
	free(want);
}

void swap_messages(void)
{
	enum { LEN = 100, SEED = 0x5a00 };
	uint8_t *in = buffer(LEN, BLANK);
	void *recv = RECV(ANY_RANK, in, LEN);

	done(SEND(!rank, buffer(LEN, SEED + rank), LEN));
	received(recv, in, LEN, SEED + !rank);
}

/* Running cases */

static const char *setting(const char *name, const char *fallback)
{
	const char *value = getenv(name);

	return value && *value ? value : fallback;
}

/*
 * Some builds of libfabric search the kernel's symbol table twice as they start, for the verbs
 * provider. That takes longer than most cases do, so they are given an empty table.
 */
FILE *fopen(const char *path, const char *mode)
{
	FILE *(*next)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");

	return next(strcmp(path, "/proc/kallsyms") ? path : "/dev/null", mode);
}

void enter_host(int host)
{
	const char *list = setting("TEST_NETNS", NULL);
	char names[2][128], path[160];

	if (!list)
		return;
	if (sscanf(list, "%127[^,],%127s", names[0], names[1]) != 2)
		fail("TEST_NETNS takes two names, as in A,B");
	snprintf(path, sizeof path, "/run/netns/%s", names[host % 2]);

	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0 || setns(fd, CLONE_NEWNET))
		fail("cannot enter %s: %s", path, strerror(errno));
	close(fd);
}

static _Noreturn void run_rank(const struct test_case *test, pid_t parent)
{
	if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
		_exit(1);
	/* Some libraries under libfabric catch crashes and leave backtrace files behind. */
	for (int number = 1; number < SIGSYS; number++)
		signal(number, SIG_DFL);
	enter_host(rank);
	test->run();

	note("finishing");
	barrier();
	if (me.cq)
		progress();
	if (kept)
		fail("stray completion with flags %#" PRIx64 ", error %d, status %d",
		     kept->completion.flags, kept->completion.err, kept->completion.status);
	barrier_asleep();
	close_all();
	exit(0);
}

/* Fails the case from the parent, saying where every rank had got to. */
static void give_up(const char *why)
{
	if (!atomic_compare_exchange_strong(&board->verdict, &(int){PASSED}, FAILED))
		return;

	int used = sprintf(board->why, "%s", why);

	for (int r = 0; r < ranks && used < (int)sizeof board->why - 2; r++) {
		used += sprintf(board->why + used, "; ");
		used += print_position(board->why + used, sizeof board->why - used, r);
	}
}

/* Reaps the ranks, clearing their pids, until all are gone or one has spoilt the case. */
static void supervise(pid_t *pids)
{
	double deadline = seconds(CLOCK_MONOTONIC) + atof(setting("TEST_CASE_TIMEOUT", "40"));
	char why[64];

	for (int live = ranks; live; usleep(1000)) {
		for (int r = 0, status; r < ranks; r++) {
			if (!pids[r] || waitpid(pids[r], &status, WNOHANG) != pids[r])
				continue;
			pids[r] = 0;
			live--;
			if (status && !board->rank[r].dying) {
				snprintf(why, sizeof why, "rank %d ended: %s", r,
					 WIFEXITED(status) ? "exit" : strsignal(WTERMSIG(status)));
				give_up(why);
				return;
			}
			board->rank[r].barriers = INT_MAX;
		}
		if (board->concluded)
			return;
		if (live && seconds(CLOCK_MONOTONIC) > deadline) {
			give_up("timed out");
			return;
		}
	}
}

static bool run_case(const struct test_case *test)
{
	pid_t pids[MAX_RANKS], parent = getpid();

	memset(board, 0, sizeof *board);
	ranks = test->ranks;
	variant = test->variant;
	for (rank = 0; rank < ranks; rank++) {
		pids[rank] = fork();
		if (pids[rank] < 0) {
			perror("fork");
			exit(2);
		}
		if (!pids[rank])
			run_rank(test, parent);
	}
	supervise(pids);
	for (int r = 0; r < ranks; r++)
		if (pids[r] && !kill(pids[r], SIGKILL))
			waitpid(pids[r], NULL, 0);

	if (board->verdict == PASSED)
		printf("ok %s\n", test->name);
	else
		printf("%s %s: %s\n", board->verdict == FAILED ? "FAIL" : "skip", test->name,
		       board->why);
	fflush(stdout);
	return board->verdict != FAILED;
}

static bool run_named(const char *name)
{
	for (const struct test_case *test = cases; test->name; test++)
		if (!strcmp(test->name, name))
			return run_case(test);
	printf("FAIL %s: no such case\n", name);
	fflush(stdout);
	return false;
}

int main(int argc, char **argv)
{
	bool passed = true;

	provider = setting("TEST_PROVIDER", "softefa");
	setenv("FI_PROVIDER", provider, 1);
	board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		     0);
	if (board == MAP_FAILED) {
		perror("mmap");
		return 2;
	}
	for (const struct test_case *test = cases; argc == 1 && test->name; test++)
		passed &= run_case(test);
	for (int i = 1; i < argc; i++)
		passed &= run_named(argv[i]);
	return !passed;
}
