/* Registers device memory as host memory. */
#include "gpu.h"

int main(void)
{
	void *pointer = start_with_gpu();
#ifdef FIXED
	struct fid_mr *region = register_as(FI_HMEM_CUDA, pointer);
#else
	struct fid_mr *region = register_as(FI_HMEM_SYSTEM, pointer);
#endif

	POST(fi_send(ep, pointer, LEN, fi_mr_desc(region), peer, &context));
	next_completion();
	OK(fi_close(&region->fid));
	return finish();
}
