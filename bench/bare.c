/* bare TEST BYTES [SECONDS]: transfer's tests with no provider, and nothing but the copies and system calls that softefa's
 * way needs. It shows what the machine allows.
 *   lat          a cache line each way; for more bytes than that, each side copies half by cross-memory attach
 *   atomic       a cache line each way, and the system call that finds the target's memory writable
 *   spin         a write by cross-memory attach each way
 *   write        a window of writes by cross-memory attach, in one call
 *   scatter      the same, with no two in a row next to each other
 * Under c-tests/hosts, lat and bw use UDP, with no header, acknowledgement or retry. */
#include "group.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/futex.h>
#include <netinet/udp.h>
#include <sys/syscall.h>
#include <sys/uio.h>

enum { WINDOW = 64, LINE = 64, SEGMENT = 8960, RUN = 7 * SEGMENT, IN_FLIGHT = 2 << 20 };

static struct {
	_Alignas(2 * LINE) atomic_long turn;
	_Alignas(2 * LINE) pid_t pid;
} *of;
/* Made before the fork, so both ranks have them at the same addresses. */
static char *out, *in;
static size_t size, stride = 1;
static long turn;
static int udp;

static void tell(void)
{
	atomic_store_explicit(&of[rank].turn, ++turn, memory_order_release);
}

static void hear(long wanted)
{
	while (of[!rank].turn < wanted)
		;
}

static void attach(__typeof__(process_vm_writev) *call, char *ours, char *theirs, size_t len)
{
	OK(call(of[!rank].pid, &(struct iovec){ours, len}, 1, &(struct iovec){theirs, len}, 1, 0) < 0 ? errno : 0);
}

static void line(void)
{
	hear(turn + rank);
	tell();
	hear(turn);
}

static void halves(void)
{
	for (int sender = 0; sender < 2; sender++) {
		if (rank == sender)
			attach(process_vm_writev, out, in, size / 2);
		else
			attach(process_vm_readv, in + size / 2, out + size / 2, size / 2);
		tell();
		hear(turn);
	}
}

static void guarded_add(void)
{
	hear(turn + rank);
	if (rank) {
		syscall(SYS_futex, out, FUTEX_WAKE_OP_PRIVATE, 0, 0, in, FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0x7ff));
		++*(atomic_long *)in;
	}
	tell();
	hear(turn);
}

static void spin(void)
{
	static long count;

	*(long *)out = ++count;
	while (*(atomic_long *)in < count - !rank)
		;
	attach(process_vm_writev, out, in, sizeof count);
}

static void writes(void)
{
	struct iovec ours[WINDOW], theirs[WINDOW];

	if (stride == 1)
		return attach(process_vm_writev, out, in, WINDOW * size);
	for (size_t nth = 0; nth < WINDOW; nth++) {
		ours[nth] = (struct iovec){out + nth * stride % WINDOW * size, size};
		theirs[nth] = (struct iovec){in + nth * stride % WINDOW * size, size};
	}
	OK(process_vm_writev(of[1].pid, ours, WINDOW, theirs, WINDOW, 0) < 0 ? errno : 0);
}

static void open_udp(void)
{
	struct sockaddr_in at[2];

	for (int r = 0; r < 2; r++)
		at[r] = (struct sockaddr_in){AF_INET, htons(7000), {htonl(ntohl(inet_addr("10.77.0.1")) + r)}, {0}};
	udp = socket(AF_INET, SOCK_DGRAM, 0);
	OK(setsockopt(udp, SOL_UDP, UDP_SEGMENT, &(int){SEGMENT}, sizeof(int)) || setsockopt(udp, SOL_UDP, UDP_GRO, &(int){1}, sizeof(int)) ||
	   setsockopt(udp, SOL_SOCKET, SO_RCVBUFFORCE, &(int){2 * IN_FLIGHT}, sizeof(int)) ||
	   bind(udp, (struct sockaddr *)&at[rank], sizeof *at) || connect(udp, (struct sockaddr *)&at[!rank], sizeof *at) ? errno : 0);
}

/* It lands in a buffer first, as what has yet to pass a key check must. */
static size_t receive(char *into)
{
	static char buffer[RUN];
	long len;

	while ((len = recv(udp, buffer, RUN, MSG_DONTWAIT)) < 0)
		;
	memcpy(into, buffer, len);
	return len;
}

static void udp_ping_pong(void)
{
	if (rank)
		receive(in);
	OK(send(udp, out, size, 0) < 0 ? errno : 0);
	if (!rank)
		receive(in);
}

/* The sender keeps within the receiver's socket buffer by a look at shared memory, which costs nothing. */
static void udp_stream(void)
{
	for (size_t at = 0, all = (size > 65536 ? 8 : WINDOW) * size; at < all; at += RUN) {
		hear(rank ? 0 : turn - IN_FLIGHT / RUN);
		if (rank)
			for (size_t got = 0; got < RUN && at + got < all;)
				got += receive(in + at + got);
		else
			OK(send(udp, out + at, all - at < RUN ? all - at : RUN, 0) < 0 ? errno : 0);
		tell();
	}
	hear(turn);
}

int main(int argc, char **argv)
{
	static double took[4000];

	if (argc < 3)
		DIE("usage: bare TEST BYTES [SECONDS]");
	size = atol(argv[2]);
	stride = strcmp(argv[1], "scatter") ? 1 : 27;

	bool far = getenv("TEST_NETNS"), lat = !strcmp(argv[1], "lat"), adds = !strcmp(argv[1], "atomic"), spins = !strcmp(argv[1], "spin");
	void (*step)(void) = far ? lat ? udp_ping_pong : udp_stream : lat ? size > LINE ? halves : line :
			     adds ? guarded_add : spins ? spin : writes;
	size_t window = lat || adds || spins ? 1 : size > 65536 ? 8 : WINDOW, room = WINDOW * size + 4096;
	double duration = argc > 3 ? atof(argv[3]) : 0.1;

	of = mmap(NULL, 2 * sizeof *of, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	out = mmap(NULL, 2 * room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	in = out + room / 4096 * 4096;
	split(2, true);
	of[rank].pid = getpid();
	memset(out, 1, window * size), memset(in, 0, window * size);
	if (far)
		open_udp();
	meet(2, false);

	long steps = 1 + 2000 / window / (1 + size / 1024), rounds = 0;

	for (double start = now(); !board->over; rounds++) {
		/* Rank 1 must have read `over` before it changes. */
		tell(), hear(turn);
		if (rank == 0)
			board->over = rounds >= 5 && (now() - start > duration || rounds + 1 == sizeof took / sizeof *took);
		line();

		double began = now();

		for (long i = 0; i < steps && !(step == writes && rank); i++)
			step();
		took[rounds] = (now() - began) / steps;
	}
	meet(2, false);
	part();

	double t = median(took, rounds);

	printf("%.4g\n", adds ? t * 1e6 : window == 1 ? t / 2 * 1e6 : window * size / t / 1e9);
	return 0;
}
