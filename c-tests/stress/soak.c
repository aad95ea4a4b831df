/*
 * soak: mixed traffic with a steady peer, while others come and are killed. Memory and descriptors
 * must stay flat on both sides. Its one argument is the seconds to run for.
 */
#include "traffic.h"

enum { SAMPLES = 10 };
#define SLACK (8 * MIB)

static double duration;

struct usage {
	size_t memory;
	int descriptors;
};

static struct usage usage_of(pid_t pid)
{
	char path[64];

	snprintf(path, sizeof path, "/proc/%d/fd", pid);
	return (struct usage){resident(pid), entries_in(path)};
}

static void passer_by(void)
{
	struct card *guest = invite(BYSTANDER, NULL, echo);
	struct fid_ep *ep = open_endpoint(me.cq);
	struct fid_mr *mr = register_memory(own.memory, 1 + rand() % WINDOW, REMOTE_ACCESS);

	OK(fi_enable(ep));
	exercise(BYSTANDER, guest);
	dismiss(BYSTANDER, guest);
	OK(fi_close(&mr->fid));
	OK(fi_close(&ep->fid));
}

static void soak(void)
{
	struct usage first[2];

	open_node();

	struct card *guest = invite(GUEST, NULL, chatter);
	double start = now();

	traffic.window = guest->window;
	for (int sample = 1; sample <= SAMPLES; sample++) {
		while (now() < start + duration * sample / SAMPLES) {
			passer_by();
			for (long until = traffic.successes + 2000; traffic.successes < until;) {
				churn(&traffic, KINDS);
				EQUAL(traffic.failures, 0);
			}
		}
		for (int side = 0; side < 2; side++) {
			struct usage usage = usage_of(side ? guest->pid : own.pid);

			printf("%5.0f s, %9ld operations, rank %d: %6zu KiB, %d descriptors\n", now() - start,
			       traffic.successes, side, usage.memory / KIB, usage.descriptors);
			fflush(stdout);
			if (sample == 1)
				first[side] = usage;
			CHECK(usage.memory < first[side].memory + SLACK);
			/* The last passer-by's three may not have been closed yet. */
			CHECK(usage.descriptors <= first[side].descriptors + 3);
		}
	}
	part_from(guest, &traffic);
}

const struct test_case cases[] = {CASE(soak, 1), {0}};

/* The harness takes arguments for the names of cases, so the seconds become this one's name. */
__attribute__((constructor)) static void take_seconds(int argc, char **argv)
{
	char text[32], *end;

	if (argc != 2 || !((duration = strtod(argv[1], &end)) > 0) || *end) {
		fprintf(stderr, "usage: soak SECONDS\n");
		exit(2);
	}
	snprintf(text, sizeof text, "%.0f", duration + 100);
	setenv("TEST_CASE_TIMEOUT", text, 1);
	argv[1] = "soak";
}
