/* The device calls from many threads at once. */
#include <pthread.h>
#include <stdatomic.h>

#include "api.h"

enum { THREADS = 16, ROUNDS = 300, DEVICES = 4 };

static pthread_barrier_t barrier;

/* Runs body on every thread, with the thread's number, and checks that all ends up closed. */
static void on_all_threads(void *(*body)(void *))
{
	struct footprint before = footprint();
	pthread_t threads[THREADS];

	set_devices("4");
	OK(pthread_barrier_init(&barrier, NULL, THREADS));
	for (intptr_t i = 0; i < THREADS; i++)
		OK(pthread_create(&threads[i], NULL, body, (void *)i));
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));
	EQUAL(api.efa_device_free(), -EINVAL);
	SAME_FOOTPRINT(before);
}

static void *init_together(void *number)
{
	static struct efa_context *seen[THREADS];

	for (int round = 0; round < ROUNDS; round++) {
		pthread_barrier_wait(&barrier);
		OK(api.efa_device_init());
		seen[(intptr_t)number] = context_at(DEVICES - 1);
		pthread_barrier_wait(&barrier);
		CHECK(seen[(intptr_t)number] == seen[0]);
		OK(api.efa_device_free());
	}
	return NULL;
}

static void racing_inits_share_contexts(void)
{
	on_all_threads(init_together);
}

static void *come_and_go(void *number)
{
	pthread_barrier_wait(&barrier);
	for (int round = 0; round < ROUNDS; round++) {
		int index = ((intptr_t)number + round) % DEVICES;
		struct efa_pd *pd;
		uint64_t value;

		OK(api.efa_device_init());
		EQUAL(context_count(), DEVICES);
		OK(api.efa_alloc_pd(context_at(index), &pd));
		EQUAL(attr_of(context_at(index)).dev_idx, index);
		OK(api.efa_read_counter(context_at(index), "tx_pkts", &value));
		OK(api.efa_dealloc_pd(pd));
		OK(api.efa_device_free());
		sched_yield();
	}
	return NULL;
}

static void users_come_and_go(void)
{
	on_all_threads(come_and_go);
}

static atomic_int frees;

/* Half of the threads initialise, and then all of them free. */
static void *free_together(void *number)
{
	for (int round = 0; round < ROUNDS; round++) {
		if ((intptr_t)number % 2)
			OK(api.efa_device_init());
		pthread_barrier_wait(&barrier);

		int result = api.efa_device_free();

		CHECK(result == 0 || result == -EINVAL);
		frees += result == 0;
		pthread_barrier_wait(&barrier);
	}
	return NULL;
}

static void each_init_allows_one_free(void)
{
	on_all_threads(free_together);
	EQUAL(frees, ROUNDS * THREADS / 2);
}

static void *fail_together(void *number)
{
	char name[32];
	uint64_t value;

	snprintf(name, sizeof name, "thread_%02d", (int)(intptr_t)number);
	OK(api.efa_device_init());
	CHECK(api.efa_read_counter(context_at(0), name, &value) < 0);
	pthread_barrier_wait(&barrier);
	CHECK(last_error_mentions(name));
	OK(api.efa_device_free());
	return NULL;
}

static void each_thread_has_its_last_error(void)
{
	on_all_threads(fail_together);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(racing_inits_share_contexts),
		CASE(users_come_and_go),
		CASE(each_init_allows_one_free),
		CASE(each_thread_has_its_last_error),
	};

	return RUN_CASES(cases, argc, argv);
}
