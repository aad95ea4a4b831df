/*
 * The shape of a program. Two endpoints live in one thread, so that the program alone decides when each makes progress.
 * In each round one of them transmits, since two senders would race.
 */
#include "differential.h"

bool is_one_sided;

static bool has_room(void)
{
	return nodes[0].used < ARENA - (3 << 20) && nodes[1].used < ARENA - (3 << 20);
}

static bool may_close(struct node *node)
{
	for (struct operation *op = operations; op < operations + operation_count; op++)
		if (op->peer == node && op->may_wait && (flavor != RDM || (op->is_message && AVOIDS(long_message))))
			return false;
	return true;
}

static bool has_long_transfer(void)
{
	for (struct operation *op = operations; op < operations + operation_count; op++)
		if (op->peer && op->may_wait && op->len > 8000)
			return flavor == RDM;
	return false;
}

static void play_round(int step)
{
	begin_step(step);
	struct node *sender = &nodes[CHOOSE(2)], *other = &nodes[sender == nodes];
	bool controls = ONE_IN(3), closes = ONE_IN(25), floods = ONE_IN(60);

	is_one_sided = ONE_IN(8) && !(has_long_transfer() && AVOIDS(poll_count));
	if (!sender->ep)
		return;
	for (int i = 1; i <= 6 && has_room(); i++) {
		/* A receive comes first, or else it would race with the device's retries. */
		begin_step(step + i);
		struct node *receiver = ONE_IN(8) ? sender : other;

		if (i <= 3 && receiver->ep && ONE_IN(2))
			receive(receiver);
		else if (i > 3 && ONE_IN(2))
			transmit(sender);
	}
	begin_step(step + 7);
	if (is_one_sided)
		settle(sender);
	if (is_one_sided && ONE_IN(2) && !((has_long_transfer() || (flavor == RDM && !other->has_polled)) && AVOIDS(poll_count)))
		begin_step(step + 8), settle(other);
	begin_step(step + 9);
	settle(NULL);
	begin_step(step + 10);
	if (controls && (other->ep || sender->ep))
		control(other->ep && ONE_IN(2) ? other : sender), settle(NULL);
	if (closes && other->ep && may_close(other) && !CALL(fi_close(&other->ep->fid), "%c closes its endpoint", other->name))
		other->ep = NULL;
	if (floods && flavor == RDM)
		flood(sender), settle(NULL);
}

void run_program(void)
{
	bool is_open = true;

	memset(nodes, 0, sizeof nodes);
	operation_count = 0;
	begin_step(1);
	if (ONE_IN(4)) {
		for (int step = 2; step < 6; step++)
			begin_step(step), probe_getinfo();
		return;
	}
	for (int i = 0; i < 2 && is_open; i++) {
		nodes[i].name = 'A' + i;
		begin_step(10);
		is_open = get_usable_info(&nodes[i]);
		multi_len = RARELY(3, 0, 9000, 100, 20000), multi_least = ANY(8000, 64, 1, 10000);
		if (is_open && nodes[i].info->rx_attr->op_flags & FI_MULTI_RECV)
			multi_len = 9000;
		begin_step(11 + i);
		is_open = is_open && open_node(&nodes[i]);
	}
	for (int i = 0; i < 2 && is_open; i++)
		begin_step(13 + i), connect_node(&nodes[i]);
	/* Without endless retries, whether a first packet outlasts the wait for its receiver's first poll is left to chance. */
	if (is_open && flavor == RDM && nodes->info->domain_attr->resource_mgmt == FI_RM_DISABLED)
		settle(NULL);
	for (int round = 1; round <= 6 && is_open; round++)
		if (begin_step(100 * round), !ONE_IN(4))
			play_round(100 * round + 1);
	for (int i = 1; i >= 0; i--)
		begin_step(900 + i), close_node(&nodes[i]);
}
