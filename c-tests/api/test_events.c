/* Asynchronous events, through the descriptor and through a handler. */
#include <sys/mman.h>

#include "verbs.h"

/* An idle QP drains at once. */
static void raise_drained(const struct node *node)
{
	OK(move_to(node, EFA_QPS_SQD));
	OK(move_to(node, EFA_QPS_RTS));
}

static void port_goes_down_and_up(void)
{
	set_devices("2");
	struct node node = OPEN_NODE(), other = OPEN_NODE(.device = 1), near = OPEN_NODE();
	int fd = api.efa_event_fd(node.context);

	CHECK(!is_readable(fd, 0));
	OK(api.efa_set_faults(node.context, "port=down"));
	EQUAL(attr_of(node.context).condition, EFA_DEVICE_PORT_DOWN);
	EQUAL(api.efa_set_faults(node.context, "port=sideways"), -EINVAL);
	OK(api.efa_set_faults(node.context, " None\n"));
	EQUAL(attr_of(node.context).condition, 0);
	CHECK(is_readable(fd, 0));
	struct efa_event event = EXPECT_EVENT(&node, PORT_DOWN);

	CHECK(!event.qp && !event.cq);
	CHECK(is_readable(fd, 0));
	EXPECT_EVENT(&node, PORT_UP);
	CHECK(!is_readable(fd, 0));
	EXPECT_NO_EVENT(&other);
	exchange(&node, &near);

	/* No call is being made when this one comes. */
	OK(api.efa_set_faults(node.context, "port=down,after=20ms"));
	CHECK(is_readable(fd, -1));
	EXPECT_EVENT(&node, PORT_DOWN);
	close_both(&node, &other);
	close_node(&near);
}

static void device_fatal_ends_everything(void)
{
	struct node node = OPEN_NODE(), out;
	struct efa_qp_init_attr qp = init_attr(&node, (struct shape){ 0 });
	struct efa_cq_init_attr cq = { .cqe = 1 };
	struct efa_var *var;

	OK(post_recv(&node, 1, 0, 8));
	OK(api.efa_set_faults(node.context, "fatal"));
	EXPECT_EVENT(&node, DEVICE_FATAL);
	CHECK(EXPECT_EVENT(&node, QP_FATAL).qp == node.qp);
	EQUAL(state_of(&node), EFA_QPS_ERR);
	EXPECT(&node, 1, FLUSHED);

	OK(api.efa_set_faults(node.context, "none"));
	EQUAL(attr_of(node.context).condition, EFA_DEVICE_FATAL);
	EQUAL(api.efa_alloc_pd(node.context, &out.pd), -EIO);
	EQUAL(api.efa_reg_mr(node.pd, node.memory, 8, 0, 0, &out.mr), -EIO);
	EQUAL(api.efa_create_ah(node.pd, attr_of(node.context).gid, &out.ah), -EIO);
	EQUAL(api.efa_create_cq(node.context, &cq, sizeof cq, &out.cq), -EIO);
	EQUAL(api.efa_create_qp(node.pd, &qp, sizeof qp, &out.qp), -EIO);
	EQUAL(api.efa_alloc_var(node.context, 0, &var), -EIO);
	OK(move_to(&node, EFA_QPS_RESET));
	EQUAL(move_to(&node, EFA_QPS_INIT), -EIO);
	EXPECT_NO_EVENT(&node);
	close_node(&node);

	node = OPEN_NODE();
	out = OPEN_NODE();
	exchange(&node, &out);
	close_both(&node, &out);
}

/* A first send to a peer needs a descriptor. */
static void an_internal_error_is_fatal_to_its_qp(void)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE();
	struct rlimit usual = limit_descriptors(0);

	OK(post_op(&a, b.at, EFA_WR_SEND, 1, 8));
	CHECK(EXPECT_EVENT(&a, QP_FATAL).qp == a.qp);
	OK(setrlimit(RLIMIT_NOFILE, &usual));
	EXPECT(&a, 1, LOCAL_QP_INTERNAL_ERROR);
	CHECK(state_of(&a) == EFA_QPS_ERR && state_of(&b) == EFA_QPS_RTS);
	OK(move_to(&a, EFA_QPS_RESET));
	raise_to(&a, EFA_QPS_RTS);
	exchange(&a, &b);
	close_both(&a, &b);
}

static void overflow_ends_the_cq_and_its_qps(void)
{
	struct node sender = OPEN_NODE(), full = OPEN_NODE(.cqe = 2), idle = full;
	struct efa_qp_init_attr attr = init_attr(&full, (struct shape){ 0 });
	struct efa_qp *unmade;
	struct efa_wc wcs[4];

	add_qp(&idle, (struct shape){ 0 });
	for (int i = 0; i < 3; i++) {
		EXPECT_NO_EVENT(&full);
		OK(post_recv(&full, i, 0, 8));
		OK(post_op(&sender, full.at, EFA_WR_SEND, i, 8));
		EXPECT(&sender, i, OK);
	}
	struct efa_event event = EXPECT_EVENT(&full, CQ_OVERFLOW);

	CHECK(event.cq == full.cq && !event.qp && event.user_data == full.at.memory + 1);
	struct efa_qp *first = EXPECT_EVENT(&full, QP_FATAL).qp, *second = EXPECT_EVENT(&full, QP_FATAL).qp;

	CHECK((first == full.qp && second == idle.qp) || (first == idle.qp && second == full.qp));
	CHECK(state_of(&full) == EFA_QPS_ERR && state_of(&idle) == EFA_QPS_ERR);
	EQUAL(state_of(&sender), EFA_QPS_RTS);
	EQUAL(api.efa_poll_cq(full.cq, wcs, 4, sizeof *wcs), 2);
	EQUAL(api.efa_poll_cq(full.cq, wcs, 4, sizeof *wcs), -EOVERFLOW);
	OK(post_op(&sender, full.at, EFA_WR_SEND, 9, 8));
	EXPECT(&sender, 9, REMOTE_BAD_DEST_QPN);

	struct footprint before = footprint();

	EQUAL(api.efa_create_qp(full.pd, &attr, sizeof attr, &unmade), -EOVERFLOW);
	SAME_FOOTPRINT(before);
	drop_qp(&idle);
	close_both(&sender, &full);
}

static void event_for_a_number_that_is_gone_is_logged_and_dropped(void)
{
	int log = memfd_create("log", 0), usual = dup(STDERR_FILENO);
	char text[4096] = "", wanted[64];

	OK(setenv("FI_LOG_LEVEL", "warn", 1));
	struct node node = OPEN_NODE();

	raise_drained(&node);
	snprintf(wanted, sizeof wanted, "dropped a Drained event for unknown Qp(%u)", node.at.qp_num);
	dup2(log, STDERR_FILENO);
	int result = api.efa_destroy_qp(node.qp);

	dup2(usual, STDERR_FILENO);
	OK(result);
	CHECK(pread(log, text, sizeof text - 1, 0) > 0 && strstr(text, wanted));
	/* The next owner of the number does not get it. */
	add_qp(&node, (struct shape){ 0 });
	CHECK(!is_readable(api.efa_event_fd(node.context), 0));
	EXPECT_NO_EVENT(&node);
	close_node(&node);
}

static atomic_int entered, left, may_leave, returned;

static void blocking_handler(const struct efa_event *event, void *node)
{
	EQUAL(event->event_type, EFA_EVENT_SQ_DRAINED);
	CHECK(event->qp == ((struct node *)node)->qp);
	entered++;
	AWAIT(may_leave);
	/* The QP is whole for as long as its handler runs. */
	EQUAL(state_of(node), EFA_QPS_RTS);
	left++;
}

static void handler_takes_over_from_the_descriptor(void)
{
	struct node node = OPEN_NODE();

	may_leave = 1;
	raise_drained(&node);
	OK(api.efa_set_event_handler(node.context, blocking_handler, &node));
	CHECK(!is_readable(api.efa_event_fd(node.context), 0));
	AWAIT(left == 1);
	OK(api.efa_set_event_handler(node.context, NULL, NULL));
	raise_drained(&node);
	EXPECT_EVENT(&node, SQ_DRAINED);
	EQUAL(entered, 1);
	close_node(&node);
}

static void *destroy_qp(void *node)
{
	OK(api.efa_destroy_qp(((struct node *)node)->qp));
	returned = 1;
	return NULL;
}

static void *clear_handler(void *node)
{
	OK(api.efa_set_event_handler(((struct node *)node)->context, NULL, NULL));
	returned = 1;
	return NULL;
}

/* Makes the call while a handler runs for the node's QP. */
static void check_waits_for_handler(struct node *node, void *(*call)(void *))
{
	pthread_t thread;

	OK(api.efa_set_event_handler(node->context, blocking_handler, node));
	raise_drained(node);
	AWAIT(entered);
	OK(pthread_create(&thread, NULL, call, node));

	/* Other QPs come and go meanwhile. */
	struct node other = OPEN_NODE();

	raise_drained(&other);
	close_node(&other);
	usleep(4000 * QUIET_MS);
	CHECK(!returned);
	may_leave = 1;
	OK(pthread_join(thread, NULL));
	EQUAL(left, 1);
}

static void destroy_waits_for_a_running_handler(void)
{
	struct node node = OPEN_NODE();

	check_waits_for_handler(&node, destroy_qp);
	node.qp = NULL;
	close_node(&node);
}

static void replacing_a_handler_waits_for_it(void)
{
	struct node node = OPEN_NODE();

	check_waits_for_handler(&node, clear_handler);
	close_node(&node);
}

static void overflow_handler(const struct efa_event *event, void *unused)
{
	(void)unused;
	if (event->event_type != EFA_EVENT_CQ_OVERFLOW)
		return;
	entered++;
	AWAIT(may_leave);
	left++;
}

static void *destroy_cq(void *node)
{
	OK(api.efa_destroy_cq(((struct node *)node)->cq));
	EQUAL(left, 1);
	return NULL;
}

static void destroying_a_cq_waits_for_its_handler(void)
{
	struct node node = OPEN_NODE(.cqe = 1);
	pthread_t thread;

	OK(api.efa_set_event_handler(node.context, overflow_handler, NULL));
	OK(post_recv(&node, 1, 0, 8));
	OK(post_recv(&node, 2, 0, 8));
	OK(move_to(&node, EFA_QPS_ERR));
	AWAIT(entered);
	drop_qp(&node);
	OK(pthread_create(&thread, NULL, destroy_cq, &node));
	usleep(4000 * QUIET_MS);
	may_leave = 1;
	OK(pthread_join(thread, NULL));
	node.cq = NULL;
	close_node(&node);
}

static _Atomic(struct efa_qp *) living;

static void strict_handler(const struct efa_event *event, void *unused)
{
	(void)unused;
	entered++;
	usleep(100);
	CHECK(event->qp == living);
}

static void no_handler_runs_after_destroy(void)
{
	struct node node = OPEN_NODE();

	OK(api.efa_set_event_handler(node.context, strict_handler, NULL));
	for (int round = 0; round < 50; round++) {
		int before = entered;

		living = node.qp;
		for (int i = 0; i < 20; i++)
			raise_drained(&node);
		AWAIT(entered > before);
		drop_qp(&node);
		living = NULL;
		add_qp(&node, (struct shape){ 0 });
	}
	close_node(&node);
}

static void closing_handler(const struct efa_event *event, void *node)
{
	EQUAL(event->event_type, EFA_EVENT_SQ_DRAINED);
	AWAIT(may_leave);
	close_node(node);
	left++;
}

static void a_handler_may_close_everything(void)
{
	struct node node = OPEN_NODE();

	OK(api.efa_set_event_handler(node.context, closing_handler, &node));
	raise_drained(&node);
	raise_drained(&node);
	may_leave = 1;
	AWAIT(count_entries("/proc/self/task") == 1);
	EQUAL(left, 1);
	EQUAL(context_count(), 0);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(port_goes_down_and_up),
		CASE(device_fatal_ends_everything),
		CASE(an_internal_error_is_fatal_to_its_qp),
		CASE(overflow_ends_the_cq_and_its_qps),
		CASE(event_for_a_number_that_is_gone_is_logged_and_dropped),
		CASE(handler_takes_over_from_the_descriptor),
		CASE(destroy_waits_for_a_running_handler),
		CASE(replacing_a_handler_waits_for_it),
		CASE(destroying_a_cq_waits_for_its_handler),
		CASE(no_handler_runs_after_destroy),
		CASE(a_handler_may_close_everything),
	};

	return RUN_CASES(cases, argc, argv);
}
