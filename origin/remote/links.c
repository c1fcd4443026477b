#include "origin/remote/remote.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/bucket.h"
#include "origin/remote/download.h"
#include "origin/remote/login.h"
#include "origin/remote/url.h"
#include "util/cleanup.h"
#include "util/map.h"
#include "util/text.h"

struct links {
    const struct origin_options *options; /* until it is ready */
    struct traffic *traffic;
    struct client *client;
    struct keys *keys; /* of all the buckets */
    char *last, *site; /* the last web URL that was added, and its site */
    bool several_sites, any;
    struct map buckets; /* by the hash of the name */
};

struct links *links_new(const struct origin_options *options, struct traffic *traffic)
{
    struct links *links = NEW(struct links);

    links->options = options;
    links->traffic = traffic;
    return links;
}

void links_free(struct links *links)
{
    if (!links)
        return;
#if HAVE_S3
    map_each (slot, &links->buckets) {
        bucket_clear(slot->pointer);
        free(slot->pointer);
    }
    keys_close(links->keys);
#endif
    map_clear(&links->buckets);
    client_close(links->client);
    free(links->last);
    free(links->site);
    free(links);
}

/* People paste URLs with spaces and accents, which a browser would encode. */
static char *web_url_of(const char *url)
{
    auto_free char *plain = remote_web_url(url);
    auto_bytes struct bytes encoded = {0};

    if (!plain)
        return NULL;
    const char *path = strchrnul(plain + remote_scheme(plain) + 3, '/');
    bytes_add(&encoded, plain, path - plain);
    for (const unsigned char *c = (const unsigned char *)path; *c; c++) {
        const char *hex = "0123456789ABCDEF", code[] = {'%', hex[*c / 16], hex[*c % 16]};
        if (*c <= ' ' || *c >= 0x7f)
            bytes_add(&encoded, code, sizeof code);
        else
            bytes_add(&encoded, c, 1);
    }
    return TAKE(encoded.data);
}

static int add_web(struct links *links, const char *url, struct why *why)
{
    const char *host = url + remote_scheme(url) + 3;
    size_t length = host - url + strcspn(host, "/?#");

    if (links->last && !strncmp(links->last, url, length + 1))
        return 0;
    if (memchr(url, '@', length))
        return why_set(why, -EINVAL, "the URL holds a user name; put it in ~/.netrc");
    auto_free char *site = url_site(url);
    if (!site)
        return why_set(why, -EINVAL, "the URL is malformed; check its host and port");
    links->several_sites |= links->site && strcmp(links->site, site);
    free(links->site);
    free(links->last);
    links->site = TAKE(site);
    links->last = must(strdup(url));
    return 0;
}

#if HAVE_S3
static uint64_t bucket_hash(const char *place)
{
    return text_hash(0, place, strcspn(place, "/")) ?: 1;
}

static int add_object(struct links *links, const char *place, struct why *why)
{
    const char *key = strchr(place, '/');

    if (!key || !*path_name(key) || !listing_key_ok(key + 1))
        return why_set(why, -EINVAL, "the URL names no object; write s3://BUCKET/KEY");
    int rc = links->keys ? 0 : keys_open(links->options, &links->keys, why);
    if (rc)
        return rc;
    struct map_slot *slot = map_put(&links->buckets, bucket_hash(place));
    if (slot->pointer)
        return 0;
    slot->pointer = NEW(struct bucket);
    return bucket_init(slot->pointer, place, NULL, links->keys, NULL, links->traffic, why);
}

static struct bucket *bucket_of(struct links *links, const char *url, const char **key)
{
    const char *place = url + strlen("s3://");

    *key = strchr(place, '/') + 1;
    return map_get(&links->buckets, bucket_hash(place)).pointer;
}
#endif

int links_add(struct links *links, const char *url, struct why *why)
{
    int rc = TAKE_AS(links->any, true) ? 0 : libraries_load_web(why);
    auto_free char *web = web_url_of(url);

    if (rc || web)
        return rc ?: add_web(links, web, why);
#if HAVE_S3
    return add_object(links, url + strlen("s3://"), why);
#else
    return why_set(why, -EPROTONOSUPPORT, REMOTE_S3_MISSING);
#endif
}

int links_ready(struct links *links, const char *origin, struct why *why)
{
    const struct origin_options *options = TAKE(links->options);
    auto_free char *url = remote_web_url(origin);
    struct home home = {links->several_sites ? NULL : links->site, HOME_OF_INPUTS};

    if (!links->any)
        return 0;
    if (!url && links->several_sites && login_needs_a_home(options->token_file))
        return why_set(why, -EINVAL,
                       "%s names several servers, and a token or STAGEFS_HTTP_USER is for one; "
                       "give each server's login in ~/.netrc, or name those that may have it in "
                       "STAGEFS_HTTP_HOSTS",
                       options->inputs);
    if (url)
        home =
            (struct home){url, strncasecmp(origin, "dav", 3) ? HOME_WEB_ORIGIN : HOME_DAV_ORIGIN};
    int rc = client_open(&home, options, links->traffic, &links->client, why);
    map_each (slot, &links->buckets)
        ((struct bucket *)slot->pointer)->client = links->client;
    return rc;
}

static int name_url(int rc, const char *url, const char *web)
{
    const char *detail = origin_detail()->text;

    if (!rc)
        return 0;
    auto_free char *shown = web ? url_shown(web) : NULL;
    return why_set(origin_detail(), rc, "%s: %s", shown ?: url, *detail ? detail : strerror(-rc));
}

int links_stat(struct links *links, const char *url, const char *path, struct origin_stat *st)
{
    auto_free char *web = web_url_of(url);
    struct download download = {links->client, links->traffic, web, path, .stat = reply_stat};

#if HAVE_S3
    if (!web) {
        auto_object struct object object = {0};
        struct bucket *bucket = bucket_of(links, url, &path);
        int rc = bucket_head(bucket, path, &object);
        *st = object.st;
        return name_url(rc, url, NULL);
    }
#endif
    return name_url(download_probe(&download, st), url, web);
}

int links_read(struct links *links, const char *url, const char *path,
               const struct version *version, uint64_t offset, uint64_t size, origin_sink_fn *sink,
               void *context)
{
    auto_free char *web = web_url_of(url);
    struct download download = {links->client, links->traffic, web, path, .stat = reply_stat};

#if HAVE_S3
    if (!web) {
        struct bucket *bucket = bucket_of(links, url, &path);
        return name_url(bucket_read(bucket, path, version, offset, size, sink, context), url, NULL);
    }
#endif
    return name_url(download_range(&download, version, offset, size, sink, context), url, web);
}
