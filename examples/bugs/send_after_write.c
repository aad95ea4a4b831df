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
	for (int round = 1; round <= ROUNDS; round++) {
		if (rank == 0) {
			struct iovec local = {memset(m.data, round, sizeof m.data), sizeof m.data};
			struct fi_rma_iov target = {remote(m.data), sizeof m.data, key};
			struct fi_msg_rma write = {&local, &desc, 1, peer, &target, 1, &contexts[0], 0};
			int pending = 2;

			POST(fi_writemsg(ep, &write, FI_COMPLETION | FI_DELIVERY_COMPLETE));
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
