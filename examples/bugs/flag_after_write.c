/* Writes data and then a flag, and takes the flag to land second. */
#include "pair.h"

static struct {
	char data[2048];
	atomic_long flag;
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
			m.flag = round;
			POST(fi_write(ep, &m.flag, sizeof m.flag, desc, peer, remote(&m.flag), key,
				      &contexts[1]));
			completions(pending);
		} else {
			while (m.flag != round)
				progress();
			expect(m.data, sizeof m.data, round);
		}
		barrier();
	}
	return finish();
}
