/* Device memory through libibverbs, by pointer and by dmabuf. */
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "../verbs/node.h"

enum { PAGE = 4096, LEN = 3 * PAGE };

static uint8_t *allocated(void)
{
	void *pointer;

	OK(cudaMalloc(&pointer, MEMORY));
	OK(cudaMemset(pointer, 0, MEMORY));
	return pointer;
}

/* Host memory is written to `device`, which `mr` knows as `iova`, and comes back in a send. */
static void there_and_back(struct node *node, struct ibv_mr *mr, uint64_t iova, const uint8_t *device)
{
	uint8_t found[LEN];

	fill(node->memory, LEN, 7);
	ibv_wr_rdma_write(start(node, 1), mr->rkey, iova);
	ibv_wr_set_sge(node->qpx, node->mr->lkey, (uintptr_t)node->memory, LEN);
	OK(complete(node, node));
	EXPECT(node, 1, SUCCESS);
	OK(cudaMemcpy(found, device, LEN, cudaMemcpyDefault));
	OK(memcmp(found, node->memory, LEN));

	struct node other = OPEN_NODE();

	OK(post_recv(&other, 2, sge(&other, 0, PAGE)));
	OK(post_send(node, &other, 3, (struct ibv_sge){ iova, PAGE, mr->lkey }));
	EXPECT(node, 3, SUCCESS);
	EXPECT(&other, 2, SUCCESS);
	OK(memcmp(other.memory, node->memory, PAGE));
	OK(ibv_dereg_mr(mr));
}

static void a_device_pointer_is_registered(void)
{
	struct node node = OPEN_NODE();
	uint8_t *device = allocated() + 100;
	struct ibv_mr *mr = ibv_reg_mr(node.pd, device, LEN, RIGHTS);

	CHECK(mr);
	there_and_back(&node, mr, (uintptr_t)device, device);
}

static void a_dmabuf_is_registered_and_may_be_closed_at_once(void)
{
	struct node node = OPEN_NODE();
	uint8_t *device = allocated() + PAGE;
	int fd;

	OK(cuMemGetHandleForAddressRange(&fd, (CUdeviceptr)device, 2 * LEN, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
	REFUSED(ibv_reg_dmabuf_mr(node.pd, PAGE, 2 * LEN, PAGE, fd, RIGHTS), EINVAL);
	struct ibv_mr *mr = ibv_reg_dmabuf_mr(node.pd, PAGE, LEN, 0x7000, fd, RIGHTS);

	CHECK(mr);
	OK(close(fd));
	there_and_back(&node, mr, 0x7000, device + PAGE);
}

static void what_is_no_dmabuf_is_refused(void)
{
	struct node node = OPEN_NODE();

	REFUSED(ibv_reg_dmabuf_mr(node.pd, 0, PAGE, 0, -1, RIGHTS), EBADF);
	REFUSED(ibv_reg_dmabuf_mr(node.pd, 0, PAGE, 0, memfd_create("other", 0), RIGHTS), EINVAL);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(a_device_pointer_is_registered),
		CASE(a_dmabuf_is_registered_and_may_be_closed_at_once),
		CASE(what_is_no_dmabuf_is_refused),
	};

	return RUN_CASES(cases, argc, argv);
}
