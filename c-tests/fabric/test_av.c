/* Address vectors, and the source addresses that come from them. */
#include "harness.h"

#include <arpa/inet.h>

struct efa_address {
	uint8_t gid[16];
	uint16_t qpn, padding;
	uint32_t qkey;
	uint64_t spare;
};

static struct efa_address name_of(int root)
{
	struct address address = address_of(root, me.ep);
	struct efa_address efa;

	return *(struct efa_address *)memcpy(&efa, &address, sizeof efa);
}

static void expect_lookup(fi_addr_t addr, const struct efa_address *want)
{
	struct address got;
	size_t len = sizeof got;

	OK(fi_av_lookup(me.av, addr, &got, &len));
	EQUAL(len, ADDRESS_SIZE);
	OK(memcmp(&got, want, len));
}

static void insert_all_at_once(enum fi_av_type type)
{
	struct efa_address names[MAX_RANKS];
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	uint8_t *in = buffer(40, BLANK);

	PREPARE(.av_type = type, .caps = FI_SOURCE);
	OK(fi_enable(me.ep));
	for (int r = 0; r < ranks; r++)
		names[r] = name_of(r);
	/* A table's addresses are its indexes, so there is no need to ask for them. */
	EQUAL(fi_av_insert(me.av, names, ranks, type == FI_AV_MAP ? me.peer : NULL, 0, NULL),
	      ranks);
	for (int r = 0; r < ranks; r++) {
		if (type == FI_AV_TABLE)
			me.peer[r] = r;
		expect_lookup(me.peer[r], &names[r]);
	}
	barrier();

	void *recv = RECV(ANY_RANK, in, 40);

	done(SEND(next, buffer(40, 1 + rank), 40));
	EQUAL(received(recv, in, 40, 1 + previous).source, me.peer[previous]);
}

static void map(void)
{
	insert_all_at_once(FI_AV_MAP);
}

static void table(void)
{
	insert_all_at_once(FI_AV_TABLE);
}

static void grows(void)
{
	enum { ADDRESSES = 3000 };
	struct efa_address names[ADDRESSES];

	START(.av_type = FI_AV_TABLE);
	names[0] = name_of(0);
	for (int i = 1; i < ADDRESSES; i++) {
		names[i] = names[0];
		names[i].qkey ^= i;
	}
	EQUAL(fi_av_insert(me.av, names + 1, ADDRESSES - 1, NULL, 0, NULL), ADDRESSES - 1);
	for (int i = 0; i < ADDRESSES; i++)
		expect_lookup(i, &names[i]);
}

static void short_buffers_and_text(void)
{
	char gid[INET6_ADDRSTRLEN], want[128], text[128];
	uint8_t *part = buffer(10, BLANK);
	size_t len = 10;

	START();

	struct efa_address name = name_of(0);

	fi_av_lookup(me.av, me.peer[0], part, &len);
	EQUAL(len, ADDRESS_SIZE);
	OK(memcmp(part, &name, 10));
	verify(part + 10, GUARD, BLANK);

	inet_ntop(AF_INET6, name.gid, gid, sizeof gid);
	snprintf(want, sizeof want, "fi_addr_efa://[%s]:%u:%u", gid, name.qpn, name.qkey);
	len = sizeof text;
	CHECK(fi_av_straddr(me.av, &name, text, &len) == text);
	OK(strcmp(text, want));
	EQUAL(len, strlen(want) + 1);
	len = 10;
	fi_av_straddr(me.av, &name, (char *)part, &len);
	EQUAL(len, strlen(want) + 1);
	OK(strcmp((char *)part, "fi_addr_e"));
	verify(part + 10, GUARD, BLANK);
}

static void bad_addresses(void)
{
	struct efa_address names[3] = {0};
	fi_addr_t addrs[3];

	PREPARE();
	OK(fi_enable(me.ep));
	names[1] = name_of(0);
	fill(&names[2], sizeof *names, 1);
	EQUAL(fi_av_insert(me.av, names, 3, addrs, 0, NULL), 1);
	EQUAL(addrs[0], FI_ADDR_NOTAVAIL);
	expect_lookup(addrs[1], &names[1]);
	EQUAL(addrs[2], FI_ADDR_NOTAVAIL);
	CHECK(fi_av_lookup(me.av, 12345, names, &(size_t){sizeof names}) < 0);
	CHECK(fi_av_remove(me.av, &(fi_addr_t){12345}, 1, 0) < 0);
}

/* First one side forgets the other, then the other side does, then both. */
static void remove_and_insert_again(void)
{
	START(.av_type = FI_AV_TABLE);

	struct address names[] = {address_of(0, me.ep), address_of(1, me.ep)}, got;
	fi_addr_t other = me.peer[!rank];

	for (int round = 0; round < 3; round++) {
		swap_messages();
		barrier();
		if (round != !rank) {
			OK(fi_av_remove(me.av, &other, 1, 0));
			CHECK(fi_av_lookup(me.av, other, &got, &(size_t){sizeof got}) < 0);
			CHECK(fi_inject(me.ep, "", 0, other) < 0);
			EQUAL(insert(names[!rank]), other);
		}
		barrier();
	}
	swap_messages();
}

/* The index of a removed peer must lead to its new owner. */
static void reused_index(void)
{
	uint8_t *in = buffer(40, BLANK);

	START(.av_type = FI_AV_TABLE);

	struct address third = address_of(2, me.ep);

	if (rank) {
		received(RECV(ANY_RANK, in, 40), in, 40, rank);
		return;
	}
	done(SEND(1, buffer(40, 1), 40));
	OK(fi_av_remove(me.av, &me.peer[1], 2, 0));
	EQUAL(insert(third), me.peer[1]);
	done(SEND(1, buffer(40, 2), 40));
}

/* The same for writes, once a few have found the way to the old owner. */
static void reused_index_for_writes(void)
{
	uint8_t *in = buffer(40, BLANK);

	START(.av_type = FI_AV_TABLE, .caps = FI_RMA);

	struct address third = address_of(2, me.ep);
	struct window windows[] = {expose(1, in, 40, REMOTE_ACCESS), expose(2, in, 40, REMOTE_ACCESS)};

	for (int i = 0; rank == 0 && i < 6; i++) {
		if (i == 3) {
			OK(fi_av_remove(me.av, &me.peer[1], 2, 0));
			EQUAL(insert(third), me.peer[1]);
		}
		done(WRITE(1, buffer(40, 1 + i / 3), 40, windows[i / 3]));
	}
	barrier();
	verify_buffer(in, 40, rank);
}

static void sender_not_in_the_av(void)
{
	size_t len = variant == DIRECT ? PACKET_SIZE : 30000;

	PREPARE(.caps = FI_SOURCE);
	OK(fi_enable(me.ep));

	struct address names[] = {address_of(0, me.ep), address_of(1, me.ep)};

	if (rank == 0)
		me.peer[1] = insert(names[1]);
	for (int known = 0; known < 2; known++) {
		uint8_t *in = buffer(len, BLANK);
		fi_addr_t source = rank && known ? insert(names[0]) : FI_ADDR_NOTAVAIL;

		barrier();
		if (rank == 0)
			done(SEND(1, buffer(len, 1), len));
		else
			EQUAL(received(RECV(ANY_RANK, in, len), in, len, 1).source, source);
	}
}

static void long_message_from_a_stranger(void)
{
	uint8_t *buf = buffer(MIB, rank ? BLANK : 1);

	PREPARE();
	OK(fi_enable(me.ep));

	struct address target = address_of(1, me.ep);

	if (rank == 1) {
		received(RECV(ANY_RANK, buf, MIB), buf, MIB, 1);
		return;
	}
	me.peer[1] = insert(target);
	done(SEND(1, buf, MIB));
}

/* A message that came from a stranger matches a directed receive once its sender is known. */
static void sender_inserted_after_arrival(void)
{
	uint8_t *in = buffer(40, BLANK);

	PREPARE(.caps = FI_SOURCE | FI_DIRECTED_RECV);
	OK(fi_enable(me.ep));

	struct address names[] = {address_of(0, me.ep), address_of(1, me.ep)};

	if (rank == 0) {
		me.peer[1] = insert(names[1]);
		done(SEND(1, buffer(40, 1), 40));
	}
	barrier();
	settle();
	if (rank == 1) {
		me.peer[0] = insert(names[0]);
		EQUAL(received(RECV(0, in, 40), in, 40, 1).source, me.peer[0]);
	}
}

const struct test_case cases[] = {
	BOTH_FABRICS(map, 4),
	BOTH_FABRICS(table, 4),
	CASE(grows, 1),
	CASE(short_buffers_and_text, 1),
	BOTH_FABRICS(bad_addresses, 1),
	BOTH_FABRICS(remove_and_insert_again, 2),
	BOTH_FABRICS(reused_index, 3),
	CASE(reused_index_for_writes, 3),
	BOTH_FABRICS(sender_not_in_the_av, 2),
	CASE(long_message_from_a_stranger, 2),
	CASE(sender_inserted_after_arrival, 2),
	TAGGED_CASE(sender_inserted_after_arrival, 2),
	{0},
};
