/* Reads directory listings: WebDAV's, S3's and a web server's index page. The bytes come from a
 * server that is not trusted. The libraries must be loaded.
 */
#pragma once

#include "origin/origin.h"
#include "origin/remote/server.h"

struct listed {
    char *name; /* relative to what was listed, which is "" itself */
    struct origin_stat st;
    bool sized;
};

/* A zeroed listing is empty. */
struct listing {
    struct listed *items;
    size_t count, room;
    char *next;         /* S3: the token of the next page, or NULL */
    enum server server; /* WebDAV: who has written it */
};

void listing_clear(struct listing *listing);
#define auto_listing __attribute__((cleanup(listing_clear)))

/* Whether a directory can hold this name. */
bool listing_name_ok(const char *name);
/* Whether an S3 key is a path of such names, with at most one slash at its end. */
bool listing_key_ok(const char *key);

/* Reads the answer to a PROPFIND of `path` (decoded, without slashes at its ends). The first item
 * is `path` itself, and the rest are its children. -ENOENT if the answer says that it is missing.
 */
int listing_read_dav(const char *bytes, size_t size, const char *path, struct listing *listing,
                     struct why *why);

/* Reads a page of ListObjectsV2. Names are keys less `prefix`, so they may hold slashes; those that
 * end in one are directories. */
int listing_read_s3(const char *bytes, size_t size, const char *prefix, struct listing *listing,
                    struct why *why);

/* Finds the links of an index page that lead to children of `path`. Only their types are known. */
void listing_read_html(const char *text, const char *path, struct listing *listing);

/* Gives `each` the items whose names a directory can hold, each name once. `seen` carries that
 * across pages. With `complete`, an item's `st` is all that a stat would give. */
struct map;
int listing_give(const struct listing *listing, struct map *seen, bool complete,
                 origin_name_fn *each, void *context);
