/* Polls the last byte of a receive buffer, and takes a long message to land from front to back. */
#include "pair.h"

enum { SIZE = 32768 };

static char message[SIZE];

int main(void)
{
	struct fi_context2 context;

	start(EFA, message, SIZE);
	for (int round = 1; round <= ROUNDS; round++) {
		if (rank == 0) {
			POST(fi_send(ep, memset(message, round, SIZE), SIZE, desc, peer, &context));
			next_completion();
		} else {
			POST(fi_recv(ep, message, SIZE, desc, FI_ADDR_UNSPEC, &context));
#ifdef FIXED
			next_completion();
			expect(message, SIZE, round);
#else
			while (((volatile char *)message)[SIZE - 1] != round)
				progress();
			expect(message, SIZE, round);
			next_completion();
#endif
		}
		barrier();
	}
	return finish();
}
