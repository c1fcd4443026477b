/* The status of many mounts at once, whatever condition each is in. */
#pragma once

#include <jansson.h>

/* For each of `mounts` (inquiry.h), its daemon's status with the mount's "mountpoint" and "state".
 * Where no daemon answers it is just those two, with "pending" if the state is dead and readable.
 * The caller has one thread. */
json_t *survey_mounts(const json_t *mounts);
