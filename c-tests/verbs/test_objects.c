/* Devices and objects: what they say of themselves, and what they refuse. */
#include <fcntl.h>
#include <limits.h>
#include <stddef.h>
#include <sys/stat.h>

#include "node.h"

static void the_device_is_efa(void)
{
	struct ibv_context *context = open_context();
	struct ibv_device_attr_ex attr;
	struct efadv_device_attr efa;
	struct ibv_port_attr port;
	union ibv_gid gid;

	CHECK(!strcmp(ibv_get_device_name(context->device), "efa_0"));
	OK(ibv_query_device_ex(context, NULL, &attr));
	EQUAL(attr.orig_attr.vendor_id, 0x1d0f);
	EQUAL(attr.orig_attr.atomic_cap, IBV_ATOMIC_NONE);
	EQUAL(attr.phys_port_cnt_ex, 1);
	OK(ibv_query_port(context, 1, &port));
	EQUAL(port.state, IBV_PORT_ACTIVE);
	EQUAL(port.max_msg_sz, 8928);
	EQUAL(ibv_query_port(context, 2, &port), EINVAL);
	OK(ibv_query_gid(context, 1, 0, &gid));
	EQUAL(gid.global.interface_id, ibv_get_device_guid(context->device));
	EQUAL(ibv_query_gid(context, 1, 1, &gid), -1);
	OK(efadv_query_device(context, &efa, sizeof efa));
	EQUAL(efa.device_caps, 31);
	EQUAL(efa.max_rdma_size, 1 << 30);
	EQUAL(ibv_is_fork_initialized(), IBV_FORK_UNNEEDED);
	CHECK(context->num_comp_vectors > 1);
}

static void its_files_exist(void)
{
	struct ibv_device *device = open_context()->device;
	char path[PATH_MAX], real[PATH_MAX];
	struct stat node;

	snprintf(path, sizeof path, "%s/device/driver", device->ibdev_path);
	CHECK(realpath(path, real) && !strcmp(strrchr(real, '/'), "/efa"));
	snprintf(path, sizeof path, "/dev/infiniband/%s", device->dev_name);
	OK(stat(path, &node));
	CHECK(S_ISCHR(node.st_mode));
	OK(access(path, R_OK | W_OK));
	EQUAL(access("/dev/infiniband-not", F_OK), -1);
}

static void structs_of_any_release_fit(void)
{
	struct ibv_context *context = open_context();
	struct { struct efadv_device_attr known; uint64_t later; } attr;

	memset(&attr, 0xff, sizeof attr);
	OK(efadv_query_device(context, &attr.known, offsetof(struct efadv_device_attr, device_caps)));
	EQUAL(attr.known.inline_buf_size, INLINE);
	EQUAL(attr.known.device_caps, UINT32_MAX);
	OK(efadv_query_device(context, &attr.known, sizeof attr));
	EQUAL(attr.later, 0);
	EQUAL(efadv_query_device(context, &attr.known, 8), EINVAL);
}

static void sizes_are_rounded_up(void)
{
	struct node node = OPEN_NODE(.cq_size = 100);
	struct ibv_qp_init_attr_ex attr = srd_attr(&node);

	EQUAL(node.cq->cqe, 128);
	attr.cap = (struct ibv_qp_cap){ 100, 100, 1, 3, 0 };
	CHECK(create_srd(&attr, 0));
	EQUAL(attr.cap.max_send_wr, 128);
	EQUAL(attr.cap.max_recv_wr, 512 / 3);

	struct efadv_sq_depth_attr depth = { .max_send_sge = 1 };

	attr.cap.max_send_wr = efadv_get_max_sq_depth(node.context, &depth, sizeof depth);
	CHECK(create_srd(&attr, 0));
	REFUSED(create_srd(&attr, EFADV_QP_FLAGS_INLINE_WRITE), EINVAL);
	attr.cap.max_send_wr++;
	REFUSED(create_srd(&attr, 0), EINVAL);
	depth.max_send_sge = 3;
	EQUAL(efadv_get_max_sq_depth(node.context, &depth, sizeof depth), -EINVAL);
}

static void what_efa_lacks_is_refused(void)
{
	struct node node = OPEN_NODE(.channel = true);
	struct ibv_qp_init_attr_ex attr = srd_attr(&node);

	attr.send_ops_flags |= IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
	REFUSED(create_srd(&attr, 0), EOPNOTSUPP);
	attr.qp_type = IBV_QPT_UD, attr.send_ops_flags = RDMA;
	REFUSED(ibv_create_qp_ex(node.context, &attr), EOPNOTSUPP);
	attr.qp_type = IBV_QPT_RC;
	REFUSED(ibv_create_qp(node.pd, (struct ibv_qp_init_attr *)&attr), EOPNOTSUPP);
	REFUSED(ibv_create_srq(node.pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } }), EOPNOTSUPP);
	REFUSED(ibv_alloc_mw(node.pd, IBV_MW_TYPE_1), EOPNOTSUPP);
	REFUSED(ibv_reg_mr(node.pd, node.memory, 64, RIGHTS | IBV_ACCESS_REMOTE_ATOMIC), EOPNOTSUPP);
	REFUSED(ibv_reg_mr(node.pd, node.memory, 64, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	CHECK(ibv_reg_mr(node.pd, node.memory, 64, RIGHTS | IBV_ACCESS_RELAXED_ORDERING));
	REFUSED(ibv_create_ah(node.pd, &(struct ibv_ah_attr){ .dlid = 1, .port_num = 1 }), EINVAL);
	EQUAL(ibv_resize_cq(node.cq, 1000), EOPNOTSUPP);
	EQUAL(ibv_req_notify_cq(node.cq, 1), EOPNOTSUPP);
	EQUAL(move(node.qp, IBV_QPS_RTS, IBV_QP_TIMEOUT), EOPNOTSUPP);
	EQUAL(move(node.qp, IBV_QPS_INIT, 0), EINVAL);
	EQUAL(efadv_query_cq(node.cq, &(struct efadv_cq_attr){ 0 }, sizeof(struct efadv_cq_attr)), EOPNOTSUPP);
	OK(fcntl(node.context->async_fd, F_SETFL, O_NONBLOCK));
	EQUAL(ibv_get_async_event(node.context, &(struct ibv_async_event){ 0 }), -1);
	EQUAL(errno, EAGAIN);
}

static void older_devices_lack_rdma(void)
{
	OK(setenv("FI_SOFTEFA_FAULTS", "no-rdma-write", 1));
	struct node node = { .context = open_context() };
	static char memory[64];

	node.pd = ibv_alloc_pd(node.context);
	node.cq = ibv_create_cq(node.context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr_ex attr = srd_attr(&node);

	REFUSED(create_srd(&attr, 0), EOPNOTSUPP);
	REFUSED(ibv_reg_mr(node.pd, memory, sizeof memory, RIGHTS), EOPNOTSUPP);
	attr.send_ops_flags = SENDS | IBV_QP_EX_WITH_RDMA_READ;
	CHECK(create_srd(&attr, 0));
}

static void objects_in_use_stay(void)
{
	struct node node = OPEN_NODE(.channel = true);

	EQUAL(ibv_destroy_cq(node.cq), EBUSY);
	OK(ibv_destroy_qp(node.qp));
	EQUAL(ibv_destroy_comp_channel(node.channel), EBUSY);
	OK(ibv_destroy_cq(node.cq));
	OK(ibv_destroy_comp_channel(node.channel));
	OK(ibv_dereg_mr(node.mr));
	EQUAL(ibv_dealloc_pd(node.pd), EBUSY);
	OK(ibv_destroy_ah(node.ah));
	OK(ibv_dealloc_pd(node.pd));
	OK(ibv_close_device(node.context));
}

/* There are 256 PDs and QPs, and 512 CQs. */
static void closing_a_context_frees_its_objects_alone(void)
{
	struct node stays = OPEN_NODE();
	struct footprint before = footprint();

	for (int i = 0; i < 600; i++) {
		struct node node = OPEN_NODE(.channel = true);

		OK(post_recv(&node, 1, sge(&node, 0, 8)));
		OK(ibv_close_device(node.context));
		munmap(node.memory, MEMORY);
	}
	SAME_FOOTPRINT(before);
	OK(post_write(&stays, &stays, 1, sge(&stays, 64, 8), stays.mr->rkey));
	EXPECT(&stays, 1, SUCCESS);
}

static void a_child_opens_objects_of_its_own(void)
{
	struct node node = OPEN_NODE();
	int status;

	OK(post_recv(&node, 1, sge(&node, 0, 8)));
	uint32_t qpn = node.qp->qp_num;

	if (!fork()) {
		struct node child = OPEN_NODE();
		struct ibv_sge bytes = sge(&child, 0, 8);
		struct ibv_send_wr wr = send_wr(&child, &child, 2, &bytes);

		CHECK(post_recv(&node, 3, sge(&node, 0, 8)));
		wr.wr.ud.remote_qpn = qpn;
		OK(post_wr(&child, wr));
		EXPECT(&child, 2, SUCCESS);
		exit(0);
	}
	EXPECT(&node, 1, SUCCESS);
	CHECK(wait(&status) > 0 && status == 0);
}

int main(int argc, char **argv)
{
	static const struct test_case cases[] = {
		CASE(the_device_is_efa),
		CASE(its_files_exist),
		CASE(structs_of_any_release_fit),
		CASE(sizes_are_rounded_up),
		CASE(what_efa_lacks_is_refused),
		CASE(older_devices_lack_rdma),
		CASE(objects_in_use_stay),
		CASE(closing_a_context_frees_its_objects_alone),
		CASE(a_child_opens_objects_of_its_own),
	};

	return RUN_CASES(cases, argc, argv);
}
