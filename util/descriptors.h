/* The descriptors that a process has inherited. The caller has one thread. */
#pragma once

#include <stdbool.h>

/* Calls `each` for every open descriptor. It may close that one. */
void descriptors_each(void (*each)(void *context, int fd), void *context);
/* Closes all but the standard streams and `keep`. */
void descriptors_close_all(int keep);
/* Points the standard streams at /dev/null; stderr only if `all`. */
void descriptors_silence(bool all);
