/* Single files by URL, and their checksums: what a manifest needs of the network. Built only with
 * HAVE_REMOTE. After links_ready(), it is safe from any thread.
 */
#pragma once

#include "origin/origin.h"

struct links;

struct links *links_new(const struct origin_options *options, struct traffic *traffic);
void links_free(struct links *links);

/* Checks a URL, without a request. Every one that is used later must have been added. */
int links_add(struct links *links, const char *url, struct why *why);
/* `origin` is the mount's. If it is a web server, only it gets the user's login. */
int links_ready(struct links *links, const char *origin, struct why *why);

/* `path` is for the trace. A failure's origin_detail() names the URL, without its query. */
int links_stat(struct links *links, const char *url, const char *path, struct origin_stat *st);
int links_read(struct links *links, const char *url, const char *path,
               const struct version *version, uint64_t offset, uint64_t size, origin_sink_fn *sink,
               void *context);
