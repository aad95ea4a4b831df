/*
 * differential [OPTION...] FIRST COUNT: compares the programs of COUNT seeds, and shrinks each that differs. Run it under
 * `softefa run --verbs --devices 2`, with libfabric 2.6.
 *
 *   --lenient     leave softefa without --strict, and fail only where it refuses a call that AWS's provider accepts
 *   --find REGEX  with --lenient: pass once a line that differs, as "QUESTION -> AWS's | ours", matches each such pattern
 *   --show NAME   do not avoid that entry of known.h, and pass once a program differs
 *   --print       print every transcript of AWS's provider
 *   --all         do not shrink, and go on after any number of differences
 */
#include <fcntl.h>
#include <malloc.h>
#include <regex.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "differential.h"

struct run *run;
enum known shown = KNOWN_COUNT;
static bool is_lenient;

/* A process that runs one provider, for as long as it survives and the environment stays the same. */
static struct worker {
	const char *provider;
	struct run *run;
	pid_t pid;
	int socket, errors;
	bool has_died;
} workers[2] = { { .provider = "efa" }, { .provider = "softefa" } }, *const aws = workers, *const ours = workers + 1;

static char environment[2048];

static void work(struct worker *worker, int socket)
{
	char go;

	run = worker->run;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
	dup2(worker->errors, STDERR_FILENO);
	/* AWS's provider asks for much memory, which is slow to get from the kernel each time. */
	mallopt(M_MMAP_MAX, 0), mallopt(M_TRIM_THRESHOLD, 1 << 30);
	setenv("FI_PROVIDER", worker->provider, 1), setenv("FI_SOFTEFA_STRICT", is_lenient ? "0" : "1", 1);
	setenv("FI_EFA_USE_HUGE_PAGE", "0", 1), setenv("FI_EFA_UNEXP_POOL_CHUNK_SIZE", "16", 1), setenv("FI_EFA_OOO_POOL_CHUNK_SIZE", "8", 1);
	choose_environment();
	strcpy(environment, run->transcript);
	while (read(socket, &go, 1) == 1) {
		run->length = stpcpy(run->transcript, environment) - run->transcript;
		alarm(3 + run->patience / 4);
		run_program();
		alarm(0);
		if (write(socket, &go, 1) != 1)
			break;
	}
	_exit(0);
}

static void stop(struct worker *worker)
{
	if (worker->pid) {
		kill(worker->pid, SIGKILL), waitpid(worker->pid, NULL, 0);
		close(worker->socket), close(worker->errors);
	}
	worker->pid = 0;
}

static void start(struct worker *worker)
{
	int ends[2];

	worker->errors = memfd_create("errors", 0);
	worker->run->length = worker->run->transcript[0] = 0;
	fflush(stdout);
	if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) || (worker->pid = fork()) < 0)
		abort();
	if (!worker->pid)
		work(worker, ends[1]);
	close(ends[1]);
	worker->socket = ends[0];
}

/* Runs the program on both. A process reports each misuse only once, so one that must report `is_fresh`. */
static void execute(uint64_t seed, int patience, bool is_fresh)
{
	char done = 0;

	for (struct worker *worker = workers; worker < workers + 2; worker++) {
		if (worker->has_died || worker->run->has_given_up || worker->run->seed / ALIKE != seed / ALIKE || (is_fresh && worker == ours))
			stop(worker);
		worker->run->seed = seed, worker->run->patience = patience, worker->run->odd_count = worker->run->has_given_up = 0;
		if (!worker->pid)
			start(worker);
		send(worker->socket, &done, 1, MSG_NOSIGNAL);
	}
	for (struct worker *worker = workers; worker < workers + 2; worker++)
		worker->has_died = read(worker->socket, &done, 1) != 1 && !worker->run->has_given_up;
}

static bool has_reported(void)
{
	char said[4096] = "";

	return pread(ours->errors, said, sizeof said - 1, 0) > 0 && strstr(said, "softefa: misuse:");
}

/* Where the first line that differs starts. In lenient runs, the fields of infos and attributes are passed over. */
static bool find_difference(const char **theirs, const char **mine)
{
	const char *a = aws->run->transcript, *b = ours->run->transcript;

	while (*a || *b) {
		size_t len = strcspn(a + !!*a, "\n") + !!*a, other = strcspn(b + !!*b, "\n") + !!*b;
		bool is_field = memmem(a, len, " entry ", 7) || memmem(a, len, " attr", 5) || memmem(a, len, " has -> qkey", 12);

		if (is_lenient && (is_field || memmem(b, other, " entry ", 7))) {
			a += is_field ? len : 0, b += !is_field || !memmem(a - len, len, " entry ", 7) ? other : 0;
			continue;
		}
		if (len != other || memcmp(a, b, len))
			break;
		a += len, b += other;
	}
	*theirs = a, *mine = b;
	return *a || *b;
}

static bool is_refusal(const char *line)
{
	const char *arrow = strstr(line, " ->");

	return arrow && !strncmp(arrow, " -> error", 9);
}

static bool differs(void)
{
	const char *theirs, *mine;
	bool is_different = find_difference(&theirs, &mine);

	if (ours->has_died)
		return true;
	if (is_lenient) {
		size_t question = is_different && *mine ? strstr(mine, " ->") - mine + 3 : 0;

		return question && is_refusal(mine) && !strncmp(theirs, mine, question) && !is_refusal(theirs) && !aws->has_died;
	}
	/* Up to a crash, or to a call that we refuse since it leads to one, the two must agree. Ours must have a report. */
	if (aws->has_died)
		return (*theirs && strchr(theirs + 1, '\n') && !is_refusal(mine)) || !has_reported();
	return is_different;
}

/* A difference counts only if it outlasts longer and longer waits. */
static bool surely_differs(uint64_t seed, int most_patience, size_t *retries)
{
	for (int patience = 1; patience <= most_patience; patience *= 8) {
		execute(seed, patience, patience > 1 && aws->has_died);
		if (!differs())
			return false;
		*retries += patience == 1;
	}
	return true;
}

static void mute(size_t count, uint64_t key)
{
	for (struct worker *worker = workers; worker < workers + 2; worker++)
		worker->run->muted[count - !!count] = key, worker->run->muted_count = count;
}

/* Makes one choice after another the plainest, as long as the programs still differ. */
static void shrink(uint64_t seed)
{
	static struct run best;
	uint64_t tried[COUNT(run->odd)];
	size_t tried_count = 0, muted = 0, retries = 0;
	bool has_died = aws->has_died;

	best = *aws->run;
	for (size_t i = 0; i < best.odd_count && tried_count < COUNT(tried); i++) {
		/* Those of step 0 are the environment, which stays. */
		if (best.odd[i] >> 40 == 0 || memmem(tried, tried_count * sizeof *tried, &best.odd[i], sizeof *tried))
			continue;
		mute(muted + 1, tried[tried_count++] = best.odd[i]);
		/* Muting a choice may have ended some, and led to others. */
		if (surely_differs(seed, 8, &retries) && aws->has_died == has_died)
			muted++, best = *aws->run, i = -1;
	}
	mute(muted, aws->run->muted[muted - !!muted]);
	surely_differs(seed, 64, &retries);
	mute(0, 0);
}

static void print_lines(const char *whose, const char *text, bool has_died)
{
	for (int count = 0; *text && count < 4; count++, text += strcspn(text + 1, "\n") + 1)
		printf("    %s %.*s\n", whose, (int)strcspn(text + 1, "\n"), text + 1);
	if (has_died)
		printf("    %s died\n", whose);
}

static void print_difference(uint64_t seed)
{
	const char *theirs, *mine;

	find_difference(&theirs, &mine);
	printf("%.*s\n", (int)(theirs - aws->run->transcript), aws->run->transcript);
	print_lines("AWS's:", theirs, aws->has_died);
	print_lines("ours: ", mine, ours->has_died);
	printf("FAIL seed %" PRIu64 ": the program above differs at its end\n", seed);
}

/* Whether a line of one transcript, which the other answers otherwise or lacks, matches. */
static bool has_matching_line(regex_t *pattern, const struct run *one, const struct run *other)
{
	char line[8192], *rest, *text = strdup(one->transcript);
	bool is_found = false;

	for (char *question = strtok_r(text, "\n", &rest); question && !is_found; question = strtok_r(NULL, "\n", &rest)) {
		int len = strstr(question, " ->") - question + 3;
		const char *same = memmem(other->transcript, other->length, question, len);
		char *answers[2] = { question + len, same ? strndupa(same + len, strcspn(same + len, "\n")) : " nothing" };

		snprintf(line, sizeof line, "%.*s%s |%s", len, question, answers[one != aws->run], answers[one == aws->run]);
		is_found = !memmem(other->transcript, other->length, question, strlen(question)) && !regexec(pattern, line, 0, NULL, 0);
	}
	if (is_found)
		printf("ok seed %" PRIu64 " has %s\n", one->seed, line);
	free(text);
	return is_found;
}

static enum known known_as(const char *name)
{
#define X(known) if (!strcmp(name, #known)) return KNOWN_##known;
	KNOWN_DIFFERENCES(X)
	printf("FAIL: known.h has no %s\n", name);
	exit(2);
}

int main(int argc, char **argv)
{
	struct { const char *text; regex_t compiled; } patterns[32];
	size_t pattern_count = 0, failures = 0, crashes = 0, retries = 0;
	bool prints = false, shrinks = true;

	for (argv++; argc > 3; argc--, argv++) {
		if (!strcmp(*argv, "--lenient"))
			is_lenient = true;
		else if (!strcmp(*argv, "--print"))
			prints = true;
		else if (!strcmp(*argv, "--all"))
			shrinks = false;
		else if (!strcmp(*argv, "--show"))
			argc--, shown = known_as(*++argv);
		else if (strcmp(*argv, "--find") || pattern_count == COUNT(patterns) ||
			 regcomp(&patterns[pattern_count].compiled, argv[1], REG_EXTENDED | REG_NOSUB))
			break;
		else
			argc--, patterns[pattern_count++].text = *++argv;
	}
	if (argc != 3)
		return puts("FAIL: see the top of main.c for the arguments"), 2;
	for (struct worker *worker = workers; worker < workers + 2; worker++)
		worker->run = mmap(NULL, sizeof *run, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	uint64_t first = strtoull(argv[0], NULL, 0), count = strtoull(argv[1], NULL, 0);
	bool searches = pattern_count || shown != KNOWN_COUNT;

	for (uint64_t seed = first; seed < first + count && (failures < 8 || !shrinks); seed++) {
		bool is_different = surely_differs(seed, 64, &retries);

		crashes += aws->has_died;
		if (prints)
			puts(aws->run->transcript);
		for (size_t i = pattern_count; i--;) {
			if (has_matching_line(&patterns[i].compiled, aws->run, ours->run) ||
			    has_matching_line(&patterns[i].compiled, ours->run, aws->run))
				patterns[i] = patterns[--pattern_count];
			if (!pattern_count)
				return 0;
		}
		if (is_different && shown != KNOWN_COUNT)
			return printf("ok seed %" PRIu64 " shows a known difference\n", seed), 0;
		if (is_different && shrinks)
			shrink(seed);
		if (is_different)
			failures++, print_difference(seed);
	}
	while (pattern_count)
		printf("FAIL no line matches %s\n", patterns[--pattern_count].text);
	if (shown != KNOWN_COUNT)
		puts("FAIL no program shows it");
	if (!failures && !searches)
		printf("ok %" PRIu64 " programs (%zu crashed AWS's provider, %zu needed longer waits)\n", count, crashes, retries);
	return failures || searches;
}
