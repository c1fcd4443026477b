/* Runs a profile's credential_process. No message shows its arguments or what it has printed. */
#pragma once

#include "origin/remote/profile.h"

/* Fills in the keys of `profile`, and when they expire by clock_wall(), or FOREVER. With
 * `other_user`, the environment is another user's, and the command gets none of it. */
int key_process_run(const struct profile_place *place, bool other_user, struct profile *profile,
                    int64_t *expires, struct why *why);
