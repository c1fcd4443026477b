/* Files that are given as a list of inputs, and are something else. */
#pragma once

#include <stddef.h>

#include "util/log.h"

/* -EINVAL if the text, which has a NUL after its `size` bytes, is of such a kind. `why` then says
 * what it seems to be, and what to do. */
int foreign_refuse(const char *text, size_t size, struct why *why);
