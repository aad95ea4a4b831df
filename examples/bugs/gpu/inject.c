/* Injects whatever is small, wherever it lies. */
#include "gpu.h"

int main(void)
{
	void *pointer = start_with_gpu();
	struct fid_mr *region = register_as(FI_HMEM_CUDA, pointer);

#ifdef FIXED
	cudaMemcpy(on_host, pointer, LEN, DEVICE_TO_HOST);
	POST(fi_inject(ep, on_host, LEN, peer));
#else
	POST(fi_inject(ep, pointer, LEN, peer));
#endif
	OK(fi_close(&region->fid));
	return finish();
}
