/* Finishing the flush of a dead daemon. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "daemon/daemon.h"

/* Recovers settings->state, as `launch` says but for its role. Reports any failure, and returns
 * whether there was none. */
bool recover_state(const struct settings *settings, struct launch launch, int64_t timeout);
