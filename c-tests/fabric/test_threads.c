/* The three threading levels. Thread n of each rank talks to thread n of the other. */
#include "harness.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum { THREADS = 3, ROUNDS = 300, LONGEST = 100000 };

struct worker {
	pthread_t thread;
	uint64_t tag;
	struct fid_ep *ep;
	struct fid_cq *cq;
	fi_addr_t peer;
	struct window window;
};

static struct worker workers[THREADS];
static enum fi_threading level;
static pthread_mutex_t domain_lock = PTHREAD_MUTEX_INITIALIZER;

/* Under FI_THREAD_DOMAIN the application must keep its own threads apart. */
static void lock(void)
{
	if (level == FI_THREAD_DOMAIN)
		pthread_mutex_lock(&domain_lock);
}

static ssize_t unlock(ssize_t result)
{
	if (level == FI_THREAD_DOMAIN)
		pthread_mutex_unlock(&domain_lock);
	return result;
}

#define SERIAL(call) unlock((lock(), call))

/* Every context is a count of pending operations, which whoever reads the entry lowers. */
static void drain(struct worker *w)
{
	struct fi_cq_entry entries[4];
	ssize_t count = SERIAL(fi_cq_read(w->cq, entries, COUNT(entries)));

	if (count == -FI_EAGAIN)
		sched_yield();
	else
		CHECK(count > 0);
	for (ssize_t i = 0; i < count; i++)
		CHECK(atomic_fetch_sub((atomic_int *)entries[i].op_context, 1) > 0);
}

#define SUBMIT(w, pending, call) \
	do { \
		ssize_t status; \
		pending++; \
		while ((status = SERIAL(call)) == -FI_EAGAIN) \
			drain(w); \
		OK(status); \
	} while (0)

/* Control calls, made while the other threads transfer. */
static void churn(uint8_t *buf)
{
	uint8_t name[sizeof(struct address)];

	lock();
	OK(fi_close(&register_memory(buf, 64, REMOTE_ACCESS)->fid));
	OK(fi_av_lookup(me.av, workers[0].peer, name, &(size_t){sizeof name}));
	unlock(0);
}

static void *work(void *argument)
{
	struct worker *w = argument;
	uint8_t *out = buffer(LONGEST, BLANK), *in = buffer(LONGEST, BLANK);
	uint8_t *fetched = buffer(LONGEST, BLANK);
	atomic_int pending = 0;

	for (size_t round = 1; round <= ROUNDS; round++) {
		size_t len = round % 10 ? round * 3 : LONGEST;
		uint64_t seed = w->tag * ROUNDS + round;

		fill(out, len, seed);
		fill(fetched, len, BLANK);
		SUBMIT(w, pending,
		       fi_trecv(w->ep, in, len, NULL, FI_ADDR_UNSPEC, w->tag, 0, &pending));
		SUBMIT(w, pending, fi_tsend(w->ep, out, len, NULL, w->peer, w->tag, &pending));
		SUBMIT(w, pending, fi_read(w->ep, fetched, len, NULL, w->peer, w->window.addr,
					   w->window.key, &pending));
		churn(out);
		while (pending)
			drain(w);
		verify(in, len, seed);
		verify(fetched, len, 1);
	}
	return NULL;
}

static void run_workers(enum fi_threading threading, bool own_endpoints)
{
	struct window windows[2];

	level = threading;
	START(.threading = threading, .caps = FI_TAGGED | FI_RMA,
	      .cq_format = FI_CQ_FORMAT_CONTEXT);
	for (int r = 0; r < 2; r++)
		windows[r] = expose(r, buffer(LONGEST, 1), LONGEST, FI_REMOTE_READ);
	for (struct worker *w = workers; w < workers + THREADS; w++) {
		*w = (struct worker){.tag = 1 + w - workers, .ep = me.ep, .cq = me.cq,
				     .peer = me.peer[!rank], .window = windows[!rank]};
		if (!own_endpoints)
			continue;
		w->cq = open_cq((struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT});
		w->ep = open_endpoint(w->cq);
		OK(fi_enable(w->ep));
		close_later(&w->cq->fid);
		close_later(&w->ep->fid);

		struct address names[] = {address_of(0, w->ep), address_of(1, w->ep)};

		w->peer = insert(names[!rank]);
	}
	barrier_asleep();
	for (int i = 0; i < THREADS; i++)
		OK(pthread_create(&workers[i].thread, NULL, work, &workers[i]));
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(workers[i].thread, NULL));
}

static void safe_with_one_endpoint(void)
{
	run_workers(FI_THREAD_SAFE, false);
}

static void safe_with_an_endpoint_each(void)
{
	run_workers(FI_THREAD_SAFE, true);
}

static void completion_with_a_queue_each(void)
{
	run_workers(FI_THREAD_COMPLETION, true);
}

static void domain_under_the_callers_lock(void)
{
	run_workers(FI_THREAD_DOMAIN, false);
}

static void *open_and_close(void *unused)
{
	for (int i = 0; i < 30; i++) {
		struct fid_domain *domain;

		OK(fi_domain(me.fabric, me.info, &domain, NULL));

		struct fid_ep *ep = open_endpoint(me.cq);
		struct address name;

		OK(fi_enable(ep));
		OK(fi_getname(&ep->fid, &name, &(size_t){sizeof name}));

		fi_addr_t addr = insert(name);

		OK(fi_av_remove(me.av, &addr, 1, 0));
		OK(fi_close(&ep->fid));
		OK(fi_close(&domain->fid));
	}
	return unused;
}

/* Endpoints come and go on the queue and the AV that the main thread is using. */
static void objects_change_under_traffic(void)
{
	pthread_t threads[THREADS];

	START(.threading = FI_THREAD_SAFE);
	for (int i = 0; i < THREADS; i++)
		OK(pthread_create(&threads[i], NULL, open_and_close, NULL));
	for (int round = 0; round < ROUNDS; round++)
		swap_messages();
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));
}

static bool has_made_its_calls;

static void *call_while_cancelled(void *unused)
{
	struct fi_cq_tagged_entry entry;

	OK(pthread_cancel(pthread_self()));
	open_and_close(NULL);
	for (size_t i = 0; i < COUNT(size_classes); i++) {
		uint8_t *in = buffer(size_classes[i], BLANK);
		void *recv = RECV(ANY_RANK, in, size_classes[i]);

		done(SEND(!rank, buffer(size_classes[i], 1), size_classes[i]));
		received(recv, in, size_classes[i], 1);
	}
	EQUAL(fi_cq_sread(me.cq, &entry, 1, NULL, 5), -FI_EAGAIN);
	EQUAL(fi_cq_read(me.cq, &entry, 1), -FI_EAGAIN);
	has_made_its_calls = true;
	pthread_testcancel();
	return unused;
}

static void no_call_is_a_cancellation_point(void)
{
	pthread_t thread;
	void *result;

	START(.threading = FI_THREAD_SAFE, .wait = FI_WAIT_UNSPEC);
	OK(pthread_create(&thread, NULL, call_while_cancelled, NULL));
	OK(pthread_join(thread, &result));
	CHECK(has_made_its_calls && result == PTHREAD_CANCELED);
	barrier();
	swap_messages();
}

const struct test_case cases[] = {
	CASE(safe_with_one_endpoint, 2),
	CASE(safe_with_an_endpoint_each, 2),
	CASE(completion_with_a_queue_each, 2),
	CASE(domain_under_the_callers_lock, 2),
	CASE(objects_change_under_traffic, 2),
	DIRECT_CASE(objects_change_under_traffic, 2),
	CASE(no_call_is_a_cancellation_point, 2),
	{0},
};
