/* Tries a failed write again, and reads its error into an entry that holds whatever was there before. */
#define SURVIVES_ERRORS
#include "pair.h"

static char data[64];

int main(void)
{
	struct fi_context2 context;
	struct fi_cq_err_entry error;
	ssize_t count;

	start(EFA, data, sizeof data);
	for (int done = 0; rank == 0 && done < ROUNDS; done += count == 1) {
		write_to_peer(data, sizeof data, &context);
		while ((count = fi_cq_read(cq, &error, 1)) == -FI_EAGAIN)
			sched_yield();
#ifdef FIXED
		memset(&error, 0, sizeof error);
#else
		/* As an earlier call might leave the stack. */
		memset(&error, 0x5a, sizeof error);
#endif
		if (count == -FI_EAVAIL)
			OK(fi_cq_readerr(cq, &error, 0));
	}
	return finish();
}
