/* What the kinds of remote origin share. Each embeds `struct web` first. */
#pragma once

#include "origin/remote/client.h"

struct web {
    struct origin origin;
    struct client *client;
    char *base; /* the URL of the root, without a final slash */
    bool webdav;
    enum server server;
    _Atomic bool warned; /* of its versions */
};

/* Sets `base` and `client` from the root's http or https URL. */
int web_start(struct web *web, const char *url, const struct origin_options *options,
              struct why *why);
/* Ends an open. `rc` is the result of its first request: a failure is explained, and closes `web`.
 */
int web_started(struct web *web, int rc, struct origin **origin, struct why *why);
/* Frees what `web` holds, and `web`. */
void web_close(struct origin *origin);

/* The URL of a path; a directory's ends in a slash. The caller frees it. */
char *web_url(const struct web *web, const char *path, bool directory);
/* The caller frees it. */
char *web_parent(const char *path);

/* Warns, once, if this is a file's version that can hide a change. */
void web_note_version(struct web *web, const struct version *version);

/* Calls that HTTP and WebDAV have in common. */
int web_read(struct origin *origin, const char *path, const struct version *version,
             uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context);
int web_no_readlink(struct origin *origin, const char *path, char **target);
int web_no_statfs(struct origin *origin, struct statvfs *st);

/* Whether a put may take the place of `there`. */
int web_may_replace(const struct origin_put *put, const struct version *there);
/* The error of a later step of a change that has partly happened. */
int web_half_done(int rc);

/* `url` is an http or https URL. */
int http_open(const char *url, const struct origin_options *options, struct traffic *traffic,
              struct origin **origin, struct why *why);
int dav_open(const char *url, const struct origin_options *options, struct traffic *traffic,
             struct origin **origin, struct why *why);
/* `place` is BUCKET[/PREFIX][?endpoint=URL]. */
int s3_open(const char *place, const struct origin_options *options, struct traffic *traffic,
            struct origin **origin, struct why *why);
