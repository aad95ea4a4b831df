/* Fills a buffer with the next message as soon as fi_send returns. */
#include "pair.h"

static char message[64];

int main(void)
{
	struct fi_context2 contexts[ROUNDS];
	int pending = 0;

	start(EFA, message, sizeof message);
	for (int i = 0; i < ROUNDS; i++) {
		if (rank == 0) {
			memset(message, 1 + i, sizeof message);
			POST(fi_send(ep, message, sizeof message, desc, peer, &contexts[i]));
#ifdef FIXED
			next_completion();
#else
			pending++;
#endif
		} else {
			POST(fi_recv(ep, message, sizeof message, desc, FI_ADDR_UNSPEC, &contexts[i]));
			next_completion();
			expect(message, sizeof message, 1 + i);
		}
	}
	completions(pending);
	return finish();
}
