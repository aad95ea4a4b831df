/* What is particular to the link between hosts. Run under c-tests/hosts: even ranks are on one
 * host and odd ranks on the other. */
#include "../fabric/adapter.h"

#include <arpa/inet.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>

enum { FIRST_PORT = 23000 };

/* Drops all that arrives at this rank's host, or ends that. */
static void partition(bool on)
{
	OK(system(on ? "nft 'table ip cut { chain input { type filter hook input priority 0; iifname fab drop; }; }'"
		     : "nft delete table ip cut"));
}

static struct sockaddr_in port_at(int host, int port)
{
	return (struct sockaddr_in){AF_INET, htons(port), {htonl(10 << 24 | 77 << 16 | host)}, {0}};
}

static int bound_socket(int port)
{
	struct sockaddr_in at = port_at(1 + rank % 2, port);
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	return bind(fd, (struct sockaddr *)&at, sizeof at) ? close(fd), -1 : fd;
}

static int open_ports(void)
{
	FILE *table = fopen("/proc/thread-self/net/udp", "r");
	int lines = -1;

	for (char line[256]; fgets(line, sizeof line, table);)
		lines++;
	fclose(table);
	return lines;
}

static long packets_sent(void)
{
	FILE *table = fopen("/proc/thread-self/net/snmp", "r");
	long sent = -1;

	for (char line[1024]; fgets(line, sizeof line, table);)
		sscanf(line, "Udp: %*d %*d %*d %ld", &sent);
	fclose(table);
	CHECK(sent >= 0);
	return sent;
}

static void send_is_unreachable(void)
{
	failed(SEND(1, buffer(8, 1), 8), FI_EHOSTUNREACH, STATUS_UNREACHABLE);
}

static void no_interface_no_port(void)
{
	setting("IFACE", NULL);
	START();
	EQUAL(open_ports(), 0);
	if (rank == 0) {
		const char *said = stderr_of(send_is_unreachable);

		SAYS(said, "set FI_SOFTEFA_IFACE");
	}
}

static void refused(const char *iface, const char *key, const char *file, const char *why)
{
	setting("IFACE", iface);
	setting("KEY", key);
	setting("KEY_FILE", file);

	const char *said = stderr_of(getinfo_fails);

	SAYS(said, why);
	EQUAL(open_ports(), 0);
}

static void bad_settings_say_why(void)
{
	refused("fab", NULL, NULL, "FI_SOFTEFA_KEY=none chooses clear text");
	refused("fab", " ", NULL, "it needs a secret");
	refused("eth9", "none", NULL, "are [\"lo\", \"fab\"]");
	refused("fab", "none", "/dev/null", "not both");
	refused("fab", NULL, "/dev/null", "the file is empty");
	refused("fab", NULL, "/dev/zero", "over 64 KiB");
	refused("fab", NULL, "/no/such/file", "No such file");
}

static void key_file_equals_key(void)
{
	setting("IFACE", rank ? " FAB " : "fab");
	setting("KEY", rank ? NULL : "sixteen letters or more");
	if (rank) {
		FILE *file = fopen("/run/key", "w");

		fputs("\xef\xbb\xbfsixteen letters or more\r\n", file);
		fclose(file);
		setting("KEY_FILE", "/run/key");
	}
	START();
	swap_messages();
}

static void start_and_swap(void)
{
	START();
	swap_messages();
}

static void key_is_not_logged(void)
{
	setenv("FI_LOG_LEVEL", "debug", 1);
	setenv("FI_LOG_PROV", "softefa", 1);
	setting("KEY", "never print this text");

	const char *said = stderr_of(start_and_swap);

	SAYS(said, "over UDP");
	CHECK(!strstr(said, "never print"));
	CHECK(freopen("/dev/null", "w", stderr));
}

static void knock(void)
{
	barrier();
	if (rank == 0)
		send_is_unreachable();
	barrier();
}

static void keys_differ(const char *other)
{
	setting("TIMEOUT", "300ms");
	setting("KEY", rank ? other : "the key of the first host");
	START();

	uint64_t drops = counter("rx_drops");
	long sent = packets_sent();
	const char *said = stderr_of(knock);

	SAYS(said, "FI_SOFTEFA_KEY the same");
	if (rank == 0)
		return;
	CHECK(counter("rx_drops") > drops);
	EQUAL(packets_sent(), sent);
}

static void mismatched_keys(void)
{
	keys_differ("the key of the second host");
}

static void sealed_against_clear(void)
{
	keys_differ("NONE");
}

static void garbage_is_dropped_and_counted(void)
{
	enum { COUNT = 64 };

	START();
	swap_messages();

	uint64_t drops = counter("rx_drops");

	barrier();
	if (rank == 0) {
		struct sockaddr_in to = port_at(2, FIRST_PORT);
		struct pollfd reply = {bound_socket(0), POLLIN, 0};

		for (int i = 0; i < COUNT; i++) {
			uint8_t *bytes = buffer(9 * COUNT, i + 1);

			/* Our version, and each kind of packet, sealed and not. */
			memcpy(bytes, (uint8_t[]){2, i % 8 | (i & 8) << 4}, 2);
			EQUAL(sendto(reply.fd, bytes, 9 * i, 0, (struct sockaddr *)&to, sizeof to), 9 * i);
		}
		EQUAL(poll(&reply, 1, 200), 0);
	} else {
		CHECK(freopen("/dev/null", "w", stderr));
		while (counter("rx_drops") < drops + COUNT)
			progress();
	}
	swap_messages();
}

static void same_host_keeps_shared_memory(void)
{
	uint8_t *in = buffer(MIB, BLANK);

	START();

	long sent = packets_sent();

	if (rank != 1) {
		void *recv = RECV(ANY_RANK, in, MIB);

		done(SEND(2 - rank, buffer(MIB, 1), MIB));
		received(recv, in, MIB, 1);
		EQUAL(packets_sent(), sent);
	}
	barrier();
	if (rank < 2)
		swap_messages();
	CHECK(packets_sent() > sent || rank == 2);
}

static void ports_move_and_taken_ones_are_skipped(void)
{
	CHECK(bound_socket(40000) >= 0);
	setting("PORT", "40000");
	START();
	EQUAL(bound_socket(40001), -1);
	EQUAL(open_ports(), 2);
	swap_messages();
}

/* Changes one byte of rank 1's address, as me.peer[1]. */
static void aim_beside(size_t at, uint8_t value)
{
	struct address address = address_of(1, me.ep);

	address.bytes[at] = value;
	me.peer[1] = insert(address);
}

static void host_never_there(void)
{
	setting("TIMEOUT", "300ms");
	START();
	aim_beside(14, 99);
	if (rank == 0)
		stderr_of(send_is_unreachable);
}

static void qp_never_there(void)
{
	START();
	aim_beside(16, 200);
	if (rank == 0)
		failed(SEND(1, buffer(8, 1), 8), FI_ENOTCONN, STATUS_BAD_DEST_QPN);
}

/* Rank 1 stops, and rank 3 on the same host does not. */
static void silent_peer(void)
{
	uint8_t *buf = buffer(MIB, 1), *in = buffer(8, BLANK);
	pid_t pid = getpid();

	setting("TIMEOUT", rank ? "1h" : "2s");
	START(.caps = FI_RMA);
	broadcast(1, &pid, sizeof pid);

	struct window window = expose(1, buf, MIB, REMOTE_ACCESS);
	uint64_t events = counter("unresponsive_remote_events");

	if (rank < 2)
		swap_messages();

	/* This one is waiting for a receive, with nothing of it in flight. */
	void *offered = rank ? NULL : SEND(1, buf, MIB);

	settle();
	barrier();
	if (rank == 0) {
		OK(kill(pid, SIGSTOP));
		linger(0.1);

		void *pending[] = {offered, SEND(1, buf, 8), WRITE(1, buf, MIB, window), READ(1, in, 8, window)};

		done(SEND(3, buf, 8));
		for (size_t i = 0; i < COUNT(pending); i++)
			failed(pending[i], FI_ECONNABORTED, STATUS_UNRESPONSIVE);
		CHECK(counter("unresponsive_remote_events") > events);
		OK(kill(pid, SIGCONT));
	} else if (rank == 3) {
		received(RECV(ANY_RANK, in, 8), in, 8, 1);
	}
}

static void short_partition_costs_only_time(void)
{
	uint8_t *buf = buffer(MIB, rank ? BLANK : 1);

	START();
	swap_messages();

	uint64_t resent = counter("retrans_pkts"), timeouts = counter("retrans_timeout_events");

	if (rank == 1)
		partition(true);
	barrier();

	void *small = rank ? RECV(ANY_RANK, buf, 8) : SEND(1, buf, 8);
	void *large = rank ? RECV(ANY_RANK, buf, MIB) : SEND(1, buf, MIB);

	linger(0.5);
	CHECK(!has_completed(small));
	barrier();
	if (rank == 1)
		partition(false);
	done(small);
	done(large);
	verify_buffer(buf, MIB, 1);
	CHECK(rank || (counter("retrans_pkts") > resent && counter("retrans_timeout_events") > timeouts));
}

static void datagrams_stay_unreliable(void)
{
	enum { LEN = 40 + 8 };
	uint8_t *buf = buffer(LEN, BLANK);

	START();
	for (uint8_t round = 0; round < 3; round++) {
		if (rank == 1 && round)
			partition(round == 1);

		/* A datagram that meets no receive is dropped. */
		void *recv = rank == 1 && round != 1 ? RECV(ANY_RANK, buf, LEN) : NULL;

		barrier();
		if (rank == 0) {
			buf[40] = round;
			done(SEND(1, buf, LEN));
			linger(0.2);
		} else if (recv) {
			done(recv);
			EQUAL(buf[40], round);
		}
		barrier();
	}
}

static void many_into_one(void)
{
	enum { EACH = 8 };

	START();
	for (int i = 0; i < EACH; i++) {
		uint8_t *buf = buffer(MIB, rank ? 1 : BLANK);

		if (rank)
			done(SEND(0, buf, MIB));
		for (int r = 1; r < ranks && !rank; r++)
			received(RECV(ANY_RANK, buf, MIB), buf, MIB, 1);
	}
}

/* FragCreates. */
static long fragments_made(void)
{
	FILE *table = fopen("/proc/thread-self/net/snmp", "r");
	const char *format = "Ip: %*d %*d %*d %*d %*d %*d %*d %*d %*d %*d %*d %*d %*d %*d %*d %*d %*d %*d %ld";
	long made = -1;

	for (char line[1024]; fgets(line, sizeof line, table);)
		sscanf(line, format, &made);
	fclose(table);
	CHECK(made >= 0);
	return made;
}

static void send_megabytes(int count)
{
	uint8_t *buf = buffer(MIB, rank ? BLANK : 1);

	while (count--)
		rank ? received(RECV(ANY_RANK, buf, MIB), buf, MIB, 1) : done(SEND(1, buf, MIB));
	barrier();
}

static void packets_follow_a_shrinking_mtu(void)
{
	START();
	send_megabytes(10);
	OK(system("ip link set fab mtu 1400"));
	barrier();
	send_megabytes(3);

	long before = fragments_made();

	send_megabytes(3);

	long made = fragments_made() - before;

	OK(system("ip link set fab mtu ${MTU:-9001}"));
	EQUAL(made, 0);
}

const struct test_case cases[] = {
	CASE(no_interface_no_port, 2),
	CASE(bad_settings_say_why, 1),
	CASE(key_file_equals_key, 2),
	CASE(key_is_not_logged, 2),
	CASE(mismatched_keys, 2),
	CASE(sealed_against_clear, 2),
	CASE(garbage_is_dropped_and_counted, 2),
	CASE(same_host_keeps_shared_memory, 3),
	CASE(ports_move_and_taken_ones_are_skipped, 2),
	BOTH_FABRICS(host_never_there, 2),
	BOTH_FABRICS(qp_never_there, 2),
	CASE(silent_peer, 4),
	CASE(short_partition_costs_only_time, 2),
	DGRAM_CASE(datagrams_stay_unreliable, 2),
	CASE(many_into_one, 4),
	CASE(packets_follow_a_shrinking_mtu, 2),
	{0},
};
