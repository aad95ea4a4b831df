/* transfer PROVIDER TEST BYTES [SECONDS]: one figure, the median of many rounds, with the payload verified.
 *   lat          half a tagged round trip, in microseconds
 *   spin         half a round trip of writes, each of which its target awaits by watching its memory
 *   bw, rate     windowed tagged sends, in GB/s or millions of messages a second
 *   write, read  windowed RMA, in GB/s
 *   scatter      as write, with no two in a row next to each other
 *   atomic       a fetching add, in microseconds
 *   sread        as lat, where rank 0 has one thread that posts and one that blocks in fi_cq_sread
 * Built with -DUCX, it runs lat, bw and rate on UCX.
 * IDLE=N adds N peers that have talked to both ranks, and then sleep.
 * SECOND_THREAD=1 gives each rank a thread that sleeps.
 * ON_GPU=1 puts the buffers in device memory, under `softefa run --gpus 1`. */
#include "group.h"

#include <pthread.h>
#include <semaphore.h>

#include <rdma/fi_atomic.h>

enum { WINDOW = 64, MOST_ROUNDS = 4000 };

static struct region out, in, far;
static struct fi_context2 contexts[2 * WINDOW + 1];
static size_t size, window, stride = 1;

static int send_one(size_t slot)
{
	return send_tagged(&out, slot * size, size, 1, !rank, &contexts[slot]);
}

static void expect(size_t slot)
{
	receive_tagged(&in, slot * size, size, 1, &contexts[WINDOW + slot]);
}

static void ping_pong(void)
{
	expect(0);
	await(rank);
	await(send_one(0) + !rank);
}

/* The receiver posts a window and says so; the sender fills it. */
static void stream(void)
{
	int owed = 0;

	if (rank) {
		for (size_t slot = 0; slot < window; slot++)
			expect(slot);
		return await(window + send_tagged(&out, 0, 1, 2, 0, NULL));
	}
	receive_tagged(&in, 0, 1, 2, &contexts[2 * WINDOW]);
	await(1);
	for (size_t slot = 0; slot < window; slot++)
		owed += send_one(slot);
	await(owed);
}

static void writes(void)
{
	for (size_t nth = 0; nth < window; nth++) {
		size_t slot = nth * stride % window;
		struct iovec iov = {out.at + slot * size, size};
		struct fi_rma_iov rma = {far.addr + slot * size, size, far.key};
		struct fi_msg_rma msg = {&iov, &out.desc, 1, peer[1], &rma, 1, &contexts[slot], 0};

		POST(fi_writemsg(ep, &msg, FI_COMPLETION | FI_DELIVERY_COMPLETE));
	}
	await(window);
}

static void reads(void)
{
	for (size_t slot = 0; slot < window; slot++)
		POST(fi_read(ep, in.at + slot * size, size, in.desc, peer[1], far.addr + slot * size, far.key,
			     &contexts[slot]));
	await(window);
}

static void fetch_and_add(void)
{
	static uint64_t count;

	*(uint64_t *)out.at = 1;
	POST(fi_fetch_atomic(ep, out.at, 1, out.desc, in.at, in.desc, peer[1], far.addr, far.key, FI_UINT64, FI_SUM, &contexts[0]));
	await(1);
	if (*(uint64_t *)in.at != count++)
		DIE("the fetched value is wrong");
}

static sem_t wanted, arrived;

static void *block(void *unused)
{
	struct fi_cq_tagged_entry entry;

	for (; !sem_wait(&wanted); sem_post(&arrived))
		while (fi_cq_sread(cq, &entry, 1, NULL, -1) != 1)
			;
	return unused;
}

/* The pause lets the other thread fall asleep, and is not timed. */
static double paused;

static void blocking_ping_pong(void)
{
	double began = now();

	if (rank)
		return ping_pong();
	sem_post(&wanted);
	usleep(100);
	paused += now() - began;
	expect(0);
	send_one(0);
	sem_wait(&arrived);
}

/* The last byte is the flag. No call is made while waiting for it. */
static void write_ping_pong(void)
{
	static char turn;
	volatile char *flag = in.at + size;

	out.at[size] = ++turn;
	while (rank && *flag != turn)
		;
	POST(fi_write(ep, out.at, size + 1, out.desc, peer[!rank], far.addr, far.key, &contexts[0]));
	while (!rank && *flag != turn)
		;
	await(1);
}

static void greet_idlers(void)
{
	for (int r = rank < 2 ? 2 : 0; r < (rank < 2 ? ranks : 2); r++) {
		receive_tagged(&in, 0, 1, 3, &contexts[r]);
		send_tagged(&out, 0, 1, 3, r, NULL);
	}
	await(rank < 2 ? ranks - 2 : 2);
	meet(ranks, true);
	if (rank >= 2) {
		while (board->of[0].figure == 0)
			sleep(1);
		part();
	}
}

static char pattern(size_t at, unsigned seed)
{
	return (uint32_t)((at + seed * 7919ul) * 2654435761u) >> 24 | 1;
}

static void *sleep_for_ever(void *nothing)
{
	while (pause())
		;
	return nothing;
}

int main(int argc, char **argv)
{
	static double took[MOST_ROUNDS + 2];

	if (argc < 4)
		DIE("usage: transfer PROVIDER TEST BYTES [SECONDS]");

	stride = strcmp(argv[2], "scatter") ? 1 : 27;
	blocks = !strcmp(argv[2], "sread");

	bool spin = !strcmp(argv[2], "spin"), adds = !strcmp(argv[2], "atomic"), read = !strcmp(argv[2], "read");
	bool lat = spin || adds || blocks || !strcmp(argv[2], "lat"), rma = read || adds || stride > 1 || !strcmp(argv[2], "write");
	void (*step)(void) = spin ? write_ping_pong : adds ? fetch_and_add : blocks ? blocking_ping_pong : lat ? ping_pong :
			     read ? reads : rma ? writes : stream;
	double duration = argc > 4 ? atof(argv[4]) : 0.1;

	size = atol(argv[3]) - spin;
	window = lat ? 1 : size <= 65536 ? WINDOW : 8;
	split(2 + atoi(getenv("IDLE") ? getenv("IDLE") : "0"), true);
	join(wish(argv[1], spin ? FI_RMA | FI_TAGGED : adds ? FI_ATOMIC : rma ? FI_RMA : FI_TAGGED));
	out = region(size * window + spin);
	in = region(size * window + spin);
	board->of[rank].region = read ? out : in;
	greet_idlers();
	far = board->of[!rank].region;
	/* Providers connect only while both sides poll. */
	if (spin || blocks)
		ping_pong();
	if (blocks && !rank && (sem_init(&wanted, 0, 0) || sem_init(&arrived, 0, 0) || pthread_create(&(pthread_t){0}, NULL, block, NULL)))
		DIE("cannot start a thread");
	if (getenv("SECOND_THREAD") && pthread_create(&(pthread_t){0}, NULL, sleep_for_ever, NULL))
		DIE("cannot start a thread");

	long steps = blocks ? 20 : 1 + 2000 / window / (1 + size / 1024), rounds = 0;
	double start = now();

	/* The last round carries fresh bytes, so a provider cannot pass on what an earlier one left. */
	for (bool last = false; !last; rounds++) {
		if (rank == 0)
			board->over = rounds >= 5 && (now() - start > duration || rounds == MOST_ROUNDS);
		meet(2, true);
		last = board->over;
		for (size_t at = 0; at < size * window && (last || !rounds); at++)
			out.on_host[at] = pattern(at, 2 * last + rank);
		if (last || !rounds)
			copy(out.at, out.on_host, size * window);
		meet(2, true);

		double began = now();

		for (long i = 0; i < steps && !(rma && rank); i++)
			step();
		/* The last window is timed up to its arrival. */
		if (step == stream)
			ping_pong();
		took[rounds] = (now() - began - paused) / steps;
		paused = 0;
	}
	meet(2, true);
	copy(in.on_host, in.at, size * window);
	for (size_t at = 0; at < size * window && (rank == !read || lat) && !adds; at++)
		if (in.on_host[at] != pattern(at, 2 + !rank))
			DIE("wrong byte at offset %zu", at);

	double t = board->of[rank].figure = median(took + 1, rounds - 2);

	part();
	printf("%.4g\n", adds ? t * 1e6 : lat ? t / 2 * 1e6 : !strcmp(argv[2], "rate") ? window / t / 1e6 : window * size / t / 1e9);
	return 0;
}
