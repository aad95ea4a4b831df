/* group.h's tagged messages over UCX's shared memory, between two ranks. */
#include <ucp/api/ucp.h>

static ucp_worker_h worker;
static ucp_ep_h other;
/* Requests are looked at in the order of posting, which is quicker in UCX than callbacks. */
static void *requests[256];
static uint8_t oldest, newest;

static inline void reap(void)
{
	if (oldest == newest || ucp_request_check_status(requests[oldest]) == UCS_INPROGRESS)
		ucp_worker_progress(worker);
	for (; oldest != newest && ucp_request_check_status(requests[oldest]) == UCS_OK; completions++)
		ucp_request_free(requests[oldest++]);
}

/* Gives 0 if it has completed already. */
static inline int keep(void *request)
{
	if (UCS_PTR_IS_ERR(request))
		DIE("UCX: %s", ucs_status_string(UCS_PTR_STATUS(request)));
	if (request)
		requests[newest++] = request;
	return request != NULL;
}

static const ucp_request_param_t defaults;

static inline int send_tagged(const struct region *from, size_t offset, size_t len, uint64_t tag, int to, void *context)
{
	(void)to, (void)context;
	return keep(ucp_tag_send_nbx(other, from->at + offset, len, tag, &defaults));
}

static inline void receive_tagged(const struct region *into, size_t offset, size_t len, uint64_t tag, void *context)
{
	(void)context;
	completions += !keep(ucp_tag_recv_nbx(worker, into->at + offset, len, tag, ~ignored, &defaults));
}

static inline int start_ucx(char *name, size_t room)
{
	ucp_context_h context;
	ucp_address_t *address;
	size_t len;

	setenv("UCX_TLS", "sm,self", 0);
	return ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG}, NULL, &context) ||
	       ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) || ucp_worker_get_address(worker, &address, &len) ||
	       len > room || !memcpy(name, address, len);
}

static inline int connect_ucx(const char *name)
{
	ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (const ucp_address_t *)name};

	return ucp_ep_create(worker, &to, &other);
}
