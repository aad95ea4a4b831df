/*
 * The differential test. A seed stands for a libfabric program, which runs once on AWS's provider and once on softefa's,
 * over the same adapter. Each run writes all that the program sees to a transcript, and the two must agree.
 */
#ifndef DIFFERENTIAL_H
#define DIFFERENTIAL_H

#include <errno.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_tagged.h>

#include "known.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* What libfabric has gained since the headers of 1.17. */
enum {
	OPT_CUDA_API = 10, OPT_SHARED_MEMORY, OPT_MAX_MSG_SIZE, OPT_INJECT_MSG_SIZE = 16, OPT_RNR_RETRY = FI_OPT_EFA_RNR_RETRY,
	OPT_EMULATED_READ, OPT_EMULATED_WRITE, OPT_EMULATED_ATOMICS, OPT_DEVICE_RDMA, OPT_SENDS_IN_ORDER, OPT_WRITES_IN_ORDER,
	OPT_HOMOGENEOUS, OPT_UNSOLICITED,
};

/* So many neighbouring seeds share their environment. */
enum { ALIKE = 100 };

/* Shared between the driver and one provider's worker. */
struct run {
	uint64_t seed;
	/* How long to wait for silence, as a multiple of the least. */
	int patience;
	/* The choices that are to come out plain, and those that did not. */
	size_t muted_count, odd_count;
	uint64_t muted[4096], odd[4096];
	/* The program has ended its process, in which AWS's provider has leaked an object. */
	bool has_given_up;
	size_t length;
	char transcript[1 << 18];
};

extern struct run *run;


/* choice.c. A choice depends on the seed, the step and its place in the source, so muting one leaves the others be. */
void begin_step(int number);
uint64_t choose_at(uint64_t place, uint64_t count, uint64_t odds);
/* 0 to count - 1, where 0 is the plainest. */
#define CHOOSE(count) choose_at(PLACE, count, 0)
#define ONE_IN(odds) choose_at(PLACE, 2, odds)
/* The first, or once in `odds` one of the others. With odds of 0, all are as likely. */
#define RARELY(odds, ...) ((uint64_t[]){ __VA_ARGS__ })[choose_at(PLACE, COUNT(((uint64_t[]){ __VA_ARGS__ })), odds)]
#define ANY(...) RARELY(0, __VA_ARGS__)
#define PLACE (__COUNTER__ << 8 | sizeof __FILE__)
/* For what crashes AWS's provider, which is slow to start again. */
#define FATALLY() ONE_IN(1500)

/* A line of the transcript is a question, and after " -> " its answer. */
__attribute__((format(printf, 1, 2))) void ask(const char *format, ...);
__attribute__((format(printf, 1, 2))) void answer(const char *format, ...);
long answer_status(long status);
#define CALL(call, ...) (ask(__VA_ARGS__), answer_status(call))

enum flavor { RDM, DIRECT, DGRAM };
enum { ARENA = 8 << 20, MRS = 4, COUNTERS = 3 };

/* An endpoint, with all that it needs. */
struct node {
	char name;
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain, *other_domain;
	struct fid_av *av;
	struct fid_cq *cqs[2];
	struct fid_cntr *cntrs[COUNTERS];
	struct fid_eq *eq;
	struct fid_ep *ep;
	/* The first covers the arena with every right. The last is of the other domain. */
	struct fid_mr *mrs[MRS];
	uint8_t *arena;
	size_t used, entry_size, prefix;
	uint64_t counts[COUNTERS][2];
	uint8_t address[32];
	fi_addr_t peers[2];
	/* Whether its first CQ, its first counter and its EQ have wait objects. */
	bool can_wait[3];
	bool borrows_domain, has_set_options, is_selective, has_cntrs, has_polled, has_default_delivery, is_stopped, is_silenced;
};

extern struct node nodes[2];
extern enum flavor flavor;
extern uint32_t api_version;

/* info.c */
void choose_environment(void);
void probe_getinfo(void);
bool get_usable_info(struct node *node);

/* objects.c */
bool open_node(struct node *node);
void connect_node(struct node *node);
void close_node(struct node *node);

/* control.c */
void set_option(struct node *node);
void control(struct node *node);

/* transfers.c */
/* The length of the program's multi-receive buffers, or 0, and the minimum that it may set. */
extern size_t multi_len, multi_least;
void receive(struct node *node);
void transmit(struct node *from);
void flood(struct node *from);
void end_batches(void);

/* settle.c */
struct operation {
	struct fi_context2 context, last_context;
	struct node *node, *peer;
	/* What it may write. */
	struct iovec fills[2];
	uint64_t hashes[2];
	size_t len;
	fi_addr_t from;
	bool has_odd_mr, awaits_delivery, is_message, is_receive, is_tagged, is_multi, is_peek, is_atomic, was_posted, is_over, has_failed;
	/* A transmission that is not known to have ended, and one that has been so for a while. */
	bool may_wait, was_waiting;
};

struct operation *new_operation(struct node *node);
int number_of(const struct operation *op);
extern struct operation operations[256];
extern int operation_count;
uint8_t *take_memory(struct node *node, size_t len);
/* Polls one node, or with NULL both, until nothing more happens, and notes what did. */
void settle(struct node *only);

/* program.c */
/* In this round the sender first polls alone. */
extern bool is_one_sided;
void run_program(void);

#endif
