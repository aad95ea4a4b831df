/* Running each case in ranks of its own. */
#include "internal.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

struct board *board;
int rank, ranks;
enum variant variant;
const char *provider;

static const char *setting(const char *name, const char *fallback)
{
	const char *value = getenv(name);

	return value && *value ? value : fallback;
}

/*
 * Some builds of libfabric search the kernel's symbol table twice as they start, for the verbs
 * provider. That takes longer than most cases do, so they are given an empty table.
 */
FILE *fopen(const char *path, const char *mode)
{
	FILE *(*next)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");

	return next(strcmp(path, "/proc/kallsyms") ? path : "/dev/null", mode);
}

void enter_host(int host)
{
	const char *list = setting("TEST_NETNS", NULL);
	char names[2][128], path[160];

	if (!list)
		return;
	if (sscanf(list, "%127[^,],%127s", names[0], names[1]) != 2)
		fail("TEST_NETNS takes two names, as in A,B");
	snprintf(path, sizeof path, "/run/netns/%s", names[host % 2]);

	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0 || setns(fd, CLONE_NEWNET))
		fail("cannot enter %s: %s", path, strerror(errno));
	close(fd);
}

static _Noreturn void run_rank(const struct test_case *test, pid_t parent)
{
	if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
		_exit(1);
	/* Some libraries under libfabric catch crashes and leave backtrace files behind. */
	for (int number = 1; number < SIGSYS; number++)
		signal(number, SIG_DFL);
	enter_host(rank);
	test->run();

	note("finishing");
	barrier();
	if (me.cq)
		progress();
	expect_no_strays();
	barrier_asleep();
	close_all();
	exit(0);
}

/* Fails the case from the parent, saying where every rank had got to. */
static void give_up(const char *why)
{
	if (!atomic_compare_exchange_strong(&board->verdict, &(int){PASSED}, FAILED))
		return;

	int used = sprintf(board->why, "%s", why);

	for (int r = 0; r < ranks && used < (int)sizeof board->why - 2; r++) {
		used += sprintf(board->why + used, "; ");
		used += print_position(board->why + used, sizeof board->why - used, r);
	}
}

/* Reaps the ranks, clearing their pids, until all are gone or one has spoilt the case. */
static void supervise(pid_t *pids)
{
	double deadline = seconds(CLOCK_MONOTONIC) + atof(setting("TEST_CASE_TIMEOUT", "40"));
	char why[64];

	for (int live = ranks; live; usleep(1000)) {
		for (int r = 0, status; r < ranks; r++) {
			if (!pids[r] || waitpid(pids[r], &status, WNOHANG) != pids[r])
				continue;
			pids[r] = 0;
			live--;
			if (status && !board->rank[r].dying) {
				snprintf(why, sizeof why, "rank %d ended: %s", r,
					 WIFEXITED(status) ? "exit" : strsignal(WTERMSIG(status)));
				give_up(why);
				return;
			}
			board->rank[r].barriers = INT_MAX;
		}
		if (board->concluded)
			return;
		if (live && seconds(CLOCK_MONOTONIC) > deadline) {
			give_up("timed out");
			return;
		}
	}
}

static bool run_case(const struct test_case *test)
{
	pid_t pids[MAX_RANKS], parent = getpid();

	memset(board, 0, sizeof *board);
	ranks = test->ranks;
	variant = test->variant;
	for (rank = 0; rank < ranks; rank++) {
		pids[rank] = fork();
		if (pids[rank] < 0) {
			perror("fork");
			exit(2);
		}
		if (!pids[rank])
			run_rank(test, parent);
	}
	supervise(pids);
	for (int r = 0; r < ranks; r++)
		if (pids[r] && !kill(pids[r], SIGKILL))
			waitpid(pids[r], NULL, 0);

	if (board->verdict == PASSED)
		printf("ok %s\n", test->name);
	else
		printf("%s %s: %s\n", board->verdict == FAILED ? "FAIL" : "skip", test->name,
		       board->why);
	fflush(stdout);
	return board->verdict != FAILED;
}

static bool run_named(const char *name)
{
	for (const struct test_case *test = cases; test->name; test++)
		if (!strcmp(test->name, name))
			return run_case(test);
	printf("FAIL %s: no such case\n", name);
	fflush(stdout);
	return false;
}

int main(int argc, char **argv)
{
	bool passed = true;

	provider = setting("TEST_PROVIDER", "softefa");
	setenv("FI_PROVIDER", provider, 1);
	board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		     0);
	if (board == MAP_FAILED) {
		perror("mmap");
		return 2;
	}
	for (const struct test_case *test = cases; argc == 1 && test->name; test++)
		passed &= run_case(test);
	for (int i = 1; i < argc; i++)
		passed &= run_named(argv[i]);
	return !passed;
}
