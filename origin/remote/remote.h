/* Origins at a URL: HTTP, WebDAV and S3. remote.c is in every build; one without them says so.
 *
 * Whoever opens an origin, a set of links or a hash owns it. Callers hold no lock: each client
 * has its own for its idle connections, and one more guards the loading of the libraries.
 */
#pragma once

#include "origin/origin.h"

#define REMOTE_MISSING                                                                             \
    "this stagefs was built without remote origins; build it with libcurl, expat and libcrypto"
#define REMOTE_S3_MISSING "this stagefs was built without S3; build it with libcurl 7.87 or later"

/* The length of the scheme in "SCHEME://...", or 0. */
size_t remote_scheme(const char *location);
/* Whether the scheme is this one, in any case. */
bool remote_scheme_is(const char *location, const char *scheme);
/* The http or https URL that an http(s) or dav(s) URL stands for, to be freed; otherwise NULL. */
char *remote_web_url(const char *location);

int remote_open(const char *location, const struct origin_options *options, struct traffic *traffic,
                struct origin **origin, struct why *why);

/* Single files by URL, and their checksums: what a manifest needs of the network. Built only with
 * HAVE_REMOTE. After links_ready(), it is safe from any thread.
 */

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

/* libcrypto's hashes, also only with HAVE_REMOTE. One thread at a time uses a hash. */

#define HASH_MOST_SIZE 64

struct hash;

/* Must succeed before any other of these calls. */
int hash_load(struct why *why);
/* For a name such as "MD5" or "SHA256". NULL if libcrypto refuses, as it does MD5 under FIPS. */
struct hash *hash_new(const char *algorithm);
void hash_free(struct hash *hash);
int hash_add(struct hash *hash, const void *bytes, size_t size);
int hash_finish(struct hash *hash, unsigned char sum[HASH_MOST_SIZE]);
