/* Registers a buffer for one send, and closes the region as soon as fi_send returns. */
#include "pair.h"

static char message[1024];

int main(void)
{
	struct fi_context2 context;

	start(EFA_DIRECT, message, sizeof message);
	if (rank == 0) {
		struct fid_mr *region = register_memory(message, sizeof message);

		memset(message, 1, sizeof message);
		POST(fi_send(ep, message, sizeof message, fi_mr_desc(region), peer, &context));
#ifdef FIXED
		next_completion();
		OK(fi_close(&region->fid));
#else
		OK(fi_close(&region->fid));
		next_completion();
#endif
	} else {
		POST(fi_recv(ep, message, sizeof message, desc, FI_ADDR_UNSPEC, &context));
		next_completion();
		expect(message, sizeof message, 1);
	}
	return finish();
}
