/* mpi_bugs NAME: correct programs for two ranks, each of which meets a bug of an MPI or of libfabric. See docs/bugs.md. */
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIB = 1 << 20 };

static int rank;
static char ours[MIB], theirs[MIB];

static void expect(const char *bytes, size_t len, char value)
{
	for (size_t at = 0; at < len; at++)
		if (bytes[at] != value) {
			fprintf(stderr, "wrong data: byte %zu is %d, not %d\n", at, bytes[at], value);
			MPI_Abort(MPI_COMM_WORLD, 1);
		}
}

static MPI_Win window(void)
{
	MPI_Win win;

	MPI_Win_create(ours, MIB, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
	return win;
}

static void get(void)
{
	MPI_Win win = window();

	MPI_Win_lock(MPI_LOCK_SHARED, !rank, 0, win);
	for (int len = 1; len <= MIB; len *= 32) {
		MPI_Get(theirs, len, MPI_BYTE, !rank, 0, len, MPI_BYTE, win);
		MPI_Win_flush(!rank, win);
		expect(theirs, len, 1 + !rank);
	}
	MPI_Win_unlock(!rank, win);
	MPI_Win_free(&win);
}

static void small_put(void)
{
	MPI_Win win = window();

	MPI_Win_fence(0, win);
	MPI_Put(theirs, 8, MPI_BYTE, !rank, 0, 8, MPI_BYTE, win);
	MPI_Win_fence(0, win);
	expect(ours, 8, 0);
	MPI_Win_free(&win);
}

static void truncated(void)
{
	MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
	if (rank == 0)
		MPI_Send(ours, MIB, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
	else if (MPI_Recv(theirs, MIB / 2, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE) == MPI_SUCCESS)
		MPI_Abort(MPI_COMM_WORLD, 1);
}

static void mprobe(void)
{
	MPI_Message message;

	if (rank == 0) {
		MPI_Ssend(ours, 8, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
	} else {
		MPI_Mprobe(0, 0, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
		MPI_Mrecv(theirs, 8, MPI_BYTE, &message, MPI_STATUS_IGNORE);
	}
}

/* Each buffer comes from the top of the heap, which `free` then gives back. */
static void heap(void)
{
	enum { LEN = 16 * MIB };

	mallopt(M_MMAP_THRESHOLD, 2 * LEN);
	/* A hole for the MPI's own allocations, which would otherwise keep the heap from shrinking. */
	void *hole = malloc(LEN - MIB), *edge = malloc(MIB);

	free(hole);
	for (int round = 1; round <= 8; round++) {
		char *bytes = memset(malloc(LEN), rank ? 0 : round, LEN);

		MPI_Bcast(bytes, LEN, MPI_BYTE, 0, MPI_COMM_WORLD);
		expect(bytes, LEN, round);
		free(bytes);
	}
	free(edge);
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} all[] = { { "get", get }, { "put", small_put }, { "truncated", truncated }, { "mprobe", mprobe }, { "heap", heap } };

	for (size_t i = 0; argc == 2 && i < sizeof all / sizeof *all; i++)
		if (!strcmp(argv[1], all[i].name)) {
			MPI_Init(&argc, &argv);
			MPI_Comm_rank(MPI_COMM_WORLD, &rank);
			memset(ours, 1 + rank, MIB);
			all[i].run();
			MPI_Barrier(MPI_COMM_WORLD);
			return MPI_Finalize();
		}
	fputs("usage: mpi_bugs get|put|truncated|mprobe|heap\n", stderr);
	return 2;
}
