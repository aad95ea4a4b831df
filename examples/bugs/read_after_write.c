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
		struct iovec local = {memset(m.record, round, SIZE), SIZE};
		struct fi_rma_iov target = {remote(m.record), SIZE, key};
		struct fi_msg_rma write = {&local, &desc, 1, peer, &target, 1, &contexts[0], 0};
		int pending = 2;

		POST(fi_writemsg(ep, &write, FI_COMPLETION | FI_DELIVERY_COMPLETE));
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
