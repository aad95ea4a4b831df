/* The checker's rules for verbs. Each case comes as near to its rule as a correct program may, and then breaks it. */
#include <pthread.h>

#include "node.h"

static int capture;
static struct node a, b;

static void watch(struct options options)
{
	OK(setenv("FI_SOFTEFA_CHECK", "1", 1));
	CHECK((capture = memfd_create("stderr", 0)) >= 0);
	/* Failures still reach the log. */
	CHECK(dup2(capture, STDERR_FILENO) >= 0 && (stderr = stdout) && !setvbuf(stdout, NULL, _IONBF, 0));
	a = open_node(options), b = open_node(options);
}

static const char *said(void)
{
	static char text[1 << 12];

	text[pread(capture, text, sizeof text - 1, 0)] = '\0';
	return text;
}

#define WATCH(...) watch((struct options){ __VA_ARGS__ })
#define SILENT() (*said() ? FAIL("a false alarm: %s", said()) : (void)0)
#define SAYS(text) (strstr(said(), text) ? (void)0 : FAIL("no \"%s\" in: %s", text, said()))

static void a_source_changes_in_flight(void)
{
	WATCH();
	struct ibv_sge bytes = sge(&a, 0, INLINE);
	struct ibv_send_wr wr = send_wr(&a, &b, 1, &bytes);

	OK(post_recv(&b, 0, sge(&b, 0, 64)));
	wr.send_flags |= IBV_SEND_INLINE;
	OK(post_wr(&a, wr));
	a.memory[9]++;
	EXPECT(&a, 1, SUCCESS);
	SILENT();
	OK(post_write(&a, &b, 0xabc, bytes, b.mr->rkey));
	a.memory[9]++;
	EXPECT(&a, 0xabc, SUCCESS);
	SAYS("softefa: misuse: a write of 32 bytes at 0x");
	SAYS("wr_id 0xabc (at byte 9), on efa_0 QP");
	SAYS("source buffer was changed");
}

static void a_reply_frees_a_source(void)
{
	WATCH();
	for (int is_early = 0; is_early < 2; is_early++) {
		SILENT();
		OK(post_recv(&a, 1, sge(&a, 64, 8)));
		OK(post_send(&b, &a, 2, sge(&b, 0, 8)));
		EXPECT(&b, 2, SUCCESS);
		OK(post_write(&a, &b, 3, sge(&a, 0, 8), b.mr->rkey));
		a.memory[0] += is_early;
		EXPECT(&a, 1, SUCCESS);
		a.memory[0] -= is_early ?: 1;
		EXPECT(&a, 3, SUCCESS);
	}
	SAYS("source buffer was changed");
}

static void receives_overlap(void)
{
	WATCH();
	OK(post_recv(&a, 1, sge(&a, 100, 100)));
	OK(post_recv(&a, 2, sge(&a, 0, 100)));
	OK(post_recv(&a, 3, sge(&a, 100, 100)));
	OK(move(a.qp, IBV_QPS_RESET, 0));
	raise_to_rts(a.qp);
	OK(post_recv(&a, 4, sge(&a, 50, 100)));
	SILENT();
	OK(post_recv(&a, 5, sge(&a, 149, 100)));
	SAYS("overlaps a receive");
}

static void only_the_prefixes_of_datagrams_may_overlap(void)
{
	WATCH(.ud = true);
	OK(post_recv(&a, 1, sge(&a, 0, 140)));
	OK(post_recv(&a, 2, sge(&a, 100, 140)));
	SILENT();
	OK(post_recv(&a, 3, sge(&a, 199, 140)));
	SAYS("overlaps a receive");
}

static void an_mr_goes_in_flight(void)
{
	WATCH();
	OK(post_recv(&b, 1, sge(&b, 0, 8)));
	OK(post_write(&b, &a, 2, sge(&b, 64, 8), a.mr->rkey));
	EXPECT(&b, 2, SUCCESS);
	OK(ibv_dereg_mr(b.mr));
	SILENT();
	OK(post_write(&a, &a, 3, sge(&a, 64, 8), a.mr->rkey));
	OK(ibv_dereg_mr(a.mr));
	SAYS("its MR was deregistered");
}

static void failures_are_explained(void)
{
	WATCH();
	OK(post_write(&a, &b, 1, sge(&a, MEMORY, 8), b.mr->rkey));
	EXPECT(&a, 1, LOC_PROT_ERR);
	SAYS("its lkey is stale");
	OK(post_write(&a, &b, 2, sge(&a, 0, 8), a.mr->rkey));
	EXPECT(&a, 2, REM_ACCESS_ERR);
	SAYS("refused its rkey");
	ibv_wr_rdma_write(start(&a, 3), b.mr->rkey, (uintptr_t)b.memory);
	OK(ibv_wr_complete(a.qpx));
	EXPECT(&a, 3, LOC_QP_OP_ERR);
	SAYS("call ibv_wr_set_ud_addr");
	OK(ibv_destroy_ah(b.ah));
	OK(post_write(&a, &b, 4, sge(&a, 0, 8), b.mr->rkey));
	EXPECT(&a, 4, REM_OP_ERR);
	SAYS("the target has no AH");
}

static void a_cq_overflows(void)
{
	struct ibv_wc wcs[8];

	WATCH(.cq_size = 4);
	for (int i = 0; i < 5; i++)
		OK(post_recv(&a, 1, sge(&a, 0, 8)));
	OK(move(a.qp, IBV_QPS_ERR, 0));
	while (ibv_poll_cq(a.cq, 8, wcs) >= 0)
		;
	SAYS("a CQ of 4 entries");
}

static void *acknowledge_when_told(void *unused)
{
	while (!strstr(said(), "never acknowledged"))
		usleep(10000);
	ibv_ack_cq_events(a.cq, 1);
	return unused;
}

static void destroying_a_cq_waits_for_an_acknowledgement(void)
{
	pthread_t thread;

	WATCH(.channel = true);
	OK(ibv_req_notify_cq(a.cq, 0));
	OK(post_write(&a, &b, 1, sge(&a, 0, 8), b.mr->rkey));
	OK(ibv_get_cq_event(a.channel, &(struct ibv_cq *){ NULL }, &(void *){ NULL }));
	OK(ibv_destroy_qp(a.qp));
	OK(pthread_create(&thread, NULL, acknowledge_when_told, NULL));
	OK(ibv_destroy_cq(a.cq));
	OK(pthread_join(thread, NULL));
	SAYS("ibv_destroy_cq");
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(a_source_changes_in_flight),
		CASE(a_reply_frees_a_source),
		CASE(receives_overlap),
		CASE(only_the_prefixes_of_datagrams_may_overlap),
		CASE(an_mr_goes_in_flight),
		CASE(failures_are_explained),
		CASE(a_cq_overflows),
		CASE(destroying_a_cq_waits_for_an_acknowledgement),
	};

	return RUN_CASES(cases, argc, argv);
}
