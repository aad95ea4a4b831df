/* FI_HMEM, with TEST_MEMORY=device: what the transfer tests do not reach. It needs libfabric 2.6. */
#include "../fabric/harness.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define MR_DMABUF (1ULL << 40)

enum { LEN = 3 * 4096 };

static void it_is_given_only_to_those_who_ask(void)
{
	struct fi_info *hints = new_hints(), *info;

	hints->caps = FI_MSG;
	OK(fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info));
	CHECK(!(info->caps & FI_HMEM));
	hints->caps |= FI_HMEM;
	EQUAL(fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info), -FI_ENODATA);
	hints->domain_attr->mr_mode |= FI_MR_HMEM;
	EQUAL(fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info), variant == DGRAM ? -FI_ENODATA : 0);
	CHECK(variant == DGRAM || (info->caps & FI_HMEM && info->domain_attr->mr_mode & FI_MR_HMEM));
}

static void atomics_take_every_buffer_on_the_device(void)
{
	uint64_t *words = (uint64_t *)buffer(32, BLANK), *on_device = for_libfabric(words);
	void *context = new_context();

	START(.caps = FI_ATOMIC);
	memcpy(words, (uint64_t[]){7, 9, 7, 0}, 32);

	struct window target = expose(1, words, 8, REMOTE_ACCESS);
	void *desc = descriptor(words, 32);

	if (rank == 0) {
		POST(fi_compare_atomic(me.ep, on_device + 1, 1, desc, on_device + 2, desc, on_device + 3, desc, me.peer[1],
				       target.addr, target.key, FI_UINT64, FI_CSWAP, context));
		done(context);
		EQUAL(words[3], 7);
		EQUAL(fi_atomic(me.ep, on_device, 1, NULL, me.peer[1], target.addr, target.key, FI_UINT64, FI_SUM, NULL), -FI_EFAULT);
	}
	barrier();
	EQUAL(words[0], rank ? 9 : 7);
}

/* Two segments of virtual memory, of which the MR takes the pages around the seam. */
static void a_dmabuf_spans_segments(void)
{
	CUmemAllocationProp prop = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
	struct { int fd; uint64_t offset; size_t len; CUdeviceptr base; } dmabuf = {.offset = 2 * MIB - 4096, .len = LEN};
	struct fi_mr_attr attr = {.mr_iov = (void *)&dmabuf, .iov_count = 1, .access = REMOTE_ACCESS, .iface = FI_HMEM_CUDA};
	CUmemGenericAllocationHandle handle;
	uint8_t *bytes = buffer(LEN, 1), copy[LEN];
	struct fid_mr *mr;

	START(.caps = FI_RMA);
	OK(cuMemAddressReserve(&dmabuf.base, 4 * MIB, 0, 0, 0));
	for (int segment = 1; segment >= 0; segment--) {
		OK(cuMemCreate(&handle, 2 * MIB, &prop, 0));
		OK(cuMemMap(dmabuf.base + segment * 2 * MIB, 2 * MIB, 0, handle, 0));
	}
	OK(cuMemSetAccess(dmabuf.base, 4 * MIB, &(CUmemAccessDesc){prop.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
	OK(cuMemGetHandleForAddressRange(&dmabuf.fd, dmabuf.base, 4 * MIB, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
	OK(fi_mr_regattr(me.domain, &attr, MR_DMABUF, &mr));
	close_later(&mr->fid);

	struct window window = {dmabuf.base + dmabuf.offset, fi_mr_key(mr)};

	dmabuf.len = 4 * MIB;
	EQUAL(fi_mr_regattr(me.domain, &attr, MR_DMABUF, &mr), -FI_EINVAL);
	close(dmabuf.fd);
	broadcast(1, &window, sizeof window);
	if (rank == 0)
		done(WRITE(1, bytes, LEN, window));
	barrier();
	OK(cuMemcpyDtoH(copy, dmabuf.base + dmabuf.offset, LEN));
	if (rank == 1)
		verify(copy, LEN, 1);
}

static void mistakes_are_errors(void)
{
	uint8_t *mapped = buffer(64, 1), *pointer = for_libfabric(mapped);
	struct fid_mr *mr;

	START();
	EQUAL(fi_mr_reg(me.domain, pointer, 64, FI_SEND, 0, 0, 0, &mr, NULL), -FI_EFAULT);
	EQUAL(fi_inject(me.ep, pointer, 8, me.peer[0]), -FI_EFAULT);

	void *desc = descriptor(mapped, 64);

	EQUAL(fi_send(me.ep, pointer, 8, NULL, me.peer[0], new_context()), -FI_EFAULT);
	EQUAL(fi_recv(me.ep, pointer, 8, NULL, FI_ADDR_UNSPEC, new_context()), -FI_EFAULT);
	EQUAL(fi_inject(me.ep, pointer, 8, me.peer[0]), -FI_EFAULT);
	if (variant == DIRECT)
		EQUAL(fi_sendmsg(me.ep, &(struct fi_msg){&(struct iovec){pointer, 8}, &desc, 1, me.peer[0], NULL, 0}, FI_INJECT), -FI_EOPNOTSUPP);
}

/* The program's memory has gone to another allocation only once the MR is closed. */
static void a_registration_keeps_freed_memory_apart(void)
{
	struct iovec iov = {.iov_len = 4 * MIB};
	struct fi_mr_attr attr = {.mr_iov = &iov, .iov_count = 1, .access = REMOTE_ACCESS, .iface = FI_HMEM_CUDA};
	struct fid_mr *mr;
	void *next;

	OPEN_DOMAIN();
	OK(cudaMalloc(&iov.iov_base, iov.iov_len));
	OK(fi_mr_regattr(me.domain, &attr, 0, &mr));
	OK(cudaFree(iov.iov_base));
	OK(cudaMalloc(&next, iov.iov_len));
	CHECK(next != iov.iov_base);
	OK(fi_close(&mr->fid));
	EQUAL(fi_mr_regattr(me.domain, &attr, 0, &mr), -FI_EFAULT);
	OK(cudaMalloc(&next, iov.iov_len));
	CHECK(next == iov.iov_base);
}

static void rdma_to_a_neighbour_makes_no_copying_call(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 2, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};
	uint8_t *target = buffer(MIB, BLANK), *back = buffer(MIB, BLANK);

	START(.caps = FI_RMA);

	struct window window = expose(1, target, MIB, REMOTE_ACCESS);

	if (rank == 0)
		done(WRITE(1, buffer(8, 1), 8, window));
	barrier();
	OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(rules), rules}));
	for (size_t len = 8; rank == 0 && len <= MIB; len *= 2) {
		done(WRITE(1, buffer(len, len), len, window));
		done(READ(1, back, len, window));
		verify(back, len, len);
	}
	barrier();
}

const struct test_case cases[] = {
	BOTH_FABRICS(it_is_given_only_to_those_who_ask, 1),
	DGRAM_CASE(it_is_given_only_to_those_who_ask, 1),
	CASE(atomics_take_every_buffer_on_the_device, 2),
	BOTH_FABRICS(a_dmabuf_spans_segments, 2),
	BOTH_FABRICS(mistakes_are_errors, 1),
	CASE(a_registration_keeps_freed_memory_apart, 1),
	BOTH_FABRICS(rdma_to_a_neighbour_makes_no_copying_call, 2),
	{0},
};
