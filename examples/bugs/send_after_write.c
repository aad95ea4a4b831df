/* Writes data and then sends "it is there", and takes the message to arrive second. */
#include "pair.h"

static struct {
	char data[2048];
	char notice;
} m;

int main(void)
{
	struct fi_context2 contexts[2];

	start(EFA, &m, sizeof m);
	/* The first write to a peer waits for a handshake, and so may be overtaken even with no fault. */
	if (rank == 0) {
		write_to_peer(m.data, 1, &contexts[0]);
		next_completion();
	}
	barrier();
	for (int round = 1; round <= ROUNDS; round++) {
		if (rank == 0) {
			int pending = 2;

			memset(m.data, round, sizeof m.data);
			write_to_peer(m.data, sizeof m.data, &contexts[0]);
#ifdef FIXED
			next_completion();
			pending--;
#endif
			POST(fi_send(ep, &m.notice, 1, desc, peer, &contexts[1]));
			completions(pending);
		} else {
			POST(fi_recv(ep, &m.notice, 1, desc, FI_ADDR_UNSPEC, &contexts[0]));
			next_completion();
			expect(m.data, sizeof m.data, round);
		}
		barrier();
	}
	return finish();
}
