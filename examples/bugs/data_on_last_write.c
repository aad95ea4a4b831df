/* Puts CQ data on the last write of a batch, and takes its arrival as proof of the others. */
#include "pair.h"

enum { PAGES = 4, SIZE = 1024 };

#ifdef FIXED
enum { ANNOUNCED = PAGES };
#else
enum { ANNOUNCED = 1 };
#endif

static char pages[PAGES][SIZE];

int main(void)
{
	struct fi_context2 contexts[PAGES];

	start(EFA_DIRECT, pages, sizeof pages);
	for (int round = 1; round <= ROUNDS; round++) {
		for (int i = 0; rank == 0 && i < PAGES; i++) {
			char *page = memset(pages[i], round, SIZE);

			if (i < PAGES - ANNOUNCED)
				POST(fi_write(ep, page, SIZE, desc, peer, remote(page), key, &contexts[i]));
			else
				POST(fi_writedata(ep, page, SIZE, desc, i, peer, remote(page), key,
						  &contexts[i]));
		}
		completions(rank == 0 ? PAGES : ANNOUNCED);
		expect(*pages, sizeof pages, round);
		barrier();
	}
	return finish();
}
