/* Endpoints and addresses that change under traffic. */
#include "stress.h"

enum { BURST = 40 };

static size_t length_of(int nth)
{
	return size_classes[nth % 7 % COUNT(size_classes)];
}

/* One side forgets the other and learns it again, with messages under way in both directions. */
static void inserted_again_under_traffic(void)
{
	uint8_t *in[BURST];
	void *sends[BURST], *recvs[BURST];

	START();

	struct address other = address_of(1, me.ep);

	for (int i = 0; i < BURST; i++) {
		sends[i] = SEND(!rank, buffer(length_of(i), 1 + i), length_of(i));
		if (rank == 0) {
			OK(fi_av_remove(me.av, &me.peer[1], 1, 0));
			if (i % 2)
				progress();
			me.peer[1] = insert(other);
		}
	}
	for (int i = 0; i < BURST; i++)
		recvs[i] = RECV(ANY_RANK, in[i] = buffer(length_of(i), BLANK), length_of(i));
	for (int i = 0; i < BURST; i++) {
		received(recvs[i], in[i], length_of(i), 1 + i);
		done(sends[i]);
	}
}

/* Rank 1's endpoints come and go under one QP number. Each message names the one that it is for. */
static void receiver_made_anew(void)
{
	uint8_t *buf = buffer(WINDOW, 1);
	void *sends[BURST];
	long failures = 0;

	START(.caps = FI_TAGGED);
	for (int life = 1; life <= rounds(25, 250); life++) {
		note("life %d", life);
		for (int i = 0; rank == 0 && i < BURST; i++)
			sends[i] = SEND(1, buf, length_of(i), .tag = life * BURST + i);
		for (int i = 0; rank == 1 && i < life % BURST; i++)
			EQUAL(done(RECV(ANY_RANK, buf, WINDOW, .tag = 1, .ignore = ~0ull)).tag, life * BURST + i);
		if (rank == 1)
			renew_endpoint();

		struct address fresh = address_of(1, me.ep);

		if (rank == 1)
			continue;
		CHECK(await(SEND(1, buf, 8, .tag = 1, .flags = FI_DELIVERY_COMPLETE)).err);
		for (int i = 0; i < BURST; i++)
			failures += !!await(sends[i]).err;
		OK(fi_av_remove(me.av, &me.peer[1], 1, 0));
		me.peer[1] = insert(fresh);
	}
	CHECK(rank == 1 || failures);
}

/* The receiver must not wait for the numbers that the last endpoint had got to. */
static void sender_made_anew(void)
{
	uint8_t *in = buffer(64, BLANK);

	START();
	for (int nth = 1; nth <= 3 * rounds(25, 250); nth++) {
		if (rank == 1) {
			received(RECV(ANY_RANK, in, 64), in, 64, nth);
			continue;
		}
		done(SEND(1, buffer(64, nth), 64, .flags = FI_DELIVERY_COMPLETE));
		if (nth % 3 == 0)
			renew_endpoint();
	}
}

static void zeros(void)
{
	fi_addr_t addr;

	open_node();

	struct card *guest = invite(GUEST, NULL, echo);
	struct address address = {0};

	CHECK(fi_av_insert(me.av, &address, 1, &addr, 0, NULL) <= 0);
	/* The right host, with a QP number and a qkey of zero; then only the qkey is. */
	for (size_t kept = 16; kept <= 18; kept += 2) {
		memcpy(&address, &guest->address, kept);
		me.peer[BYSTANDER] = insert(address);
		failed(SEND(BYSTANDER, own.memory, 8, .tag = ECHO_TAG), FI_ENOTCONN, STATUS_BAD_DEST_QPN);
	}
	exercise(GUEST, guest);
}

const struct test_case cases[] = {
	CASE(inserted_again_under_traffic, 2),
	CASE(receiver_made_anew, 2),
	CASE(sender_made_anew, 2),
	CASE(zeros, 1),
	{0},
};
