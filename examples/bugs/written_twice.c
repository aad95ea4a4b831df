/* Clears a flag as soon as a write has set it, and takes each byte to be written only once. */
#include "pair.h"

static atomic_long flag;

int main(void)
{
	struct fi_context2 context;

	start(EFA, &flag, sizeof flag);
	for (int round = 1; round <= ROUNDS; round++) {
		if (rank == 0) {
			flag = 1;
#ifdef FIXED
			POST(fi_writedata(ep, &flag, sizeof flag, desc, round, peer, remote(&flag), key, &context));
#else
			write_to_peer(&flag, sizeof flag, &context);
#endif
			next_completion();
		} else {
#ifdef FIXED
			next_completion();
#else
			while (!flag)
				progress();
#endif
			flag = 0;
		}
		barrier();
		if (rank == 1 && flag)
			FAIL("wrong data: the flag is set again");
		barrier();
	}
	return finish();
}
