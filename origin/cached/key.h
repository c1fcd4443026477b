/* Which bytes a version stands for beyond this mount, and when that can be trusted. */
#pragma once

#include "origin/origin.h"

struct key {
    char *text;      /* NULL if the version does not tell its bytes from others */
    int64_t settled; /* by the wall clock: until then they may change, and leave it as it is */
    bool unchecked;  /* it would stay as it is if the permission to read were withdrawn */
    bool archive;    /* a pack */
    /* Where a listing has no ETag, the stamp of one that would say no more than it; otherwise 0.
     * The key holds only if a read of the version with this stamp succeeds. */
    uint64_t assumed;
};

/* For this thread's user. `version` may be NULL. The caller frees `text`. */
struct key key_of(struct origin *origin, bool has_inputs, const char *path,
                  const struct version *version);
