/* Polls the last byte of a buffer, and takes the bytes of one write to land in order. */
#include "pair.h"

enum { SIZE = 8192 };

static char data[SIZE];

int main(void)
{
	struct fi_context2 context;

	start(EFA, data, SIZE);
	for (int round = 1; round <= ROUNDS; round++) {
		if (rank == 0) {
			memset(data, round, SIZE);
#ifdef FIXED
			POST(fi_writedata(ep, data, SIZE, desc, round, peer, remote(data), key, &context));
#else
			POST(fi_write(ep, data, SIZE, desc, peer, remote(data), key, &context));
#endif
			next_completion();
		} else {
#ifdef FIXED
			next_completion();
#else
			while (((volatile char *)data)[SIZE - 1] != round)
				progress();
#endif
			expect(data, SIZE, round);
		}
		barrier();
	}
	return finish();
}
