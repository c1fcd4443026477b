/* Compares what two runs left: names, types, modes, bytes and symlink targets. */
#pragma once

#include <jansson.h>

#include "util/log.h"

struct trees_config {
    const char *direct, *staged;
    /* Where each run saw its tree. Absolute symlinks into it are compared without that prefix. */
    const char *direct_view, *staged_view;
    /* Patterns with gitignore's meaning, separated by commas, or NULL: names to leave out, with all
     * below them, and files to compare by size alone. */
    const char *ignore, *size_only;
};

/* Refuses a list with a malformed pattern. */
int trees_check_patterns(const char *list, struct why *why);

/* {"same": bool, "entries": N, "different": N, "differences": [{"path", "what"}] (the first 20)}
 * What cannot be read counts as a difference. */
json_t *trees_compare(const struct trees_config *config);
