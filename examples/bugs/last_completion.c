/* Takes the completion of the last write of a batch to cover those before it. */
#include "pair.h"

enum { BLOCKS = 4, SIZE = 1024 };

static char blocks[BLOCKS][SIZE];

int main(void)
{
	struct fi_context2 contexts[BLOCKS];

	start(EFA, blocks, sizeof blocks);
	for (int round = 1; round <= ROUNDS; round++) {
		int pending = 0;

		for (int i = 0; rank == 0 && i < BLOCKS; i++, pending++) {
			struct iovec local = {memset(blocks[i], round, SIZE), SIZE};
			struct fi_rma_iov target = {remote(blocks[i]), SIZE, key};
			struct fi_msg_rma write = {&local, &desc, 1, peer, &target, 1, &contexts[i], 0};

			POST(fi_writemsg(ep, &write, FI_COMPLETION | FI_DELIVERY_COMPLETE));
		}
		while (pending) {
			void *context = next_completion().op_context;

			pending--;
#ifdef FIXED
			(void)context;
#else
			if (context == &contexts[BLOCKS - 1])
				break;
#endif
		}
		barrier();
		expect(*blocks, sizeof blocks, round);
		completions(pending);
		barrier();
	}
	return finish();
}
