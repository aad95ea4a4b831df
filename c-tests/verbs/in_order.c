/* A bug for `softefa hunt --verbs`: it takes a flag's arrival for that of the data. With an argument, it is correct. */
#include "node.h"

int main(int argc, char **argv)
{
	struct node a = OPEN_NODE(), b = OPEN_NODE();

	for (int round = 1; round <= 50; round++) {
		memset(a.memory, round, 4096);
		OK(post_recv(&b, 0, sge(&b, 4096, 0)));
		OK(post_write(&a, &b, 1, sge(&a, 0, 4096), b.mr->rkey));
		if (argc > 1)
			next(&a);
		OK(post_send(&a, &b, 2, sge(&a, 0, 0)));
		next(&b);
		if (memcmp(a.memory, b.memory, 4096))
			FAIL("%s: the write was overtaken", *argv);
		for (int left = argc > 1 ? 1 : 2; left; left--)
			next(&a);
	}
	return 0;
}
