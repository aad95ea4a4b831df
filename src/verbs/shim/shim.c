/*
 * libibverbs.so.1 and libefa.so.1. Each only passes calls on to the libsoftefa.so beside it, so that a process has one
 * copy of the driver. That is loaded at the first call, since most processes of a job make none.
 *
 * The build makes symbols.h and a version script from libibverbs.txt or libefa.txt.
 */
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define LOOKUP "softefa_verbs_function"
#include "../../cli/preload/pass_on.h"

/* Where softefa's own provider stands for AWS's, those that are built into libfabric must not open the devices too. */
#define PASS_ON_LISTING(name) \
	long name(int *count) \
	{ \
		Dl_info caller; \
		if (getenv("FI_SOFTEFA_VERBS") || !dladdr(__builtin_return_address(0), &caller) || \
		    !strstr(caller.dli_fname, "/libfabric")) \
			return ((long (*)(int *))find(#name))(count); \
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
