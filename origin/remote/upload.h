/* Writes S3 objects: in one request, in parallel parts, or as a copy on the server. An object
 * appears whole or not at all, and a failed upload's parts are removed.
 */
#pragma once

#include "origin/remote/bucket.h"
#include "util/units.h"

#define UPLOAD_PART (16 * MIB) /* anything larger goes up in parts */

struct upload {
    const char *key;
    struct version version; /* its mode and mtime; a success fills in the stamp */
    const struct origin_source *source;
    const struct object *copy_of; /* see headers_describe() */

    /* If `guarded`, the key must hold `replaces` (NULL: nothing), or the result is -ESTALE. */
    bool guarded;
    const struct object *replaces;
    bool unseen; /* the caller has not looked at the key */

    /* Optional; called just before the request that makes the object appear. */
    int (*publishing)(void *context, const struct version *version);
    void *context;
};

int upload_object(struct bucket *bucket, struct upload *upload);

/* Copies `copy_of`, which `from` holds, and needs no `source`. Both keys may be the same. */
int upload_copy(struct bucket *bucket, const char *from, const struct upload *upload);

/* Finds out whether the server honours If-None-Match, with an empty object at the free key
 * `scratch`. That may still be there after a failure. */
int upload_test_conditions(struct bucket *bucket, const char *scratch);

/* Aborts the unfinished uploads of a key. */
int upload_abandon(struct bucket *bucket, const char *key);
