/*
 * Where softefa differs from AWS's provider under --strict. The generator keeps clear of each, unless it is named with
 * --show. docs/efa.md has the same list.
 */
#ifndef KNOWN_H
#define KNOWN_H

#define KNOWN_DIFFERENCES(X) \
	/* Plain bugs of libfabric 2.6, where softefa does the right thing. */ \
	X(prefix) /* FI_MSG_PREFIX on fabric efa sends the prefix as payload. */ \
	X(miscount) /* Counters miss fi_inject_write and failed atomics, and take a silent read on efa-direct for a send. */ \
	X(cntr_wait) /* fi_cntr_wait deadlocks, or returns 0 early. */ \
	X(stale_fields) /* An entry keeps the tag, data or context of an earlier one where its operation has none. */ \
	X(peek_source) /* FI_PEEK gives no source. */ \
	X(directed_receives) /* Beside a wildcard one they match out of order or crash, and fi_cancel of an untagged one crashes. */ \
	X(multi_recv_overrun) /* A message that is too long for the rest of a multi-receive buffer corrupts memory. */ \
	X(split_compare) /* A compare atomic with two remote iovs uses the first's operands for both. */ \
	X(long_message) /* A send that waits for its receiver never ends if that truncates it, discards it or closes. */ \
	X(failed_send) /* After a send or an atomic has failed, later ones to that peer never arrive. */ \
	X(closed_peer) /* The first RMA to an endpoint that has closed never completes. */ \
	X(empty_inject_data) /* On efa-direct, fi_inject_writedata of no bytes loses its data. */ \
	X(early_batch) /* What has FI_MORE and waits for the handshake misses the end of its batch. */ \
	X(handshake_count) /* Once an operation has waited a few polls for a handshake, no later one may wait for another. */ \
	/* By design. */ \
	X(poll_count) /* A long transfer, or one that has met receiver-not-ready, needs another number of polls of each side. */ \
	X(batch) /* An inject with FI_MORE leaves at once, and a bad post is refused at once, not at the end of its batch. */ \
	X(pci_address) /* Without --instance fid_nic has none, since MPICH fails on one that hwloc cannot find. */ \
	X(gda) /* "efa gda ops" needs the hardware's queues, which only --verbs has. */

#define X(name) KNOWN_##name,
enum known { KNOWN_DIFFERENCES(X) KNOWN_COUNT };
#undef X

extern enum known shown;
#define AVOIDS(name) (shown != KNOWN_##name)

#endif
