/* What the programs here add to pair.h: a buffer on a GPU. They declare the CUDA that they use, and so need no headers. */
#define USES_GPU
#include "../pair.h"

int cudaMalloc(void **pointer, size_t len);
int cudaFree(void *pointer);
int cudaMemset(void *pointer, int value, size_t len);
int cudaMemcpy(void *to, const void *from, size_t len, int kind);

enum { LEN = 32, DEVICE_TO_HOST = 2 };

static char on_host[LEN];
static struct fi_context2 context;

/* Rank 1 takes one message of ones, and ends. Rank 0 gets device memory that holds it. */
static inline void *start_with_gpu(void)
{
	void *pointer;

	start(EFA, on_host, LEN);
	if (rank == 1) {
		POST(fi_recv(ep, on_host, LEN, desc, FI_ADDR_UNSPEC, &context));
		next_completion();
		expect(on_host, LEN, 1);
		exit(finish());
	}
	if (cudaMalloc(&pointer, LEN) || cudaMemset(pointer, 1, LEN))
		FAIL("there is no GPU");
	return pointer;
}

static inline struct fid_mr *register_as(enum fi_hmem_iface iface, void *pointer)
{
	struct fi_mr_attr attr = {.mr_iov = &(struct iovec){pointer, LEN}, .iov_count = 1, .access = FI_SEND, .iface = iface};
	struct fid_mr *region;

	OK(fi_mr_regattr(domain, &attr, 0, &region));
	return region;
}
