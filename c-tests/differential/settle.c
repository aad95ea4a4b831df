/* Waiting until nothing more happens, and noting what did. The order of completions is left to chance, so they are sorted. */
#include <unistd.h>

#include "differential.h"

struct operation operations[256];
int operation_count;

static char lines[1024][200];
static size_t line_count;

struct operation *new_operation(struct node *node)
{
	operations[operation_count + 1] = operations[operation_count] = (struct operation){ .node = node };
	return &operations[operation_count++];
}

int number_of(const struct operation *op)
{
	return op - operations + 1;
}

uint8_t *take_memory(struct node *node, size_t len)
{
	/* The start is left out, so that the short MR covers nothing. */
	size_t start = node->used + 64;

	node->used = (start + len + 63) / 64 * 64;
	return node->arena + start;
}

/* Gives where the line goes on. */
static char *note_entry(struct node *node, int cq, struct fi_cq_err_entry *entry, fi_addr_t source, bool is_error)
{
	if (flavor == RDM && AVOIDS(stale_fields)) {
		entry->tag *= !!(entry->flags & FI_TAGGED);
		entry->data *= !(entry->flags & FI_RECV) || entry->flags & FI_REMOTE_CQ_DATA;
		if (entry->flags & FI_REMOTE_WRITE )
			entry->op_context = NULL;
	}
	struct operation *op = entry->op_context;
	bool is_known = op >= operations && op < operations + operation_count;
	uint8_t *buf = entry->buf;
	char *line = lines[line_count++ % COUNT(lines)];

	line += sprintf(line, "%c CQ %d has #%03d ->", node->name, cq, is_known ? number_of(op) : -!!op);
	line += sprintf(line, " buf %07td flags %#" PRIx64 " len %zu data %#" PRIx64 " tag %#" PRIx64,
			!buf ? 0 : buf >= node->arena && buf < node->arena + ARENA ? buf - node->arena : -1, entry->flags, entry->len,
			entry->data, entry->tag);
	if (!is_known || !op->is_peek || !AVOIDS(peek_source))
		line += sprintf(line, " source %" PRId64, source);
	if (is_known) {
		op->is_over |= !op->is_multi || entry->flags & FI_MULTI_RECV;
		op->has_failed |= is_error && entry->err != FI_ETRUNC;
		op->may_wait = false;
	}
	node->is_stopped |= is_error && flavor == DGRAM;
	if (is_error && flavor == RDM && entry->flags & (FI_SEND | FI_ATOMIC) && AVOIDS(failed_send))
		nodes[0].is_silenced = nodes[1].is_silenced = true;
	return line;
}

static void note_error(struct node *node, int cq)
{
	char theirs[1024] = "", text[1024] = "";
	bool has_size = api_version >= FI_VERSION(1, 5), gives_room = has_size && run->seed % 2;
	struct { struct fi_cq_err_entry entry; fi_addr_t source; } error = {
		{ .err_data = gives_room ? theirs : NULL, .err_data_size = gives_room ? sizeof theirs : 0 }, 7 };
	struct fi_cq_err_entry *entry = &error.entry;

	if (fi_cq_readerr(node->cqs[cq], entry, 0) != 1)
		abort();
	char *line = note_entry(node, cq, entry, error.source, true);
	const char *words = fi_cq_strerror(node->cqs[cq], entry->prov_errno, entry->err_data, text, sizeof text);

	/* The words themselves name processes and hosts. */
	sprintf(line, " error %d status %d olen %zu err_data %s%s, strerror %s", entry->err, entry->prov_errno, entry->olen,
		!entry->err_data ? "none" : entry->err_data == theirs ? "given" : "lent", has_size && entry->err_data_size ? " and sized" : "",
		!words ? "NULL" : *text ? "copies" : "points");
}

static bool poll_node(struct node *node)
{
	size_t before = line_count;

	for (int cq = 0; cq < 2 && node->cqs[cq]; cq++) {
		struct fi_cq_err_entry entry = { 0 };
		fi_addr_t source = 7;
		long read = fi_cq_readfrom(node->cqs[cq], &entry, 1, &source);

		if (read == 1)
			note_entry(node, cq, &entry, source, false);
		else if (read == -FI_EAVAIL)
			note_error(node, cq);
		else if (read != -FI_EAGAIN)
			abort();
	}
	return line_count != before;
}

static void note_counters(struct node *node)
{
	struct fi_eq_err_entry error = { 0 };

	for (int i = 0; i < COUNTERS; i++) {
		uint64_t counts[2] = { node->cntrs[i] ? fi_cntr_read(node->cntrs[i]) : 0, node->cntrs[i] ? fi_cntr_readerr(node->cntrs[i]) : 0 };

		if (memcmp(counts, node->counts[i], sizeof counts))
			ask("%c counter %d", node->name, i), answer(" %" PRIu64 ", %" PRIu64 " errors", counts[0], counts[1]);
		memcpy(node->counts[i], counts, sizeof counts);
	}
	/* Where it would otherwise abort. */
	if (node->eq && fi_eq_readerr(node->eq, &error, 0) > 0)
		abort();
}

static void note_memory(struct operation *op)
{
	for (int i = 0; i < 2 && !op->has_failed; i++) {
		uint64_t hash = 0, *words = op->fills[i].iov_base;

		for (size_t at = 0; at < (op->fills[i].iov_len + 7) / 8; at++)
			hash += words[at] * (2 * at + 1);
		if (hash != op->hashes[i])
			ask("%s memory of #%d", i ? "remote" : "local", number_of(op)), answer(" %" PRIx64, op->hashes[i] = hash);
	}
	if (memcmp(&op->context, &op->last_context, sizeof op->context) && flavor != RDM)
		ask("context of #%d", number_of(op)), answer(" %p %p", op->context.internal[0], op->context.internal[1]);
	op->last_context = op->context;
}

static int in_order(const void *a, const void *b)
{
	return strcmp(a, b);
}

void settle(struct node *only)
{
	static bool was_partial;
	/* What is not polled runs on a timer, and so does what has met receiver-not-ready. */
	bool needs_timers = only || was_partial;

	end_batches();
	for (struct operation *op = operations; op < operations + operation_count; op++)
		needs_timers |= op->may_wait && flavor == DIRECT && op->was_waiting;
	int naps = run->patience * (only ? 20 : needs_timers ? 40 : 2);

	ask("poll %s", !only ? "both" : only == nodes ? "A alone" : "B alone");
	for (int idle = line_count = 0; idle < 16 * (naps + 1) - 1; idle++) {
		/* Sleeping, unlike a clock, makes sure that the adapter's own thread has had its turn. */
		if (idle % 16 == 15)
			usleep(80);
		for (struct node *node = nodes; node < nodes + 2; node++)
			if ((!only || node == only) && poll_node(node))
				idle = 0;
	}
	was_partial = only;
	if (line_count > COUNT(lines))
		line_count = COUNT(lines);
	qsort(lines, line_count, sizeof *lines, in_order);
	for (size_t i = 0; i < line_count; i++) {
		char *arrow = strstr(lines[i], " ->");

		ask("%.*s", (int)(arrow - lines[i]), lines[i]), answer("%s", arrow + 3);
	}
	for (struct node *node = nodes; node < nodes + 2; node++)
		if (!only || node == only)
			note_counters(node), node->has_polled = true;
	for (struct operation *op = operations; op < operations + operation_count; op++)
		note_memory(op), op->was_waiting = true;
}
