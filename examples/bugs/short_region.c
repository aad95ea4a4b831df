/* Sends a header and its payload with the descriptor of a region that holds only the header. */
#include "pair.h"

static struct {
	char header[64], payload[1024];
} message;

int main(void)
{
	struct fi_context2 context;

	start(EFA_DIRECT, &message, sizeof message);
	if (rank == 0) {
#ifdef FIXED
		struct fid_mr *region = register_memory(&message, sizeof message);
#else
		struct fid_mr *region = register_memory(&message, sizeof message.header);
#endif
		memset(&message, 1, sizeof message);
		POST(fi_send(ep, &message, sizeof message, fi_mr_desc(region), peer, &context));
		next_completion();
		OK(fi_close(&region->fid));
	} else {
		POST(fi_recv(ep, &message, sizeof message, desc, FI_ADDR_UNSPEC, &context));
		next_completion();
		expect(message.payload, sizeof message.payload, 1);
	}
	return finish();
}
