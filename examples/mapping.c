/* Two processes share memory by name, and one registers it for RDMA. See docs/mappings.md. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <softefa.h>

static const char greeting[] = "hello from another process";

static void must(int result)
{
	if (result < 0) {
		fprintf(stderr, "mapping: %s\n", efa_last_error());
		exit(1);
	}
}

/* Whichever process comes first makes the memory. */
static char *attach(const char *name, struct efa_mapping **mapping, struct efa_view **view)
{
	void *bytes;

	must(efa_open_mapping(name, EFA_MAPPING_OPEN_OR_CREATE, EFA_MAP_READ_WRITE, 65536, mapping));
	must(efa_map_view(*mapping, 1000, sizeof greeting, 0, view));
	must(efa_view_memory(*view, &bytes, NULL));
	return bytes;
}

int main(void)
{
	struct efa_mapping *mapping;
	struct efa_view *view;
	char name[64];

	snprintf(name, sizeof name, "softefa-example-%d", getpid());

	pid_t writer = fork();
	char *shared = attach(name, &mapping, &view);

	if (writer == 0) {
		strcpy(shared, greeting);
		return 0;
	}
	wait(NULL);
	must(efa_unlink_mapping(name));

	struct efa_pd *pd;
	struct efa_mr *mr;
	int count;

	must(efa_device_init());

	struct efa_context **contexts = efa_device_get_context_list(&count);

	must(efa_alloc_pd(contexts[0], &pd));
	must(efa_reg_mr(pd, shared, sizeof greeting, 0, EFA_ACCESS_REMOTE_READ, &mr));
	printf("peers may now read \"%s\"\n", shared);

	int wrong = strcmp(shared, greeting) != 0;

	must(efa_dereg_mr(mr));
	must(efa_dealloc_pd(pd));
	efa_device_free_context_list(contexts);
	must(efa_device_free());
	must(efa_unmap_view(view));
	must(efa_close_mapping(mapping));
	return wrong;
}
