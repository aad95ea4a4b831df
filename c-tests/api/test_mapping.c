/* Mappings by name, path and descriptor, and their views. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "mapping.h"
#include "private_host.h"
#include "verbs.h"

static void answer_ping(int socket)
{
	meet(socket);

	struct efa_mapping *mapping = named(name, OPEN, RW, 0);

	CHECK(!about(mapping).created && about(mapping).capacity == 10000);
	CHECK(!strcmp(whole(mapping).bytes, "ping"));
	strcpy(view_at(mapping, 9995, 0, 0).bytes, "pong");
}

static void a_name_is_shared_between_processes(void)
{
	begin();

	struct peer peer = start_peer(answer_ping);
	struct efa_mapping *mapping = named(name, NEW, RW, 10000);
	struct view view = whole(mapping);
	struct stat info;

	CHECK(about(mapping).created && view.size == 10000);
	for (size_t i = 0; i < view.size; i++)
		EQUAL(view.bytes[i], 0);
	strcpy(view.bytes, "ping");
	meet(peer.socket);
	finish_peer(peer);
	CHECK(!strcmp(view.bytes + 9995, "pong"));
	OK(fstat(shm_open(name, O_RDONLY, 0), &info));
	CHECK(info.st_size == 10000 && !(info.st_mode & 077));
}

static void modes_of_a_name(void)
{
	begin();
	EQUAL(try_name(name, OPEN, RW, 0), -ENOENT);
	EQUAL(api.efa_unlink_mapping(name), -ENOENT);

	struct efa_mapping *first = named(name, EITHER, RW, 100);

	CHECK(about(first).created);
	strcpy(whole(first).bytes, "kept");
	EQUAL(try_name(name, NEW, RW, 100), -EEXIST);
	CHECK(!about(named(name, EITHER, RW, 100)).created);
	EQUAL(about(named(name, EITHER, RW, 1)).capacity, 100);
	EQUAL(about(named(strrchr(shm_path, '/'), EITHER, RW, 200)).capacity, 200);
	for (int mode = EFA_MAPPING_CREATE; mode <= (int)EFA_MAPPING_APPEND; mode++)
		EQUAL(try_name(name, mode, RW, 100), -EOPNOTSUPP);

	OK(api.efa_unlink_mapping(name));
	EQUAL(whole(named(name, NEW, RW, 100)).bytes[0], 0);
	CHECK(!strcmp(whole(first).bytes, "kept"));
}

static void modes_of_a_file(void)
{
	begin();
	EQUAL(try_file("f", OPEN, RW, 4), -ENOENT);
	EQUAL(try_file("f", EFA_MAPPING_TRUNCATE, RW, 4), -ENOENT);
	memcpy(whole(filed("f", NEW, RW, 4)).bytes, "abcd", 4);
	EQUAL(try_file("f", NEW, RW, 4), -EEXIST);
	EQUAL(about(filed("f", OPEN, RW, 0)).capacity, 4);
	OK(try_file("f", EITHER, RW, 6));
	HOLDS("f", "abcd\0\0");

	struct efa_mapping *tail = filed("f", EFA_MAPPING_APPEND, RW, 2);

	CHECK(about(tail).file_offset == 6 && about(tail).capacity == 2);
	memcpy(whole(tail).bytes, "yz", 2);
	HOLDS("f", "abcd\0\0yz");
	OK(try_file("f", EFA_MAPPING_TRUNCATE, RW, 3));
	HOLDS("f", "\0\0\0");
	put_file("f", "old bytes");
	OK(try_file("f", EFA_MAPPING_CREATE, RW, 2));
	HOLDS("f", "\0\0");

	static const int makers[] = { EITHER, EFA_MAPPING_CREATE, EFA_MAPPING_APPEND };

	for (size_t i = 0; i < COUNT(makers); i++) {
		OK(unlink("f"));
		CHECK(about(filed("f", makers[i], RW, 1)).created);
		HOLDS("f", "\0");
	}
}

static void appenders_never_overlap(void)
{
	enum { WRITERS = 4, EACH = 25 };
	int seen[WRITERS] = { 0 };

	begin();
	for (int writer = 0; writer < WRITERS; writer++) {
		if (!in_child())
			continue;
		for (int i = 0; i < EACH; i++)
			whole(filed("log", EFA_MAPPING_APPEND, RW, 1)).bytes[0] += 1 + writer;
		_exit(0);
	}
	await_children();

	struct view log = whole(filed("log", OPEN, RW, 0));

	EQUAL(log.size, WRITERS * EACH);
	for (size_t i = 0; i < log.size; i++) {
		CHECK(log.bytes[i] >= 1 && log.bytes[i] <= WRITERS);
		CHECK(++seen[log.bytes[i] - 1] <= EACH);
	}
}

static void descriptors(void)
{
	struct efa_mapping *mapping;
	int ends[2], fd = memfd_create("buffer", MFD_ALLOW_SEALING);

	begin();
	EQUAL(api.efa_open_fd_mapping(fd, RW, 0, &mapping), -ENODATA);
	OK(api.efa_open_fd_mapping(fd, RW, 5000, &mapping));
	EQUAL(pwrite(fd, "x", 1, 4999), 1);
	OK(fcntl(fd, F_ADD_SEALS, F_SEAL_GROW));
	EQUAL(api.efa_open_fd_mapping(fd, RW, 5001, &mapping), -EACCES);
	OK(close(fd));
	EQUAL(whole(mapping).bytes[4999], 'x');
	EQUAL(api.efa_open_fd_mapping(fd, RW, 0, &mapping), -EBADF);
	EQUAL(api.efa_open_fd_mapping(-1, RW, 0, &mapping), -EBADF);

	put_file("f", "text");
	EQUAL(api.efa_open_fd_mapping(open("f", O_WRONLY), EFA_MAP_WRITE, 0, &mapping), -EACCES);
	EQUAL(api.efa_open_fd_mapping(fd = open("f", O_RDONLY), RW, 0, &mapping), -EACCES);
	OK(api.efa_open_fd_mapping(fd, EFA_MAP_READ, 0, &mapping));
	OK(api.efa_close_mapping(mapping));
	CHECK(fcntl(fd, F_GETFD) >= 0);
	OK(pipe(ends));
	EQUAL(api.efa_open_fd_mapping(ends[0], EFA_MAP_READ, 1, &mapping), -ENXIO);
}

/* As /proc/self/maps gives them. */
static const char *rights_at(const void *address)
{
	static char rights[5];
	FILE *maps = fopen("/proc/self/maps", "r");
	unsigned long start, end;

	do
		EQUAL(fscanf(maps, "%lx-%lx %4s%*[^\n]", &start, &end, rights), 3);
	while ((uintptr_t)address < start || (uintptr_t)address >= end);
	fclose(maps);
	return rights;
}

static void each_access_allows_its_views(void)
{
	static const struct {
		int access;
		const char *rights, *views;
	} table[] = {
		{ EFA_MAP_READ_WRITE, "rw-s", "yyyy--" },
		{ EFA_MAP_READ, "r--s", "-y-y--" },
		{ EFA_MAP_WRITE, "-w-s", "--y---" },
		{ EFA_MAP_COPY_ON_WRITE, "rw-p", "-y-y--" },
		{ EFA_MAP_READ_EXECUTE, "r-xs", "-y-yy-" },
		{ EFA_MAP_READ_WRITE_EXECUTE, "rwxs", "yyyyyy" },
	};
	struct efa_mapping *mapping;
	struct efa_view *view;
	/* Not a file, since /tmp may be mounted noexec. */
	int fd = memfd_create("buffer", 0);

	OK(ftruncate(fd, 100));
	for (size_t i = 0; i < COUNT(table); i++) {
		OK(api.efa_open_fd_mapping(fd, table[i].access, 0, &mapping));
		CHECK(!strcmp(rights_at(whole(mapping).bytes), table[i].rights));
		for (size_t j = 0; j < COUNT(table); j++) {
			if (table[i].views[j] == 'y')
				CHECK(!strcmp(rights_at(view_at(mapping, 0, 0, table[j].access).bytes), table[j].rights));
			else
				EQUAL(api.efa_map_view(mapping, 0, 0, table[j].access, &view), -EACCES);
		}
	}
}

static void only_shared_stores_reach_the_file(void)
{
	begin();
	put_file("f", "abcd");

	struct view copy = whole(filed("f", OPEN, EFA_MAP_COPY_ON_WRITE, 0));
	struct view shared = view_at(filed("f", OPEN, EFA_MAP_WRITE, 0), 1, 1, 0);

	copy.bytes[0] = 'X';
	shared.bytes[0] = 'Y';
	OK(api.efa_flush_view(copy.handle));
	OK(api.efa_flush_view(shared.handle));
	HOLDS("f", "aYcd");
	CHECK(!memcmp(copy.bytes, "Xbcd", 4));
}

static void views_start_at_any_byte(void)
{
	enum { SIZE = 3 * 65536 + 5 };
	static const size_t offsets[] = { 0, 1, 4095, 4096, 4097, 65535, 65537, SIZE - 1 };
	struct footprint before = footprint();
	struct efa_view *refused;

	begin();

	struct efa_mapping *mapping = named(name, NEW, RW, SIZE);
	struct view all = whole(mapping);

	for (size_t i = 0; i < SIZE; i++)
		all.bytes[i] = i % 127;
	for (size_t i = 0; i < COUNT(offsets); i++) {
		struct view rest = view_at(mapping, offsets[i], 0, 0), one = view_at(mapping, offsets[i], 1, 0);

		CHECK(rest.size == SIZE - offsets[i] && one.size == 1);
		CHECK(!memcmp(rest.bytes, all.bytes + offsets[i], rest.size));
		one.bytes[0] = 127;
		EQUAL(all.bytes[offsets[i]], 127);
		OK(api.efa_unmap_view(rest.handle));
		OK(api.efa_unmap_view(one.handle));
	}
	EQUAL(api.efa_map_view(mapping, SIZE, 0, 0, &refused), -EINVAL);
	EQUAL(api.efa_map_view(mapping, 1, SIZE, 0, &refused), -EINVAL);
	EQUAL(api.efa_map_view(mapping, 2, SIZE_MAX, 0, &refused), -EINVAL);
	EQUAL(api.efa_map_view(mapping, UINT64_MAX, 2, 0, &refused), -EINVAL);

	EQUAL(api.efa_close_mapping(mapping), -EBUSY);
	OK(api.efa_unmap_view(all.handle));
	EQUAL(api.efa_unmap_view(all.handle), -EBADF);
	OK(api.efa_close_mapping(mapping));
	EQUAL(api.efa_close_mapping(mapping), -EBADF);
	SAME_FOOTPRINT(before);
}

/* The program after the exec: counts its visit in the mapping, if the descriptor came through. */
static int heir(int fd)
{
	struct efa_mapping *mapping;

	load_api();
	int result = api.efa_open_fd_mapping(fd, RW, 0, &mapping);

	if (result != -EBADF) {
		OK(result);
		whole(mapping).bytes[0]++;
	}
	return 0;
}

static void inheritance_across_exec(void)
{
	begin();

	struct efa_mapping *mapping = named(name, NEW, RW, 1);
	struct view visits = whole(mapping);
	char fd[16];

	snprintf(fd, sizeof fd, "%d", about(mapping).fd);
	/* As it comes, switched on, and switched off again. */
	for (int round = 0; round < 3; round++) {
		if (round)
			OK(api.efa_set_mapping_inherit(mapping, round == 1));
		if (in_child()) {
			EQUAL(api.efa_close_mapping(mapping), -EBADF);
			OK(execl(program, program, "--heir", fd, NULL));
		}
		await_children();
		EQUAL(visits.bytes[0], round > 0);
	}
}

static void bad_capacities(void)
{
	begin();
	put_file("empty", "");
	put_file("f", "abcd");
	EQUAL(try_name(name, NEW, RW, 0), -EDOM);
	EQUAL(try_name(name, EITHER, RW, 0), -EDOM);
	EQUAL(try_name(name, NEW, RW, -1), -EDOM);
	EQUAL(try_file("f", OPEN, RW, INT64_MIN), -EDOM);
	EQUAL(try_file("f", EFA_MAPPING_APPEND, RW, 0), -EDOM);
	EQUAL(try_file("f", OPEN, RW, 3), -ERANGE);
	EQUAL(try_file("empty", OPEN, RW, 0), -ENODATA);
	EQUAL(try_file("f", EFA_MAPPING_TRUNCATE, RW, 0), -ENODATA);
	EQUAL(try_file("f", EFA_MAPPING_CREATE, RW, 0), -ENODATA);
	EQUAL(try_file("new", NEW, RW, 0), -ENODATA);
	EQUAL(try_name(name, NEW, RW, INT64_MAX), -EOVERFLOW);
	EQUAL(try_file("f", EFA_MAPPING_CREATE, RW, 1LL << 47), -EOVERFLOW);
	EQUAL(try_file("f", OPEN, EFA_MAP_READ, 5), -EACCES);

	OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 1LL << 30, 1LL << 30 }));
	EQUAL(try_file("new", NEW, RW, (1LL << 30) + 1), -ENOSPC);
	HOLDS("f", "abcd");
	CHECK(access("new", F_OK) && access(shm_path, F_OK));
}

static void bad_names_and_modes(void)
{
	char longest[257] = { 0 };

	begin();
	memset(longest, 'n', 256);
	memcpy(longest, name, strlen(name));
	EQUAL(try_name(longest, NEW, RW, 1), -ENAMETOOLONG);
	EQUAL(try_file(longest, NEW, RW, 1), -ENAMETOOLONG);
	longest[255] = 0;
	OK(try_name(longest, NEW, RW, 1));
	OK(api.efa_unlink_mapping(longest));
	EQUAL(try_name("", EITHER, RW, 1), -EINVAL);
	EQUAL(try_name("..", EITHER, RW, 1), -EINVAL);
	EQUAL(try_name("a/b", EITHER, RW, 1), -EINVAL);
	EQUAL(api.efa_unlink_mapping("a/b"), -EINVAL);
	EQUAL(try_file("no/such\033", EITHER, RW, 1), -ENOENT);
	CHECK(last_error_mentions("no/such") && !last_error_mentions("\033"));

	EQUAL(try_file("f", 0, RW, 1), -EOPNOTSUPP);
	EQUAL(try_file("f", NEW, 0, 1), -EOPNOTSUPP);
	EQUAL(try_file("f", RW, NEW, 1), -EOPNOTSUPP);
	EQUAL(try_file("f", EFA_MAPPING_CREATE, EFA_MAP_READ, 1), -EOPNOTSUPP);
	EQUAL(count_entries("."), 0);
}

static void could_not_open(void)
{
	begin();
	EQUAL(try_file(".", OPEN, RW, 1), -ENXIO);
	OK(mkfifo("fifo", 0600));
	EQUAL(try_file("fifo", OPEN, EFA_MAP_READ, 1), -ENXIO);
	/* It never opens and it always exists, so this is where the retries run out. */
	OK(symlink("nothing", "dangling"));
	EQUAL(try_file("dangling", EITHER, RW, 1), -ENXIO);
	CHECK(last_error_mentions("tries"));

	put_file("f", "abcd");
	OK(symlink("f", "link"));
	OK(try_file("link", OPEN, RW, 0));
	OK(symlink(realpath("f", (char[PATH_MAX]){ 0 }), shm_path));
	EQUAL(try_name(name, EITHER, RW, 100), -ENXIO);
	HOLDS("f", "abcd");
}

static void could_not_map(void)
{
	struct efa_mapping *mapping;
	struct efa_view *view;
	int fd = memfd_create("sparse", 0);

	/* Just within the address space, which is not empty. */
	OK(ftruncate(fd, (1LL << 47) - 1));
	OK(api.efa_open_fd_mapping(fd, EFA_MAP_READ, 0, &mapping));
	OK(setrlimit(RLIMIT_AS, &(struct rlimit){ 1LL << 46, 1LL << 46 }));
	EQUAL(api.efa_map_view(mapping, 0, 0, 0, &view), -ENOMEM);
	EQUAL(view_at(mapping, 1LL << 46, 1, 0).bytes[0], 0);
}

static void access_denied(void)
{
	begin();
	put_file("f", "abcd");
	OK(chmod("f", 0444));
	OK(chmod(".", 0555));
	/* Permissions do not hold root back. */
	int root = !geteuid();

	if (root) {
		OK(try_name(name, NEW, RW, 1));
		OK(chmod(shm_path, 0666));
		OK(seteuid(NOBODY));
		EQUAL(try_name(name, EITHER, RW, 1), -EACCES);
		CHECK(last_error_mentions("another user"));
	}
	EQUAL(try_file("f", OPEN, RW, 0), -EACCES);
	EQUAL(try_file("new", NEW, RW, 1), -EACCES);
	OK(try_file("f", OPEN, EFA_MAP_COPY_ON_WRITE, 0));
	if (root)
		OK(seteuid(0));
	OK(chmod(".", 0755));
}

static void a_full_shm_fails_at_creation(void)
{
	CHECK(enter_private_host("size=2m"));
	EQUAL(try_name("big", NEW, RW, 3 * MIB), -ENOSPC);
	EQUAL(try_name("big", EITHER, RW, 3 * MIB), -ENOSPC);
	EQUAL(count_entries("/dev/shm"), 0);

	put_file("/dev/shm/small", "abcd");
	struct view first = whole(named("first", NEW, RW, MIB + MIB / 2));

	/* None of the first has been touched, and still its room is taken. */
	EQUAL(try_name("second", NEW, RW, MIB), -ENOSPC);
	EQUAL(try_name("first", NEW, RW, MIB), -EEXIST);
	EQUAL(try_file("/dev/shm/small", EFA_MAPPING_TRUNCATE, RW, MIB), -ENOSPC);
	EQUAL(try_file("/dev/shm/small", EFA_MAPPING_APPEND, RW, MIB), -ENOSPC);
	HOLDS("/dev/shm/small", "abcd");

	for (int fd = creat("/dev/shm/filler", 0600); write(fd, program, sizeof program) > 0;)
		;
	EQUAL(api.efa_device_init(), -ENOSPC);
	memset(first.bytes, 1, first.size);
	EQUAL(count_entries("/dev/shm"), 3);
}

static void one_of_many_rivals_creates(void)
{
	enum { RIVALS = 8 };
	int gate[2];

	begin();
	OK(pipe(gate));
	for (int i = 0; i < RIVALS; i++) {
		if (!in_child())
			continue;
		close(gate[1]);
		OK(read(gate[0], &i, 1));

		struct efa_mapping *mapping = named(name, EITHER, RW, MIB);

		whole(mapping).bytes[i] = 1 + about(mapping).created;
		_exit(0);
	}
	close(gate[1]);
	await_children();

	struct view marks = whole(named(name, OPEN, RW, 0));
	int creators = 0;

	for (int i = 0; i < RIVALS; i++) {
		CHECK(marks.bytes[i]);
		creators += marks.bytes[i] == 2;
	}
	EQUAL(creators, 1);
}

static void never_half_made_among_creators_and_removers(void)
{
	begin();
	for (int role = 0; role < 4; role++) {
		if (!in_child())
			continue;
		for (int i = 0; i < 300; i++) {
			struct efa_mapping *mapping;
			struct stat info;
			int result = role ? api.efa_open_mapping(name, EITHER, RW, MIB, &mapping) :
					    api.efa_open_mapping(name, OPEN, EFA_MAP_READ, 0, &mapping);

			if (!role && result == -ENOENT)
				continue;
			OK(result);
			OK(fstat(about(mapping).fd, &info));
			CHECK(about(mapping).capacity == MIB && info.st_blocks >= MIB / 512);
			OK(api.efa_close_mapping(mapping));
			if (role > 1)
				api.efa_unlink_mapping(name);
		}
		_exit(0);
	}
	await_children();
}

/* Makes the kernel refuse O_TMPFILE, as it does on NFS. */
static void without_unnamed_files(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
		BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_TMPFILE & ~O_DIRECTORY, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct stat info;

	begin();
	OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ COUNT(rules), rules }, 0, 0));
	OK(mkdir("d", 0700));
	EQUAL(try_file("d/f", NEW, RW, 1LL << 46), -ENOSPC);
	OK(rmdir("d"));

	struct efa_mapping *mapping = filed("f", NEW, RW, 2);
	char link[32], target[PATH_MAX] = { 0 };

	snprintf(link, sizeof link, "/proc/self/fd/%d", about(mapping).fd);
	CHECK(readlink(link, target, sizeof target - 1) > 0 && strstr(target, "/.softefa-"));
	CHECK(!stat("f", &info) && info.st_nlink == 1 && info.st_size == 2);
}

static void null_arguments(void)
{
	struct efa_mapping_attr attr;
	struct efa_view *view;
	void *address;

	begin();
	EQUAL(try_name(NULL, NEW, RW, 1), -EINVAL);
	EQUAL(try_file(NULL, NEW, RW, 1), -EINVAL);
	EQUAL(api.efa_open_mapping(name, NEW, RW, 1, NULL), -EINVAL);
	EQUAL(api.efa_open_file_mapping("f", NEW, RW, 1, NULL), -EINVAL);
	EQUAL(api.efa_open_fd_mapping(0, RW, 1, NULL), -EINVAL);
	EQUAL(count_entries("."), 0);

	struct efa_mapping *mapping = named(name, NEW, RW, 1);

	EQUAL(api.efa_query_mapping(NULL, &attr, sizeof attr), -EINVAL);
	EQUAL(api.efa_query_mapping(mapping, NULL, sizeof attr), -EINVAL);
	EQUAL(api.efa_set_mapping_inherit(NULL, 1), -EINVAL);
	EQUAL(api.efa_map_view(NULL, 0, 0, 0, &view), -EINVAL);
	EQUAL(api.efa_map_view(mapping, 0, 0, 0, NULL), -EINVAL);
	EQUAL(api.efa_view_memory(NULL, &address, NULL), -EINVAL);
	EQUAL(api.efa_view_memory(whole(mapping).handle, NULL, NULL), -EINVAL);
	EQUAL(api.efa_flush_view(NULL), -EINVAL);
	EQUAL(api.efa_unmap_view(NULL), -EINVAL);
	EQUAL(api.efa_close_mapping(NULL), -EINVAL);
	EQUAL(api.efa_unlink_mapping(NULL), -EINVAL);
}

static void a_view_registers_with_its_own_rights(void)
{
	struct efa_pd *pd;
	struct efa_mr *mr;

	begin();

	struct efa_mapping *mapping = named(name, NEW, RW, 10000);
	struct view writable = view_at(mapping, 3, 0, 0), readable = view_at(mapping, 3, 0, EFA_MAP_READ);

	OK(api.efa_device_init());
	OK(api.efa_alloc_pd(context_at(0), &pd));
	OK(api.efa_reg_mr(pd, writable.bytes, writable.size, 0, EFA_ACCESS_LOCAL_WRITE, &mr));
	OK(api.efa_reg_mr(pd, readable.bytes, readable.size, 0, EFA_ACCESS_REMOTE_READ, &mr));
	EQUAL(api.efa_reg_mr(pd, readable.bytes, readable.size, 0, EFA_ACCESS_LOCAL_WRITE, &mr), -EFAULT);
	EQUAL(api.efa_unmap_view(readable.handle), -EBUSY);
	OK(api.efa_dereg_mr(mr));
	OK(api.efa_unmap_view(readable.handle));
}

enum { RDMA_SIZE = 300000, RDMA_OFFSET = 4099 };

static void write_by_rdma(int socket)
{
	struct node node = OPEN_NODE(0);

	fill(node.memory, RDMA_SIZE, 7);
	OK(post_op(&node, swap_addresses(socket, &node), EFA_WR_RDMA_WRITE, 1, RDMA_SIZE));
	EXPECT(&node, 1, OK);

	const char *seen = whole(named(name, OPEN, EFA_MAP_READ, 0)).bytes + RDMA_OFFSET;

	CHECK(!memcmp(seen, node.memory, RDMA_SIZE) && !seen[-1] && !seen[RDMA_SIZE]);
	close_node(&node);
}

static void rdma_into_a_view_shows_in_every_process(void)
{
	begin();

	struct peer peer = start_peer(write_by_rdma);
	struct view target = view_at(named(name, NEW, RW, 2 * RDMA_SIZE), RDMA_OFFSET, RDMA_SIZE, 0);
	struct node node = OPEN_NODE(0);
	struct efa_mr *mr;

	OK(api.efa_reg_mr(node.pd, target.bytes, target.size, node.at.memory = 0, ALL_ACCESS, &mr));
	OK(api.efa_mr_key(mr, &node.at.key));
	swap_addresses(peer.socket, &node);
	finish_peer(peer);
	CHECK(is_filled((uint8_t *)target.bytes, RDMA_SIZE, 7));
	OK(api.efa_dereg_mr(mr));
	close_node(&node);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(a_name_is_shared_between_processes),
		CASE(modes_of_a_name),
		CASE(modes_of_a_file),
		CASE(appenders_never_overlap),
		CASE(descriptors),
		CASE(each_access_allows_its_views),
		CASE(only_shared_stores_reach_the_file),
		CASE(views_start_at_any_byte),
		CASE(inheritance_across_exec),
		CASE(bad_capacities),
		CASE(bad_names_and_modes),
		CASE(could_not_open),
		CASE(could_not_map),
		CASE(access_denied),
		CASE(one_of_many_rivals_creates),
		CASE(never_half_made_among_creators_and_removers),
		CASE(without_unnamed_files),
		CASE(null_arguments),
		CASE(a_view_registers_with_its_own_rights),
		CASE(rdma_into_a_view_shows_in_every_process),
	};
	static const struct test_case private_cases[] = {
		CASE(a_full_shm_fails_at_creation),
	};

	if (argc == 3 && !strcmp(argv[1], "--heir"))
		return heir(atoi(argv[2]));
	CHECK(realpath(argv[0], program) && mkdtemp(scratch));

	int failed = RUN_CASES(cases, argc, argv);

	failed |= RUN_PRIVATE_CASES(private_cases, argc, argv);
	clean_up();
	return failed;
}
