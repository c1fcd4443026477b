/* An S3 bucket: where it is, and the requests on its objects. Keys are whole, with any prefix. A
 * bucket is safe from any thread once its region is settled.
 */
#pragma once

#include <stdatomic.h>

#include "origin/remote/client.h"
#include "origin/remote/keys.h"
#include "origin/remote/listing.h"

#define BUCKET_PAGE 1000 /* keys */

/* What the server does with a condition on a write. */
enum conditions {
    CONDITIONS_UNKNOWN,
    CONDITIONS_HONOURED,
    CONDITIONS_IGNORED,
    CONDITIONS_REFUSED
};

struct bucket {
    struct client *client; /* not its own */
    struct traffic *traffic;
    char *name, *region;
    char *endpoint;       /* NULL for AWS */
    const char *stand_in; /* "", or the name that a marker NAME/ has on a server that has none */
    struct signing signing;
    _Atomic enum conditions conditions;
};

/* `endpoint`, if not NULL, overrides that of the keys' profile. `name` ends at its first slash. The
 * keys stay the caller's. Clear the bucket even on failure. */
int bucket_init(struct bucket *bucket, const char *name, const char *endpoint, struct keys *keys,
                struct client *client, struct traffic *traffic, struct why *why);
void bucket_clear(struct bucket *bucket);
/* Makes a first request, which tells `stand_in`, and moves to the region that the server names. */
int bucket_find(struct bucket *bucket, const char *prefix);

/* The key as a URL's path has it. The caller frees it. */
char *bucket_path(const struct bucket *bucket, const char *key);
/* Sends `request` with request.path as the key. `query` is sorted and encoded, or NULL. */
int bucket_send(struct bucket *bucket, struct request request, const char *query,
                struct reply *reply);

/* What a HEAD gives. A zeroed object is empty. */
struct object {
    struct origin_stat st;
    struct reply reply;
};

void object_clear(struct object *object);
#define auto_object __attribute__((cleanup(object_clear)))

/* A key that ends in a slash is a directory's marker. */
int bucket_head(struct bucket *bucket, const char *key, struct object *object);
int bucket_read(struct bucket *bucket, const char *key, const struct version *version,
                uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context);
/* With `only`, -ESTALE if the key holds another object and the server can tell. */
int bucket_delete(struct bucket *bucket, const char *key, const struct object *only);

enum bucket_depth {
    BUCKET_FIRST,    /* the first key only */
    BUCKET_CHILDREN, /* one level */
    BUCKET_ALL
};

/* Calls `each` with every page of the keys that start with `prefix`, until it returns non-zero. */
int bucket_list(struct bucket *bucket, const char *prefix, enum bucket_depth depth,
                int (*each)(void *context, const struct listing *page), void *context);

/* One page of one level, with `most` keys at most. `token` is an earlier page's `next`, or NULL. */
int bucket_children(struct bucket *bucket, const char *prefix, const char *token, unsigned most,
                    struct listing *page);

/* Header lines, ending with NULL. A zeroed list is empty. */
struct headers {
    const char **lines;
    size_t count;
};

void headers_add(struct headers *headers, const char *format, ...) PRINTF(2, 3);
void headers_clear(struct headers *headers);
#define auto_headers __attribute__((cleanup(headers_clear)))

/* The metadata that make a HEAD give this mode and mtime. With `old`, they are for a copy of it:
 * its other metadata are kept, and so is its stamp, though a copy may get a new ETag. */
void headers_describe(struct headers *headers, const struct version *version,
                      const struct object *old);
