/*
 * An MPI program that checks every byte it moves: checked PART...
 *
 * It needs two or more ranks. A wrong result aborts the job. On success, rank 0 ends with
 * "passed: sent N put N got N", the payload that went between different ranks in messages, puts
 * and gets. The runner holds the adapter's counters against these figures.
 */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define WORLD MPI_COMM_WORLD
#define MIB (1 << 20)

/* Buffers start out filled with BLANK, and GUARD bytes of it follow each one. */
enum { BLANK = 0xa5, GUARD = 64 };

/* Both sides of the sizes at which an MPI library or the provider may change protocol. */
static const int sizes[] = {
	0, 1, 7, 8, 31, 32, 33, 64, 255, 1000, 4095, 4096, 4097, 8192, 8927, 8928, 8929, 16383,
	16384, 16385, 32768, 65535, 65536, 65537, 131072, 300001, MIB, MIB + 1, 4 * MIB + 3,
};
enum { SIZES = COUNT(sizes) };

static int rank, ranks, next, prev;
static const char *part = "start";

enum { SENT, PUT, GOT, KINDS };
static long long traffic[KINDS];

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

static void fail(int line, const char *what)
{
	fprintf(stderr, "rank %d, part %s, line %d: %s\n", rank, part, line, what);
	MPI_Abort(WORLD, 1);
	exit(1);
}

/* Depends on the whole offset, so that a misplaced chunk does not pass. */
static uint8_t pattern(int owner, int id, int offset)
{
	uint32_t x = (uint32_t)offset * 2654435761u + (uint32_t)owner * 0x85ebca6bu +
		     (uint32_t)id * 0xc2b2ae35u;

	return ((x ^ x >> 15) * 0x2c1b3c6du) >> 24;
}

static uint8_t *blank(int size)
{
	uint8_t *buf = malloc(size + GUARD);

	CHECK(buf);
	return memset(buf, BLANK, size + GUARD);
}

static void fill(uint8_t *buf, int size, int id)
{
	for (int i = 0; i < size; i++)
		buf[i] = pattern(rank, id, i);
}

static uint8_t *filled(int size, int id)
{
	uint8_t *buf = blank(size);

	fill(buf, size, id);
	return buf;
}

static int matches(const uint8_t *buf, int size, int owner, int id)
{
	for (int i = 0; i < size; i++)
		if (buf[i] != pattern(owner, id, i)) {
			fprintf(stderr, "byte %d of %d from rank %d is wrong\n", i, size, owner);
			return 0;
		}
	return 1;
}

static int is_blank(const uint8_t *buf, int size)
{
	for (int i = 0; i < size; i++)
		if (buf[i] != BLANK)
			return 0;
	return 1;
}

/* Whether buf holds what filled() gave the owner, and nothing after it. */
static int holds(const uint8_t *buf, int size, int owner, int id)
{
	return matches(buf, size, owner, id) && is_blank(buf + size, GUARD);
}

static int length(const MPI_Status *status)
{
	int count;

	MPI_Get_count(status, MPI_BYTE, &count);
	return count;
}

struct send {
	uint8_t *buf;
	MPI_Request request;
};

static struct send start_send(int size, int id, int to, int tag)
{
	struct send send = { .buf = filled(size, id) };

	MPI_Isend(send.buf, size, MPI_BYTE, to, tag, WORLD, &send.request);
	traffic[SENT] += to == rank ? 0 : size;
	return send;
}

static struct send start_ssend(int size, int id, int to, int tag)
{
	struct send send = { .buf = filled(size, id) };

	MPI_Issend(send.buf, size, MPI_BYTE, to, tag, WORLD, &send.request);
	traffic[SENT] += size;
	return send;
}

/* Scribbles on each buffer as its send completes, which exposes a completion that came early. */
static void finish(struct send *sends, int count)
{
	for (int i = 0; i < count; i++) {
		MPI_Wait(&sends[i].request, MPI_STATUS_IGNORE);
		*(volatile uint8_t *)sends[i].buf ^= 0xff;
		free(sends[i].buf);
	}
}

static void receive(int size, int id, int from, int tag)
{
	uint8_t *buf = blank(size);
	MPI_Status status;

	MPI_Recv(buf, size + GUARD, MPI_BYTE, from, tag, WORLD, &status);
	CHECK(status.MPI_SOURCE == from && status.MPI_TAG == tag && length(&status) == size);
	CHECK(holds(buf, size, from, id));
	free(buf);
}

/* Receives are posted before the messages arrive. */
static void part_expected(void)
{
	struct send sends[SIZES];
	MPI_Request requests[SIZES];
	uint8_t *bufs[SIZES];
	MPI_Status status;

	for (int i = 0; i < SIZES; i++) {
		bufs[i] = blank(sizes[i]);
		MPI_Irecv(bufs[i], sizes[i], MPI_BYTE, prev, i, WORLD, &requests[i]);
	}
	MPI_Barrier(WORLD);
	for (int i = SIZES - 1; i >= 0; i--)
		sends[i] = start_send(sizes[i], i, next, i);
	finish(sends, SIZES);
	for (int i = 0; i < SIZES; i++) {
		MPI_Wait(&requests[i], &status);
		CHECK(length(&status) == sizes[i] && holds(bufs[i], sizes[i], prev, i));
		free(bufs[i]);
	}
}

/* Messages arrive first, from a neighbour and from the rank itself, and are taken in reverse. */
static void part_unexpected(void)
{
	struct send sends[SIZES], own[SIZES];

	for (int i = 0; i < SIZES; i++) {
		sends[i] = start_send(sizes[i], i, next, i);
		own[i] = start_send(sizes[i], i, rank, i);
	}
	MPI_Barrier(WORLD);
	for (int i = SIZES - 1; i >= 0; i--) {
		receive(sizes[i], i, rank, i);
		receive(sizes[i], i, prev, i);
	}
	finish(sends, SIZES);
	finish(own, SIZES);
}

/* Short and long messages with one tag keep their order, in a burst that overruns a small CQ. */
static void part_order(void)
{
	enum { BURST = 500 };
	static const int mix[] = { 8, 70000, 0, 9000, 100, 1, 2000 };
	struct send sends[BURST];

	for (int i = 0; i < BURST; i++)
		sends[i] = start_send(mix[i % COUNT(mix)], i, next, 0);
	for (int i = 0; i < BURST; i++)
		receive(mix[i % COUNT(mix)], i, prev, 0);
	finish(sends, BURST);
}

/* Everybody sends to everybody; wildcard receives see each sender's messages in order. */
static void part_wildcards(void)
{
	static const int mix[] = { 16, 100000, 0, 5000, 20000, 3 };
	int total = (ranks - 1) * COUNT(mix), count = 0, seen[ranks];
	struct send sends[total];

	memset(seen, 0, sizeof seen);
	for (int i = 0; i < COUNT(mix); i++)
		for (int to = 0; to < ranks; to++)
			if (to != rank)
				sends[count++] = start_send(mix[i], i, to, i);
	for (int i = 0; i < total; i++) {
		uint8_t *buf = blank(100000);
		MPI_Status status;

		MPI_Recv(buf, 100000, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
		int from = status.MPI_SOURCE, tag = status.MPI_TAG;

		CHECK(from >= 0 && from < ranks && from != rank && tag == seen[from]++);
		CHECK(length(&status) == mix[tag] && holds(buf, mix[tag], from, tag));
		free(buf);
	}
	finish(sends, total);
}

static void receive_matched(MPI_Message *message, int size, int id)
{
	uint8_t *buf = blank(size);
	MPI_Status status;

	MPI_Mrecv(buf, size, MPI_BYTE, message, &status);
	CHECK(length(&status) == size && holds(buf, size, prev, id));
	free(buf);
}

static void part_probe(void)
{
	struct send sends[SIZES];
	MPI_Message message;
	MPI_Status status;
	int found;

	for (int i = 0; i < SIZES; i++)
		sends[i] = start_send(sizes[i], i, next, i);
	for (int i = 0; i < SIZES; i++) {
		MPI_Iprobe(MPI_ANY_SOURCE, SIZES, WORLD, &found, &status);
		CHECK(!found);
		MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
		CHECK(status.MPI_SOURCE == prev && status.MPI_TAG == i);
		CHECK(length(&status) == sizes[i]);
		if (i % 2) {
			receive(sizes[i], i, prev, i);
			continue;
		}
		MPI_Mprobe(prev, i, WORLD, &message, &status);
		CHECK(length(&status) == sizes[i]);
		MPI_Iprobe(prev, i, WORLD, &found, &status);
		CHECK(!found);
		receive_matched(&message, sizes[i], i);
	}
	finish(sends, SIZES);
}

/* A cancelled receive leaves the next message to the next receive. */
static void part_cancel(void)
{
	uint8_t *buf = blank(100);
	MPI_Request request;
	MPI_Status status;
	int cancelled;

	MPI_Irecv(buf, 100, MPI_BYTE, prev, 0, WORLD, &request);
	MPI_Cancel(&request);
	MPI_Wait(&request, &status);
	MPI_Test_cancelled(&status, &cancelled);
	CHECK(cancelled);
	MPI_Barrier(WORLD);

	struct send send = start_send(100, 0, next, 0);

	receive(100, 0, prev, 0);
	finish(&send, 1);
	CHECK(is_blank(buf, 100));
	free(buf);
}

/* A synchronous send completes only once its receive is posted. */
static void part_ssend(void)
{
	struct send sends[SIZES];
	int done;

	for (int i = 0; i < SIZES; i++)
		sends[i] = start_ssend(sizes[i], i, next, i);
	MPI_Barrier(WORLD);
	for (int i = 0; i < SIZES; i++) {
		MPI_Test(&sends[i].request, &done, MPI_STATUS_IGNORE);
		CHECK(!done);
	}
	MPI_Barrier(WORLD);
	for (int i = 0; i < SIZES; i++)
		receive(sizes[i], i, prev, i);
	finish(sends, SIZES);
}

static void part_ssend_mrecv(void)
{
	for (int size = 1; size <= MIB; size *= 32) {
		struct send send = start_ssend(size, size, next, 0);
		MPI_Message message;

		MPI_Mprobe(prev, 0, WORLD, &message, MPI_STATUS_IGNORE);
		receive_matched(&message, size, size);
		finish(&send, 1);
	}
}

/* A short receive reports the fact and writes nothing beyond its buffer. */
static void part_truncate(void)
{
	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
	for (int size = 32; size <= MIB; size *= 32) {
		struct send send = start_send(size, 0, next, 0);
		uint8_t *buf = blank(size / 2);
		int class;

		traffic[SENT] -= size / 2;
		MPI_Error_class(MPI_Recv(buf, size / 2, MPI_BYTE, prev, 0, WORLD, MPI_STATUS_IGNORE),
				&class);
		CHECK(class == MPI_ERR_TRUNCATE && is_blank(buf + size / 2, GUARD));
		finish(&send, 1);
		free(buf);
	}
	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* Every other block of a buffer, which MPICH hands to the provider as an I/O vector. */
static void part_strided(void)
{
	for (int block = 3; block < MIB; block *= 40) {
		int size = 6 * block;
		uint8_t *out = filled(size, block), *in = blank(size);
		MPI_Datatype type;

		MPI_Type_vector(3, block, 2 * block, MPI_BYTE, &type);
		MPI_Type_commit(&type);
		MPI_Sendrecv(out, 1, type, next, 0, in, 1, type, prev, 0, WORLD, MPI_STATUS_IGNORE);
		traffic[SENT] += size / 2;
		for (int i = 0; i < size; i++)
			CHECK(in[i] == (i / block % 2 ? BLANK : pattern(prev, block, i)));
		MPI_Type_free(&type);
		free(out);
		free(in);
	}
}

static void check_reductions(MPI_Comm comm, int count)
{
	int64_t *in = malloc(count * sizeof *in), *out = malloc(count * sizeof *out);
	int me, members;

	CHECK(in && out);
	MPI_Comm_rank(comm, &me);
	MPI_Comm_size(comm, &members);
	for (int i = 0; i < count; i++)
		in[i] = (me + 1LL) * (i + 1);
	MPI_Allreduce(in, out, count, MPI_INT64_T, MPI_SUM, comm);
	for (int i = 0; i < count; i++)
		CHECK(out[i] == members * (members + 1LL) / 2 * (i + 1));
	MPI_Scan(in, out, count, MPI_INT64_T, MPI_SUM, comm);
	for (int i = 0; i < count; i++)
		CHECK(out[i] == (me + 1LL) * (me + 2) / 2 * (i + 1));
	MPI_Reduce(in, out, count, MPI_INT64_T, MPI_MAX, 0, comm);
	for (int i = 0; me == 0 && i < count; i++)
		CHECK(out[i] == members * (i + 1LL));
	free(in);
	free(out);
}

static void part_collectives(void)
{
	MPI_Comm half;

	MPI_Comm_split(WORLD, rank % 2, -rank, &half);
	for (int size = 1; size < MIB; size *= 70) {
		int root = size % ranks;
		uint8_t *mine = filled(size, 0), *one = rank == root ? filled(size, 1) : blank(size);
		uint8_t *out = blank(size * ranks), *in = blank(size * ranks);

		MPI_Bcast(one, size, MPI_BYTE, root, WORLD);
		CHECK(holds(one, size, root, 1));

		MPI_Allgather(mine, size, MPI_BYTE, in, size, MPI_BYTE, WORLD);
		for (int from = 0; from < ranks; from++)
			CHECK(matches(in + from * size, size, from, 0));

		for (int to = 0; to < ranks; to++)
			fill(out + to * size, size, 2 + to);
		MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, WORLD);
		for (int from = 0; from < ranks; from++)
			CHECK(matches(in + from * size, size, from, 2 + rank));
		CHECK(is_blank(in + size * ranks, GUARD));
		traffic[SENT] += 2LL * (ranks - 1) * size;

		check_reductions(WORLD, size);
		check_reductions(half, size);
		free(mine);
		free(one);
		free(out);
		free(in);
	}
	MPI_Comm_free(&half);
}

/* A window's memory has a slot for each of the sizes, with a guard after it. */
static int slot(int index)
{
	int offset = 0;

	while (index--)
		offset += sizes[index] + GUARD;
	return offset;
}

enum epoch { FENCE, LOCK };

static void begin_epoch(enum epoch epoch, int target, MPI_Win win)
{
	if (epoch == FENCE)
		MPI_Win_fence(0, win);
	else
		MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, win);
}

static void end_epoch(enum epoch epoch, int target, MPI_Win win)
{
	if (epoch == FENCE)
		MPI_Win_fence(0, win);
	else
		MPI_Win_unlock(target, win);
	MPI_Barrier(WORLD);
}

/*
 * Puts every size into the next rank's window, then gets what the previous rank was given.
 * bases holds the displacement of each rank's memory.
 */
static void put_and_get(enum epoch epoch, MPI_Win win, uint8_t *memory, const MPI_Aint *bases)
{
	uint8_t *bufs[SIZES];

	memset(memory, BLANK, slot(SIZES));
	MPI_Barrier(WORLD);

	begin_epoch(epoch, next, win);
	for (int i = 0; i < SIZES; i++) {
		bufs[i] = filled(sizes[i], i);
		MPI_Put(bufs[i], sizes[i], MPI_BYTE, next, bases[next] + slot(i), sizes[i], MPI_BYTE,
			win);
	}
	end_epoch(epoch, next, win);

	begin_epoch(epoch, rank, win);
	for (int i = 0; i < SIZES; i++)
		CHECK(holds(memory + slot(i), sizes[i], prev, i));
	end_epoch(epoch, rank, win);

	begin_epoch(epoch, prev, win);
	for (int i = 0; i < SIZES; i++) {
		memset(bufs[i], BLANK, sizes[i]);
		MPI_Get(bufs[i], sizes[i], MPI_BYTE, prev, bases[prev] + slot(i), sizes[i], MPI_BYTE,
			win);
	}
	end_epoch(epoch, prev, win);

	for (int i = 0; i < SIZES; i++) {
		CHECK(holds(bufs[i], sizes[i], (prev + ranks - 1) % ranks, i));
		free(bufs[i]);
	}
}

static void heap_window(enum epoch epoch)
{
	uint8_t *memory = blank(slot(SIZES));
	MPI_Aint bases[ranks];
	MPI_Win win;

	memset(bases, 0, sizeof bases);
	MPI_Win_create(memory, slot(SIZES), 1, MPI_INFO_NULL, WORLD, &win);
	put_and_get(epoch, win, memory, bases);
	traffic[PUT] += slot(SIZES) - SIZES * GUARD;
	traffic[GOT] += slot(SIZES) - SIZES * GUARD;
	MPI_Win_free(&win);
	free(memory);
}

static void part_fence(void)
{
	heap_window(FENCE);
}

static void part_lock(void)
{
	heap_window(LOCK);
}

/* Not counted as traffic: MPI may put such a window in memory that the ranks share. */
static void part_allocated(void)
{
	MPI_Aint bases[ranks];
	uint8_t *memory;
	MPI_Win win;

	memset(bases, 0, sizeof bases);
	MPI_Win_allocate(slot(SIZES), 1, MPI_INFO_NULL, WORLD, &memory, &win);
	put_and_get(FENCE, win, memory, bases);
	MPI_Win_free(&win);
}

/* Not counted as traffic: MPICH serves a dynamic window with messages. */
static void part_dynamic(void)
{
	uint8_t *memory = blank(slot(SIZES));
	MPI_Aint base, bases[ranks];
	MPI_Win win;

	MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
	MPI_Win_attach(win, memory, slot(SIZES));
	MPI_Get_address(memory, &base);
	MPI_Allgather(&base, 1, MPI_AINT, bases, 1, MPI_AINT, WORLD);
	put_and_get(LOCK, win, memory, bases);
	MPI_Win_detach(win, memory);
	MPI_Win_free(&win);
	free(memory);
}

enum { WORDS = 1000, ROUNDS = 10 };

static MPI_Win word_window(int64_t *words, int count)
{
	MPI_Win win;

	memset(words, 0, count * sizeof *words);
	MPI_Win_create(words, count * sizeof *words, sizeof *words, MPI_INFO_NULL, WORLD, &win);
	return win;
}

/* Every rank adds to every rank's words at once. */
static void part_accumulate(void)
{
	int64_t words[WORDS], terms[WORDS];
	MPI_Win win = word_window(words, WORDS);

	for (int i = 0; i < WORDS; i++)
		terms[i] = (rank + 1LL) * (i + 1);
	MPI_Win_fence(0, win);
	for (int to = 0; to < ranks; to++) {
		MPI_Accumulate(terms, 1, MPI_INT64_T, to, 0, 1, MPI_INT64_T, MPI_SUM, win);
		MPI_Accumulate(terms + 1, WORDS - 1, MPI_INT64_T, to, 1, WORDS - 1, MPI_INT64_T,
			       MPI_SUM, win);
	}
	MPI_Win_fence(0, win);
	for (int i = 0; i < WORDS; i++)
		CHECK(words[i] == ranks * (ranks + 1LL) / 2 * (i + 1));
	MPI_Win_free(&win);
}

/* All ranks draw tickets from one word of rank 0, and each ticket must be drawn exactly once. */
static void draw_tickets(int64_t (*draw)(MPI_Win))
{
	int total = ranks * ROUNDS, drawn[total];
	int64_t word;
	MPI_Win win = word_window(&word, 1);

	memset(drawn, 0, sizeof drawn);
	MPI_Win_lock_all(0, win);
	for (int i = 0; i < ROUNDS; i++) {
		int64_t ticket = draw(win);

		CHECK(ticket >= 0 && ticket < total);
		drawn[ticket]++;
	}
	MPI_Win_unlock_all(win);
	MPI_Allreduce(MPI_IN_PLACE, drawn, total, MPI_INT, MPI_SUM, WORLD);
	for (int i = 0; i < total; i++)
		CHECK(drawn[i] == 1);
	MPI_Win_free(&win);
	CHECK(word == (rank == 0 ? total : 0));
}

static int64_t draw_by_adding(MPI_Win win)
{
	int64_t one = 1, ticket;

	MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, 0, MPI_SUM, win);
	MPI_Win_flush(0, win);
	return ticket;
}

static int64_t draw_by_swapping(MPI_Win win)
{
	for (int64_t guess = 0, found;; guess = found) {
		int64_t after = guess + 1;

		MPI_Compare_and_swap(&after, &guess, &found, MPI_INT64_T, 0, 0, win);
		MPI_Win_flush(0, win);
		if (found == guess)
			return found;
	}
}

static void part_fetch_op(void)
{
	draw_tickets(draw_by_adding);
}

static void part_swap(void)
{
	draw_tickets(draw_by_swapping);
}

/* Prints how many nodes MPI sees. Ranks share one exactly if they have the same processor name. */
static void part_nodes(void)
{
	char name[MPI_MAX_PROCESSOR_NAME] = "", (*names)[MPI_MAX_PROCESSOR_NAME] = calloc(ranks, sizeof name);
	int len, place, size, is_first, nodes, namesakes = 0;
	MPI_Comm node;

	MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
	MPI_Comm_rank(node, &place);
	MPI_Comm_size(node, &size);
	MPI_Get_processor_name(name, &len);
	MPI_Allgather(name, sizeof name, MPI_CHAR, names, sizeof name, MPI_CHAR, WORLD);
	for (int i = 0; i < ranks; i++)
		namesakes += !strcmp(names[i], name);
	CHECK(namesakes == size);
	is_first = place == 0;
	MPI_Reduce(&is_first, &nodes, 1, MPI_INT, MPI_SUM, 0, WORLD);
	if (rank == 0)
		printf("nodes: %d\n", nodes);
	MPI_Comm_free(&node);
	free(names);
}

/* For a fault to end. */
static void part_endless(void)
{
	for (int round = 0, got;; round++) {
		MPI_Sendrecv(&round, 1, MPI_INT, next, 0, &got, 1, MPI_INT, prev, 0, WORLD, MPI_STATUS_IGNORE);
		CHECK(got == round);
		if (round == 10 && rank == 0)
			puts("under way"), fflush(stdout);
	}
}

static const struct {
	const char *name;
	void (*run)(void);
} parts[] = {
	{ "nodes", part_nodes },
	{ "endless", part_endless },
	{ "expected", part_expected },
	{ "unexpected", part_unexpected },
	{ "order", part_order },
	{ "wildcards", part_wildcards },
	{ "probe", part_probe },
	{ "cancel", part_cancel },
	{ "ssend", part_ssend },
	{ "ssend-mrecv", part_ssend_mrecv },
	{ "truncate", part_truncate },
	{ "strided", part_strided },
	{ "collectives", part_collectives },
	{ "fence", part_fence },
	{ "lock", part_lock },
	{ "allocated", part_allocated },
	{ "dynamic", part_dynamic },
	{ "accumulate", part_accumulate },
	{ "fetch-op", part_fetch_op },
	{ "swap", part_swap },
};

static void run_part(const char *name)
{
	double start = MPI_Wtime();
	int i = 0;

	part = name;
	while (i < COUNT(parts) && strcmp(parts[i].name, name))
		i++;
	if (i == COUNT(parts))
		fail(__LINE__, "no such part");
	parts[i].run();
	MPI_Barrier(WORLD);
	if (rank == 0)
		printf("done: %s in %.2f s\n", name, MPI_Wtime() - start);
	fflush(stdout);
}

int main(int argc, char **argv)
{
	long long total[KINDS];

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &ranks);
	CHECK(ranks >= 2 && argc >= 2);
	next = (rank + 1) % ranks;
	prev = (rank + ranks - 1) % ranks;

	for (int i = 1; i < argc; i++)
		run_part(argv[i]);

	MPI_Reduce(traffic, total, KINDS, MPI_LONG_LONG, MPI_SUM, 0, WORLD);
	if (rank == 0)
		printf("passed: sent %lld put %lld got %lld\n", total[SENT], total[PUT], total[GOT]);
	MPI_Finalize();
	return 0;
}
