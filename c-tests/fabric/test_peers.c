/* Peers that close, die, restart or fork. Rank 1 is the one that goes. */
#include "harness.h"

#include <sys/wait.h>

static void expect_gone(void *context)
{
	failed(context, FI_ENOTCONN, STATUS_BAD_DEST_QPN);
}

static void leave(bool dying)
{
	barrier();
	if (rank == 1)
		dying ? die() : close_endpoint();
	barrier();
}

/* Rank 0 has talked to rank 1 and rank 2 has not. Both get errors, and can still talk. */
static void use_after(bool dying)
{
	uint8_t *in = buffer(64, BLANK);

	START(.caps = FI_RMA);

	struct window window = expose(1, in, 64, REMOTE_ACCESS);

	if (rank < 2)
		swap_messages();
	leave(dying);
	if (rank == 1)
		return;
	/* News of a death takes a moment to spread. */
	settle();
	for (size_t i = 0; i < (variant == DIRECT ? 1 : COUNT(size_classes)); i++)
		expect_gone(SEND(1, buffer(size_classes[i], 1), size_classes[i]));
	expect_gone(WRITE(1, buffer(64, 1), 64, window));
	expect_gone(READ(1, in, 64, window));

	void *recv = RECV(ANY_RANK, in, 64);

	done(SEND(2 - rank, buffer(64, 2), 64));
	received(recv, in, 64, 2);
}

static void use_after_close(void)
{
	use_after(false);
}

static void use_after_death(void)
{
	use_after(true);
}

/* Whatever was waiting for the peer ends in an error, and does not hang. */
static void pending_when(bool dying)
{
	void *sends[2];

	START();
	if (rank == 0) {
		size_t len = variant == DIRECT ? 100 : MIB;

		sends[0] = SEND(1, buffer(len, 1), len);
		sends[1] = SEND(1, buffer(8, 1), 8, .flags = FI_DELIVERY_COMPLETE);
	}
	barrier();
	settle();
	leave(dying);
	for (int i = 0; rank == 0 && i < 2; i++)
		CHECK(await(sends[i]).err);
}

static void pending_at_close(void)
{
	pending_when(false);
}

static void pending_at_death(void)
{
	pending_when(true);
}

static void completed_sends_outlive_their_sender(void)
{
	size_t len = variant == DIRECT ? PACKET_SIZE : 30000;
	uint8_t *in = buffer(len, BLANK);

	START();

	void *recv = rank ? NULL : RECV(ANY_RANK, in, len);

	barrier_asleep();
	if (rank == 1) {
		done(SEND(0, buffer(len, 1), len));
		die();
	}
	barrier_asleep();
	received(recv, in, len, 1);
}

/* A long message whose sender has gone either fails its receive or is withdrawn. */
static void abandoned_when(bool dying)
{
	uint8_t *buf = buffer(MIB, rank ? 1 : BLANK);

	START();
	if (rank == 1)
		SEND(0, buf, MIB);
	barrier();
	settle();
	leave(dying);
	fill(buf, MIB, BLANK);
	barrier();
	if (rank == 1)
		return;

	void *recv = RECV(ANY_RANK, buf, MIB);

	while (!has_completed(recv)) {
		settle();
		fi_cancel(&me.ep->fid, recv);
		progress();
	}
	CHECK(await(recv).err);
}

static void abandoned_by_close(void)
{
	abandoned_when(false);
}

static void abandoned_by_death(void)
{
	abandoned_when(true);
}

static void closed_endpoint_leaves_its_buffers_alone(void)
{
	size_t len = variant == DIRECT ? 100 : MIB;
	uint8_t *in = buffer(len, BLANK);

	START();
	if (rank == 1)
		RECV(ANY_RANK, in, len);
	leave(false);
	if (rank == 0)
		expect_gone(SEND(1, buffer(len, 1), len));
	barrier();
	verify_buffer(in, len, BLANK);
}

/* The new endpoint may get the old one's queue pair number, but never its messages. */
static void restarted_peer(void)
{
	START();
	swap_messages();
	leave(false);
	if (rank == 1) {
		me.ep = open_endpoint(me.cq);
		OK(fi_enable(me.ep));
	}

	struct address fresh = address_of(1, me.ep);

	if (rank == 0) {
		expect_gone(SEND(1, buffer(100, 1), 100));
		me.peer[1] = insert(fresh);
	}
	barrier();
	swap_messages();
}

static void fork_and_exit(void)
{
	int status;

	START();
	swap_messages();

	pid_t child = fork();

	if (!child) {
		fi_close(&me.ep->fid);
		exit(0);
	}
	EQUAL(waitpid(child, &status, 0), child);
	EQUAL(status, 0);
	swap_messages();
}

/* libfabric unloads its providers at exit, whether or not the program closed anything. */
static void exit_with_everything_open(void)
{
	START(.caps = FI_RMA);
	expose(1, buffer(64, 1), 64, REMOTE_ACCESS);
	swap_messages();
	RECV(ANY_RANK, buffer(64, BLANK), 64);
	barrier();
	exit(0);
}

const struct test_case cases[] = {
	BOTH_FABRICS(use_after_close, 3),
	BOTH_FABRICS(use_after_death, 3),
	BOTH_FABRICS(pending_at_close, 2),
	BOTH_FABRICS(pending_at_death, 2),
	BOTH_FABRICS(completed_sends_outlive_their_sender, 2),
	CASE(abandoned_by_close, 2),
	CASE(abandoned_by_death, 2),
	BOTH_FABRICS(closed_endpoint_leaves_its_buffers_alone, 2),
	BOTH_FABRICS(restarted_peer, 2),
	CASE(fork_and_exit, 2),
	CASE(exit_with_everything_open, 2),
	{0},
};
