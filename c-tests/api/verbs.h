/* Shared by the tests of queue pairs, events and doorbells. */
#ifndef SOFTEFA_TESTS_VERBS_H
#define SOFTEFA_TESTS_VERBS_H

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include "api.h"

enum {
	DEPTH = 64,
	MEMORY = 1 << 20,
	ALL_ACCESS = EFA_ACCESS_LOCAL_WRITE | EFA_ACCESS_REMOTE_WRITE | EFA_ACCESS_REMOTE_READ,
	/* How long a test watches for something that must not happen. */
	QUIET_MS = 50,
};

/* The case's alarm ends a wait that never would. */
#define AWAIT(condition) while (!(condition)) usleep(200)

/* What a peer needs to know. */
struct address {
	uint32_t qp_num, qkey, key, padding;
	uint64_t memory;
};

/* A QP with a PD, a CQ, a channel, registered memory and an AH for its own device. */
struct node {
	struct efa_context *context;
	struct efa_pd *pd;
	struct efa_channel *channel;
	struct efa_cq *cq;
	struct efa_mr *mr;
	struct efa_ah *ah;
	struct efa_qp *qp;
	uint8_t *memory;
	struct address at;
};

/* Zeros give an SRD QP on device 0, in RTS. */
struct shape {
	int device, in_reset;
	uint32_t type, flags, cqe, depth;
	size_t memory;
};

static inline struct efa_qp_attr qp_attr(const struct node *node)
{
	struct efa_qp_attr attr;

	OK(api.efa_query_qp(node->qp, &attr, sizeof attr));
	return attr;
}

static inline uint32_t state_of(const struct node *node)
{
	return qp_attr(node).qp_state;
}

/* Gives the attributes that a move from the present state requires, and no others. */
static inline int move_to(const struct node *node, uint32_t state)
{
	struct efa_qp_attr attr = { .qp_state = state, .port_num = 1, .qkey = node->at.qkey };
	uint32_t from = state_of(node), mask = EFA_QP_STATE;

	if (from == EFA_QPS_RESET && state == EFA_QPS_INIT)
		mask |= EFA_QP_PKEY_INDEX | EFA_QP_PORT | EFA_QP_QKEY;
	if (from == EFA_QPS_RTR && state == EFA_QPS_RTS)
		mask |= EFA_QP_SQ_PSN;
	return api.efa_modify_qp(node->qp, &attr, sizeof attr, mask);
}

/* From RESET, by way of the states before it. */
static inline void raise_to(const struct node *node, uint32_t last)
{
	for (uint32_t state = EFA_QPS_INIT; state <= last; state++)
		OK(move_to(node, state));
}

static inline struct efa_qp_init_attr init_attr(const struct node *node, struct shape shape)
{
	return (struct efa_qp_init_attr){
		.qp_type = shape.type ?: EFA_QPT_SRD, .flags = shape.flags,
		.send_cq = node->cq, .recv_cq = node->cq,
		.max_send_wr = shape.depth ?: DEPTH, .max_recv_wr = shape.depth ?: DEPTH,
		.max_send_sge = 2, .max_recv_sge = 3, .user_data = (uintptr_t)node->memory,
	};
}

static inline void add_qp(struct node *node, struct shape shape)
{
	struct efa_qp_init_attr attr = init_attr(node, shape);

	OK(api.efa_create_qp(node->pd, &attr, sizeof attr, &node->qp));
	node->at.qp_num = api.efa_qp_num(node->qp);
	if (!shape.in_reset)
		raise_to(node, EFA_QPS_RTS);
}

static inline void drop_qp(struct node *node)
{
	OK(api.efa_destroy_qp(node->qp));
	node->qp = NULL;
}

#define OPEN_NODE(...) open_node((struct shape){ __VA_ARGS__ })

static inline struct node open_node(struct shape shape)
{
	size_t size = shape.memory ?: MEMORY;
	/* Other programs on the host may come to own a QP number of ours, but not with this qkey. */
	struct node node = { .memory = calloc(1, size), .at.qkey = getpid() };

	OK(api.efa_device_init());
	node.context = context_at(shape.device);
	node.at.memory = (uintptr_t)node.memory;
	OK(api.efa_alloc_pd(node.context, &node.pd));
	OK(api.efa_reg_mr(node.pd, node.memory, size, node.at.memory, ALL_ACCESS, &node.mr));
	OK(api.efa_mr_key(node.mr, &node.at.key));
	OK(api.efa_create_ah(node.pd, attr_of(node.context).gid, &node.ah));
	OK(api.efa_create_channel(node.context, &node.channel));

	struct efa_cq_init_attr attr = {
		.cqe = shape.cqe ?: 4 * DEPTH, .channel = node.channel, .user_data = node.at.memory + 1,
	};

	OK(api.efa_create_cq(node.context, &attr, sizeof attr, &node.cq));
	add_qp(&node, shape);
	return node;
}

static inline void close_node(struct node *node)
{
	if (node->qp)
		drop_qp(node);
	if (node->cq)
		OK(api.efa_destroy_cq(node->cq));
	if (node->ah)
		OK(api.efa_destroy_ah(node->ah));
	OK(api.efa_destroy_channel(node->channel));
	OK(api.efa_dereg_mr(node->mr));
	OK(api.efa_dealloc_pd(node->pd));
	OK(api.efa_device_free());
	free(node->memory);
}

static inline void close_both(struct node *a, struct node *b)
{
	close_node(a);
	close_node(b);
}

static inline struct efa_sge sge_at(const struct node *node, size_t offset, uint32_t length)
{
	return (struct efa_sge){ node->at.memory + offset, length, node->at.key };
}

static inline struct efa_send_wr wr_to(const struct node *from, struct address to, uint32_t opcode,
				       uint64_t wr_id, const struct efa_sge *sge)
{
	return (struct efa_send_wr){
		.wr_id = wr_id, .opcode = opcode, .sg_list = sge, .num_sge = sge != NULL, .ah = from->ah,
		.remote_qp_num = to.qp_num, .remote_qkey = to.qkey, .remote_addr = to.memory, .rkey = to.key,
	};
}

static inline int post(const struct node *from, struct efa_send_wr wr)
{
	return api.efa_post_send(from->qp, &wr, 1, sizeof wr);
}

/* Works on the start of each side's memory. */
static inline int post_op(const struct node *from, struct address to, uint32_t opcode, uint64_t wr_id,
			  uint32_t length)
{
	struct efa_sge sge = sge_at(from, 0, length);

	return post(from, wr_to(from, to, opcode, wr_id, &sge));
}

static inline int post_recv(const struct node *node, uint64_t wr_id, size_t offset, uint32_t length)
{
	struct efa_sge sge = sge_at(node, offset, length);
	struct efa_recv_wr wr = { .wr_id = wr_id, .sg_list = &sge, .num_sge = 1 };

	return api.efa_post_recv(node->qp, &wr, 1, sizeof wr);
}

static inline int poll_one(const struct node *node, struct efa_wc *wc)
{
	return api.efa_poll_cq(node->cq, wc, 1, sizeof *wc);
}

static inline struct efa_wc next_wc(const struct node *node)
{
	struct efa_wc wc;
	int count;

	AWAIT((count = poll_one(node, &wc)));
	EQUAL(count, 1);
	return wc;
}

static inline struct efa_wc expect_at(int line, const struct node *node, uint64_t wr_id, uint32_t status)
{
	struct efa_wc wc = next_wc(node);

	check_equal(line, "wr_id", wc.wr_id, wr_id);
	check_equal(line, "status", wc.status, status);
	check_equal(line, "qp_num", wc.qp_num, node->at.qp_num);
	return wc;
}

#define EXPECT(node, wr_id, status) expect_at(__LINE__, node, wr_id, EFA_STATUS_##status)
#define EXPECT_EMPTY(node) EQUAL(poll_one(node, &(struct efa_wc){ 0 }), 0)
#define EXPECT_QUIET(node) (usleep(1000 * QUIET_MS), EXPECT_EMPTY(node))

/* Completions come in any order: this takes those with `count` numbers from `first` on. */
static inline void expect_all(const struct node *node, uint64_t first, unsigned count, uint32_t status)
{
	char seen[count];

	memset(seen, 0, count);
	for (unsigned i = 0; i < count; i++) {
		struct efa_wc wc = next_wc(node);

		EQUAL(wc.status, status);
		CHECK(wc.wr_id - first < count && !seen[wc.wr_id - first]++);
	}
}

/* One send, from post to both completions. */
static inline void exchange(const struct node *from, const struct node *to)
{
	OK(post_recv(to, 901, 0, 64));
	OK(post_op(from, to->at, EFA_WR_SEND, 902, 8));
	EXPECT(to, 901, OK);
	EXPECT(from, 902, OK);
}

static inline struct efa_event expect_event_at(int line, const struct node *node, uint32_t type)
{
	struct efa_event event;

	OK(api.efa_get_event(node->context, -1, &event, sizeof event));
	check_equal(line, "event_type", event.event_type, type);
	return event;
}

#define EXPECT_EVENT(node, type) expect_event_at(__LINE__, node, EFA_EVENT_##type)
#define EXPECT_NO_EVENT(node) \
	EQUAL(api.efa_get_event((node)->context, 0, &(struct efa_event){ 0 }, sizeof(struct efa_event)), -EAGAIN)

static inline int is_readable(int fd, int timeout_ms)
{
	CHECK(fd >= 0);
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, timeout_ms) == 1;
}

static inline void fill(uint8_t *bytes, size_t length, unsigned seed)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = (i + seed) % 251 + 1;
}

static inline int is_filled(const uint8_t *bytes, size_t length, unsigned seed)
{
	for (size_t i = 0; i < length; i++)
		if (bytes[i] != (i + seed) % 251 + 1)
			return 0;
	return 1;
}

/* Another process, and a socket to it. */
struct peer {
	pid_t pid;
	int socket;
};

static inline struct peer start_peer(void (*run)(int socket))
{
	int ends[2];
	pid_t pid;

	OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
	CHECK((pid = fork()) >= 0);
	close(ends[pid != 0]);
	if (pid == 0) {
		alarm(CASE_SECONDS);
		OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
		run(ends[1]);
		exit(0);
	}
	return (struct peer){ pid, ends[0] };
}

static inline void finish_peer(struct peer peer)
{
	int status;

	EQUAL(waitpid(peer.pid, &status, 0), peer.pid);
	EQUAL(status, 0);
	close(peer.socket);
}

static inline void kill_peer(struct peer peer)
{
	OK(kill(peer.pid, SIGKILL));
	EQUAL(waitpid(peer.pid, NULL, 0), peer.pid);
	close(peer.socket);
}

#define TELL(socket, value) EQUAL(write(socket, &(value), sizeof(value)), sizeof(value))
#define HEAR(socket, value) EQUAL(read(socket, &(value), sizeof(value)), sizeof(value))

/* Returns when the other side has called it too. */
static inline void meet(int socket)
{
	char token = 0;

	TELL(socket, token);
	HEAR(socket, token);
}

static inline struct address swap_addresses(int socket, const struct node *node)
{
	struct address theirs;

	TELL(socket, node->at);
	HEAR(socket, theirs);
	return theirs;
}

/* How often the library's worker thread has gone to sleep. */
static inline long worker_naps(void)
{
	DIR *dir = opendir("/proc/self/task");
	long naps = -1;

	CHECK(dir);
	for (struct dirent *entry; (entry = readdir(dir));) {
		char line[300];
		int is_worker = 0;

		snprintf(line, sizeof line, "/proc/self/task/%s/status", entry->d_name);
		FILE *status = fopen(line, "r");

		while (status && fgets(line, sizeof line, status)) {
			is_worker |= !strcmp(line, "Name:\tsoftefa-worker\n");
			if (is_worker)
				sscanf(line, "voluntary_ctxt_switches: %ld", &naps);
		}
		if (status)
			fclose(status);
	}
	closedir(dir);
	/* A thread names itself once it runs. */
	return naps >= 0 ? naps : (usleep(1000), worker_naps());
}

/* Never returns if the worker keeps waking. */
static inline void await_sleeping_worker(void)
{
	for (long before = -1, now; (now = worker_naps()) != before; before = now)
		usleep(4000 * QUIET_MS);
}

#endif
