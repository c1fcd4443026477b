/* Finishing the flush of a dead daemon. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "daemon/state/state.h"

/* Recovers settings->state. Reports any failure, and returns whether there was none. */
bool recover_state(const struct settings *settings, bool trust, int64_t timeout);
