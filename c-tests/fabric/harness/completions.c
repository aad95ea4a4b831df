/* Reading completions, and keeping them until they are asked for. */
#include "internal.h"

#include <inttypes.h>
#include <sched.h>

static struct kept {
	struct completion completion;
	struct kept *next;
} *kept, **kept_end = &kept;

void *new_context(void)
{
	return allocate(sizeof(struct fi_context2));
}

static bool read_completion(struct completion *c)
{
	/* Every entry format is a prefix of the error entry, which later versions extend. */
	struct {
		struct fi_cq_err_entry e;
		uint64_t extension;
	} entry = {0};
	struct fi_cq_err_entry *e = &entry.e;
	fi_addr_t source = FI_ADDR_NOTAVAIL;
	ssize_t count = me.info->caps & FI_SOURCE ? fi_cq_readfrom(me.cq, e, 1, &source)
						  : fi_cq_read(me.cq, e, 1);

	if (count == -FI_EAGAIN)
		return false;
	if (count == -FI_EAVAIL) {
		EQUAL(fi_cq_readerr(me.cq, e, 0), 1);
		CHECK(e->err > 0);
	} else {
		expect_equal("fi_cq_read", count, 1);
	}
	*c = (struct completion){e->op_context, for_the_test(e->buf), e->flags, e->data, e->tag,
				 e->len, e->olen, e->err, e->prov_errno, source};
	return true;
}

void progress(void)
{
	struct kept **end = kept_end;

	for (struct completion c; read_completion(&c); kept_end = &(*kept_end)->next) {
		*kept_end = allocate(sizeof **kept_end);
		(*kept_end)->completion = c;
	}
	if (end == kept_end)
		sched_yield();
}

void settle(void)
{
	for (int i = 0; i < 20; i++) {
		progress();
		usleep(1000);
	}
}

/* The link that holds the context's oldest entry, or the empty one at the end. */
static struct kept **find(struct kept **link, void *context)
{
	while (*link && (*link)->completion.context != context)
		link = &(*link)->next;
	return link;
}

bool has_completed(void *context)
{
	return *find(&kept, context);
}

void expect_no_strays(void)
{
	if (kept)
		fail("stray completion with flags %#" PRIx64 ", error %d, status %d",
		     kept->completion.flags, kept->completion.err, kept->completion.status);
}

struct completion await(void *context)
{
	struct kept **link = &kept;

	while (!*(link = find(link, context)))
		progress();

	struct kept *entry = *link;
	struct completion c = entry->completion;

	*link = entry->next;
	if (!*link)
		kept_end = link;
	free(entry);
	return c;
}

struct completion done(void *context)
{
	struct completion c = await(context);

	if (c.err)
		fail("the operation failed: %s, status %d", fi_strerror(c.err), c.status);
	return c;
}

struct completion failed(void *context, int err, enum status status)
{
	struct completion c = await(context);

	if (c.err != err || (status != STATUS_ANY && c.status != status))
		fail("the operation gave \"%s\", status %d, not \"%s\", status %d",
		     fi_strerror(c.err), c.status, fi_strerror(err), status);
	return c;
}

struct completion received(void *context, const void *buf, size_t len, uint64_t seed)
{
	struct completion c = done(context);

	EQUAL(c.len, len);
	verify_buffer(buf, len, seed);
	return c;
}

void wait_for_bytes(const uint8_t *buf, size_t len, uint64_t seed)
{
	uint8_t *want = host_buffer(len, seed);

	while (!has_landed(buf, want, len))
		progress();
	verify_buffer(buf, len, seed);
	free(want);
}

void swap_messages(void)
{
	enum { LEN = 100, SEED = 0x5a00 };
	uint8_t *in = buffer(LEN, BLANK);
	void *recv = RECV(ANY_RANK, in, LEN);

	done(SEND(!rank, buffer(LEN, SEED + rank), LEN));
	received(recv, in, LEN, SEED + !rank);
}
