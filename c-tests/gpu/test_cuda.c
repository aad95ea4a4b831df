/* The stand-in for CUDA, through NVIDIA's headers, under `softefa run --instance p5en`. */
#include "../fabric/harness.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>

static const CUmemAllocationProp shareable = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
	.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, .location.type = CU_MEM_LOCATION_TYPE_DEVICE};

static void holds(const void *pointer, size_t len, uint64_t seed)
{
	uint8_t *copy = buffer(len, BLANK);

	OK(cudaMemcpy(copy, pointer, len, cudaMemcpyDeviceToHost));
	verify_buffer(copy, len, seed);
}

static void devices_are_the_instances(void)
{
	struct cudaDeviceProp prop;
	char id[16];
	int value;

	setenv("CUDA_VISIBLE_DEVICES", "3, 0,9,1", 1);
	OK(cudaRuntimeGetVersion(&value));
	EQUAL(value / 1000, CUDA_VERSION / 1000);
	OK(cudaGetDeviceCount(&value));
	EQUAL(value, 2);
	OK(cudaGetDeviceProperties(&prop, 0));
	CHECK(strstr(prop.name, "H200") && prop.pciBusID == 0x73 && prop.major == 9 && prop.gpuDirectRDMASupported);
	OK(cuDeviceGetPCIBusId(id, sizeof id, 1));
	CHECK(!strcmp(id, "0000:59:00.0"));
	OK(cudaDeviceGetByPCIBusId(&value, "59:00.0"));
	EQUAL(value, 1);
	EQUAL(cudaSetDevice(2), cudaErrorInvalidDevice);
	EQUAL(cudaGetLastError(), cudaErrorInvalidDevice);
	OK(cudaGetLastError());
}

static void *allocate_with_no_context(void *pointer)
{
	EQUAL(cuMemAlloc(pointer, 8), CUDA_ERROR_INVALID_CONTEXT);
	return NULL;
}

static void each_thread_has_its_context(void)
{
	CUdeviceptr pointer;
	CUcontext context;
	CUdevice device;
	pthread_t thread;

	EQUAL(cuDeviceGet(&device, 0), CUDA_ERROR_NOT_INITIALIZED);
	OK(cuInit(0));
	allocate_with_no_context(&pointer);
	OK(cudaFree(NULL));
	OK(cuDevicePrimaryCtxRetain(&context, 5));
	OK(cuCtxPushCurrent(context));
	OK(cuMemAlloc(&pointer, 8));
	OK(cuPointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer));
	EQUAL(device, 5);
	OK(cuCtxPopCurrent(&context));
	OK(cuCtxGetDevice(&device));
	EQUAL(device, 0);
	OK(pthread_create(&thread, NULL, allocate_with_no_context, &pointer));
	OK(pthread_join(thread, NULL));
}

static void small_allocations_are_packed(void)
{
	uint8_t *first, *second, *large;
	CUdeviceptr start;
	size_t len, before, after;

	OK(cudaMemGetInfo(&before, &len));
	OK(cudaMalloc((void **)&first, 100));
	OK(cudaMalloc((void **)&second, 300));
	OK(cudaMalloc((void **)&large, MIB + 1));
	CHECK(second == first + 256 && (uintptr_t)large % (2 * MIB) == 0);
	OK(cuMemGetAddressRange(&start, &len, (CUdeviceptr)second + 299));
	CHECK(start == (CUdeviceptr)second && len == 300);
	EQUAL(cudaMemset(first, 0, 257), cudaErrorInvalidValue);
	EQUAL(cudaFree(second + 1), cudaErrorInvalidValue);
	OK(cudaFree(first) | cudaFree(second) | cudaFree(large));
	EQUAL(cudaFree(first), cudaErrorInvalidValue);
	OK(cudaMemGetInfo(&after, &len));
	EQUAL(after, before);
	EQUAL(cudaMalloc((void **)&large, SIZE_MAX), cudaErrorMemoryAllocation);
}

static void the_cpu_faults_on_a_device_pointer(void)
{
	volatile char *pointer;
	int status;

	OK(cudaMalloc((void **)&pointer, 8));
	if (!fork())
		signal(SIGSEGV, SIG_DFL), _exit(cudaFree(NULL) == cudaErrorInitializationError ? *pointer : 1);
	wait(&status);
	CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

static void copies_go_every_way(void)
{
	uint8_t *one, *other, *pinned, *plain = buffer(MIB, 1);
	struct cudaPointerAttributes attributes;
	cudaEvent_t events[2];
	cudaStream_t stream;
	float milliseconds;

	OK(cudaMalloc((void **)&one, MIB) | cudaMalloc((void **)&other, MIB) | cudaMallocHost((void **)&pinned, MIB));
	OK(cudaStreamCreate(&stream) | cudaEventCreate(events) | cudaEventCreate(events + 1));
	OK(cudaEventRecord(events[0], stream));
	OK(cudaMemcpyAsync(one, plain, MIB, cudaMemcpyHostToDevice, stream));
	OK(cudaMemcpy2DAsync(other, 1024, one, 1024, 1024, 1024, cudaMemcpyDefault, stream));
	OK(cudaEventRecord(events[1], stream) | cudaStreamSynchronize(stream));
	OK(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
	CHECK(milliseconds > 0);
	holds(other, MIB, 1);
	OK(cuMemsetD32((CUdeviceptr)one, 0xeeeeeeee, MIB / 4));
	holds(one, MIB, BLANK);
	EQUAL(cudaMemcpy(plain, pinned, 8, cudaMemcpyHostToDevice), cudaErrorInvalidValue);
	OK(cudaStreamDestroy(stream));
	EQUAL(cudaStreamSynchronize(stream), cudaErrorInvalidResourceHandle);

	struct { void *pointer; enum cudaMemoryType type; } kinds[] = {
		{plain, cudaMemoryTypeUnregistered}, {pinned + 1, cudaMemoryTypeHost}, {one + 1, cudaMemoryTypeDevice}};

	for (size_t i = 0; i < COUNT(kinds); i++) {
		unsigned type[2] = {9, 9};

		OK(cudaPointerGetAttributes(&attributes, kinds[i].pointer));
		OK(cuPointerGetAttributes(1, &(CUpointer_attribute){CU_POINTER_ATTRIBUTE_MEMORY_TYPE}, &(void *){type}, (CUdeviceptr)kinds[i].pointer));
		CHECK(attributes.type == kinds[i].type && type[0] == i && type[1] == 9);
	}
	OK(cudaHostRegister(plain, MIB, 0));
	EQUAL(cudaHostRegister(plain + 8, 8, 0), cudaErrorHostMemoryAlreadyRegistered);
	OK(cudaHostUnregister(plain) | cudaFreeHost(pinned));
}

static CUdeviceptr mapped_twice(CUmemGenericAllocationHandle handle)
{
	CUdeviceptr start;

	OK(cuMemAddressReserve(&start, 4 * MIB, 0, 0, 0));
	OK(cuMemMap(start, 2 * MIB, 0, handle, 0) | cuMemMap(start + 2 * MIB, 2 * MIB, 0, handle, 0));
	EQUAL(cuMemsetD8(start, 0, 1), CUDA_ERROR_INVALID_VALUE);
	OK(cuMemSetAccess(start, 4 * MIB, &(CUmemAccessDesc){shareable.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
	return start;
}

static void virtual_memory_lasts_while_it_is_mapped(void)
{
	CUmemGenericAllocationHandle handle, again;
	size_t len, before, after;

	OK(cudaMemGetInfo(&before, &len));
	EQUAL(cuMemCreate(&handle, MIB, &shareable, 0), CUDA_ERROR_INVALID_VALUE);
	OK(cuMemCreate(&handle, 2 * MIB, &shareable, 0));

	CUdeviceptr start = mapped_twice(handle), segment;

	OK(cuMemRelease(handle));
	OK(cuMemcpyHtoD(start + 2 * MIB - 8, buffer(16, 1), 16));
	holds((void *)(start + 4 * MIB - 8), 8, 1);
	OK(cuMemGetAddressRange(&segment, &len, start + 3 * MIB));
	CHECK(segment == start + 2 * MIB && len == 2 * MIB);
	OK(cuMemRetainAllocationHandle(&again, (void *)start));
	CHECK(again == handle);
	OK(cuMemRelease(again));
	EQUAL(cuMemAddressFree(start, 4 * MIB), CUDA_ERROR_INVALID_VALUE);
	OK(cuMemUnmap(start, 4 * MIB) | cuMemAddressFree(start, 4 * MIB) | cudaMemGetInfo(&after, &len));
	EQUAL(after, before);
}

static void another_process_opens_a_handle(void)
{
	struct { cudaIpcMemHandle_t ipc; int pid, fd; } shared = {.pid = getpid()};
	CUmemGenericAllocationHandle handle;
	char path[64];
	void *pointer;

	OK(cudaMalloc(&pointer, 100) | cudaMalloc(&pointer, 100) | cudaIpcGetMemHandle(&shared.ipc, pointer));
	OK(cuMemCreate(&handle, 2 * MIB, &shareable, 0));
	OK(cuMemExportToShareableHandle(&shared.fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
	broadcast(0, &shared, sizeof shared);
	sprintf(path, "/proc/%d/fd/%d", shared.pid, shared.fd);
	if (rank == 1) {
		OK(cudaIpcOpenMemHandle(&pointer, shared.ipc, cudaIpcMemLazyEnablePeerAccess));
		OK(cuMemImportFromShareableHandle(&handle, (void *)(long)fileno(fopen(path, "r")), CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
	}
	CUdeviceptr start = mapped_twice(handle);

	if (rank == 1) {
		OK(cudaMemcpy(pointer, buffer(100, 1), 100, cudaMemcpyDefault) | cuMemcpyHtoD(start, buffer(100, 2), 100));
		OK(cudaIpcCloseMemHandle(pointer));
	}
	barrier_asleep();
	if (rank == 0)
		holds(pointer, 100, 1), holds((void *)start, 100, 2);
}

static void entry_points_have_their_present_forms(void)
{
	enum cudaDriverEntryPointQueryResult status;
	CUresult (*allocate)(CUdeviceptr *, size_t);
	CUdeviceptr pointer;

	OK(cudaGetDriverEntryPointByVersion("cuMemAlloc", (void **)&allocate, 12000, 0, &status));
	OK(allocate(&pointer, 5 * GIB));
	OK(cudaGetDriverEntryPointByVersion("cuGraphCreate", (void **)&allocate, 12000, 0, &status));
	CHECK(!allocate && status == cudaDriverEntryPointSymbolNotFound);
}

static void launch(void)
{
	EQUAL(cudaLaunchKernel(launch, (dim3){1, 1, 1}, (dim3){1, 1, 1}, NULL, 0, 0), cudaErrorNoKernelImageForDevice);
}

static void a_kernel_is_refused_in_words(void)
{
	CHECK(strstr(stderr_of(launch), "needs a kernel"));
	CHECK(strstr(cudaGetErrorString(cudaGetLastError()), "runs no kernels"));
}

const struct test_case cases[] = {
	CASE(devices_are_the_instances, 1),
	CASE(each_thread_has_its_context, 1),
	CASE(small_allocations_are_packed, 1),
	CASE(the_cpu_faults_on_a_device_pointer, 1),
	CASE(copies_go_every_way, 1),
	CASE(virtual_memory_lasts_while_it_is_mapped, 1),
	CASE(another_process_opens_a_handle, 2),
	CASE(entry_points_have_their_present_forms, 1),
	CASE(a_kernel_is_refused_in_words, 1),
	{0},
};
