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
			int pending = 2;

			memset(m.data, round, sizeof m.data);
			write_to_peer(m.data, sizeof m.data, &contexts[0]);
#ifdef FIXED
			next_completion();
			pending--;
#endif
			m.flag = round;
			write_to_peer(&m.flag, sizeof m.flag, &contexts[1]);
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
