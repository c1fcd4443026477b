/* Runs the steps of one call to the origin on a few threads. */
#pragma once

#include <stddef.h>

/* Calls `step` for 0 to count - 1, and starts no more after a failure. Returns the first error,
 * with its origin_detail(). */
int parallel_run(size_t count, int (*step)(void *context, size_t index), void *context);
