/* What the fake origin offers for many changes at once: shared syncs, and hidden directories. */
#pragma once

#include "tests/sim/store.h"

/* Adds that to an origin that has ids. */
struct origin *with_bursts(struct origin *origin);

/* Whether the path lies in a hidden directory that is still being filled. */
bool is_being_built(const char *path);
/* Whether it has its first name in a directory that has not been synced since. */
bool is_unsynced(const struct object *object);
