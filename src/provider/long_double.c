/* Arithmetic on long double, which Rust lacks. Values travel as 16 bytes. */
#include <string.h>

struct bytes { unsigned char at[16]; };
_Static_assert(sizeof(long double) == sizeof(struct bytes), "a 64-bit Linux ABI");

static long double load(struct bytes bytes)
{
	long double value;
	memcpy(&value, &bytes, sizeof value);
	return value;
}

/* x87 leaves six bytes unwritten, so start from zeros. */
static struct bytes store(long double value)
{
	volatile union { struct bytes bytes; long double value; } both = {{{0}}};
	both.value = value;
	return both.bytes;
}

struct bytes softefa_ld_from_int(int n) { return store(n); }
struct bytes softefa_ld_add(struct bytes a, struct bytes b) { return store(load(a) + load(b)); }
struct bytes softefa_ld_sub(struct bytes a, struct bytes b) { return store(load(a) - load(b)); }
struct bytes softefa_ld_mul(struct bytes a, struct bytes b) { return store(load(a) * load(b)); }
int softefa_ld_less_or_equal(struct bytes a, struct bytes b) { return load(a) <= load(b); }
