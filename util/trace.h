/* Spans and counters in the Chrome trace format. Off until trace_open(); safe from any thread.
 * A thread of the module's own writes the file, so no span or count waits for it. A process has one
 * trace, and may fork only before its first event.
 */
#pragma once

#include <stdint.h>

#include "util/log.h"

int trace_open(const char *path, struct why *why);
/* Waits a limited time for the file. */
void trace_close(void);

/* The start of a span, or 0 while tracing is off. */
int64_t trace_begin(void);

/* Ends the span begun at `began`; does nothing if that is 0. `id` ties a request to the work that
 * it caused. `path` may be NULL. The categories are request, fetch, flush, barrier and origin. */
void trace_span(const char *category, const char *name, int64_t began, uint64_t id,
                const char *path);

/* The length of a queue. */
void trace_count(const char *name, int64_t value);

/* The id that this thread works for now, which spans of origin calls carry. */
extern _Thread_local uint64_t trace_cause;
