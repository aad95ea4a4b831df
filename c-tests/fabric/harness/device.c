/*
 * With TEST_MEMORY=device, buffers lie on a GPU. A test sees them through gdrcopy's mapping, and libfabric is given their
 * device pointers.
 */
#include "internal.h"

#include <dlfcn.h>

#define ARENA (4 * GIB)

static uint8_t *mapping, *device;

bool uses_device(void)
{
	return getenv("TEST_MEMORY") && variant != DGRAM;
}

static void *function(const char *library, const char *name)
{
	void *found = dlsym(dlopen(library, RTLD_NOW), name);

	CHECK(found);
	return found;
}

#define CALL(library, name, ...) ((long (*)())function(library, #name))(__VA_ARGS__)

void *allocate_on_device(size_t size)
{
	static atomic_size_t used;

	if (!mapping) {
		long gdr = CALL("libgdrapi.so", gdr_open), handle;

		OK((int)CALL("libcudart.so", cudaMalloc, &device, ARENA));
		OK((int)CALL("libgdrapi.so", gdr_pin_buffer_v2, gdr, device, ARENA, 0, &handle));
		OK((int)CALL("libgdrapi.so", gdr_map, gdr, handle, &mapping, ARENA));
	}
	size_t start = atomic_fetch_add(&used, (size + 15) / 16 * 16);

	CHECK(start + size <= ARENA);
	return mapping + start;
}

void *for_libfabric(void *buf)
{
	return mapping && (uintptr_t)buf - (uintptr_t)mapping < ARENA ? device + ((uint8_t *)buf - mapping) : buf;
}

void *for_the_test(void *buf)
{
	/* A provider that gave back the mapping would pass unseen. */
	CHECK(for_libfabric(buf) == buf);
	return mapping && (uintptr_t)buf - (uintptr_t)device < ARENA ? mapping + ((uint8_t *)buf - device) : buf;
}
