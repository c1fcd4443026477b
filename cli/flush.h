/* Waiting for a daemon's barrier, with a progress bar if stderr is a terminal. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "util/log.h"

/* {"request": name, "timeout": timeout} */
json_t *flush_request(const char *name, int64_t timeout);

/* Sends `request`, which it frees, and stores the outcome (daemon/control/control.h). `tick` may be
 * NULL; it is called several times a second while the barrier lasts. */
int flush_await(int control, json_t *request, void (*tick)(void), json_t **outcome,
                struct why *why);

/* The same, for a "stop" request. It closes `control`, and waits for the daemon to be gone. */
int flush_stop(int control, int64_t timeout, void (*tick)(void), json_t **outcome, struct why *why);

/* Reports a failure, of the call (`rc` and `why`) or of the barrier, and returns whether there was
 * none. */
bool flush_report(int rc, const json_t *outcome, const char *state, const struct why *why);
