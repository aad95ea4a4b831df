/* prey NAME: programs that go wrong in each of the ways that a hunt has to tell apart. */
#include "../../examples/bugs/pair.h"

#include <time.h>

static struct {
	char data[2][64];
	atomic_long flag[2];
} m;
static struct fi_context2 contexts[4];

static __attribute__((noinline)) void publish(int which)
{
	if (rank == 0) {
		write_to_peer(memset(m.data[which], 1, 64), 64, &contexts[0]);
		m.flag[which] = 1;
		write_to_peer(&m.flag[which], sizeof *m.flag, &contexts[1]);
		completions(2);
	} else {
		while (!m.flag[which])
			progress();
		expect(m.data[which], 64, 1);
	}
	barrier();
}

static void two_mistakes(void)
{
	publish(0); /* first mistake */
	publish(1); /* second mistake */
	barrier();
}

/* Only the last of many writes is not waited for. */
static void last_pass(void)
{
	for (int left = 2000; rank == 0 && left > 0; left--) {
		write_to_peer(memset(m.data[0], left == 1, 64), 64, &contexts[0]); /* in the loop */
		completions(left > 1);
	}
	if (rank == 0) {
		m.flag[0] = 1;
		write_to_peer(&m.flag[0], sizeof *m.flag, &contexts[1]);
		completions(2);
	} else {
		while (!m.flag[0])
			progress();
		expect(m.data[0], 64, 1);
	}
}

/* The first does no harm, and needs no faults. */
static void misuse_and_mistake(void)
{
	if (rank == 0)
		POST(fi_senddata(ep, m.data[1], 1, desc, 1ul << 40, peer, &contexts[2]));
	else
		POST(fi_recv(ep, m.data[1], 1, desc, FI_ADDR_UNSPEC, &contexts[2]));
	completions(1);
	publish(0);
}

/* Both ranks send two messages, and take it that either both pairs or neither will have changed places. */
static void ranks_differ(void)
{
	for (int i = 0; i < 2; i++)
		POST(fi_recv(ep, &m.data[0][i], 1, desc, FI_ADDR_UNSPEC, &contexts[i]));
	barrier();
	for (int i = 0; i < 2; i++)
		POST(fi_send(ep, memset(&m.data[1][i], i, 1), 1, desc, peer, &contexts[2 + i]));
	completions(4);
	board[rank].address[0] = m.data[0][0];
	barrier();
	if (board[0].address[0] != board[1].address[0])
		FAIL("the ranks disagree");
}

/* The target answers only if the data was there before the flag. */
static void hangs(void)
{
	if (rank == 0) {
		POST(fi_recv(ep, m.data[1], 7, desc, FI_ADDR_UNSPEC, &contexts[2])); /* pending */
		write_to_peer(memset(m.data[0], 1, 64), 64, &contexts[0]);
		m.flag[0] = 1;
		write_to_peer(&m.flag[0], sizeof *m.flag, &contexts[1]);
		completions(3); /* waits */
		return;
	}
	while (!m.flag[0])
		progress();
	while (!m.data[0][32] || !m.data[0][0])
		pause(); /* sleeps */
	POST(fi_send(ep, m.data[1], 7, desc, peer, &contexts[0]));
	next_completion();
}

static void slow(void)
{
	for (time_t end = time(NULL) + 50; rank == 0 && time(NULL) < end; next_completion())
		write_to_peer(m.data, 64, contexts);
}

/* It takes a send that has failed not to have arrived. */
static void sends_again(void)
{
	struct fi_cq_err_entry entry = {0};
	ssize_t count = 0;

	for (int i = 0; rank == 1 && i < 2; i++)
		POST(fi_recv(ep, m.data[i], 1, desc, FI_ADDR_UNSPEC, &contexts[i]));
	barrier();
	while (rank == 0 && count != 1) {
		POST(fi_send(ep, memset(m.data, 1, 1), 1, desc, peer, contexts)); /* sent again */
		while ((count = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN)
			sched_yield();
		if (count == -FI_EAVAIL)
			fi_cq_readerr(cq, &(struct fi_cq_err_entry){0}, 0);
	}
	barrier();
	progress();
	if (m.data[1][0])
		FAIL("it came twice");
}

static void injects(void)
{
	if (rank == 1)
		POST(fi_recv(ep, m.data, 8, desc, FI_ADDR_UNSPEC, contexts));
	barrier();
	if (rank == 0)
		POST(fi_inject(ep, m.data, 8, peer));
	/* The one entry that it can get is the inject's failure. */
	for (time_t end = time(NULL) + 2; rank == 0 && time(NULL) < end;)
		if (fi_cq_read(cq, NULL, 0) == -FI_EAVAIL)
			next_completion();
}

static void registers_too_much(void)
{
	size_t len = 64 << 20;
	char *pool = mmap(NULL, len, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct fid_mr *region;

	madvise(pool, len, MADV_NOHUGEPAGE);
	for (int i = 0; rank == 0 && i < 1600; i++)
		OK(fi_mr_reg(domain, pool, len, FI_SEND, 0, 0, 0, &region, NULL));
}

int main(int argc, char **argv)
{
#define MODE(name, fabric) {#name, name, fabric}
	static const struct {
		const char *name;
		void (*run)(void);
		enum fabric fabric;
	} modes[] = {
		MODE(two_mistakes, EFA_DIRECT), MODE(ranks_differ, EFA_DIRECT), MODE(hangs, EFA_DIRECT),
		MODE(slow, EFA),		MODE(sends_again, EFA_DIRECT),	MODE(registers_too_much, EFA),
		MODE(last_pass, EFA_DIRECT),	MODE(misuse_and_mistake, EFA_DIRECT), MODE(injects, EFA),
	};

	for (size_t i = 0; argc == 2 && i < sizeof modes / sizeof *modes; i++) {
		if (!strcmp(argv[1], modes[i].name)) {
			start(modes[i].fabric, &m, sizeof m);
			modes[i].run();
			return finish();
		}
	}
	return 2;
}
