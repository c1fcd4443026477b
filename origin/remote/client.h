/* HTTP requests: reused connections, stall time-outs, retries and redirects. A client is safe from
 * any thread; its own lock guards the idle connections. Failures are told in origin_detail().
 */
#pragma once

#include <stdbool.h>

#include "origin/origin.h"
#include "origin/remote/reply.h"

struct client;
struct home;

/* AWS Signature Version 4. */
struct signing {
    struct keys *keys;
    const char *region;
};

/* Takes the body of a successful reply as it arrives. Each call returns 0, a negative errno, which
 * ends the request without a retry, or RECEIVER_DONE when it wants no more. */
struct receiver {
    int (*head)(struct receiver *, const struct reply *);
    int (*bytes)(struct receiver *, const char *bytes, size_t size);
    /* Optional, before each attempt: the Range to ask for ("0-99"). */
    const char *(*range)(struct receiver *);
    bool progressed; /* set by `bytes`: the count of attempts starts again */
};

#define RECEIVER_DONE 1

struct request {
    const char *method, *url;
    const char *path; /* for the trace */
    enum traffic_kind kind;
    const char *const *headers;    /* ends with NULL; may be NULL */
    const struct signing *signing; /* for S3; otherwise the client's login is used */

    /* The body: `text`, or `size` bytes of `source` from `offset`, or none. */
    const char *text;
    const struct origin_source *source;
    uint64_t offset, size;

    struct receiver *receiver; /* NULL: the body is kept in the reply, up to `limit` bytes */
    size_t limit;              /* 0 is 64 KiB */
    bool checks_body;          /* a 200 can hold an error, as in S3 */
    bool stops_at_directory;   /* a redirect that adds a slash gives -EISDIR */
    /* Its repeat may be refused because it worked. A refusal that follows an attempt with an
     * unknown outcome is then given as -EIO. */
    bool changes;
};

/* `home` is NULL for S3. Loads the libraries. */
int client_open(const struct home *home, const struct origin_options *options,
                struct traffic *traffic, struct client **client, struct why *why);
void client_close(struct client *client);
/* Closes the idle connections, which must not cross a fork. */
void client_disconnect(struct client *client);

/* Returns 0 for a 2xx status. `reply`, which may be NULL, holds the last answer either way. */
int client_send(struct client *client, const struct request *request, struct reply *reply);
