/*
 * Support for cases in which peers come and go. A case is one rank, which starts guests: child
 * processes with an endpoint each, on the other host if there is one.
 *
 *   FULL=1   repeats each case many more times
 */
#ifndef STRESS_H
#define STRESS_H

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "../fabric/adapter.h"

#define CAPS (FI_TAGGED | FI_RMA | FI_ATOMIC)
#define WINDOW (2 * MIB)
/* The rank numbers of the case and of its guests. */
enum { HOST, GUEST, BYSTANDER };
enum { ECHO_TAG = 1 << 30, WINDOW_SEED = 77 };

/* What a process tells the others of itself. */
struct card {
	atomic_int step;
	pid_t pid;
	struct address address;
	uint8_t *memory;
	/* Two windows' worth: the first holds WINDOW_SEED, and the second is for writing. */
	struct window window;
};

static struct card own, host;
/* In a guest: its card, in memory that it shares with the case. */
static struct card *shared;

static inline bool is_full(void)
{
	return getenv("FULL") && atoi(getenv("FULL"));
}

static inline int rounds(int usual, int full)
{
	return is_full() ? full : usual;
}

__attribute__((constructor)) static void allow_time(void)
{
	setenv("TEST_CASE_TIMEOUT", is_full() ? "900" : "100", 0);
}

static inline double now(void)
{
	return seconds(CLOCK_MONOTONIC);
}

static inline bool between_hosts(void)
{
	return getenv("TEST_NETNS");
}

static inline void needs_one_host(const char *why)
{
	if (between_hosts())
		skip(why);
}

/*
 * A host reports about one closed port a second, and an idle flow asks every eighth of the timeout.
 * At that pace the rounds would take too long.
 */
static inline void hasten_bad_news(void)
{
	if (!between_hosts())
		return;
	setting("TIMEOUT", "1s");
	enter_host(GUEST);

	int limits = open("/proc/sys/net/ipv4/icmp_ratemask", O_WRONLY);

	EQUAL(write(limits, "0", 1), 1);
	close(limits);
	enter_host(HOST);
}

/* For a guest. */
static inline void needs_attach(void)
{
	struct iovec near = {&(char){0}, 1}, far = {&own, 1};

	if (process_vm_readv(getppid(), &near, 1, &far, 1, 0) != 1)
		skip("cross-memory attach is not allowed here");
}

static inline uint8_t *map(size_t len)
{
	void *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

static inline void private_shm(const char *options)
{
	if (unshare(CLONE_NEWNS))
		skip("this user may not create namespaces");
	OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	OK(mount("shm", "/dev/shm", "tmpfs", 0, options));
}

/* Gives the case a /dev/shm of its own, and a host of its own unless it has one. */
static inline void isolate(const char *shm_options)
{
	private_shm(shm_options);
	if (!between_hosts())
		OK(unshare(CLONE_NEWNET));
}

static inline void become_user(uid_t user)
{
	struct fi_info *info;

	/* Loads the provider, whose directory may be closed to that user. */
	fi_getinfo(API, NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &info);
	if (setresgid(user, user, user) || setresuid(user, user, user))
		skip("this user may not become another");
	/* The change has cleared both. */
	OK(prctl(PR_SET_DUMPABLE, 1));
	OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
}

static inline struct address name_of(struct fid_ep *ep)
{
	struct address address = {0};

	OK(fi_getname(&ep->fid, &address, &(size_t){sizeof address}));
	return address;
}

static inline uint16_t qpn_of(struct address address)
{
	return address.bytes[16] | address.bytes[17] << 8;
}

static inline void renew_endpoint(void)
{
	close_endpoint();
	me.ep = open_endpoint(me.cq);
	OK(fi_enable(me.ep));
	own.address = name_of(me.ep);
}

/* Opens `me` and fills `own`. */
static inline void open_node(void)
{
	OPEN_DOMAIN(.caps = CAPS, .wait = FI_WAIT_UNSPEC, .cq_size = 4);
	renew_endpoint();
	own.memory = map(2 * WINDOW);
	fill(own.memory, WINDOW, WINDOW_SEED);

	struct fid_mr *mr = register_memory(own.memory, 2 * WINDOW, REMOTE_ACCESS);

	close_later(&mr->fid);
	own.window = window_of(mr, own.memory);
	own.pid = getpid();
}

/* A child that dies with its parent. */
static inline pid_t fork_child(void)
{
	pid_t child = fork();

	CHECK(child >= 0);
	if (!child)
		OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
	return child;
}

/* Polls until a card has come this far. */
static inline void reach(struct card *card, int step)
{
	while (card->step < step)
		me.cq ? progress() : (void)usleep(100);
}

/* Starts a guest as rank `who`. It runs `prepare`, if any, before it opens anything. */
static inline struct card *invite(int who, void prepare(void), void body(void))
{
	struct card *card =
		mmap(NULL, sizeof *card, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	bool is_open = me.ep;

	CHECK(card != MAP_FAILED);
	if (!fork_child()) {
		rank = who;
		host = own;
		shared = card;
		me = (struct node){0};
		enter_host(1);
		if (prepare)
			prepare();
		open_node();
		if (is_open)
			me.peer[HOST] = insert(host.address);
		*card = own;
		card->step = 1;
		body();
		exit(0);
	}
	reach(card, 1);
	if (is_open)
		me.peer[who] = insert(card->address);
	return card;
}

/* Opens the node, and starts a guest for it to reach by one-sided RDMA. */
static inline struct card *invite_target(void body(void))
{
	needs_one_host("between hosts, the target's process is its adapter");
	open_node();
	return invite(GUEST, needs_attach, body);
}

/* Leaves it unreaped. */
static inline bool has_ended(struct card *guest)
{
	siginfo_t info = {0};

	OK(waitid(P_PID, guest->pid, &info, WEXITED | WNOHANG | WNOWAIT));
	return info.si_pid;
}

static inline int reap(pid_t child)
{
	int status;

	while (waitpid(child, &status, 0) != child)
		EQUAL(errno, EINTR);
	return status;
}

static inline void dismiss(int who, struct card *guest)
{
	OK(kill(guest->pid, SIGKILL));
	reap(guest->pid);
	if (me.av)
		OK(fi_av_remove(me.av, &me.peer[who], 1, 0));
	munmap(guest, sizeof *guest);
}

/* Polls until a guest has exited, which it must do with success. */
static inline void see_off(struct card *guest)
{
	while (!has_ended(guest))
		progress();
	EQUAL(reap(guest->pid), 0);
}

static inline void stop(struct card *guest)
{
	OK(kill(guest->pid, SIGSTOP));
	OK(waitid(P_PID, guest->pid, &(siginfo_t){0}, WSTOPPED));
}

static struct {
	pthread_t thread;
	int most_us;
	atomic_bool is_done;
} stopper;

static inline void *stop_after_delay(void *guest)
{
	usleep(rand() % stopper.most_us);
	stop(guest);
	stopper.is_done = true;
	return NULL;
}

/* Has a thread stop a guest at a random moment. The caller joins `stopper.thread`. */
static inline void stop_within(struct card *guest, int most_us)
{
	stopper.most_us = most_us;
	stopper.is_done = false;
	OK(pthread_create(&stopper.thread, NULL, stop_after_delay, guest));
}

/* Waits for a completion asleep. It must be the next one, and a success. */
static inline struct fi_cq_tagged_entry sleep_for(void *context)
{
	struct fi_cq_tagged_entry entry;

	EQUAL(fi_cq_sread(me.cq, &entry, 1, NULL, -1), 1);
	CHECK(entry.op_context == context);
	return entry;
}

/* A guest's body: it sends back whatever comes under ECHO_TAG, and sleeps in between. */
static inline void echo(void)
{
	for (uint8_t *buf = malloc(WINDOW);;) {
		size_t len = sleep_for(RECV(ANY_RANK, buf, WINDOW, .tag = ECHO_TAG)).len;

		sleep_for(SEND(HOST, buf, len, .tag = ECHO_TAG));
	}
}

static inline void bounce(int who, size_t len)
{
	uint64_t seed = 1 + rand();
	uint8_t *out = buffer(len, seed), *in = buffer(len, BLANK);
	void *recv = RECV(ANY_RANK, in, len, .tag = ECHO_TAG);

	done(SEND(who, out, len, .tag = ECHO_TAG));
	received(recv, in, len, seed);
	free(out);
	free(in);
}

/* Shows that messages and RDMA of every size get to an echoing guest and back. */
static inline void exercise(int who, struct card *guest)
{
	for (size_t i = 0; i < COUNT(size_classes); i++) {
		size_t len = size_classes[i];
		uint64_t seed = 1 + rand();
		uint8_t *out = buffer(len, seed), *in = buffer(len, BLANK);

		bounce(who, len);
		done(WRITE(who, out, len, offset(guest->window, WINDOW)));
		done(READ(who, in, len, offset(guest->window, WINDOW)));
		verify_buffer(in, len, seed);
		free(out);
		free(in);
	}
}

static inline int entries_in(const char *directory)
{
	DIR *list = opendir(directory);
	int count = -2;

	CHECK(list);
	while (readdir(list))
		count++;
	closedir(list);
	return count;
}

static inline int descriptors(void)
{
	return entries_in("/proc/self/fd") - 1;
}

static inline size_t resident(pid_t pid)
{
	char path[64];
	size_t pages;

	snprintf(path, sizeof path, "/proc/%d/statm", pid);

	FILE *file = fopen(path, "r");

	EQUAL(fscanf(file, "%*u %zu", &pages), 1);
	fclose(file);
	return pages * getpagesize();
}

#endif
