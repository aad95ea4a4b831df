/* Opening and closing libfabric's objects. */
#include "internal.h"

struct node me;

static struct setup setup;
static struct fid **closing;
static size_t closing_count;

struct fi_info *new_hints(void)
{
	struct fi_info *hints = fi_allocinfo();

	hints->fabric_attr->prov_name = strdup(provider);
	if (strstr(provider, "efa"))
		hints->fabric_attr->name = strdup(variant == DIRECT ? "efa-direct" : "efa");
	hints->ep_attr->type = variant == DGRAM ? FI_EP_DGRAM : FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	if (variant == DIRECT || variant == DGRAM) {
		hints->mode = FI_CONTEXT2 | (variant == DGRAM ? FI_MSG_PREFIX : 0);
		hints->domain_attr->mr_mode |= FI_MR_LOCAL;
	}
	return hints;
}

void open_domain(struct setup chosen)
{
	struct fi_info *hints = new_hints();

	setup = chosen;
	hints->caps = setup.caps | FI_MSG | (variant == TAGGED ? FI_TAGGED : 0);
	hints->mode |= setup.mode;
	if (uses_device())
		hints->caps |= FI_HMEM, hints->domain_attr->mr_mode |= FI_MR_HMEM;
	hints->tx_attr->op_flags = setup.tx_flags;
	hints->rx_attr->op_flags = setup.rx_flags;
	if (variant == PLAIN || variant == TAGGED)
		hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->domain_attr->name = setup.domain ? strdup(setup.domain) : NULL;
	hints->domain_attr->threading = setup.threading;
	hints->domain_attr->resource_mgmt = setup.resource_mgmt;
	hints->domain_attr->av_type = setup.av_type;
	OK(fi_getinfo(setup.api ? setup.api : uses_device() ? fi_version() : API, NULL, NULL, 0, hints, &me.info));
	fi_freeinfo(hints);

	OK(fi_fabric(me.info->fabric_attr, &me.fabric, NULL));
	OK(fi_domain(me.fabric, me.info, &me.domain, NULL));
	OK(fi_av_open(me.domain, &(struct fi_av_attr){.type = setup.av_type}, &me.av, NULL));
	if (!setup.cq_format)
		setup.cq_format = variant == DIRECT || variant == DGRAM ? FI_CQ_FORMAT_DATA
									: FI_CQ_FORMAT_TAGGED;
	me.cq = open_cq((struct fi_cq_attr){
		.size = setup.cq_size, .format = setup.cq_format, .wait_obj = setup.wait});
}

struct fid_cq *open_cq(struct fi_cq_attr attr)
{
	struct fid_cq *cq;

	OK(fi_cq_open(me.domain, &attr, &cq, NULL));
	return cq;
}

struct fid_ep *open_endpoint(struct fid_cq *cq)
{
	struct fid_ep *ep;

	OK(fi_endpoint(me.domain, me.info, &ep, NULL));
	OK(fi_ep_bind(ep, &me.av->fid, 0));
	OK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV | setup.cq_bind));
	return ep;
}

struct address address_of(int root, struct fid_ep *ep)
{
	struct address address = {0};

	if (rank == root)
		OK(fi_getname(&ep->fid, &address, &(size_t){sizeof address}));
	broadcast(root, &address, sizeof address);
	return address;
}

fi_addr_t insert(struct address address)
{
	fi_addr_t addr = FI_ADDR_NOTAVAIL;

	EQUAL(fi_av_insert(me.av, &address, 1, &addr, 0, NULL), 1);
	return addr;
}

void join(void)
{
	OK(fi_enable(me.ep));
	for (int r = 0; r < ranks; r++)
		me.peer[r] = insert(address_of(r, me.ep));
	barrier();
}

#define CLOSE(object) ((object) ? OK(fi_close(&(object)->fid)) : (void)0, (object) = NULL)

void close_endpoint(void)
{
	CLOSE(me.ep);
}

void close_later(struct fid *fid)
{
	closing = realloc(closing, (closing_count + 1) * sizeof *closing);
	CHECK(closing);
	closing[closing_count++] = fid;
}

void close_all(void)
{
	close_endpoint();
	while (closing_count)
		OK(fi_close(closing[--closing_count]));
	CLOSE(me.cq);
	CLOSE(me.av);
	CLOSE(me.domain);
	CLOSE(me.fabric);
	fi_freeinfo(me.info);
}
