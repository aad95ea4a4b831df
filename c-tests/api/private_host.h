/* Gives a case a host of its own: devices, counters and a /dev/shm that nothing else uses. */
#ifndef SOFTEFA_TESTS_PRIVATE_HOST_H
#define SOFTEFA_TESTS_PRIVATE_HOST_H

#include <sched.h>
#include <sys/mount.h>

#include "api.h"

static inline int write_proc(const char *path, const char *format, unsigned id)
{
	FILE *file = fopen(path, "w");

	return file && fprintf(file, format, id) > 0 && !fclose(file);
}

static inline int become_root_of_a_namespace(void)
{
	unsigned user = geteuid(), group = getegid();

	return !unshare(CLONE_NEWUSER) && write_proc("/proc/self/setgroups", "deny", 0) &&
	       write_proc("/proc/self/uid_map", "0 %u 1", user) &&
	       write_proc("/proc/self/gid_map", "0 %u 1", group);
}

/* `shm_options` are tmpfs's. */
static inline int enter_private_host(const char *shm_options)
{
	return (!geteuid() || become_root_of_a_namespace()) && !unshare(CLONE_NEWNET | CLONE_NEWNS) &&
	       !mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) &&
	       !mount("tmpfs", "/dev/shm", "tmpfs", 0, shm_options);
}

/* As RUN_CASES, for cases that enter a private host. They are skipped where that is not allowed. */
#define RUN_PRIVATE_CASES(cases, argc, argv) run_private_cases(cases, COUNT(cases), argc, argv)

static inline int run_private_cases(const struct test_case *cases, size_t count, int argc, char **argv)
{
	int status;
	pid_t probe;

	fflush(stdout);
	CHECK((probe = fork()) >= 0);
	if (probe == 0)
		_exit(!enter_private_host(""));
	CHECK(waitpid(probe, &status, 0) == probe);
	if (status == 0)
		return run_cases(cases, count, argc, argv);
	for (size_t i = 0; i < count; i++)
		printf("skip %s: network and mount namespaces are not allowed here\n", cases[i].name);
	return 0;
}

#endif
