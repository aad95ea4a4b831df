/* A second process, standing in for an accelerator, launches staged RDMA writes with plain stores. */
#include <err.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <softefa.h>

enum { QKEY = 0x1234, WRITES = 3 };

static int must(int result)
{
	if (result < 0)
		errx(1, "%s", efa_last_error());
	return result;
}

static struct efa_context *open_device(void)
{
	int count;

	must(efa_device_init());
	struct efa_context **list = efa_device_get_context_list(&count), *first = list[0];

	efa_device_free_context_list(list);
	return first;
}

/* Gets the page as bytes from a pipe. It has no QP, and makes no call to send. */
static int accelerator(int pipe, uint32_t *results)
{
	char export[EFA_VAR_EXPORT_MAX];
	ssize_t length = read(pipe, export, sizeof export);
	struct efa_context *context = open_device();
	struct efa_var_attr page;
	struct efa_var *var;

	must(efa_import_var(context, export, length, &var));
	must(efa_query_var(var, &page, sizeof page));
	_Atomic uint32_t *doorbell =
		mmap(NULL, page.length, PROT_WRITE, MAP_SHARED, must(efa_cmd_fd(context)), page.mmap_off);

	if (doorbell == MAP_FAILED)
		err(1, "mmap");
	for (uint32_t done = 1; done <= WRITES; done++) {
		results[done - 1] = done * done;
		atomic_store_explicit(doorbell, done, memory_order_release);
	}
	munmap(doorbell, page.length);
	must(efa_free_var(var));
	return must(efa_device_free());
}

int main(void)
{
	/* The first half is the accelerator's to fill, and the second is where the writes land. */
	const size_t half = WRITES * sizeof(uint32_t);
	uint32_t *memory = mmap(NULL, 2 * half, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int ends[2], status;
	pid_t child;

	if (memory == MAP_FAILED || pipe(ends) || (child = fork()) < 0)
		err(1, "cannot start the accelerator");
	close(ends[child ? 0 : 1]);
	if (!child)
		return accelerator(ends[0], memory);

	struct efa_context *context = open_device();
	struct efa_cq_init_attr cq_attr = { .cqe = WRITES };
	struct efa_qp_init_attr qp_attr = { .qp_type = EFA_QPT_SRD, .max_send_wr = WRITES };
	struct efa_device_attr device;
	struct efa_var *var;
	struct efa_pd *pd;
	struct efa_mr *mr;
	struct efa_ah *ah;
	struct efa_cq *cq;
	struct efa_qp *qp;
	uint32_t key;

	must(efa_query_device(context, &device, sizeof device));
	must(efa_alloc_pd(context, &pd));
	must(efa_reg_mr(pd, memory, 2 * half, 0, EFA_ACCESS_LOCAL_WRITE | EFA_ACCESS_REMOTE_WRITE, &mr));
	must(efa_mr_key(mr, &key));
	must(efa_create_ah(pd, device.gid, &ah));
	must(efa_create_cq(context, &cq_attr, sizeof cq_attr, &cq));
	qp_attr.send_cq = qp_attr.recv_cq = cq;
	must(efa_create_qp(pd, &qp_attr, sizeof qp_attr, &qp));
	const uint32_t needs[] = {
		[EFA_QPS_INIT] = EFA_QP_PKEY_INDEX | EFA_QP_PORT | EFA_QP_QKEY, [EFA_QPS_RTS] = EFA_QP_SQ_PSN,
	};

	for (uint32_t state = EFA_QPS_INIT; state <= EFA_QPS_RTS; state++) {
		struct efa_qp_attr attr = { .qp_state = state, .port_num = 1, .qkey = QKEY };

		must(efa_modify_qp(qp, &attr, sizeof attr, EFA_QP_STATE | needs[state]));
	}

	must(efa_alloc_var(context, EFA_VAR_TLP, &var));
	must(efa_bind_var(qp, var));
	for (int i = 0; i < WRITES; i++) {
		struct efa_sge sge = { (uintptr_t)&memory[i], sizeof *memory, key };
		struct efa_send_wr wr = {
			.wr_id = i, .opcode = EFA_WR_RDMA_WRITE, .sg_list = &sge, .num_sge = 1,
			.ah = ah, .remote_qp_num = efa_qp_num(qp), .remote_qkey = QKEY,
			.remote_addr = half + i * sizeof *memory, .rkey = key,
		};

		must(efa_stage_send(qp, &wr, 1, sizeof wr));
	}
	char export[EFA_VAR_EXPORT_MAX];
	int length = must(efa_export_var(var, export, sizeof export));

	if (write(ends[1], export, length) != length || waitpid(child, &status, 0) != child || status)
		return 1;
	for (int i = 0; i < WRITES; i++) {
		struct efa_wc wc;

		while (!must(efa_poll_cq(cq, &wc, 1, sizeof wc)))
			usleep(100);
		printf("write %d: %s, and %u arrived\n", (int)wc.wr_id, efa_status_text(wc.status),
		       memory[WRITES + wc.wr_id]);
	}

	must(efa_destroy_qp(qp));
	must(efa_free_var(var));
	must(efa_destroy_cq(cq));
	must(efa_destroy_ah(ah));
	must(efa_dereg_mr(mr));
	must(efa_dealloc_pd(pd));
	must(efa_device_free());
	return memcmp(memory + WRITES, (uint32_t[]){ 1, 4, 9 }, half) != 0;
}
