/* Reads and writes that succeed. Rank 0 is the initiator. */
#include "harness.h"

#include <sys/mman.h>

#define CQ_DATA 0xc0ffee11u

enum { LARGEST = 4 << 20 };

static uint8_t *target;
static struct window window;

/* Rank 1 exposes LARGEST bytes, which start at an odd address. */
static void start(void)
{
	START(.caps = FI_RMA);
	target = buffer(LARGEST + 1, BLANK) + 1;
	window = expose(1, target, LARGEST, REMOTE_ACCESS);
}

static struct vector local_buffers(enum form form, size_t len, uint64_t seed)
{
	bool gathers = variant != DIRECT && (form == VECTOR || form == MESSAGE);

	return scatter(len, gathers ? MAX_PIECES : 1, seed);
}

static void expect_write_with_data(size_t len, uint64_t data)
{
	struct completion c = done(NULL);

	EQUAL(c.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
	EQUAL(c.data, data);
	EQUAL(c.len, len);
}

static void write_once(enum form form, size_t len, uint64_t seed)
{
	note("form %d, %zu bytes", form, len);
	fill(target, len + GUARD, BLANK);
	barrier();
	if (rank == 0) {
		struct vector out = local_buffers(form, len, seed);
		void *write = WRITE(1, NULL, 0, window, .vector = &out, .form = form,
				    .data = CQ_DATA,
				    .flags = form == MESSAGE ? FI_REMOTE_CQ_DATA : 0);

		if (form >= INJECT)
			fill(out.iov[0].iov_base, len, BLANK);
		else
			EQUAL(done(write).flags, FI_RMA | FI_WRITE);
	} else if (form == MESSAGE || form == DATA || form == INJECT_DATA) {
		expect_write_with_data(len, CQ_DATA);
		verify_buffer(target, len, seed);
	} else {
		wait_for_bytes(target, len, seed);
	}
	barrier();
}

static void write_forms(void)
{
	start();
	for (enum form form = SIMPLE; form <= (variant == DIRECT ? DATA : INJECT_DATA); form++)
		for (size_t i = 0; i < COUNT(sizes); i++)
			if (form < INJECT || sizes[i] <= me.info->tx_attr->inject_size)
				write_once(form, sizes[i], 1 + form * COUNT(sizes) + i);
}

static void read_forms(void)
{
	start();
	fill(target, LARGEST, 1);
	barrier();
	for (enum form form = SIMPLE; rank == 0 && form <= MESSAGE; form++) {
		for (size_t i = 0; i < COUNT(sizes); i++) {
			struct vector in = local_buffers(form, sizes[i], BLANK);

			note("form %d, %zu bytes", form, sizes[i]);
			EQUAL(done(READ(1, NULL, 0, window, .vector = &in, .form = form)).flags,
			      FI_RMA | FI_READ);
			verify_vector(&in, 1);
		}
	}
}

static void no_local_buffer(void)
{
	start();
	if (rank == 0) {
		done(WRITE(1, NULL, 0, window));
		done(READ(1, NULL, 0, window));
		done(WRITE(1, NULL, 0, window, .flags = FI_REMOTE_CQ_DATA, .data = 5));
	} else {
		expect_write_with_data(0, 5);
		verify_buffer(target, LARGEST, BLANK);
	}
}

static void completion_levels(void)
{
	const uint64_t levels[] = {FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE,
				   FI_INJECT};

	start();
	for (size_t i = 0; i < COUNT(levels) - (variant == DIRECT); i++) {
		size_t len = levels[i] == FI_INJECT ? 4096 : 200000;
		uint8_t *out = buffer(len, i + 1);

		note("flags %#llx", (unsigned long long)levels[i]);
		if (rank == 0) {
			void *write = WRITE(1, out, len, window, .flags = levels[i]);

			if (levels[i] == FI_INJECT)
				fill(out, len, BLANK);
			done(write);
			fill(out, len, BLANK);
		}
		barrier();
		if (rank == 1 && levels[i] == FI_DELIVERY_COMPLETE)
			verify_buffer(target, len, i + 1);
		else if (rank == 1)
			wait_for_bytes(target, len, i + 1);
		fill(target, len, BLANK);
		barrier();
	}
}

/* More operations than the queue holds, in batches joined by FI_MORE. */
static void many_in_flight(void)
{
	enum { SLOTS = 5008, SLOT = 40, BATCH = 16 };
	static void *ops[SLOTS];
	uint8_t *out = buffer(SLOTS * SLOT, 1), *in = buffer(SLOTS * SLOT, BLANK);

	start();
	for (int reading = 0; rank == 0 && reading < 2; reading++) {
		for (int i = 0; i < SLOTS; i++) {
			uint64_t more = (i + 1) % BATCH ? FI_MORE : 0;
			struct window slot = offset(window, i * SLOT);

			ops[i] = reading ? READ(1, in + i * SLOT, SLOT, slot, .flags = more)
					 : WRITE(1, out + i * SLOT, SLOT, slot,
						 .flags = more | FI_DELIVERY_COMPLETE);
		}
		for (int i = 0; i < SLOTS; i++)
			done(ops[i]);
	}
	barrier();
	verify_buffer(rank ? target : in, SLOTS * SLOT, 1);
}

static void write_data_leaves_receives_alone(void)
{
	enum { WRITES = 200 };
	uint8_t *in = buffer(8, BLANK);
	bool seen[WRITES] = {0};

	start();

	void *recv = RECV(ANY_RANK, in, 8);

	barrier();
	for (int i = 0; i < WRITES; i++) {
		if (rank == 0) {
			done(WRITE(1, buffer(8, i + 1), 8, offset(window, i * 8), .form = DATA,
				   .data = i));
			continue;
		}

		uint64_t n = done(NULL).data;

		CHECK(n < WRITES && !seen[n]);
		seen[n] = true;
		verify(target + n * 8, 8, n + 1);
	}
	done(SEND(!rank, buffer(8, 1), 8));
	received(recv, in, 8, 1);
}

/* The target makes no libfabric call from before the first access until after the last. */
static void access_idle_target(uint8_t *memory, size_t len, bool computing)
{
	uint8_t *in = buffer(len, BLANK);
	volatile uint8_t *flag = buffer(1, BLANK);
	struct window flag_window = expose(1, (void *)flag, 1, FI_REMOTE_WRITE);

	fill(memory, len, 1);
	window = expose(1, memory, len, REMOTE_ACCESS);
	barrier_asleep();
	if (rank == 0) {
		done(READ(1, in, len, window));
		verify_buffer(in, len, 1);
		done(WRITE(1, buffer(len, 2), len, window, .flags = FI_DELIVERY_COMPLETE));
		done(WRITE(1, memset(in, 0, 1), 1, flag_window));
	}
	while (rank == 1 && computing && *flag)
		;
	barrier_asleep();
	if (rank == 1)
		verify(memory, len, 2);
}

static void idle_target(bool computing)
{
	uint8_t stack[100000];
	int fd = memfd_create("window", MFD_CLOEXEC);
	const int rw = PROT_READ | PROT_WRITE;

	OK(ftruncate(fd, MIB));
	START(.caps = FI_RMA);
	note("heap");
	access_idle_target(buffer(24, BLANK), 24, computing);
	access_idle_target(buffer(LARGEST, BLANK), LARGEST, computing);
	note("stack");
	access_idle_target(stack, sizeof stack, computing);
	note("private mapping");
	access_idle_target(mmap(NULL, MIB, rw, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), MIB, computing);
	note("shared mapping");
	access_idle_target(mmap(NULL, MIB, rw, MAP_SHARED, fd, 0), MIB, computing);
}

static void target_sleeps(void)
{
	idle_target(false);
}

static void target_computes(void)
{
	idle_target(true);
}

/* Each rank writes its own slot at every rank, itself included, and reads all of them back. */
static void all_to_all(void)
{
	enum { SLOT = 150001 };
	uint8_t *mine = buffer(ranks * SLOT, BLANK), *out = buffer(SLOT, 1 + rank);
	struct window windows[MAX_RANKS];
	void *writes[MAX_RANKS];

	START(.caps = FI_RMA, .tx_flags = FI_DELIVERY_COMPLETE);
	for (int r = 0; r < ranks; r++)
		windows[r] = expose(r, mine, ranks * SLOT, REMOTE_ACCESS);
	for (int r = 0; r < ranks; r++)
		writes[r] = WRITE(r, out, SLOT, offset(windows[r], rank * SLOT));
	for (int r = 0; r < ranks; r++)
		done(writes[r]);
	barrier();
	for (int r = 0; r < ranks; r++) {
		uint8_t *in = buffer(ranks * SLOT, BLANK);

		done(READ(r, in, ranks * SLOT, windows[r]));
		for (int slot = 0; slot < ranks; slot++)
			verify(in + slot * SLOT, SLOT, 1 + slot);
	}
}

const struct test_case cases[] = {
	BOTH_FABRICS(write_forms, 2),
	BOTH_FABRICS(read_forms, 2),
	CASE(no_local_buffer, 2),
	BOTH_FABRICS(completion_levels, 2),
	BOTH_FABRICS(many_in_flight, 2),
	BOTH_FABRICS(write_data_leaves_receives_alone, 2),
	BOTH_FABRICS(target_sleeps, 2),
	BOTH_FABRICS(target_computes, 2),
	BOTH_FABRICS(all_to_all, 4),
	{0},
};
