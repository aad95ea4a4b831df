/*
 * Shared by the tests of the C API. They load the library named by SOFTEFA_LIB with dlopen and
 * call it through `api`, so a symbol that is not exported fails them.
 *
 * A program lists its cases with CASE() and hands them to RUN_CASES(). Each runs in a child of its
 * own under a timeout, and so starts with a freshly loaded library. Arguments select cases by name.
 */
#ifndef SOFTEFA_TESTS_API_H
#define SOFTEFA_TESTS_API_H

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "softefa.h"

static struct {
#define API_FUNCTION(name) __typeof__(name) *name;
#include "functions.h"
#undef API_FUNCTION
} api;

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { CASE_SECONDS = 30, EXIT_REPORTED = 77 };

static const char *case_name = "setup";

/* Reports the case as failed and ends it. Any thread may call this. */
__attribute__((noreturn, format(printf, 2, 3)))
static inline void fail_at(int line, const char *format, ...)
{
	char why[512];
	va_list args;

	va_start(args, format);
	vsnprintf(why, sizeof why, format, args);
	va_end(args);
	flockfile(stderr);
	fprintf(stderr, "FAIL %s: line %d: %s\n", case_name, line, why);
	_exit(EXIT_REPORTED);
}

static inline void check_equal(int line, const char *what, long long got, long long want)
{
	if (got == want)
		return;
	const char *error = got < 0 && api.efa_last_error ? api.efa_last_error() : NULL;

	fail_at(line, "%s is %lld, not %lld%s%s", what, got, want, error ? "; last error: " : "",
		error ? error : "");
}

#define FAIL(...) fail_at(__LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))
#define EQUAL(got, want) check_equal(__LINE__, #got, (got), (want))
#define OK(call) check_equal(__LINE__, #call, (call), 0)

static inline void load_api(void)
{
	const char *path = getenv("SOFTEFA_LIB");

	if (!path)
		FAIL("SOFTEFA_LIB must hold the path of libsoftefa.so");
	void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);

	if (!library)
		FAIL("%s", dlerror());
#define API_FUNCTION(name) \
	if (!(api.name = dlsym(library, #name))) \
		FAIL("%s", dlerror());
#include "functions.h"
}

/* Takes effect at the next efa_device_init that finds the library uninitialised. */
static inline void set_devices(const char *count)
{
	OK(setenv("FI_SOFTEFA_DEVICES", count, 1));
}

static inline int context_count(void)
{
	int count = -1;
	struct efa_context **list = api.efa_device_get_context_list(&count);

	CHECK(list ? count > 0 : count == 0);
	api.efa_device_free_context_list(list);
	return count;
}

static inline struct efa_context *context_at(int index)
{
	int count;
	struct efa_context **list = api.efa_device_get_context_list(&count);

	CHECK(list && index < count);
	struct efa_context *context = list[index];

	api.efa_device_free_context_list(list);
	return context;
}

static inline struct efa_device_attr attr_of(struct efa_context *context)
{
	struct efa_device_attr attr;

	OK(api.efa_query_device(context, &attr, sizeof attr));
	return attr;
}

static inline int last_error_mentions(const char *text)
{
	const char *error = api.efa_last_error();

	return error && strstr(error, text);
}

static inline int count_entries(const char *path)
{
	DIR *dir = opendir(path);
	int count = 0;

	CHECK(dir);
	for (struct dirent *entry; (entry = readdir(dir));)
		count += entry->d_name[0] != '.';
	closedir(dir);
	return count;
}

/* What the process holds of the kernel's. Private mappings are left out: malloc keeps some. */
struct footprint {
	int descriptors, shared_mappings;
};

static inline struct footprint footprint(void)
{
	struct footprint now = { .descriptors = count_entries("/proc/self/fd") };
	FILE *maps = fopen("/proc/self/maps", "r");
	char mode[5];

	CHECK(maps);
	while (fscanf(maps, "%*s %4s%*[^\n]", mode) == 1)
		now.shared_mappings += mode[3] == 's';
	fclose(maps);
	return now;
}

#define SAME_FOOTPRINT(before) \
	(EQUAL(footprint().descriptors, (before).descriptors), \
	 EQUAL(footprint().shared_mappings, (before).shared_mappings))

/* Lets the process open just `spare` more descriptors. Gives the limit to put back. */
static inline struct rlimit limit_descriptors(int spare)
{
	struct rlimit usual;
	int fds[spare + 1];

	for (int i = 0; i <= spare; i++)
		CHECK((fds[i] = dup(STDOUT_FILENO)) >= 0);
	for (int i = 0; i <= spare; i++)
		close(fds[i]);
	OK(getrlimit(RLIMIT_NOFILE, &usual));
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ fds[spare], usual.rlim_max }));
	return usual;
}

struct test_case {
	const char *name;
	void (*run)(void);
};

#define CASE(function) { #function, function }
#define RUN_CASES(cases, argc, argv) run_cases(cases, COUNT(cases), argc, argv)

static inline int run_case(const struct test_case *test)
{
	int status;
	pid_t child;

	case_name = test->name;
	fflush(stdout);
	CHECK((child = fork()) >= 0);
	if (child == 0) {
		alarm(CASE_SECONDS);
		unsetenv("FI_SOFTEFA_DEVICES");
		load_api();
		test->run();
		exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child);
	if (status == 0)
		printf("ok %s\n", test->name);
	else if (WIFSIGNALED(status))
		printf("FAIL %s: %s\n", test->name,
		       WTERMSIG(status) == SIGALRM ? "timed out" : strsignal(WTERMSIG(status)));
	else if (WEXITSTATUS(status) != EXIT_REPORTED)
		printf("FAIL %s: exit status %d\n", test->name, WEXITSTATUS(status));
	return status != 0;
}

static inline int run_cases(const struct test_case *cases, size_t count, int argc, char **argv)
{
	int failed = 0;

	for (size_t i = 0; i < count; i++) {
		int wanted = argc == 1;

		for (int arg = 1; arg < argc; arg++)
			wanted |= !strcmp(argv[arg], cases[i].name);
		if (wanted)
			failed |= run_case(&cases[i]);
	}
	return failed;
}

#endif
