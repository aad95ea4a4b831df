/*
 * libibverbs.so.1 and libefa.so.1. Each only passes calls on to the libsoftefa.so beside it, so that a process has one
 * copy of the driver. That is loaded at the first call, since most processes of a job make none.
 *
 * The build makes symbols.h and a version script from libibverbs.txt or libefa.txt.
 */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* No verb has more arguments, or one that is not an integer or a pointer. */
typedef long verb(long, long, long, long, long, long);

static verb *find(const char *name)
{
	char path[PATH_MAX];
	Dl_info self;

	dladdr(find, &self);
	snprintf(path, sizeof path, "%.*s/libsoftefa.so", (int)(strrchr(self.dli_fname, '/') - self.dli_fname),
		 self.dli_fname);

	void *library = dlopen(path, RTLD_NOW);
	verb *(*lookup)(const char *) = library ? dlsym(library, "softefa_verbs_function") : NULL;
	verb *found = lookup ? lookup(name) : NULL;

	if (!found) {
		fprintf(stderr, "softefa: there is no %s: %s\n", name, dlerror() ?: "libsoftefa.so is of another release");
		_exit(127);
	}
	return found;
}

#define PASS_ON(name) \
	long name(long a, long b, long c, long d, long e, long f) \
	{ \
		static verb *_Atomic known; \
		if (!known) \
			known = find(#name); \
		return known(a, b, c, d, e, f); \
	}

/* Where softefa's own provider stands for AWS's, those that are built into libfabric must not open the devices too. */
#define PASS_ON_LISTING(name) \
	long name(int *count) \
	{ \
		Dl_info caller; \
		if (getenv("FI_SOFTEFA_VERBS") || !dladdr(__builtin_return_address(0), &caller) || \
		    !strstr(caller.dli_fname, "/libfabric")) \
			return find(#name)((long)count, 0, 0, 0, 0, 0); \
		if (count) \
			*count = 0; \
		return (long)calloc(1, sizeof(void *)); \
	}

/* For what EFA lacks, by how the call reports a failure. */
#define GIVE_ERRNO(name) int name(void) { return errno = EOPNOTSUPP; }
#define GIVE_NULL(name) void *name(void) { errno = EOPNOTSUPP; return NULL; }
#define GIVE_MINUS_ONE(name) int name(void) { errno = EOPNOTSUPP; return -1; }
#define DO_NOTHING(name) int name(void) { return 0; }

#include "symbols.h"
