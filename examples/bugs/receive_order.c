/* Takes the first completion to be that of the first receive, though a short message can end before a long one. */
#include "pair.h"

static struct {
	char body[12000], trailer[8];
} m;

int main(void)
{
	struct fi_context2 body, trailer;

	start(EFA, &m, sizeof m);
	if (rank == 1) {
		POST(fi_recv(ep, m.body, sizeof m.body, desc, FI_ADDR_UNSPEC, &body));
		POST(fi_recv(ep, m.trailer, sizeof m.trailer, desc, FI_ADDR_UNSPEC, &trailer));
	}
	barrier();
	if (rank == 0) {
		POST(fi_send(ep, m.body, sizeof m.body, desc, peer, &body));
		next_completion();
		POST(fi_send(ep, m.trailer, sizeof m.trailer, desc, peer, &trailer));
		next_completion();
		return finish();
	}
	for (int i = 0; i < 2; i++) {
		struct fi_cq_data_entry entry = next_completion();
#ifdef FIXED
		int is_body = entry.op_context == &body;
#else
		int is_body = i == 0;
#endif
		if (entry.len != (is_body ? sizeof m.body : sizeof m.trailer))
			FAIL("wrong data: the %s has %zu bytes", is_body ? "body" : "trailer", entry.len);
	}
	return finish();
}
