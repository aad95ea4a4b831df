/* Scratch files and names, and short ways to open and view mappings. */
#ifndef SOFTEFA_TESTS_MAPPING_H
#define SOFTEFA_TESTS_MAPPING_H

#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <sys/stat.h>

#include "api.h"

enum {
	NEW = EFA_MAPPING_CREATE_NEW,
	OPEN = EFA_MAPPING_OPEN,
	EITHER = EFA_MAPPING_OPEN_OR_CREATE,
	RW = EFA_MAP_READ_WRITE,
	NOBODY = 65534,
	MIB = 1 << 20,
};

static char program[PATH_MAX], scratch[] = "/tmp/softefa-mapping-XXXXXX";
static char name[128], shm_path[160];

/* Gives the case an empty directory to work in, and a name of its own. */
static inline void begin(void)
{
	OK(chdir(scratch));
	OK(mkdir(case_name, 0777));
	OK(chdir(case_name));
	snprintf(name, sizeof name, "%s-%s", strrchr(scratch, '/') + 1, case_name);
	snprintf(shm_path, sizeof shm_path, "/dev/shm/%s", name);
}

typedef __typeof__(efa_open_mapping) opener;

static inline struct efa_mapping *opened(opener *open, const char *what, int mode, int access, int64_t capacity)
{
	struct efa_mapping *mapping;

	OK(open(what, mode, access, capacity, &mapping));
	return mapping;
}

static inline int tried(opener *open, const char *what, int mode, int access, int64_t capacity)
{
	struct efa_mapping *mapping;
	int result = open(what, mode, access, capacity, &mapping);

	return result ? result : api.efa_close_mapping(mapping);
}

#define named(...) opened(api.efa_open_mapping, __VA_ARGS__)
#define filed(...) opened(api.efa_open_file_mapping, __VA_ARGS__)
#define try_name(...) tried(api.efa_open_mapping, __VA_ARGS__)
#define try_file(...) tried(api.efa_open_file_mapping, __VA_ARGS__)

static inline struct efa_mapping_attr about(struct efa_mapping *mapping)
{
	struct efa_mapping_attr attr;

	OK(api.efa_query_mapping(mapping, &attr, sizeof attr));
	return attr;
}

struct view {
	struct efa_view *handle;
	char *bytes;
	size_t size;
};

static inline struct view view_at(struct efa_mapping *mapping, uint64_t offset, size_t size, int access)
{
	struct view view;

	OK(api.efa_map_view(mapping, offset, size, access, &view.handle));
	OK(api.efa_view_memory(view.handle, (void **)&view.bytes, &view.size));
	return view;
}

static inline struct view whole(struct efa_mapping *mapping)
{
	return view_at(mapping, 0, 0, 0);
}

static inline void put_file(const char *path, const char *text)
{
	FILE *file = fopen(path, "w");

	CHECK(file && fputs(text, file) >= 0 && !fclose(file));
}

static inline int file_holds(const char *path, const char *bytes, ssize_t size)
{
	char found[64];
	int fd = open(path, O_RDONLY);
	ssize_t count = read(fd, found, sizeof found);

	close(fd);
	return count == size && !memcmp(found, bytes, size);
}

#define HOLDS(path, literal) CHECK(file_holds(path, literal, sizeof literal - 1))

static inline int in_child(void)
{
	pid_t child = fork();

	CHECK(child >= 0);
	if (!child)
		alarm(CASE_SECONDS);
	return !child;
}

static inline void await_children(void)
{
	for (int status; wait(&status) > 0;)
		EQUAL(status, 0);
}

static inline int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk)
{
	(void)info, (void)type, (void)walk;
	return remove(path);
}

/* Whatever became of the cases. */
static inline void clean_up(void)
{
	glob_t names;

	snprintf(shm_path, sizeof shm_path, "/dev/shm%s-*", strrchr(scratch, '/'));
	if (!glob(shm_path, 0, NULL, &names)) {
		for (size_t i = 0; i < names.gl_pathc; i++)
			OK(unlink(names.gl_pathv[i]));
		globfree(&names);
	}
	OK(nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS));
}

#endif
