/*
 * libsoftefa-hosts.so.1 gives each simulated host a name, by which MPI and others tell nodes apart. The names resolve to
 * loopback addresses that no interface has, so that a launcher does not take them for its own host.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

#include "next.h"

#define MAX_HOSTS 64

static int own_host(void)
{
	return atoi(getenv("FI_SOFTEFA_HOST") ?: "0");
}

/* 127.77.0.1 and up. */
static struct in_addr address_of(int host)
{
	return (struct in_addr){ htonl(0x7f4d0001 + host) };
}

int gethostname(char *name, size_t size)
{
	size_t len = snprintf(name, size, "host%d", own_host());

	return len < size ? 0 : (errno = ENAMETOOLONG, -1);
}

int __gethostname_chk(char *name, size_t size, size_t room)
{
	return gethostname(name, size < room ? size : room);
}

int uname(struct utsname *names)
{
	return NEXT(uname)(names) ?: gethostname(names->nodename, sizeof names->nodename);
}

static const char *resolve(const char *name, char address[static 16])
{
	for (int host = 0; name && !strncmp(name, "host", 4) && host < MAX_HOSTS; host++) {
		sprintf(address, "host%d", host);
		if (!strcmp(name, address))
			return inet_ntop(AF_INET, (struct in_addr[]){ address_of(host) }, address, 16);
	}
	return name;
}

#define RESOLVED(name) resolve(name, (char[16]){ 0 })

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found)
{
	struct addrinfo asked = hints ? *hints : (struct addrinfo){ 0 };
	const char *resolved = asked.ai_flags & AI_NUMERICHOST ? name : RESOLVED(name);

	/* That flag would rule the address out on a machine that has only loopback. */
	asked.ai_flags &= ~AI_ADDRCONFIG;
	return NEXT(getaddrinfo)(resolved, service, resolved == name ? hints : &asked, found);
}

struct hostent *gethostbyname(const char *name)
{
	return NEXT(gethostbyname)(RESOLVED(name));
}

int gethostbyname_r(const char *name, struct hostent *entry, char *room, size_t size, struct hostent **found, int *error)
{
	return NEXT(gethostbyname_r)(RESOLVED(name), entry, room, size, found, error);
}

/*
 * Open MPI 5's daemons refuse a loopback interface, which is all that some machines have, and crash if 127.0.0.1 is their
 * only address. So they see an ordinary interface, with their host's address.
 */
int ioctl(int fd, unsigned long request, void *argument)
{
	int result = NEXT(ioctl)(fd, request, argument);
	struct ifreq *interface = argument;

	if (result || (request != SIOCGIFFLAGS && request != SIOCGIFADDR) || strcmp(interface->ifr_name, "lo") ||
	    strncmp(program_invocation_short_name, "prte", 4))
		return result;
	if (request == SIOCGIFFLAGS)
		interface->ifr_flags &= ~IFF_LOOPBACK;
	else
		((struct sockaddr_in *)&interface->ifr_addr)->sin_addr = address_of(own_host());
	return 0;
}
