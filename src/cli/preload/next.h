/* For libraries that stand in front of the C library's calls. */
#include <dlfcn.h>

#ifdef __x86_64__
#define OLDEST_GLIBC "GLIBC_2.2.5"
#else
#define OLDEST_GLIBC "GLIBC_2.17"
#endif

/* The call that ours hides. One that glibc keeps only for old programs is found by its version. */
#define NEXT(name) \
	({ \
		static void *_Atomic next; \
		if (!next) \
			next = dlsym(RTLD_NEXT, #name) ?: dlvsym(RTLD_NEXT, #name, OLDEST_GLIBC); \
		(__typeof__(name) *)(void *)next; \
	})
