#include "util/trace.h"

_Thread_local uint64_t trace_cause;

int64_t trace_begin(void)
{
    return 0;
}

void trace_span(const char *category, const char *name, int64_t began, uint64_t id,
                const char *path)
{
}

void trace_count(const char *name, int64_t value)
{
}
