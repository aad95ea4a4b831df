/* Reads back what it has just written, and takes the read to come second. */
#include "pair.h"

enum { SIZE = 512 };

static struct {
	char record[SIZE], copy[SIZE];
} m;

int main(void)
{
	struct fi_context2 contexts[2];

	start(EFA, &m, sizeof m);
	for (int round = 1; rank == 0 && round <= ROUNDS; round++) {
		int pending = 2;

		memset(m.record, round, SIZE);
		write_to_peer(m.record, SIZE, &contexts[0]);
#ifdef FIXED
		next_completion();
		pending--;
#endif
		POST(fi_read(ep, m.copy, SIZE, desc, peer, remote(m.record), key, &contexts[1]));
		completions(pending);
		expect(m.copy, SIZE, round);
	}
	return finish();
}
