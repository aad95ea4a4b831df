/* Takes the Nth completion to be that of the Nth read. */
#include "pair.h"

enum { BLOCKS = 16, SIZE = 1024 };

static char blocks[BLOCKS][SIZE];

int main(void)
{
	struct fi_context2 contexts[BLOCKS];

	start(EFA, blocks, sizeof blocks);
	for (int i = 0; rank == 1 && i < BLOCKS; i++)
		memset(blocks[i], 1 + i, SIZE);
	barrier();
	if (rank == 1)
		return finish();

	for (int i = 0; i < BLOCKS; i++)
		POST(fi_read(ep, blocks[i], SIZE, desc, peer, remote(blocks[i]), key, &contexts[i]));
	for (int i = 0; i < BLOCKS; i++) {
#ifdef FIXED
		int block = (struct fi_context2 *)next_completion().op_context - contexts;
#else
		int block = i;

		next_completion();
#endif
		expect(blocks[block], SIZE, 1 + block);
	}
	return finish();
}
