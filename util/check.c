#include "util/check.h"

#include <stdio.h>
#include <stdlib.h>

_Thread_local unsigned check_locks_held;

_Noreturn void check_failed(const char *file, int line, const char *what)
{
    fprintf(stderr, "stagefs: %s:%d: check failed: %s\n", file, line, what);
    abort();
}
