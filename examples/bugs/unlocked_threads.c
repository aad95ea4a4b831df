/* Promises that one thread at a time will use the domain, and has a second one make progress. */
#ifdef FIXED
#define THREADING FI_THREAD_SAFE
#else
#define THREADING FI_THREAD_DOMAIN
#endif
#include "pair.h"

#include <pthread.h>

enum { WRITES = 20000 };

static char data[64];
static atomic_int has_begun, is_over;

static void *make_progress(void *nothing)
{
	for (; !is_over; has_begun = 1)
		fi_cq_read(cq, NULL, 0);
	return nothing;
}

int main(void)
{
	struct fi_context2 context;
	pthread_t thread;

	start(EFA, data, sizeof data);
	if (rank == 0) {
		pthread_create(&thread, NULL, make_progress, NULL);
		while (!has_begun)
			sched_yield();
		for (int i = 0; i < WRITES; i++) {
			write_to_peer(data, sizeof data, &context);
			next_completion();
		}
		is_over = 1;
		pthread_join(thread, NULL);
	}
	return finish();
}
