/* Leaves the descriptor out, as fabric efa allows for host memory. */
#include "gpu.h"

int main(void)
{
	void *pointer = start_with_gpu();
	struct fid_mr *region = register_as(FI_HMEM_CUDA, pointer);

#ifdef FIXED
	POST(fi_send(ep, pointer, LEN, fi_mr_desc(region), peer, &context));
#else
	POST(fi_send(ep, pointer, LEN, NULL, peer, &context));
#endif
	next_completion();
	OK(fi_close(&region->fid));
	return finish();
}
