/* The processes of a trial. After child_catch_signals(), SIGINT, SIGTERM and SIGHUP end the running
 * workload and not the caller, which can then unmount and remove what it made. One thread only.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>

void child_catch_signals(void);
bool child_interrupted(void);

/* Runs `body`, whose result is the exit status, in a process group of its own, with no input and
 * with its output on standard error. Ends what it leaves running in that group. Returns the exit
 * status, or 128 plus the signal. */
int child_workload(int (*body)(const void *context), const void *context);

/* Runs a program to its end, out of the terminal's reach, and returns its status. "stagefs" is this
 * program. `output`, if not NULL, gets what it printed, or NULL if that was not JSON. */
int child_program(const char *const *argv, json_t **output);
