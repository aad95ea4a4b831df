/* Limits the retries after receiver-not-ready, and asks a question before it has posted a receive for the answer. */
#define RNR_RETRY 3
#include "pair.h"

static struct {
	char question, answer;
} m;

int main(void)
{
	struct fi_context2 sending, receiving;

	start(EFA_DIRECT, &m, sizeof m);
	if (rank == 1)
		POST(fi_recv(ep, &m.question, 1, desc, FI_ADDR_UNSPEC, &receiving));
	barrier();
	if (rank == 0) {
#ifdef FIXED
		POST(fi_recv(ep, &m.answer, 1, desc, FI_ADDR_UNSPEC, &receiving));
		POST(fi_send(ep, &m.question, 1, desc, peer, &sending));
#else
		POST(fi_send(ep, &m.question, 1, desc, peer, &sending));
		POST(fi_recv(ep, &m.answer, 1, desc, FI_ADDR_UNSPEC, &receiving));
#endif
		completions(2);
	} else {
		next_completion();
		POST(fi_send(ep, &m.answer, 1, desc, peer, &sending));
		next_completion();
	}
	return finish();
}
