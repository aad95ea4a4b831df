/* Writes 100,000 records with care, and then one summary and its flag without waiting between them. */
#include "pair.h"

enum { RECORDS = 100000 };

static struct {
	char record[64], summary[8];
	atomic_long flag;
} m;

int main(void)
{
	struct fi_context2 contexts[2];
	int pending = 2;

	start(EFA, &m, sizeof m);
	if (rank == 1) {
		while (!m.flag)
			progress();
		expect(m.summary, sizeof m.summary, 1);
		return finish();
	}
	for (int i = 0; i < RECORDS; i++) {
		write_to_peer(m.record, sizeof m.record, &contexts[0]);
		next_completion();
	}
	write_to_peer(memset(m.summary, 1, sizeof m.summary), sizeof m.summary, &contexts[0]);
#ifdef FIXED
	next_completion();
	pending--;
#endif
	m.flag = 1;
	write_to_peer(&m.flag, sizeof m.flag, &contexts[1]);
	completions(pending);
	return finish();
}
