/* The current directory, by path. A process may stand underneath a mount that came later, or in a
 * directory that has since been replaced; entering the path again mends both.
 */
#pragma once

#include "util/log.h"

/* For the caller to free; NULL if it has no path any more. */
char *directory_current(void);

/* Enters `path`, a char *. It fits keeper_spawn(). */
int directory_enter(void *path, struct why *why);
