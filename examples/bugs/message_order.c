/* Takes messages to arrive in the order of their sending, which efa-direct does not promise. */
#include "pair.h"

enum { PARTS = 16 };

static struct message {
	int index;
	char text[60];
} messages[PARTS];

int main(void)
{
	struct fi_context2 contexts[PARTS];
	char whole[PARTS][60];

	start(EFA_DIRECT, messages, sizeof messages);
	for (int i = 0; i < PARTS && rank == 1; i++)
		POST(fi_recv(ep, &messages[i], sizeof *messages, desc, FI_ADDR_UNSPEC, &contexts[i]));
	barrier();
	for (int i = 0; i < PARTS && rank == 0; i++) {
		struct message *m = &messages[i];

		m->index = i;
		memset(m->text, i, sizeof m->text);
		POST(fi_send(ep, m, sizeof *m, desc, peer, &contexts[i]));
	}
	completions(PARTS);

	for (int i = 0; i < PARTS; i++) {
#ifdef FIXED
		int place = messages[i].index;
#else
		int place = i;
#endif
		memcpy(whole[place], messages[i].text, sizeof *whole);
	}
	for (int i = 0; i < PARTS; i++)
		expect(whole[i], sizeof *whole, i);
	return finish();
}
