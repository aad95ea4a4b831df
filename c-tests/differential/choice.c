/* A program's choices, and its transcript. */
#include <stdarg.h>

#include "differential.h"

static int step;
/* How often each place has chosen in this step. */
static uint8_t turns[1 << 16];

static uint64_t mix(uint64_t x)
{
	x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
	x = (x ^ x >> 27) * 0x94d049bb133111eb;
	return x ^ x >> 31;
}

void begin_step(int number)
{
	step = number;
	memset(turns, 0, sizeof turns);
}

uint64_t choose_at(uint64_t place, uint64_t count, uint64_t odds)
{
	uint64_t key = (uint64_t)step << 40 | place << 8 | turns[place % COUNT(turns)]++;
	/* Step 0 chooses the environment, which AWS's provider reads once. So neighbouring seeds share it. */
	uint64_t drawn = mix(mix(step ? run->seed : run->seed / ALIKE) + key);
	uint64_t choice = !odds ? drawn % count : drawn % odds ? 0 : 1 + drawn / odds % (count - 1);

	for (size_t i = 0; choice && i < run->muted_count; i++)
		choice *= run->muted[i] != key;
	if (choice && run->odd_count < COUNT(run->odd))
		run->odd[run->odd_count++] = key;
	return choice;
}

static void append(const char *format, va_list args)
{
	size_t room = sizeof run->transcript - run->length;

	if ((size_t)vsnprintf(run->transcript + run->length, room, format, args) >= room)
		abort();
	run->length += strlen(run->transcript + run->length);
}

void answer(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	append(format, args);
	va_end(args);
}

void ask(const char *format, ...)
{
	va_list args;

	answer("\n%d ", step);
	va_start(args, format);
	append(format, args);
	va_end(args);
	answer(" ->");
}

long answer_status(long status)
{
	if (status < 0)
		answer(" error %ld", -status);
	else
		answer(" %ld", status);
	return status;
}
