/* The mount that the first task on a node makes over $STAGEFS_ORIGIN. */
#pragma once

#include "daemon/mounts/mounts.h"

/* Mounts `origin` on `point` (NULL: on itself) unless a live mount is there, and describes it. */
int demand_mount(const char *origin, const char *point, struct mount *mount, struct why *why);
