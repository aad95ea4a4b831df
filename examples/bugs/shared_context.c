/* Accepts FI_CONTEXT2, and then gives all the operations of a batch one context. */
#include "pair.h"

enum { BLOCKS = 4, SIZE = 256 };

static char blocks[BLOCKS][SIZE];

int main(void)
{
	struct fi_context2 contexts[BLOCKS];

	start(EFA_DIRECT, blocks, sizeof blocks);
	for (int i = 0; i < BLOCKS; i++) {
#ifdef FIXED
		void *context = &contexts[i];
#else
		void *context = contexts;
#endif
		if (rank == 0)
			POST(fi_send(ep, memset(blocks[i], 1, SIZE), SIZE, desc, peer, context));
		else
			POST(fi_recv(ep, blocks[i], SIZE, desc, FI_ADDR_UNSPEC, context));
	}
	completions(BLOCKS);
	expect(*blocks, sizeof blocks, 1);
	return finish();
}
