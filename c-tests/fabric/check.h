/*
 * For the tests of FI_SOFTEFA_CHECK. Each case first comes as near to breaking its rule as a correct
 * program may, and then breaks it. Most have one rank, which talks to itself.
 */
#ifndef CHECK_H
#define CHECK_H

#include <sched.h>
#include <sys/mman.h>

#include "adapter.h"

enum { LEN = 100 };

static int capture;

/* Turns the checker on, and takes the rank's standard error. */
static inline void watch(void)
{
	setting("CHECK", "1");
	capture = memfd_create("stderr", 0);
	CHECK(dup2(capture, STDERR_FILENO) >= 0);
}

static inline const char *said(void)
{
	static char text[1 << 14];
	ssize_t len = pread(capture, text, sizeof text - 1, 0);

	CHECK(len >= 0);
	text[len] = '\0';
	return text;
}

#define SILENT() AT(*said() ? fail("a false alarm: %s", said()) : (void)0)

/* There is one report, with all its parts and a call stack. */
static inline void reported(const char *operation, const char *rule, const char *remedy)
{
	const char *text = said();
	char start[128], place[64] = "on efa_0 of process";

	snprintf(start, sizeof start, "softefa: misuse: %s", operation);
	if (me.ep) {
		uint16_t name[ADDRESS_SIZE / 2];

		OK(fi_getname(&me.ep->fid, name, &(size_t){sizeof name}));
		snprintf(place, sizeof place, "on efa_0 QP %d of process %d: ", name[8], getpid());
	}
	SAYS(text, start);
	SAYS(text, place);
	SAYS(text, rule);
	SAYS(text, ". Remedy: ");
	SAYS(strstr(text, ". Remedy: "), remedy);
	CHECK(!strstr(text + 1, "softefa: misuse"));
	SAYS(text, ".\nsoftefa:    called in ");
}

static inline void *recv_anywhere(size_t len)
{
	return RECV(ANY_RANK, buffer(len, BLANK), len);
}

static inline void feed(void *recv)
{
	done(SEND(0, buffer(8, 1), 8));
	done(recv);
}

/* Until the CQ has an entry, which is left there. */
static inline void await_unread(void)
{
	while (fi_cq_read(me.cq, NULL, 0))
		sched_yield();
}

static inline void *region(void *buf, size_t len, uint64_t access)
{
	struct fid_mr *mr = register_memory(buf, len, access);

	close_later(&mr->fid);
	return fi_mr_desc(mr);
}

#endif
