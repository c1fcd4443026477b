/* Standing between a batch system and the task that it believes to be us. It sends a signal to us
 * alone, to our process group or to all of the step, and the task must get it once. So a second
 * child, the witness, tells whether the signal has gone to others too.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Passes signals on until `task` has ended, and returns its wait status. The caller has blocked
 * them all. `on_term` is called for the first SIGTERM. */
int relay_signals(pid_t task, void (*on_term)(void));

/* Takes a blocked signal, and returns whether it was pending. */
bool relay_take(int number);
