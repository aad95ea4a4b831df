/* Packs a request's number and its length into CQ data as if that had 64 bits. */
#include "pair.h"

#ifdef FIXED
enum { LENGTH_BITS = 16 };
#else
enum { LENGTH_BITS = 32 };
#endif

enum { REQUEST = 7, SIZE = 256 };

static char data[SIZE];

int main(void)
{
	struct fi_context2 context;

	start(EFA, data, SIZE);
	if (rank == 0) {
		uint64_t notice = (uint64_t)REQUEST << LENGTH_BITS | SIZE;

		POST(fi_writedata(ep, data, SIZE, desc, notice, peer, remote(data), key, &context));
		next_completion();
	} else {
		int request = next_completion().data >> LENGTH_BITS;

		if (request != REQUEST)
			FAIL("the notice is for request %d, not %d", request, REQUEST);
	}
	return finish();
}
