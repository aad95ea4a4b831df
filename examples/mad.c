/* Finds the devices behind the switch by directed route, and asks for a path. See docs/management.md. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <softefa.h>

static struct efa_context *context;
static uint8_t reply[EFA_MAD_SIZE];

static void must(int result)
{
	if (result < 0) {
		fprintf(stderr, "mad: %s\n", efa_last_error());
		exit(1);
	}
}

static void ask(struct efa_mad_channel_attr where, uint32_t attribute)
{
	struct efa_mad_channel *channel;

	must(efa_open_mad_channel(context, &where, sizeof where, &channel));
	must(efa_mad_get(channel, attribute, 0, reply));
	must(efa_close_mad_channel(channel));
}

static uint64_t field(const char *name)
{
	uint64_t value;

	must(efa_mad_field(reply, name, &value));
	return value;
}

int main(void)
{
	struct efa_device_attr last;
	uint64_t lid = 0;
	int count;

	must(efa_device_init());

	struct efa_context **contexts = efa_device_get_context_list(&count);

	context = contexts[0];
	ask((struct efa_mad_channel_attr){ .route = "0,1" }, EFA_MAD_NODE_INFO);
	for (int port = 1, ports = field("num_ports"); port <= ports; port++) {
		char route[16];

		snprintf(route, sizeof route, "0,1,%d", port);
		ask((struct efa_mad_channel_attr){ .route = route }, EFA_MAD_PORT_INFO);
		lid = field("lid");
		ask((struct efa_mad_channel_attr){ .route = route }, EFA_MAD_PORT_COUNTERS_EXT);
		printf("%s has LID %" PRIu64 ", and has sent %" PRIu64 " packets\n", route, lid, field("xmit_pkts"));
	}

	/* The subnet administrator's path to the last device should end at the same LID. */
	must(efa_query_device(contexts[count - 1], &last, sizeof last));
	ask((struct efa_mad_channel_attr){ .gid = last.gid }, EFA_MAD_PATH_RECORD);
	printf("the path to %s ends at LID %" PRIu64 "\n", last.name, field("dlid"));

	efa_device_free_context_list(contexts);
	must(efa_device_free());
	return field("dlid") != lid;
}
