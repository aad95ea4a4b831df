/* Frees device memory as soon as fi_send returns. */
#include "gpu.h"

int main(void)
{
	void *pointer = start_with_gpu();
	struct fid_mr *region = register_as(FI_HMEM_CUDA, pointer);

	POST(fi_send(ep, pointer, LEN, fi_mr_desc(region), peer, &context));
#ifdef FIXED
	next_completion();
	OK(fi_close(&region->fid));
	cudaFree(pointer);
#else
	cudaFree(pointer);
	next_completion();
	OK(fi_close(&region->fid));
#endif
	return finish();
}
