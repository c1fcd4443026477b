#include "origin/remote/upload.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "origin/remote/parallel.h"
#include "origin/remote/readahead.h"
#include "origin/remote/remote.h"
#include "origin/remote/url.h"
#include "origin/remote/xml.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/units.h"

#define MOST_KEPT (64 * MIB) /* of a part that is fetched to be sent */
#define SUMMED_AT_ONCE (256 * KIB)
#define MD5_SIZE 16
#define MOST_PARTS 10000
#define MOST_PER_REQUEST (5 * GIB)

struct multipart {
    struct bucket *bucket;
    const struct upload *upload;
    char *query; /* uploadId=... */
    uint64_t part_size;
    char **etags;
};

struct wanted {
    const char *name;
    char *text;
};

static void find_text(void *context, const char *path, const char *text)
{
    struct wanted *wanted = context;

    if (!wanted->text && *text && !strcmp(strchrnul(path, '/'), wanted->name))
        wanted->text = must(strdup(text));
}

/* A success that does not say what it should is not taken for one. `name` is "/CHILD" of the root,
 * which servers name differently. */
static int reply_text(const struct reply *reply, const char *name, char **text)
{
    struct wanted wanted = {name};
    int rc =
        xml_read(reply->body.data ?: "", reply->body.size, find_text, &wanted, origin_detail());

    *text = wanted.text;
    if (!rc && !*text)
        return why_set(origin_detail(), -EPROTO, "the server's answer lacks %s", name + 1);
    return rc;
}

/* Content-MD5 is the one checksum that every server knows, and Object Lock needs one. */
static int add_checksum(struct headers *headers, const struct request *request)
{
    static atomic_bool warned;
    struct hash *hash = hash_new("MD5");
    auto_free char *bytes = must(malloc(MIN(request->size, SUMMED_AT_ONCE) + 1));
    unsigned char sum[HASH_MOST_SIZE], text[2 * MD5_SIZE];
    int rc = 0;

    if (!hash) {
        if (!atomic_exchange(&warned, true))
            log_warning("libcrypto refuses MD5, as under FIPS, so S3 uploads carry no checksum");
        return 0;
    }
    for (uint64_t done = 0, size; !rc && done < request->size; done += size) {
        size = MIN(request->size - done, SUMMED_AT_ONCE);
        rc = request->source->read(request->source->context, bytes, size, request->offset + done)
                 ?: hash_add(hash, bytes, size);
    }
    rc = rc ?: hash_finish(hash, sum);
    hash_free(hash);
    if (rc)
        return rc;
    libcrypto.EVP_EncodeBlock(text, sum, MD5_SIZE);
    headers_add(headers, "Content-MD5: %s", text);
    return 0;
}

/* Makes `size` bytes from `offset` the request's body. They are read twice, but fetched once. */
static int set_body(struct request *request, const struct origin_source *source, uint64_t offset,
                    uint64_t size, struct readahead *ahead, struct headers *headers)
{
    readahead_init(ahead, source, offset + size, MOST_KEPT);
    request->source = &ahead->source;
    request->offset = offset;
    request->size = size;
    request->checks_body = true;
    return add_checksum(headers, request);
}

static void learn_conditions(struct bucket *bucket, enum conditions conditions)
{
    if (atomic_exchange(&bucket->conditions, conditions) < CONDITIONS_IGNORED &&
        conditions >= CONDITIONS_IGNORED)
        log_warning("the server of the bucket %s has no conditional writes, so of two nodes that "
                    "write one name at the same moment, one may replace the other's file",
                    bucket->name);
}

/* For a server without conditional writes, and to spare it the publishing of a lost race. */
static int check_guard(struct bucket *bucket, const struct upload *upload)
{
    auto_object struct object now = {0};
    int rc = bucket_head(bucket, upload->key, &now);

    if (rc)
        return rc == -ENOENT ? 0 : rc;
    return upload->replaces && version_same(&upload->replaces->st.version, &now.st.version)
               ? 0
               : -ESTALE;
}

/* Sends the request that makes the object appear, under the upload's guard. */
static int publish(struct bucket *bucket, const struct upload *upload, struct request request,
                   const char *query, struct headers *headers, struct reply *reply)
{
    const char *etag = upload->replaces ? reply_header(&upload->replaces->reply, "etag") : NULL;
    bool conditional =
        upload->guarded && bucket->conditions != CONDITIONS_REFUSED && (etag || !upload->replaces);
    int rc = upload->publishing ? upload->publishing(upload->context, &upload->version) : 0;

    if (rc)
        return rc;
    if (conditional)
        headers_add(headers, "%s: %s", etag ? "If-Match" : "If-None-Match", etag ?: "*");
    request.headers = headers->lines;
    request.changes = true;
    rc = bucket_send(bucket, request, query, reply);
    if (conditional && rc == -EOPNOTSUPP && reply->status == 501) {
        /* A server may lack them for copies alone. */
        if (upload->source)
            learn_conditions(bucket, CONDITIONS_REFUSED);
        free((char *)TAKE(headers->lines[headers->count - 1]));
        rc = bucket_send(bucket, request, query, reply);
    }
    /* What it was to replace has just gone; the next try finds the name free. */
    return rc == -ENOENT && (upload->source || etag) ? -EAGAIN : rc;
}

static int upload_whole(struct bucket *bucket, struct upload *upload)
{
    auto_headers struct headers headers = {0};
    auto_reply struct reply reply = {0};
    auto_readahead struct readahead ahead = {0};
    struct request request = {"PUT", NULL, upload->key,
                              *path_name(upload->key) ? TRAFFIC_create : TRAFFIC_mkdir};

    headers_describe(&headers, &upload->version, upload->copy_of);
    int rc = set_body(&request, upload->source, 0, upload->source->size, &ahead, &headers);
    if (!rc && upload->unseen && bucket->conditions != CONDITIONS_HONOURED)
        rc = check_guard(bucket, upload);
    rc = rc ?: publish(bucket, upload, request, NULL, &headers, &reply);
    if (rc)
        return rc;
    upload->version.stamp = web_stamp(reply_header(&reply, "etag"));
    if (!upload->version.stamp)
        return why_set(origin_detail(), -EPROTO, "the server gave no ETag for the upload");
    return 0;
}

static int begin_parts(struct multipart *parts)
{
    const struct upload *upload = parts->upload;
    auto_headers struct headers headers = {0};
    auto_reply struct reply reply = {0};
    auto_free char *id = NULL;

    headers_describe(&headers, &upload->version, upload->copy_of);
    struct request request = {"POST",        NULL,       upload->key,        TRAFFIC_create,
                              headers.lines, .text = "", .checks_body = true};
    int rc = bucket_send(parts->bucket, request, "uploads=", &reply);
    if (rc || (rc = reply_text(&reply, "/UploadId", &id)))
        return rc;
    auto_free char *encoded = url_encode(id);
    parts->query = text_format("uploadId=%s", encoded);
    return 0;
}

static int send_part(void *context, size_t index)
{
    struct multipart *parts = context;
    const struct origin_source *source = parts->upload->source;
    uint64_t offset = index * parts->part_size, left = source->size - offset;
    auto_free char *query = text_format("partNumber=%zu&%s", index + 1, parts->query);
    auto_reply struct reply reply = {0};
    auto_headers struct headers headers = {0};
    auto_readahead struct readahead ahead = {0};
    struct request request = {"PUT", NULL, parts->upload->key, TRAFFIC_write};
    int rc = set_body(&request, source, offset, MIN(left, parts->part_size), &ahead, &headers);

    request.headers = headers.lines;
    rc = rc ?: bucket_send(parts->bucket, request, query, &reply);
    const char *etag = reply_header(&reply, "etag");

    if (rc)
        return rc;
    if (!etag || strpbrk(etag, "<&"))
        return why_set(origin_detail(), -EPROTO, "the server gave no ETag for a part");
    parts->etags[index] = must(strdup(etag));
    return 0;
}

static int complete_parts(struct multipart *parts, size_t count, uint64_t *stamp)
{
    auto_bytes struct bytes list = {0};
    auto_headers struct headers headers = {0};
    auto_reply struct reply reply = {0};
    auto_free char *etag = NULL;

    for (size_t i = 0; i < count; i++) {
        auto_free char *part = text_format(
            "<Part><PartNumber>%zu</PartNumber><ETag>%s</ETag></Part>", i + 1, parts->etags[i]);
        bytes_add(&list, part, strlen(part));
    }
    auto_free char *body =
        text_format("<CompleteMultipartUpload>%s</CompleteMultipartUpload>", list.data);
    headers_add(&headers, "Content-Type: application/xml");
    struct request request = {"POST",         NULL,         parts->upload->key,
                              TRAFFIC_rename, .text = body, .checks_body = true};
    int rc = publish(parts->bucket, parts->upload, request, parts->query, &headers, &reply);
    rc = rc ?: reply_text(&reply, "/ETag", &etag);
    *stamp = web_stamp(etag);
    return rc;
}

static int abort_parts(struct bucket *bucket, const char *key, const char *query)
{
    auto_reply struct reply reply = {0};
    int rc =
        bucket_send(bucket, (struct request){"DELETE", NULL, key, TRAFFIC_unlink}, query, &reply);

    return reply.status == 404 ? 0 : rc;
}

static int upload_parts(struct bucket *bucket, struct upload *upload)
{
    uint64_t size = upload->source->size, least = (size / MOST_PARTS + MIB) / MIB * MIB;
    struct multipart parts = {bucket, upload, .part_size = MAX(least, UPLOAD_PART)};
    size_t count = (size + parts.part_size - 1) / parts.part_size;

    if (parts.part_size > MOST_PER_REQUEST)
        return why_set(origin_detail(), -EFBIG, "S3 takes at most %d parts of 5 GiB", MOST_PARTS);
    int rc = upload->unseen ? check_guard(bucket, upload) : 0;
    rc = rc ?: begin_parts(&parts);
    if (rc)
        return rc;
    parts.etags = must(calloc(count, sizeof *parts.etags));
    rc = parallel_run(count, send_part, &parts);
    if (!rc && upload->guarded)
        rc = check_guard(bucket, upload);
    rc = rc ?: complete_parts(&parts, count, &upload->version.stamp);
    if (rc) {
        struct why detail = *origin_detail();
        if (abort_parts(bucket, upload->key, parts.query))
            log_warning("cannot remove the parts of a failed upload of %s: %s", upload->key,
                        origin_detail()->text);
        *origin_detail() = detail;
    }
    while (count)
        free(parts.etags[--count]);
    free(parts.etags);
    free(parts.query);
    return rc;
}

int upload_object(struct bucket *bucket, struct upload *upload)
{
    upload->version.size = upload->source->size;
    return upload->source->size > UPLOAD_PART ? upload_parts(bucket, upload)
                                              : upload_whole(bucket, upload);
}

int upload_test_conditions(struct bucket *bucket, const char *scratch)
{
    struct upload upload = {scratch,
                            {.mode = S_IFREG | S_IRUSR, .mtime = clock_wall()},
                            &(struct origin_source){0},
                            .guarded = true};
    /* Whoever may not delete would leave it behind. */
    int rc = bucket_delete(bucket, scratch, NULL);

    rc = rc && rc != -ENOENT ? rc : upload_object(bucket, &upload);
    if (rc)
        return rc;
    rc = upload_object(bucket, &upload);
    if (bucket->conditions == CONDITIONS_UNKNOWN && (!rc || rc == -ESTALE))
        learn_conditions(bucket, rc ? CONDITIONS_HONOURED : CONDITIONS_IGNORED);
    return bucket_delete(bucket, scratch, NULL);
}

struct relay {
    struct bucket *bucket;
    const char *key;
    const struct version *version;
};

static int relay_read(void *context, void *buffer, size_t size, uint64_t offset)
{
    struct relay *relay = context;

    return bucket_read(relay->bucket, relay->key, relay->version, offset, size, origin_fill,
                       &(struct origin_window){buffer, offset});
}

/* libcurl 7.88 signs wrongly when one header's name begins another's. That rules out
 * x-amz-copy-source-range, which a copy of more than 5 GiB needs, so its bytes pass through here.
 */
static int relay_copy(struct bucket *bucket, const char *from, struct upload upload)
{
    struct relay relay = {bucket, from, &upload.copy_of->st.version};
    struct origin_source source = {relay.version->size, relay_read, .context = &relay,
                                   .remote = true};

    upload.source = &source;
    return upload_object(bucket, &upload);
}

int upload_copy(struct bucket *bucket, const char *from, const struct upload *upload)
{
    auto_headers struct headers headers = {0};
    auto_reply struct reply reply = {0};
    auto_free char *source = bucket_path(bucket, from), *etag = NULL;

    if (upload->copy_of->st.version.size > MOST_PER_REQUEST)
        return relay_copy(bucket, from, *upload);
    headers_describe(&headers, &upload->version, upload->copy_of);
    headers_add(&headers, "x-amz-copy-source: /%s/%s", bucket->name, source);
    headers_add(&headers, "x-amz-metadata-directive: REPLACE");
    struct request request = {
        "PUT",       NULL,
        upload->key, strcmp(from, upload->key) ? TRAFFIC_rename : TRAFFIC_setattr,
        .text = "",  .checks_body = true};
    int rc = publish(bucket, upload, request, NULL, &headers, &reply);
    return rc ?: reply_text(&reply, "/ETag", &etag);
}

struct unfinished {
    const char *key;
    bool ours;
    char *id;
    struct headers queries;
};

static void find_unfinished(void *context, const char *path, const char *text)
{
    struct unfinished *found = context;

    if (!strcmp(path, "ListMultipartUploadsResult/Upload/Key")) {
        found->ours = !strcmp(text, found->key);
    } else if (!strcmp(path, "ListMultipartUploadsResult/Upload/UploadId")) {
        free(found->id);
        found->id = url_encode(text);
    } else if (!strcmp(path, "ListMultipartUploadsResult/Upload")) {
        auto_free char *id = TAKE(found->id);
        if (TAKE_AS(found->ours, false) && id)
            headers_add(&found->queries, "uploadId=%s", id);
    }
}

/* Another node's upload of that key is aborted too; it fails with NoSuchUpload and starts again. */
int upload_abandon(struct bucket *bucket, const char *key)
{
    auto_free char *prefix = url_encode(key), *query = text_format("prefix=%s&uploads=", prefix);
    auto_reply struct reply reply = {0};
    struct unfinished found = {key};
    struct request request = {"GET", NULL, "", TRAFFIC_readdir, .limit = 4 * MIB};
    int rc = bucket_send(bucket, request, query, &reply);

    if (!rc)
        rc = xml_read(reply.body.data ?: "", reply.body.size, find_unfinished, &found,
                      origin_detail());
    for (size_t i = 0; !rc && i < found.queries.count; i++)
        rc = abort_parts(bucket, key, found.queries.lines[i]);
    headers_clear(&found.queries);
    free(found.id);
    return rc;
}
