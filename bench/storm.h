/* The storm: the system calls of Swift/K tasks, without the cost of starting their programs.
 *
 * A run directory holds shared/in/0 to 9. Task N leaves shared/out/tN, info/X/tN-info and
 * status/X/_tN-success. Two storms of one size leave the same tree, but for the times in the info
 * files, which have a fixed width.
 */
#pragma once

#include <stdint.h>

#include "util/log.h"

#define STORM_MOST_WORKERS 1024

/* Makes the run directory and its inputs. */
int storm_prepare(const char *run, struct why *why);

/* Forks the workers and waits for them. A worker logs the call that failed. */
int storm_run(const char *run, uint64_t tasks, unsigned workers, struct why *why);
