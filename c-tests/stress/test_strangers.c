/* Peers that are not to be trusted: another user's, another version's, or out of their minds. */
#include "traffic.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>

static void become_stranger(void)
{
	become_user(4002);
}

static void try_the_host(void)
{
	uint8_t *in = buffer(64, BLANK);

	CHECK(await(READ(HOST, in, 64, host.window)).err);
	verify_buffer(in, 64, BLANK);
	CHECK(await(WRITE(HOST, in, 64, host.window)).err);
	CHECK(await(SEND(HOST, in, 64, .tag = ECHO_TAG)).err);
	shared->step = 2;
	echo();
}

static void another_user(void)
{
	needs_one_host("between hosts, the key decides who may talk");
	isolate("");
	open_node();

	struct card *stranger = invite(GUEST, become_stranger, try_the_host);

	reach(stranger, 2);
	CHECK(await(SEND(GUEST, own.memory, 8, .tag = ECHO_TAG)).err);
	verify(own.memory, WINDOW, WINDOW_SEED);
	exercise(BYSTANDER, invite(BYSTANDER, NULL, echo));
}

/* Calls at our own queue pair's door, as a peer would. */
static int knock(void)
{
	struct sockaddr_un name = {.sun_family = AF_UNIX};
	int len = sprintf(name.sun_path + 1, "softefa/efa_0/qp%d", qpn_of(own.address));
	int door = socket(AF_UNIX, SOCK_SEQPACKET, 0);

	OK(connect(door, (struct sockaddr *)&name, offsetof(struct sockaddr_un, sun_path) + 1 + len));
	return door;
}

static void await_hang_up(int door)
{
	while (recv(door, &(char){0}, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN)
		progress();
}

/* It does not ask whose door it is, so the receiver's own check must turn it away. */
static void another_user_knocks(void)
{
	isolate("");
	open_node();

	pid_t child = fork_child();

	if (!child) {
		become_stranger();
		_exit(recv(knock(), &(char){0}, 1, 0));
	}
	EQUAL(reap(child), 0);
}

static void greet_as_version_99(void)
{
	int door = knock();

	EQUAL(send(door, (uint32_t[32]){99}, 128, 0), 128);
	await_hang_up(door);
}

static void send_packet_of_version_99(void)
{
	const uint8_t *gid = own.address.bytes;
	struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(23000 + qpn_of(own.address))};
	uint64_t drops = counter("rx_drops");

	memcpy(&to.sin_addr, (uint8_t[]){gid[9], gid[10], gid[13], gid[14]}, 4);
	EQUAL(sendto(socket(AF_INET, SOCK_DGRAM, 0), (uint8_t[64]){99}, 64, 0, (struct sockaddr *)&to, sizeof to),
	      64);
	while (counter("rx_drops") == drops)
		progress();
	progress();
}

static void another_version(void)
{
	setting("PORT", NULL);
	isolate("");
	open_node();

	const char *said = stderr_of(between_hosts() ? send_packet_of_version_99 : greet_as_version_99);

	SAYS(said, between_hosts() ? "version is 99, and ours is 2" : "version 99, and this softefa version 4");
	exercise(GUEST, invite(GUEST, NULL, echo));
}

/* Where this process has mapped its lanes. */
static size_t find_lanes(uint8_t *lanes[2])
{
	FILE *maps = fopen("/proc/self/maps", "r");
	size_t count = 0;

	for (char line[512]; count < 2 && fgets(line, sizeof line, maps);)
		if (strstr(line, "softefa-lane"))
			lanes[count++] = (uint8_t *)strtoumax(line, NULL, 16);
	fclose(maps);
	return count;
}

/* With cross-memory attach, a process that has gone mad can write anywhere in its peer. */
static void without_cma(void)
{
	setting("CMA", "0");
	/* Its own end may crash or complain. */
	OK(prctl(PR_SET_DUMPABLE, 0));
	CHECK(freopen("/dev/null", "w", stderr));
}

/* Keeps real records flowing, and spoils the cursors and the words that records begin with. */
static void scribble(void)
{
	uint8_t *lanes[2];

	for (int nth = 0;; nth++) {
		size_t count = find_lanes(lanes), len = rand() % (200 << nth % 8);

		fi_tsend(me.ep, own.memory, len, NULL, me.peer[HOST], traffic.tag, NULL);
		fi_write(me.ep, own.memory, len, NULL, me.peer[HOST], host.window.addr + WINDOW, host.window.key,
			 NULL);
		for (int i = 0; count && i < 200; i++)
			lanes[rand() % count][rand() % 520 * 64 + 8 + rand() % 40] = rand() >> rand() % 32;
		if (count && nth % 16 == 15)
			*(uint64_t *)lanes[rand() % count] += 64 * (rand() % 64);
		if (fi_cq_read(me.cq, &(struct fi_cq_tagged_entry){0}, 1) == -FI_EAVAIL)
			fi_cq_readerr(me.cq, &(struct fi_cq_err_entry[2]){0}[0], 0);
		shared->step++;
	}
}

static void meet_scribblers(void)
{
	struct card *bystander = invite(BYSTANDER, NULL, echo);

	traffic.unchecked = true;
	for (int round = 0; round < rounds(30, 500); round++) {
		note("round %d", round);
		srand(round);

		struct card *guest = invite(GUEST, without_cma, scribble);

		traffic.window = guest->window;
		while (guest->step < 100 && !has_ended(guest))
			churn(&traffic, KINDS);
		bounce(BYSTANDER, MIB);
		OK(kill(guest->pid, SIGKILL));
		wind_up(&traffic);
		dismiss(GUEST, guest);
	}
	exercise(BYSTANDER, bystander);
	/* Garbage may read as a refused inject, or as a write with data. */
	while (has_completed(NULL))
		await(NULL);
}

static void garbage_in_a_lane(void)
{
	needs_one_host("there is no lane between hosts");
	open_node();
	CHECK(!strstr(stderr_of(meet_scribblers), "panic"));
}

/* Follows its first record, which takes one line, with one of no known kind. */
static void forge_a_record(void)
{
	uint8_t *lanes[2];

	done(SEND(HOST, NULL, 0));
	EQUAL(find_lanes(lanes), 1);

	_Atomic uint64_t *record = (void *)(lanes[0] + 512);

	while (!*record)
		record += 8;
	record[9] = UINT64_MAX;
	record[8] = record[0] + 64;
	while (find_lanes(lanes))
		progress();
}

static void malformed_record(void)
{
	needs_one_host("there is no lane between hosts");
	open_node();

	struct card *bystander = invite(BYSTANDER, NULL, echo);

	exercise(BYSTANDER, bystander);
	see_off(invite(GUEST, NULL, forge_a_record));
	exercise(BYSTANDER, bystander);
}

const struct test_case cases[] = {
	CASE(another_user, 1),
	CASE(another_user_knocks, 1),
	CASE(another_version, 1),
	CASE(garbage_in_a_lane, 1),
	CASE(malformed_record, 1),
	{0},
};
