/* scale PROVIDER TEST N: what things cost as the work grows.
 *   posted, unexpected  nanoseconds to send and match one tag, with N others waiting. MASKED=1 ignores a bit, as MPI does
 *   memory              the most MiB that any of N processes adds by talking to all the others
 *   idle                the percentage of a core that an endpoint uses in N idle seconds
 *   startup             milliseconds from fi_getinfo to the first message (N is unused)
 *   incast              GB/s into one receiver from N senders */
#include "group.h"

enum { MIB = 1 << 20 };

static struct region buf;
static struct fi_context2 *contexts;

static void receive(size_t len, uint64_t tag, long slot)
{
	receive_tagged(&buf, 0, len, tag, &contexts[slot]);
}

static void exchange(void)
{
	receive(8, 0, 0);
	POST(fi_tinject(ep, buf.at, 8, peer[!rank], 0));
	await(1);
}

/* One process talks to itself, so that only matching varies. Tag 0 is always the newest. */
static double matching(bool posted, long waiting)
{
	enum { STEPS = 20000 };
	double best = 1e9;

	for (long tag = 1; tag <= waiting; tag++, reap()) {
		if (posted)
			receive(8, tag, tag);
		else
			POST(fi_tinject(ep, buf.at, 8, peer[0], tag));
	}
	for (int round = 0; round < 9; round++) {
		double began = now();

		for (int i = 0; i < STEPS; i++) {
			if (posted)
				receive(8, 0, 0);
			POST(fi_tinject(ep, buf.at, 8, peer[0], 0));
			reap();
			if (!posted)
				receive(8, 0, 0);
			await(1);
		}
		best = now() - began < best ? now() - began : best;
	}
	return best / STEPS * 1e9;
}

/* Resident pages, with those that two processes share counted for both. */
static double resident_mib(void)
{
	FILE *statm = fopen("/proc/self/statm", "r");
	long pages;

	if (fscanf(statm, "%*d %ld", &pages) != 1)
		DIE("cannot read statm");
	fclose(statm);
	return (double)pages * getpagesize() / MIB;
}

static void all_to_all(void)
{
	static const size_t lengths[] = {8, 4096, 65536, MIB};

	for (int round = 0; round < 8; round++) {
		for (int r = 1; r < ranks; r++)
			receive(lengths[round % 4], round, r);
		for (int r = 1; r < ranks; r++)
			POST(fi_tsend(ep, buf.at + MIB, lengths[round % 4], buf.desc, peer[(rank + r) % ranks], round,
				      &contexts[ranks + r]));
		await(2 * (ranks - 1));
		meet(ranks, true);
	}
}

static double incast(void)
{
	enum { IN_ALL = 2048, WINDOW = 4 };
	int count = rank ? IN_ALL / (ranks - 1) : IN_ALL / (ranks - 1) * (ranks - 1), window = rank ? WINDOW : 32;
	double began = now();

	for (int i = 0; i < count + window; i++) {
		await(i >= window);
		if (i < count && rank)
			POST(fi_tsend(ep, buf.at, MIB, buf.desc, peer[0], 0, &contexts[i]));
		else if (i < count)
			receive(MIB, 0, i);
	}
	return (double)count * MIB / (now() - began) / 1e9;
}

int main(int argc, char **argv)
{
	if (argc != 4)
		DIE("usage: scale PROVIDER posted|unexpected|memory|idle|startup|incast N");

	const char *test = argv[2];
	long n = atol(argv[3]);
	bool memory = !strcmp(test, "memory"), many = !strcmp(test, "incast"), posted = !strcmp(test, "posted");
	bool alone = posted || !strcmp(test, "unexpected");
	struct fi_info *list;

	ignored = getenv("MASKED") ? 1ull << 32 : 0;
	contexts = calloc(n + 4096, sizeof *contexts);
	split(alone ? 1 : memory ? n : many ? n + 1 : 2, !memory && !many);
	/* libfabric loads every provider in its first call, whichever is wanted. */
	fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, wish("none", 0), &list);
	meet(ranks, false);

	double began = now(), before = resident_mib(), *figure = &board->of[rank].figure;
	size_t room = memory || many ? 2 * MIB : 8;

	join(wish(argv[1], FI_TAGGED));
	buf = region(room);
	if (alone) {
		*figure = matching(posted, n);
	} else if (memory) {
		all_to_all();
		*figure = resident_mib() - before - (double)room / MIB;
	} else if (many) {
		meet(ranks, true);
		*figure = incast();
	} else {
		exchange();
		*figure = (now() - began) * 1e3;
	}
	meet(ranks, true);
	if (!strcmp(test, "idle")) {
		sleep(1);
		began = seconds(CLOCK_PROCESS_CPUTIME_ID);
		sleep(n);
		*figure = (seconds(CLOCK_PROCESS_CPUTIME_ID) - began) / n * 100;
	}
	part();
	for (int r = 1; r < ranks && memory; r++)
		*figure = board->of[r].figure > *figure ? board->of[r].figure : *figure;
	printf("%.4g\n", *figure);
	return 0;
}
