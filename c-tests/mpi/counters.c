/* Prints the named counters of this host's first device on one line: counters NAME... */
#include <inttypes.h>

#include "../api/api.h"

int main(int argc, char **argv)
{
	load_api();
	OK(api.efa_device_init());

	struct efa_context *context = context_at(0);

	for (int i = 1; i < argc; i++) {
		uint64_t value;

		OK(api.efa_read_counter(context, argv[i], &value));
		printf("%" PRIu64 "%c", value, i + 1 < argc ? ' ' : '\n');
	}
	OK(api.efa_device_free());
	return 0;
}
