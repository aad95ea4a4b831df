/* Doorbell pages: their life across handles and processes, and the sends that they launch. */
#include <fcntl.h>
#include <sys/mman.h>

#include "private_host.h"
#include "verbs.h"

struct page {
	struct efa_var *var;
	struct efa_var_attr attr;
	volatile uint32_t *word;
};

struct export {
	int length;
	uint8_t bytes[EFA_VAR_EXPORT_MAX];
};

static struct page map_page(struct efa_var *var)
{
	struct page page = { .var = var };

	OK(api.efa_query_var(var, &page.attr, sizeof page.attr));
	page.word = mmap(NULL, page.attr.length, PROT_READ | PROT_WRITE, MAP_SHARED,
			 api.efa_cmd_fd(context_at(0)), page.attr.mmap_off);
	CHECK(page.word != MAP_FAILED);
	return page;
}

static struct page new_page(uint32_t flags)
{
	struct efa_var *var;

	OK(api.efa_alloc_var(context_at(0), flags, &var));
	return map_page(var);
}

static void close_page(struct page page)
{
	OK(munmap((void *)page.word, page.attr.length));
	OK(api.efa_free_var(page.var));
}

static struct export export_of(struct page page)
{
	struct export export = { 0 };

	CHECK((export.length = api.efa_export_var(page.var, export.bytes, sizeof export.bytes)) > 0);
	return export;
}

static struct page import_page(struct export export)
{
	struct efa_var *var;

	OK(api.efa_import_var(context_at(0), export.bytes, export.length, &var));
	return map_page(var);
}

static int refusal_of(struct export export)
{
	return api.efa_import_var(context_at(0), export.bytes, export.length, &(struct efa_var *){ 0 });
}

static int stage(const struct node *from, const struct node *to, uint64_t wr_id)
{
	struct efa_sge sge = sge_at(from, 0, 8);
	struct efa_send_wr wr = wr_to(from, to->at, EFA_WR_SEND, wr_id, &sge);

	return api.efa_stage_send(from->qp, &wr, 1, sizeof wr);
}

/* A sender with a page bound, and a receiver with receives posted, numbered from 0. */
struct rig {
	struct node from, to;
	struct page page;
};

static struct rig open_rig(uint32_t flags)
{
	struct rig rig = { .from = OPEN_NODE(.depth = 4), .to = OPEN_NODE() };

	rig.page = new_page(flags);
	OK(api.efa_bind_var(rig.from.qp, rig.page.var));
	for (int i = 0; i < 8; i++)
		OK(post_recv(&rig.to, i, 8 * i, 8));
	return rig;
}

static void close_rig(struct rig *rig)
{
	drop_qp(&rig->from);
	close_page(rig->page);
	close_both(&rig->from, &rig->to);
}

static void pages_are_separate_and_mappable(void)
{
	struct footprint before = footprint();
	struct efa_var *var;

	OK(api.efa_device_init());
	struct page plain = new_page(0), tlp = new_page(EFA_VAR_TLP);
	size_t last = plain.attr.length / 4 - 1;

	EQUAL(plain.attr.length, sysconf(_SC_PAGESIZE));
	CHECK(plain.attr.flags == 0 && tlp.attr.flags == EFA_VAR_TLP);
	CHECK(plain.attr.page_id != tlp.attr.page_id && plain.attr.mmap_off != tlp.attr.mmap_off);
	plain.word[0] = plain.word[last] = 5;
	CHECK(!tlp.word[0] && !tlp.word[last]);
	EQUAL(api.efa_alloc_var(context_at(0), 2, &var), -EOPNOTSUPP);
	EQUAL(api.efa_alloc_var(context_at(0), EFA_VAR_TLP | 1u << 31, &var), -EOPNOTSUPP);
	EQUAL(api.efa_device_free(), -EBUSY);
	close_page(plain);
	close_page(tlp);
	OK(api.efa_device_free());
	SAME_FOOTPRINT(before);
}

static void handles_close_in_any_order(void)
{
	static const int orders[][3] = { { 0, 1, 2 }, { 0, 2, 1 }, { 1, 0, 2 }, { 1, 2, 0 }, { 2, 0, 1 }, { 2, 1, 0 } };

	OK(api.efa_device_init());
	for (size_t i = 0; i < COUNT(orders); i++) {
		struct page pages[3] = { new_page(EFA_VAR_TLP) };
		struct export export = export_of(pages[0]);

		pages[1] = import_page(export);
		pages[2] = import_page(export_of(pages[1]));
		CHECK(!memcmp(&pages[0].attr, &pages[2].attr, sizeof pages->attr));
		pages[0].word[9] = 1234;
		for (int n = 0; n < 3; n++) {
			struct page again = import_page(export);

			CHECK(again.word[9] == 1234 && pages[orders[i][n]].word[9] == 1234);
			close_page(again);
			close_page(pages[orders[i][n]]);
		}
		EQUAL(refusal_of(export), -ESTALE);
	}
	OK(api.efa_device_free());
}

static void damaged_bytes_are_refused(void)
{
	struct efa_var *var;

	set_devices("2");
	OK(api.efa_device_init());
	struct page page = new_page(0);
	struct export good = export_of(page), bad;

	for (int bit = 0; bit < 8 * good.length; bit++) {
		bad = good;
		bad.bytes[bit / 8] ^= 1 << bit % 8;
		EQUAL(refusal_of(bad), -EINVAL);
	}
	for (bad = good, bad.length = 0; bad.length <= EFA_VAR_EXPORT_MAX; bad.length++)
		CHECK(bad.length == good.length || refusal_of(bad) == -EINVAL);
	EQUAL(api.efa_import_var(context_at(1), good.bytes, good.length, &var), -EXDEV);
	EQUAL(api.efa_export_var(page.var, bad.bytes, good.length - 1), -ERANGE);
	close_page(page);
	OK(api.efa_device_free());
}

static void a_reused_page_is_clean_and_its_old_export_stale(void)
{
	struct page pages[256];

	CHECK(enter_private_host(""));
	OK(api.efa_device_init());
	for (size_t i = 0; i < COUNT(pages); i++)
		pages[i] = new_page(0);
	struct export old = export_of(pages[0]);
	uint32_t page_id = pages[0].attr.page_id;

	pages[0].word[100] = 1;
	close_page(pages[0]);
	pages[0] = new_page(0);
	CHECK(pages[0].attr.page_id == page_id && !pages[0].word[100]);
	EQUAL(refusal_of(old), -ESTALE);
	for (size_t i = 0; i < COUNT(pages); i++)
		close_page(pages[i]);
	OK(api.efa_device_free());
}

static void full_shm_is_an_error(void)
{
	static const char block[4096];
	struct efa_var *var;

	CHECK(enter_private_host("size=4m"));
	OK(api.efa_device_init());
	CHECK(api.efa_cmd_fd(context_at(0)) >= 0);
	int filler = open("/dev/shm/filler", O_WRONLY | O_CREAT, 0600);

	while (write(filler, block, sizeof block) > 0)
		continue;
	EQUAL(api.efa_alloc_var(context_at(0), 0, &var), -ENOSPC);
	OK(ftruncate(filler, 0));
	close_page(new_page(0));
	OK(api.efa_device_free());
}

static void allocator(int socket)
{
	OK(api.efa_device_init());
	struct page page = new_page(0);
	struct export export = export_of(page);

	page.word[1] = 77;
	TELL(socket, export);
	pause();
}

static void a_page_outlives_its_maker_but_not_its_last_holder(void)
{
	struct peer kept = start_peer(allocator), lost = start_peer(allocator);
	struct export of_kept, of_lost;

	HEAR(kept.socket, of_kept);
	HEAR(lost.socket, of_lost);
	OK(api.efa_device_init());
	struct page page = import_page(of_kept);

	kill_peer(kept);
	kill_peer(lost);
	EQUAL(page.word[1], 77);
	close_page(import_page(of_kept));
	EQUAL(refusal_of(of_lost), -ESTALE);
	close_page(page);
	EQUAL(refusal_of(of_kept), -ESTALE);
	OK(api.efa_device_free());
}

static void a_store_launches_all_that_is_staged(void)
{
	struct rig rig = open_rig(0);

	/* A ring that comes first is not for them. */
	*rig.page.word = 1;
	OK(stage(&rig.from, &rig.to, 0));
	OK(stage(&rig.from, &rig.to, 1));
	EXPECT_EMPTY(&rig.from);
	EXPECT_QUIET(&rig.to);
	fill(rig.from.memory, 8, 3);
	atomic_thread_fence(memory_order_release);
	*rig.page.word = 0x8000;
	/* The sender's QP and CQ get no call. */
	expect_all(&rig.to, 0, 2, EFA_STATUS_OK);
	CHECK(is_filled(rig.to.memory, 8, 3) && is_filled(rig.to.memory + 8, 8, 3));
	EQUAL(*rig.page.word, 0);
	expect_all(&rig.from, 0, 2, EFA_STATUS_OK);

	/* A post goes past what is staged. */
	OK(stage(&rig.from, &rig.to, 2));
	OK(post_op(&rig.from, rig.to.at, EFA_WR_SEND, 3, 4));
	EXPECT(&rig.from, 3, OK);
	EXPECT_QUIET(&rig.from);
	*rig.page.word = 1;
	EXPECT(&rig.from, 2, OK);
	close_rig(&rig);
}

static void a_tlp_store_is_a_producer_index(void)
{
	struct rig rig = open_rig(EFA_VAR_TLP);

	for (int i = 0; i < 4; i++)
		OK(stage(&rig.from, &rig.to, i));
	EQUAL(stage(&rig.from, &rig.to, 4), -ENOMEM);
	*rig.page.word = 1;
	EXPECT(&rig.from, 0, OK);
	*rig.page.word = 1;
	EXPECT_QUIET(&rig.from);
	*rig.page.word = 0;
	EXPECT_QUIET(&rig.from);
	*rig.page.word = 3;
	expect_all(&rig.from, 1, 2, EFA_STATUS_OK);
	EXPECT_QUIET(&rig.from);

	/* An index may run ahead of the staging. */
	*rig.page.word = 5;
	EXPECT(&rig.from, 3, OK);
	OK(stage(&rig.from, &rig.to, 4));
	OK(stage(&rig.from, &rig.to, 5));
	EXPECT(&rig.from, 4, OK);
	EXPECT_QUIET(&rig.from);

	OK(move_to(&rig.from, EFA_QPS_RESET));
	raise_to(&rig.from, EFA_QPS_RTS);
	OK(stage(&rig.from, &rig.to, 6));
	EXPECT_QUIET(&rig.from);
	*rig.page.word = 1;
	EXPECT(&rig.from, 6, OK);
	close_rig(&rig);
}

static void ringer(int socket)
{
	struct node node = OPEN_NODE();
	struct export export;

	HEAR(socket, export);
	struct page page = import_page(export);

	EQUAL(api.efa_bind_var(node.qp, page.var), -EBUSY);
	*page.word = 1;
	close_page(page);
	close_node(&node);
}

static void another_process_rings_while_the_owner_sleeps(void)
{
	struct peer peer = start_peer(ringer);
	struct rig rig = open_rig(0);
	struct export export = export_of(rig.page);

	OK(stage(&rig.from, &rig.to, 5));
	OK(api.efa_arm_cq(rig.from.cq));
	TELL(peer.socket, export);
	CHECK(is_readable(api.efa_channel_fd(rig.from.channel), -1));
	EXPECT(&rig.from, 5, OK);
	EXPECT(&rig.to, 0, OK);
	finish_peer(peer);
	close_rig(&rig);
}

static void staged_work_follows_the_state(void)
{
	struct rig rig = open_rig(0);

	OK(stage(&rig.from, &rig.to, 1));
	OK(move_to(&rig.from, EFA_QPS_SQD));
	EXPECT_EVENT(&rig.from, SQ_DRAINED);
	*rig.page.word = 1;
	EXPECT_QUIET(&rig.to);
	OK(move_to(&rig.from, EFA_QPS_RTS));
	EXPECT(&rig.from, 1, OK);
	EXPECT(&rig.to, 0, OK);

	OK(stage(&rig.from, &rig.to, 2));
	OK(move_to(&rig.from, EFA_QPS_ERR));
	EXPECT(&rig.from, 2, FLUSHED);
	*rig.page.word = 1;
	EXPECT_QUIET(&rig.to);
	EQUAL(stage(&rig.from, &rig.to, 3), -EINVAL);
	close_rig(&rig);
}

static void the_worker_watches_only_while_work_is_staged(void)
{
	struct rig rig = open_rig(0);

	await_sleeping_worker();
	long naps = worker_naps();

	OK(stage(&rig.from, &rig.to, 1));
	AWAIT(worker_naps() > naps + 10);
	*rig.page.word = 1;
	EXPECT(&rig.to, 0, OK);
	await_sleeping_worker();
	close_rig(&rig);
}

static void one_page_for_one_qp(void)
{
	set_devices("2");
	struct rig rig = open_rig(0);
	struct node far = OPEN_NODE(.device = 1);
	struct page spare = new_page(0);

	EQUAL(api.efa_bind_var(rig.from.qp, spare.var), -EBUSY);
	EQUAL(api.efa_bind_var(rig.to.qp, rig.page.var), -EBUSY);
	EQUAL(api.efa_bind_var(far.qp, spare.var), -EINVAL);
	EQUAL(api.efa_free_var(rig.page.var), -EBUSY);
	EQUAL(stage(&rig.to, &rig.from, 1), -EINVAL);
	EQUAL(api.efa_unbind_var(rig.to.qp), -EINVAL);
	OK(stage(&rig.from, &rig.to, 2));
	EQUAL(api.efa_unbind_var(rig.from.qp), -EBUSY);
	*rig.page.word = 1;
	OK(api.efa_unbind_var(rig.from.qp));
	EXPECT(&rig.from, 2, OK);
	OK(api.efa_bind_var(rig.to.qp, rig.page.var));
	OK(stage(&rig.to, &rig.from, 3));
	drop_qp(&rig.to);
	close_page(spare);
	close_node(&far);
	close_rig(&rig);
}

static void null_arguments(void)
{
	struct rig rig = open_rig(0);
	struct efa_context *context = rig.from.context;
	struct export export = export_of(rig.page);
	struct page out;

	EQUAL(api.efa_cmd_fd(NULL), -EINVAL);
	EQUAL(api.efa_alloc_var(NULL, 0, &out.var), -EINVAL);
	EQUAL(api.efa_alloc_var(context, 0, NULL), -EINVAL);
	EQUAL(api.efa_free_var(NULL), -EINVAL);
	EQUAL(api.efa_query_var(NULL, &out.attr, sizeof out.attr), -EINVAL);
	EQUAL(api.efa_query_var(rig.page.var, NULL, sizeof out.attr), -EINVAL);
	EQUAL(api.efa_export_var(NULL, export.bytes, sizeof export.bytes), -EINVAL);
	EQUAL(api.efa_export_var(rig.page.var, NULL, sizeof export.bytes), -EINVAL);
	EQUAL(api.efa_import_var(NULL, export.bytes, export.length, &out.var), -EINVAL);
	EQUAL(api.efa_import_var(context, NULL, export.length, &out.var), -EINVAL);
	EQUAL(api.efa_import_var(context, export.bytes, export.length, NULL), -EINVAL);
	EQUAL(api.efa_bind_var(NULL, rig.page.var), -EINVAL);
	EQUAL(api.efa_bind_var(rig.to.qp, NULL), -EINVAL);
	EQUAL(api.efa_unbind_var(NULL), -EINVAL);
	EQUAL(api.efa_stage_send(rig.from.qp, NULL, 1, sizeof(struct efa_send_wr)), -EINVAL);
	close_rig(&rig);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(pages_are_separate_and_mappable),
		CASE(handles_close_in_any_order),
		CASE(damaged_bytes_are_refused),
		CASE(a_page_outlives_its_maker_but_not_its_last_holder),
		CASE(a_store_launches_all_that_is_staged),
		CASE(a_tlp_store_is_a_producer_index),
		CASE(another_process_rings_while_the_owner_sleeps),
		CASE(staged_work_follows_the_state),
		CASE(the_worker_watches_only_while_work_is_staged),
		CASE(one_page_for_one_qp),
		CASE(null_arguments),
	};
	static const struct test_case private_cases[] = {
		CASE(a_reused_page_is_clean_and_its_old_export_stale),
		CASE(full_shm_is_an_error),
	};

	return RUN_CASES(cases, argc, argv) | RUN_PRIVATE_CASES(private_cases, argc, argv);
}
