/* The mount options, for the commands that take them. */
#pragma once

#include "cli/options.h"
#include "daemon/state/state.h"

/* The options of `mount`, which store into the settings that this returns; those start as the
 * built-in defaults under the site's. Exits if the site's configuration is wrong. */
struct settings *settings_load(const struct flag **flags);
