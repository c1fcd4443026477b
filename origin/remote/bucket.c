#include "origin/remote/bucket.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/download.h"
#include "origin/remote/libraries.h"
#include "origin/remote/url.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#define MOST_PAGES 10000
#define MOST_PAGE (16 * MIB)
#define HOST_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-"

#define STAND_IN ".stagefs-directory"

#define META "x-amz-meta-"
#define META_MODE META "mode"
#define META_MTIME META "mtime"
#define META_STAMP META "stagefs-stamp"

static bool made_of(const char *text, const char *characters)
{
    return *text && !text[strspn(text, characters)];
}

int bucket_init(struct bucket *bucket, const char *name, const char *endpoint, struct keys *keys,
                struct client *client, struct traffic *traffic, struct why *why)
{
    const char *region = keys_profile(keys)->region;

    endpoint = endpoint ?: keys_profile(keys)->endpoint;
    bucket->signing.keys = keys;
    bucket->stand_in = "";
    bucket->client = client;
    bucket->traffic = traffic;
    bucket->name = must(strndup(name, strcspn(name, "/")));
    bucket->signing.region = bucket->region = must(strdup(region));
    if (libcurl.curl_version_info(CURLVERSION_NOW)->version_num < CURL_VERSION_BITS(7, 87, 0))
        return why_set(why, -ELIBBAD, "S3 needs libcurl 7.87 or later; upgrade it");
    if (!made_of(bucket->name, HOST_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZ._") || *name == '.')
        return why_set(why, -EINVAL,
                       "the bucket's name is malformed; write s3://BUCKET/PREFIX, with the server "
                       "in AWS_ENDPOINT_URL and the keys in AWS_ACCESS_KEY_ID");
    if (!made_of(region, HOST_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZ_"))
        return why_set(why, -EINVAL,
                       "'%s' is no region; give AWS_REGION or the profile one such as us-east-1",
                       region);
    if (endpoint && url_base(endpoint, &bucket->endpoint, NULL))
        return why_set(why, -EINVAL,
                       "the S3 endpoint must read http(s)://HOST[:PORT], with no user or query");
    return 0;
}

void bucket_clear(struct bucket *bucket)
{
    free(bucket->name);
    free(bucket->region);
    free(bucket->endpoint);
}

char *bucket_path(const struct bucket *bucket, const char *key)
{
    auto_free char *stored =
        text_format("%s%s", key, *key && !*path_name(key) ? bucket->stand_in : "");

    return url_encode_path(stored);
}

static char *object_url(const struct bucket *bucket, const char *key, const char *query)
{
    auto_free char *path = bucket_path(bucket, key);
    auto_free char *rest = text_format("%s%s%s", path, query ? "?" : "", query ?: "");
    const char *domain = strncmp(bucket->region, "cn-", 3) ? "amazonaws.com" : "amazonaws.com.cn";

    if (bucket->endpoint)
        return text_format("%s/%s/%s", bucket->endpoint, bucket->name, rest);
    /* AWS's certificates do not cover a bucket's name with dots. */
    if (made_of(bucket->name, HOST_CHARACTERS))
        return text_format("https://%s.s3.%s.%s/%s", bucket->name, bucket->region, domain, rest);
    return text_format("https://s3.%s.%s/%s/%s", bucket->region, domain, bucket->name, rest);
}

static int send_to(struct bucket *bucket, struct request request, const char *key,
                   const char *query, struct reply *reply)
{
    auto_free char *url = object_url(bucket, key, query);

    request.url = url;
    request.signing = &bucket->signing;
    return client_send(bucket->client, &request, reply);
}

int bucket_send(struct bucket *bucket, struct request request, const char *query,
                struct reply *reply)
{
    return send_to(bucket, request, request.path ?: "", query, reply);
}

static int get_page(struct bucket *bucket, const char *prefix, enum bucket_depth depth,
                    const char *token, unsigned most, struct reply *reply, struct listing *page)
{
    auto_free char *start = url_encode(prefix), *resume = url_encode(token ?: "");
    auto_free char *query =
        text_format("%s%s%s%sencoding-type=url&list-type=2&max-keys=%u&prefix=%s",
                    token ? "continuation-token=" : "", resume, token ? "&" : "",
                    depth == BUCKET_CHILDREN ? "delimiter=%2F&" : "", most, start);
    struct request request = {"GET", NULL, prefix,
                              depth == BUCKET_FIRST ? TRAFFIC_getattr : TRAFFIC_readdir,
                              .limit = MOST_PAGE};
    int rc = send_to(bucket, request, "", query, reply);

    /* Keys that are not there make an empty listing, never a 404. */
    if (rc)
        return rc == -ENOENT ? -ENXIO : rc;
    rc = listing_read_s3(reply->body.data ?: "", reply->body.size, prefix, page, origin_detail());
    for (size_t i = 0; !rc && *bucket->stand_in && i < page->count; i++) {
        char *name = (char *)path_name(page->items[i].name);
        if (!strcmp(name, bucket->stand_in)) {
            *name = 0;
            page->items[i].st.version.mode = S_IFDIR;
        }
    }
    return rc;
}

int bucket_children(struct bucket *bucket, const char *prefix, const char *token, unsigned most,
                    struct listing *page)
{
    auto_reply struct reply reply = {0};

    return get_page(bucket, prefix, BUCKET_CHILDREN, token, most, &reply, page);
}

int bucket_list(struct bucket *bucket, const char *prefix, enum bucket_depth depth,
                int (*each)(void *context, const struct listing *page), void *context)
{
    const unsigned most = depth == BUCKET_FIRST ? 1 : BUCKET_PAGE;
    auto_free char *token = NULL;

    for (int pages = 0; pages < MOST_PAGES; pages++) {
        auto_reply struct reply reply = {0};
        auto_listing struct listing page = {0};
        int rc =
            get_page(bucket, prefix, depth, token, most, &reply, &page) ?: each(context, &page);
        if (rc || !page.next || (depth == BUCKET_FIRST && page.count))
            return rc;
        if (token && !strcmp(token, page.next))
            return why_set(origin_detail(), -EPROTO, "the server repeats a page of its listing");
        free(token);
        token = TAKE(page.next);
    }
    return why_set(origin_detail(), -EMSGSIZE, "the listing has more than %d pages", MOST_PAGES);
}

int bucket_find(struct bucket *bucket, const char *prefix)
{
    auto_reply struct reply reply = {0};
    auto_listing struct listing page = {0};
    int rc = get_page(bucket, prefix, BUCKET_FIRST, NULL, 1, &reply, &page);
    const char *region = reply_header(&reply, "x-amz-bucket-region");
    const char *allowed = reply_header(&reply, "access-control-allow-headers");

    /* `rclone serve s3` stores NAME/ as a file NAME. It calls itself AmazonS3, but for this. */
    if (allowed && strstr(allowed, "x-amz-meta-filename"))
        bucket->stand_in = STAND_IN;
    if (!rc || !region || !strcmp(region, bucket->region) || !made_of(region, HOST_CHARACTERS))
        return rc;
    free(bucket->region);
    bucket->signing.region = bucket->region = must(strdup(region));
    listing_clear(&page);
    return get_page(bucket, prefix, BUCKET_FIRST, NULL, 1, &reply, &page);
}

/* s3fs writes a mode in decimal and rclone in octal; only one reading has a type that fits. */
static uint32_t read_mode(const char *text, uint32_t type)
{
    for (int base = 8; text && base <= 10; base += 2) {
        char *end;
        unsigned long mode = strtoul(text, &end, base);
        bool fits = S_ISDIR(type) ? S_ISDIR(mode) : S_ISREG(mode) || S_ISLNK(mode);
        /* The owner is not kept, so set-id bits would grant the reader's identity. */
        if (!*end && mode <= 0xffff && fits)
            return S_ISDIR(mode) ? mode : mode & ~(S_ISUID | S_ISGID);
    }
    return web_stat(type).version.mode;
}

/* Seconds since 1970, with a fraction. */
static int64_t read_mtime(const char *text, int64_t fallback)
{
    uint64_t seconds;
    const char *rest = text ? web_number(text + (*text == '-'), &seconds) : NULL;

    if (!rest || seconds >= INT64_MAX / SECOND)
        return fallback;
    int64_t time = (int64_t)seconds * SECOND;
    rest += *rest == '.';
    for (int64_t unit = SECOND / 10; *rest >= '0' && *rest <= '9'; unit /= 10)
        time += (*rest++ - '0') * unit;
    return *rest ? fallback : *text == '-' ? -time : time;
}

static struct origin_stat file_stat(const struct reply *reply, uint64_t size)
{
    struct origin_stat st = reply_stat(reply, size);
    const char *stamp = reply_header(reply, META_STAMP);

    st.version.mode = read_mode(reply_header(reply, META_MODE), S_IFREG);
    st.version.mtime = read_mtime(reply_header(reply, META_MTIME), st.version.mtime);
    if (stamp)
        st.version.stamp = strtoull(stamp, NULL, 16);
    return st;
}

static struct origin_stat marker_stat(const struct reply *reply)
{
    struct origin_stat st = web_stat(S_IFDIR);

    st.ctime = web_file_time(reply_header(reply, "last-modified"));
    st.version.mode = read_mode(reply_header(reply, META_MODE), S_IFDIR);
    st.version.mtime = read_mtime(reply_header(reply, META_MTIME), 0) ?: st.ctime;
    return st;
}

void object_clear(struct object *object)
{
    reply_clear(&object->reply);
}

/* The refusal of a HEAD has no body, so a GET is asked for the cause. */
static int explain_refusal(struct bucket *bucket, const char *key, int rc)
{
    const char *const first_byte[] = {"Range: bytes=0-0", NULL};
    const struct why detail = *origin_detail();
    auto_reply struct reply reply = {0};
    int cause = bucket_send(bucket, (struct request){"GET", NULL, key, TRAFFIC_getattr, first_byte},
                            NULL, &reply);

    if (*reply.code && keys_suspect(&reply))
        return cause;
    *origin_detail() = detail;
    return rc;
}

int bucket_head(struct bucket *bucket, const char *key, struct object *object)
{
    uint64_t size;
    int rc = bucket_send(bucket, (struct request){"HEAD", NULL, key, TRAFFIC_getattr}, NULL,
                         &object->reply);

    if (rc && rc != -EKEYEXPIRED && keys_suspect(&object->reply))
        return explain_refusal(bucket, key, rc);
    if (rc)
        return rc;
    if (!web_number(reply_header(&object->reply, "content-length"), &size))
        return why_set(origin_detail(), -EPROTO, "the server does not tell the object's size");
    object->st = *path_name(key) ? file_stat(&object->reply, size) : marker_stat(&object->reply);
    return 0;
}

int bucket_read(struct bucket *bucket, const char *key, const struct version *version,
                uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    auto_free char *url = object_url(bucket, key, NULL);
    struct download download = {bucket->client,   bucket->traffic, url, key,
                                &bucket->signing, file_stat};

    return download_range(&download, version, offset, size, sink, context);
}

int bucket_delete(struct bucket *bucket, const char *key, const struct object *only)
{
    const char *etag = only && bucket->conditions != CONDITIONS_REFUSED
                           ? reply_header(&only->reply, "etag")
                           : NULL;
    struct request request = {"DELETE", NULL, key, *path_name(key) ? TRAFFIC_unlink : TRAFFIC_rmdir,
                              .changes = true};

    if (etag) {
        auto_headers struct headers headers = {0};
        struct request guarded = request;

        headers_add(&headers, "If-Match: %s", etag);
        guarded.headers = headers.lines;
        int rc = bucket_send(bucket, guarded, NULL, NULL);
        if (rc != -EOPNOTSUPP && rc != -EINVAL)
            return rc;
        *origin_detail()->text = 0;
    }
    return bucket_send(bucket, request, NULL, NULL);
}

void headers_add(struct headers *headers, const char *format, ...)
{
    va_list arguments;
    char *line = NULL;

    va_start(arguments, format);
    int size = vasprintf(&line, format, arguments);
    va_end(arguments);
    headers->lines = must(reallocarray(headers->lines, headers->count + 2, sizeof line));
    headers->lines[headers->count++] = must(size < 0 ? NULL : line);
    headers->lines[headers->count] = NULL;
}

void headers_clear(struct headers *headers)
{
    while (headers->count)
        free((char *)headers->lines[--headers->count]);
    free(TAKE(headers->lines));
}

static bool survives_a_copy(const char *name)
{
    static const char *const kept[] = {"cache-control",      "content-disposition",
                                       "content-encoding",   "content-language",
                                       "content-type",       "expires",
                                       "x-amz-storage-class"};

    for (size_t i = 0; i < COUNT(kept); i++)
        if (!strcmp(name, kept[i]))
            return true;
    return !strncmp(name, META, strlen(META)) && strcmp(name, META_MODE) &&
           strcmp(name, META_MTIME) && strcmp(name, META_STAMP);
}

void headers_describe(struct headers *headers, const struct version *version,
                      const struct object *old)
{
    uint64_t time = version->mtime < 0 ? -(uint64_t)version->mtime : (uint64_t)version->mtime;

    headers_add(headers, META_MODE ": 0%o", version->mode);
    headers_add(headers, META_MTIME ": %s%" PRIu64 ".%09" PRIu64, version->mtime < 0 ? "-" : "",
                time / SECOND, time % SECOND);
    if (!old)
        return;
    if (old->st.version.stamp)
        headers_add(headers, META_STAMP ": %" PRIx64, old->st.version.stamp);
    for (const char *name = NULL; (name = reply_next_header(&old->reply, name));)
        if (survives_a_copy(name) && name[strlen(name) + 1])
            headers_add(headers, "%s: %s", name, name + strlen(name) + 1);
}
