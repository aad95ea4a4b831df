/* The adapter behind this rank's provider, through the C API. Call these once a domain is open. */
#ifndef ADAPTER_H
#define ADAPTER_H

#include <dlfcn.h>

#include "harness.h"
#include "softefa.h"

#define ADAPTER(name) ((__typeof__(name) *)dlsym(dlopen(getenv("SOFTEFA_LIB"), RTLD_NOW), #name))

static inline struct efa_context *adapter(void)
{
	static struct efa_context *context;
	int count;

	if (!context) {
		CHECK(getenv("SOFTEFA_LIB"));
		OK(ADAPTER(efa_device_init)());

		struct efa_context **list = ADAPTER(efa_device_get_context_list)(&count);

		context = list[0];
		ADAPTER(efa_device_free_context_list)(list);
	}
	return context;
}

static inline uint64_t counter(const char *name)
{
	uint64_t value;

	OK(ADAPTER(efa_read_counter)(adapter(), name, &value));
	return value;
}

/* Changes this rank's faults as it runs, and lets its endpoints notice. */
static inline void set_faults(const char *list)
{
	OK(ADAPTER(efa_set_faults)(adapter(), list));
	settle();
}

/* Before the domain is opened. NULL unsets it. */
static inline void setting(const char *name, const char *value)
{
	char variable[64];

	snprintf(variable, sizeof variable, "FI_SOFTEFA_%s", name);
	OK(value ? setenv(variable, value, 1) : unsetenv(variable));
}

/* Polls for a while. */
static inline void linger(double duration)
{
	for (double end = seconds(CLOCK_MONOTONIC) + duration; seconds(CLOCK_MONOTONIC) < end;)
		progress();
}

static inline void getinfo_fails(void)
{
	struct fi_info *info;

	CHECK(fi_getinfo(API, NULL, NULL, 0, new_hints(), &info) < 0);
}

#define SAYS(text, words) AT(strstr(text, words) ? (void)0 : fail("no \"%s\" in: %s", words, text))

#endif
