/*
 * Programs read RDMA and PCI devices from fixed paths, at which no user can put a file. So in libibverbs.so.1, the calls
 * that take a path look in the tree beside the library instead.
 *
 * The calls are declared here with loose types, since the headers rename some of them.
 */
#include <linux/limits.h>
#include <stdbool.h>
#include <string.h>

#include "next.h"

static bool starts_with(const char *text, const char *start)
{
	return !strncmp(text, start, strlen(start));
}

/* The directory of this library, which is not terminated. */
static const char *root(size_t *len)
{
	Dl_info self;

	dladdr(root, &self);
	*len = strrchr(self.dli_fname, '/') - self.dli_fname;
	return self.dli_fname;
}

static bool is_ours(const char *path)
{
	static const char *const starts[] = { "/sys/bus/pci", "/sys/class/dmi", "/sys/class/infiniband", "/sys/class/pci_bus",
					      "/sys/devices/pci", "/sys/devices/virtual/dmi", "/dev/infiniband" };

	for (size_t i = 0; path && i < sizeof starts / sizeof *starts; i++)
		if (starts_with(path, starts[i]))
			return true;
	return false;
}

static const char *under_root(const char *path, char *room)
{
	size_t len;
	const char *start = root(&len);

	return len + strlen(path) < PATH_MAX ? strcpy(mempcpy(room, start, len), path) - len : path;
}

#define MOVED(path) (is_ours(path) ? under_root(path, __builtin_alloca(PATH_MAX)) : path)

/* No call has more arguments, or one that is not an integer or a pointer. */
#define PATH_FIRST(name) \
	long name(const char *path, long b, long c, long d) \
	{ \
		const char *moved = MOVED(path); \
		return NEXT(name)(moved, b, c, d); \
	}
#define PATH_SECOND(name) \
	long name(long a, const char *path, long c, long d, long e) \
	{ \
		const char *moved = MOVED(path); \
		return NEXT(name)(a, moved, c, d, e); \
	}
/* These give a path back, in which the tree must not show. */
#define RESOLVES(name) \
	char *name(const char *path, char *room, long size) \
	{ \
		const char *moved = MOVED(path); \
		char *found = NEXT(name)(moved, room, size); \
		size_t len; \
		const char *start = found && moved != path ? root(&len) : NULL; \
		return start && !strncmp(found, start, len) ? memmove(found, found + len, strlen(found + len) + 1) : found; \
	}

PATH_FIRST(open) PATH_FIRST(open64) PATH_FIRST(__open_2) PATH_FIRST(__open64_2) PATH_FIRST(fopen) PATH_FIRST(fopen64)
PATH_FIRST(opendir) PATH_FIRST(scandir) PATH_FIRST(scandir64) PATH_FIRST(chdir)
PATH_FIRST(readlink) PATH_FIRST(__readlink_chk) PATH_FIRST(getxattr) PATH_FIRST(lgetxattr) PATH_FIRST(listxattr) PATH_FIRST(llistxattr)
PATH_FIRST(access) PATH_FIRST(eaccess) PATH_FIRST(euidaccess) PATH_FIRST(stat) PATH_FIRST(stat64) PATH_FIRST(lstat) PATH_FIRST(lstat64)
PATH_SECOND(openat) PATH_SECOND(openat64) PATH_SECOND(__openat_2) PATH_SECOND(__openat64_2) PATH_SECOND(readlinkat)
PATH_SECOND(faccessat) PATH_SECOND(fstatat) PATH_SECOND(fstatat64) PATH_SECOND(statx)
/* Programs built against glibc before 2.33 call these. */
PATH_SECOND(__xstat) PATH_SECOND(__xstat64) PATH_SECOND(__lxstat) PATH_SECOND(__lxstat64)
RESOLVES(realpath) RESOLVES(__realpath_chk) RESOLVES(canonicalize_file_name)
