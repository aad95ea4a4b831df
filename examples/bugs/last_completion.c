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
			memset(blocks[i], round, SIZE);
			write_to_peer(blocks[i], SIZE, &contexts[i]);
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
