/* Packs: plain tar files at the origin, each of which holds many small files. A pack never changes
 * once it has its name. Arguments stay the caller's, and there is no lock here.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Restores the files of packs. Nothing is written outside the target: a member's path is walked one
 * component at a time, and no symlink is followed. Faults are logged and counted, and the other
 * members go on. Root reads, restores and removes each pack as its owner, so the caller has one
 * thread.
 */

struct unpack_options {
    const char *into; /* made if need be; NULL: each pack's own directory */
    bool remove;      /* the packs, once all their files are durable */
};

struct unpack_counts {
    uint64_t packs, restored;
    uint64_t present; /* there already, from an earlier run */
    uint64_t newer;   /* left out, because the file that is there is newer */
    uint64_t failed;
};

/* Each of the NULL-terminated `paths` is a pack, or a directory to search for packs. */
struct unpack_counts unpack(char **paths, const struct unpack_options *options);
