/*
 * For a library that only passes calls on to the libsoftefa.so beside it, whose function LOOKUP finds them by name. With
 * STATIC_FOR, it passes them on to that shared library instead.
 */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void *find(const char *name)
{
#ifdef STATIC_FOR
	void *library = dlopen(STATIC_FOR, RTLD_NOW), *found = library ? dlsym(library, name) : NULL;
#else
	char path[PATH_MAX];
	Dl_info self;

	dladdr(find, &self);
	snprintf(path, sizeof path, "%.*s/libsoftefa.so", (int)(strrchr(self.dli_fname, '/') - self.dli_fname),
		 self.dli_fname);

	void *library = dlopen(path, RTLD_NOW), *(*lookup)(const char *) = library ? dlsym(library, LOOKUP) : NULL;
	void *found = lookup ? lookup(name) : NULL;
#endif
	if (!found) {
		fprintf(stderr, "softefa: there is no %s: %s\n", name, dlerror() ?: "libsoftefa.so is of another release");
		_exit(127);
	}
	return found;
}

/* Six words in registers and eight on the stack, which is room for a struct of 64 bytes. No argument is a float. */
#define WORDS(type) type a, type b, type c, type d, type e, type f, type g, type h, type i, type j, type k, type l, type m, type n
#define PASS_ON(name) \
	long name(WORDS(long)) \
	{ \
		static long (*_Atomic known)(WORDS(long)); \
		if (!known) \
			known = find(#name); \
		return known(WORDS()); \
	}
