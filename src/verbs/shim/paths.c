/*
 * UCX and Mooncake take a device only if its node in /dev/infiniband exists, and no user can make one. So in
 * libibverbs.so.1, the calls that look at a path see /dev/null in its place.
 */
#include <dlfcn.h>
#include <string.h>

static const char *redirect(const char *path)
{
	static const char node[] = "/dev/infiniband/uverbs";

	return path && !strncmp(path, node, sizeof node - 1) ? "/dev/null" : path;
}

#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))
#define PATH_FIRST(name, type) \
	int name(const char *path, type other) { return NEXT(name)(redirect(path), other); }
/* Programs built against glibc before 2.33 call these, which a later one finds only by their version. */
#define VERSIONED(name) \
	int name(int version, const char *path, void *status) \
	{ \
		__typeof__(name) *next = NEXT(name) ?: dlvsym(RTLD_NEXT, #name, OLDEST_GLIBC); \
		return next(version, redirect(path), status); \
	}

#ifdef __x86_64__
#define OLDEST_GLIBC "GLIBC_2.2.5"
#else
#define OLDEST_GLIBC "GLIBC_2.17"
#endif

PATH_FIRST(access, int)
PATH_FIRST(stat, void *)
PATH_FIRST(stat64, void *)
VERSIONED(__xstat)
VERSIONED(__xstat64)
