/* The hardware's own queues, against a peer that uses verbs. The entries are spelled out here a second time. */
#include <poll.h>

#include "node.h"

enum { SEND, READ, WRITE, HAS_IMM = 1 << 4, IS_INLINE = 1 << 5, FIRST = 1u << 30, LAST = 1u << 31 };

struct buffer { uint32_t length, key; uint64_t addr; };
struct send_entry {
	uint16_t id;
	uint8_t control, phase;
	uint16_t qpn, length;
	uint32_t imm;
	uint16_t ahn, hints;
	uint32_t qkey, reserved[3];
	union { struct buffer buffers[2]; char bytes[32]; };
};
struct recv_entry { uint64_t addr; uint16_t id, length; uint32_t control; };
struct cqe {
	uint16_t id;
	uint8_t status, phase : 1, queue : 2, has_imm : 1, op : 3, unsolicited : 1;
	uint16_t qpn, length, ahn, src_qpn;
	uint32_t imm;
	uint16_t length_high, rest[7];
};

static struct node a, b;
static struct efadv_wq_attr sq, rq;
static struct efadv_cq_attr cq;
static struct efadv_ah_attr ah;
static uint32_t sends, receives, polled;

static void open_rings(void)
{
	OK(setenv("FI_EFA_USE_DATA_PATH_DIRECT", "1", 1));
	a = OPEN_NODE(.channel = true), b = OPEN_NODE();
	OK(efadv_query_qp_wqs(a.qp, &sq, &rq, sizeof sq));
	OK(efadv_query_cq(a.cq, &cq, sizeof cq));
	OK(efadv_query_ah(a.ah, &ah, sizeof ah));
	EQUAL(sq.entry_size, sizeof(struct send_entry));
	EQUAL(rq.entry_size, sizeof(struct recv_entry));
	EQUAL(cq.entry_size, sizeof(struct cqe));
}

static void ring(uint32_t *doorbell, uint32_t count)
{
	__atomic_store_n(doorbell, count & 0xffff, __ATOMIC_RELEASE);
}

static void put_send(struct send_entry entry)
{
	entry.qpn = b.qp->qp_num, entry.qkey = QKEY, entry.ahn += ah.ahn;
	((struct send_entry *)sq.buffer)[sends++ % sq.num_entries] = entry;
	ring(sq.doorbell, sends);
}

static void put_recv(uint16_t id, size_t offset, uint16_t length, uint32_t control)
{
	((struct recv_entry *)rq.buffer)[receives++ % rq.num_entries] =
		(struct recv_entry){ (uintptr_t)a.memory + offset, id, length, a.mr->lkey | control };
	ring(rq.doorbell, receives);
}

static struct cqe next_cqe(void)
{
	struct cqe *entry = (struct cqe *)cq.buffer + polled % cq.num_entries, found;

	while ((__atomic_load_n((uint8_t *)entry + 3, __ATOMIC_ACQUIRE) & 1) == polled / cq.num_entries % 2)
		sched_yield();
	found = *entry;
	ring(cq.doorbell, ++polled);
	return found;
}

static struct buffer buffer(const struct node *node, size_t offset, uint32_t length, uint32_t key)
{
	return (struct buffer){ length, key, (uintptr_t)node->memory + offset };
}

static void messages_go_both_ways(void)
{
	open_rings();
	OK(post_recv(&b, 1, sge(&b, 0, 64)));
	put_send((struct send_entry){ .id = 7, .control = SEND | HAS_IMM | IS_INLINE, .length = 3, .imm = 5, .bytes = "hi" });
	struct cqe sent = next_cqe();

	CHECK(sent.id == 7 && sent.status == 0 && sent.queue == 1 && sent.qpn == a.qp->qp_num);
	EQUAL(ntohl(EXPECT(&b, 1, SUCCESS).imm_data), 5);
	OK(strcmp((char *)b.memory, "hi"));

	fill(b.memory, 300, 1);
	put_recv(8, 0, 100, FIRST);
	put_recv(8, 1000, 1000, LAST);
	OK(post_send(&b, &a, 2, sge(&b, 0, 300)));
	struct cqe got = next_cqe();

	CHECK(got.id == 8 && got.status == 0 && got.queue == 2 && got.op == SEND && !got.has_imm);
	CHECK(got.length == 300 && got.ahn == ah.ahn && got.src_qpn == b.qp->qp_num);
	OK(memcmp(a.memory, b.memory, 100) || memcmp(a.memory + 1000, b.memory + 100, 200));
}

static void a_long_write_has_its_length_in_two_halves(void)
{
	open_rings();
	put_recv(1, 0, 0, FIRST | LAST);
	ibv_wr_rdma_write_imm(start(&b, 1), a.mr->rkey, (uintptr_t)a.memory, htonl(6));
	ibv_wr_set_sge(b.qpx, b.mr->lkey, (uintptr_t)b.memory, 0x30002);
	OK(complete(&b, &a));
	struct cqe got = next_cqe();

	CHECK(got.op == WRITE && got.has_imm && got.imm == 6 && got.length == 2 && got.length_high == 3);
}

static void the_counts_wrap(void)
{
	open_rings();
	fill(b.memory, 64, 1);
	while (polled < 70000) {
		while (sends - polled < sq.num_entries)
			put_send((struct send_entry){ .id = 3, .control = READ, .length = 1,
				.buffers = { buffer(&b, 0, 64, b.mr->rkey), buffer(&a, 0, 64, a.mr->lkey) } });
		struct cqe read = next_cqe();

		CHECK(read.id == 3 && read.status == 0 && read.op == READ);
	}
	OK(memcmp(a.memory, b.memory, 64));
}

static void a_bad_entry_fails_alone(void)
{
	open_rings();
	put_send((struct send_entry){ .control = 9 });
	EQUAL(next_cqe().status, 3);
	put_send((struct send_entry){ .control = SEND | IS_INLINE, .length = 33 });
	EQUAL(next_cqe().status, 3);
	put_send((struct send_entry){ .ahn = 1 });
	EQUAL(next_cqe().status, 4);
	put_send((struct send_entry){ .length = 1, .buffers = { buffer(&a, 0, 8, a.mr->lkey + 1) } });
	EQUAL(next_cqe().status, 5);
	OK(post_recv(&b, 1, sge(&b, 0, 64)));
	put_send((struct send_entry){ 0 });
	EQUAL(next_cqe().status, 0);
}

static void a_completion_wakes_the_channel(void)
{
	open_rings();
	put_recv(1, 0, 8, FIRST | LAST);
	OK(post_send(&b, &a, 1, sge(&b, 0, 8)));
	EQUAL(poll(&(struct pollfd){ .fd = a.channel->fd, .events = POLLIN }, 1, -1), 1);
	EQUAL(next_cqe().id, 1);
}

static void what_was_rung_for_outruns_destruction(void)
{
	open_rings();
	OK(post_recv(&b, 1, sge(&b, 0, 64)));
	put_send((struct send_entry){ 0 });
	OK(ibv_close_device(a.context));
	EXPECT(&b, 1, SUCCESS);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(messages_go_both_ways),
		CASE(a_long_write_has_its_length_in_two_halves),
		CASE(the_counts_wrap),
		CASE(a_bad_entry_fails_alone),
		CASE(a_completion_wakes_the_channel),
		CASE(what_was_rung_for_outruns_destruction),
	};

	return RUN_CASES(cases, argc, argv);
}
