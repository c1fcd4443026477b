/* Copying the unflushed files out of a state that the caller has locked. Files that cannot be
 * copied whole are logged. */
#pragma once

#include "daemon/state/state.h"

/* Into a directory, where it replaces nothing and opens no file to others. If the namespace cannot
 * be read, the bodies are copied without their names, to lost+found. */
int salvage_to_directory(const struct state *state, const char *directory, struct why *why);

/* Into a new tar archive. */
int salvage_to_archive(const struct state *state, const char *archive, struct why *why);
