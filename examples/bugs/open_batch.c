/* Rings the doorbell at every fourth send, and forgets the short batch at the end. */
#include "pair.h"

enum { MESSAGES = 6, BATCH = 4, SIZE = 64 };

static char messages[MESSAGES][SIZE];

int main(void)
{
	struct fi_context2 contexts[MESSAGES];

	start(EFA_DIRECT, messages, sizeof messages);
	for (int i = 0; i < MESSAGES; i++) {
		struct iovec local = {messages[i], SIZE};
		struct fi_msg message = {&local, &desc, 1, peer, &contexts[i], 0};
		int is_last = (i + 1) % BATCH == 0;

#ifdef FIXED
		is_last |= i + 1 == MESSAGES;
#endif
		if (rank == 0)
			POST(fi_sendmsg(ep, &message, FI_COMPLETION | (is_last ? 0 : FI_MORE)));
		else
			POST(fi_recvmsg(ep, &message, FI_COMPLETION));
	}
	completions(MESSAGES);
	return finish();
}
