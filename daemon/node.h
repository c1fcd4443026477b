/* A daemon among the others on its node: the site's ceilings, and the room that their caches share.
 * Nothing is kept here, so there is no lock.
 */
#pragma once

#include "daemon/state/state.h"

/* Before a daemon starts: notes its job, and lowers its settings to the ceilings. If its state's
 * filesystem is nearly full, has the mounts there, whoever's they are, drop clean bodies. */
void node_admit(struct settings *settings);

/* From now on the stage, whose bodies are in `data`, does that for others; and so does its input
 * cache. */
void node_share_room(struct stage *stage, const char *data, const struct settings *settings);
