/* What the parts of the harness share, and the tests do not see. */
#ifndef INTERNAL_H
#define INTERNAL_H

#define HARNESS_IMPLEMENTATION
#include "../harness.h"

#include <stdatomic.h>

enum verdict { PASSED, FAILED, SKIPPED };

/* What the parent and the ranks of a case share. */
extern struct board {
	atomic_int verdict;
	atomic_bool concluded; /* perhaps by a rank's child */
	char why[512];
	uint8_t broadcast[256];
	struct {
		atomic_int barriers, line;
		bool dying;
		char note[96];
	} rank[MAX_RANKS];
} *board;

/* Where rank `r` has got to. */
int print_position(char *text, size_t size, int r);
/* Zeroed memory, or the case fails. */
void *allocate(size_t size);
void close_all(void);
/* Fails the case if there is a completion that nobody asked for. */
void expect_no_strays(void);

uint8_t *host_buffer(size_t len, uint64_t seed);
bool uses_device(void);
void *allocate_on_device(size_t size);
void *for_the_test(void *buf);

#endif
