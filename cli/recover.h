/* Finishing the flush of a dead daemon. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "daemon/daemon.h"

/* Recovers settings->state, or launch.archive of settings->origin, as `launch` says but for its
 * role. Reports any failure, and returns whether there was none. */
bool recover_state(const struct settings *settings, struct launch launch, int64_t timeout);

/* The same for each of the caller's dead states of settings->origin, which it adds to `count`. */
bool recover_dead_states(const struct settings *settings, int64_t timeout, unsigned *count);

/* Tells a live daemon that time is short. If the outcome of its last flush then wants a rescue
 * (outcome_wants_rescue), the caller must recover the state with launch.rescue. */
void recover_announce(const char *state);
