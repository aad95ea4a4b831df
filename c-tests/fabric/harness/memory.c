/* Buffers, their patterns, and their registration. */
#include "internal.h"

#include <sys/param.h>

enum { BLANK_BYTE = 0xee };

const size_t sizes[] = {
	0, 1, 7, 8, 31, 32, 33, 64, 255, 4095, 4096, 4097, PACKET_SIZE, PACKET_SIZE + 1,
	64 * KIB - 1, 64 * KIB, 64 * KIB + 1, 300001, MIB, 3 * MIB + 5,
};
const size_t size_classes[] = {24, 40000, MIB + 3};

void *allocate(size_t size)
{
	void *memory = calloc(1, size);

	CHECK(memory);
	return memory;
}

void fill(void *buf, size_t len, uint64_t seed)
{
	if (seed == BLANK) {
		memset(buf, BLANK_BYTE, len);
		return;
	}
	for (size_t at = 0; at < len; at += 8) {
		uint64_t word = (seed * 0x9e3779b97f4a7c15 + at) * 0xbf58476d1ce4e5b9;

		word ^= word >> 29;
		memcpy((uint8_t *)buf + at, &word, MIN(8, len - at));
	}
}

static uint8_t *filled(uint8_t *buf, size_t len, uint64_t seed)
{
	fill(buf, len, seed);
	fill(buf + len, GUARD, BLANK);
	return buf;
}

uint8_t *host_buffer(size_t len, uint64_t seed)
{
	return filled(allocate(len + GUARD), len, seed);
}

uint8_t *buffer(size_t len, uint64_t seed)
{
	return uses_device() ? filled(allocate_on_device(len + GUARD), len, seed) : host_buffer(len, seed);
}

static void compare(const uint8_t *got, const uint8_t *want, size_t len)
{
	if (!memcmp(got, want, len))
		return;
	for (size_t at = 0; at < len; at++)
		if (got[at] != want[at])
			fail("byte %zu of %zu is %#x, not %#x", at, len, got[at], want[at]);
	fail("%zu bytes were still changing", len);
}

static void verify_padded(const void *buf, size_t len, uint64_t seed, size_t padding)
{
	uint8_t *want = host_buffer(len, seed);

	compare(buf, want, len + padding);
	free(want);
}

void verify(const void *buf, size_t len, uint64_t seed)
{
	verify_padded(buf, len, seed, 0);
}

void verify_buffer(const void *buf, size_t len, uint64_t seed)
{
	verify_padded(buf, len, seed, GUARD);
}

/* memcmp will not do: it reads a differing byte twice, and says "equal" if it has since landed. */
bool has_landed(const uint8_t *buf, const uint8_t *want, size_t len)
{
	typedef uint64_t __attribute__((aligned(1), may_alias)) word;
	size_t at = 0;

	while (at + 8 <= len && *(const volatile word *)(buf + at) == *(const word *)(want + at))
		at += 8;
	while (at < len && *(const volatile uint8_t *)(buf + at) == want[at])
		at++;
	return at == len;
}

struct vector scatter(size_t len, size_t count, uint64_t seed)
{
	struct vector vector = {.count = MIN(count, MAX_PIECES)};
	uint8_t *whole = host_buffer(len, seed);

	for (size_t i = 0, at = 0; i < vector.count; i++) {
		size_t piece = i + 1 == vector.count ? len - at : (len - at) / 3;

		vector.iov[i].iov_base = memcpy(buffer(piece, BLANK), whole + at, piece);
		vector.iov[i].iov_len = piece;
		at += piece;
	}
	free(whole);
	return vector;
}

void verify_vector(const struct vector *vector, uint64_t seed)
{
	size_t len = 0;

	for (size_t i = 0; i < vector->count; i++)
		len += vector->iov[i].iov_len;

	struct vector want = scatter(len, vector->count, seed);

	for (size_t i = 0; i < want.count; i++) {
		compare(vector->iov[i].iov_base, want.iov[i].iov_base, want.iov[i].iov_len + GUARD);
		if (!uses_device())
			free(want.iov[i].iov_base);
	}
}

struct fid_mr *register_memory(void *buf, size_t len, uint64_t access)
{
	static atomic_uint next_key;
	struct fid_mr *mr;
	struct iovec iov = {for_libfabric(buf), MAX(len, 1)};
	struct fi_mr_attr attr = {.mr_iov = &iov, .iov_count = 1, .access = access, .requested_key = ++next_key,
				  .iface = iov.iov_base == buf ? FI_HMEM_SYSTEM : FI_HMEM_CUDA};

	OK(fi_mr_regattr(me.domain, &attr, 0, &mr));
	return mr;
}

void *descriptor(void *buf, size_t len)
{
	if (!buf || (!(me.info->domain_attr->mr_mode & FI_MR_LOCAL) && for_libfabric(buf) == buf))
		return NULL;

	struct fid_mr *mr = register_memory(buf, len, LOCAL_ACCESS);

	close_later(&mr->fid);
	return fi_mr_desc(mr);
}

struct window window_of(struct fid_mr *mr, void *buf)
{
	bool virtual = me.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;

	return (struct window){virtual ? (uintptr_t)for_libfabric(buf) : 0, fi_mr_key(mr)};
}

struct window expose(int root, void *buf, size_t len, uint64_t access)
{
	struct window window = {0};

	if (rank == root) {
		struct fid_mr *mr = register_memory(buf, len, access);

		close_later(&mr->fid);
		window = window_of(mr, buf);
	}
	broadcast(root, &window, sizeof window);
	return window;
}

struct window offset(struct window window, int64_t by)
{
	return (struct window){window.addr + by, window.key};
}
