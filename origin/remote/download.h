/* Files behind a GET: what every kind of remote origin reads with. */
#pragma once

#include "origin/remote/client.h"

/* Reads a file's attributes from the head of a reply. */
typedef struct origin_stat download_stat_fn(const struct reply *reply, uint64_t size);

struct download {
    struct client *client;
    struct traffic *traffic;
    const char *url, *path;
    const struct signing *signing;
    download_stat_fn *stat;
    bool webdav; /* the server is known to answer a PROPFIND */
};

/* Asks for the first byte. Unlike HEAD, that works with a presigned URL and shows whether the
 * server honours ranges. -EISDIR if it redirects to the name with a slash; -ENODATA if it gives no
 * size. */
int download_probe(const struct download *download, struct origin_stat *st);

/* The contract of `read` in origin.h. The sink gets each byte once, in order: a connection that is
 * cut resumes where it ended. */
int download_range(const struct download *download, const struct version *version, uint64_t offset,
                   uint64_t size, origin_sink_fn *sink, void *context);
