/* What a rank tells the others and the parent: its verdict, its place, and its arrival at barriers. */
#include "internal.h"

#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>

/* The first caller gives the verdict and its reason. Later ones wait to be killed. */
static _Noreturn void conclude(enum verdict verdict, const char *why)
{
	if (!atomic_compare_exchange_strong(&board->verdict, &(int){PASSED}, verdict))
		for (;;)
			pause();
	snprintf(board->why, sizeof board->why, "%s", why);
	board->concluded = true;
	_exit(1);
}

int print_position(char *text, size_t size, int r)
{
	const char *note = board->rank[r].note;

	return snprintf(text, size, "rank %d, line %d%s%s", r, board->rank[r].line,
			*note ? ", " : "", note);
}

void fail(const char *format, ...)
{
	char why[sizeof board->why];
	int used = print_position(why, sizeof why, rank);
	va_list args;

	used += sprintf(why + used, ": ");
	va_start(args, format);
	vsnprintf(why + used, sizeof why - used, format, args);
	va_end(args);
	conclude(FAILED, why);
}

void skip(const char *why)
{
	conclude(SKIPPED, why);
}

void note(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(board->rank[rank].note, sizeof board->rank[rank].note, format, args);
	va_end(args);
}

void mark(int line)
{
	atomic_store_explicit(&board->rank[rank].line, line, memory_order_relaxed);
}

void expect_equal(const char *what, int64_t got, int64_t want)
{
	if (got != want)
		fail("%s is %" PRId64 " (%#" PRIx64 "), not %" PRId64 " (%#" PRIx64 ")", what, got,
		     got, want, want);
}

static void meet(bool polling)
{
	int round = ++board->rank[rank].barriers;

	for (int r = 0; r < ranks; r++)
		while (board->rank[r].barriers < round)
			polling && me.cq ? progress() : (void)usleep(100);
}

void barrier(void)
{
	meet(true);
}

void barrier_asleep(void)
{
	meet(false);
}

void broadcast(int root, void *value, size_t size)
{
	CHECK(size <= sizeof board->broadcast);
	if (rank == root)
		memcpy(board->broadcast, value, size);
	barrier();
	memcpy(value, board->broadcast, size);
	barrier();
}

void die(void)
{
	board->rank[rank].dying = true;
	raise(SIGKILL);
	abort();
}

double seconds(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec + now.tv_nsec * 1e-9;
}

const char *stderr_of(void action(void))
{
	static char text[1 << 16];
	int capture = memfd_create("stderr", MFD_CLOEXEC), saved = dup(STDERR_FILENO);

	dup2(capture, STDERR_FILENO);
	action();
	fflush(stderr);
	dup2(saved, STDERR_FILENO);

	ssize_t len = pread(capture, text, sizeof text - 1, 0);

	CHECK(len >= 0);
	text[len] = '\0';
	close(capture);
	close(saved);
	return text;
}
