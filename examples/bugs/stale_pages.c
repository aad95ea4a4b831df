/* Keeps a region for an address, though the memory there has been unmapped and mapped anew. */
#include "pair.h"

enum { SIZE = 4096 };

static char inbox[SIZE];

int main(void)
{
	struct fi_context2 context;
	struct fid_mr *region = NULL;
	char *buffer = NULL;

	start(EFA_DIRECT, inbox, SIZE);
	for (int round = 1; round <= 2; round++) {
		if (rank == 1) {
			POST(fi_recv(ep, inbox, SIZE, desc, FI_ADDR_UNSPEC, &context));
			next_completion();
			expect(inbox, SIZE, round);
			continue;
		}
		buffer = mmap(buffer, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (buffer ? MAP_FIXED : 0), -1, 0);
#ifdef FIXED
		if (region)
			OK(fi_close(&region->fid));
		region = NULL;
#endif
		if (!region)
			region = register_memory(buffer, SIZE);
		POST(fi_send(ep, memset(buffer, round, SIZE), SIZE, fi_mr_desc(region), peer, &context));
		next_completion();
	}
	if (region)
		OK(fi_close(&region->fid));
	return finish();
}
