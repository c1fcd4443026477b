#include "origin/remote/download.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "origin/pack/pack.h"
#include "origin/remote/propfind.h"
#include "origin/remote/url.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/pool.h"
#include "util/text.h"
#include "util/units.h"

#define UNKNOWN UINT64_MAX
/* Reading this much more is cheaper than the new connection that stopping early costs. */
#define WORTH_DRAINING (64 * KIB)
/* XRootD counts the bytes of a range in 32 bits. */
#define MOST_RANGE GIB
/* For the second of an mtime to end, and a file that was written in it to get its name. */
#define SETTLING (2 * SECOND)

/* Which bytes of the file a reply's body holds: [start, end) of `total`. */
struct extent {
    uint64_t start, end, total;
};

struct reading {
    struct receiver receiver;
    const struct download *download;
    struct version version;
    bool has_version;
    bool unconfirmed;   /* a reply has not told which version it holds */
    uint64_t next, end; /* what is still wanted */
    struct extent body; /* what is still to come in this reply */
    origin_sink_fn *sink;
    void *context;
    struct origin_stat st;
    char range[48];
};

static int read_extent(const struct reply *reply, struct extent *extent)
{
    const char *text = reply_header(reply, "content-range");
    uint64_t last = 0;

    *extent = (struct extent){0, UNKNOWN, UNKNOWN};
    if (reply->status == 200) {
        if (!reply_header(reply, "transfer-encoding"))
            web_number(reply_header(reply, "content-length"), &extent->total);
        extent->end = extent->total;
        return 0;
    }
    text = text && !strncasecmp(text, "bytes ", 6) ? web_number(text + 6, &extent->start) : NULL;
    text = text && *text == '-' ? web_number(text + 1, &last) : NULL;
    if (text && *text == '/')
        web_number(text + 1, &extent->total);
    if (reply->status != 206 || !text || last < extent->start)
        return why_set(origin_detail(), -EPROTO, "HTTP %ld without a valid Content-Range",
                       reply->status);
    /* XRootD repeats the range that was asked for, even past the file's end. */
    extent->end = last < extent->total ? last + 1 : extent->total;
    return 0;
}

static int stale(void)
{
    return why_set(origin_detail(), -ESTALE, "the file has changed on the server");
}

static bool has_time(const struct version *version)
{
    return version->mtime && version->mtime != ORIGIN_NO_TIME;
}

/* An ETag decides where both sides have one. A reply that lacks a validator which the file had is
 * something else, such as an error page with status 200. */
static bool is_version(const struct version *wanted, const struct version *seen)
{
    if (wanted->size != UNKNOWN && seen->size != UNKNOWN && wanted->size != seen->size)
        return false;
    if (wanted->stamp)
        return wanted->stamp == seen->stamp ||
               (!seen->stamp && has_time(seen) && wanted->mtime == seen->mtime);
    return !has_time(wanted) || wanted->mtime == seen->mtime;
}

static bool has_validator(const struct version *version)
{
    return version->stamp || has_time(version);
}

/* XRootD and the pools of dCache send a file with no validator, and tell it to a PROPFIND. */
static bool needs_asking(const struct reading *reading, const struct reply *reply,
                         const struct version *seen)
{
    const struct version *wanted = &reading->version;

    return (reading->download->webdav || reply->server) && has_validator(wanted) &&
           wanted->size == seen->size && !(wanted->stamp && seen->stamp) &&
           !(has_time(wanted) && has_time(seen));
}

static int ask_version(const struct download *download, struct origin_stat *st)
{
    auto_listing struct listing listing = {0};
    int rc = propfind(download->client, download->url, download->path, false, &listing);

    if (!rc)
        *st = listing.items[0].st;
    return rc ?: S_ISDIR(st->version.mode) ? -EISDIR : 0;
}

/* A version that was there before the bytes were sent, and after, is the one that they are of. */
static int confirm(const struct reading *reading)
{
    struct origin_stat st;
    int rc = ask_version(reading->download, &st);

    if (rc)
        return rc == -ENOENT || rc == -EISDIR ? stale() : rc;
    return is_version(&reading->version, &st.version) ? 0 : stale();
}

/* Until the second of its mtime is over, a file can be replaced with no change to a version that
 * has no ETag, and so be read in parts that do not belong together. Nobody replaces a pack, or
 * a hidden file. */
static void let_settle(const struct version *version, const char *path)
{
    if (version->stamp || !has_time(version) || strstr(path, ".stagefs-") ||
        pack_is_name(path_name(path)))
        return;
    int64_t now = clock_wall(), end = clock_after(version->mtime, SETTLING);
    if (end > now && end - now < 2 * SETTLING)
        usleep((end - now) / MICROSECOND);
}

static int check_head(struct receiver *receiver, const struct reply *reply)
{
    struct reading *reading = CONTAINER(receiver, struct reading, receiver);
    int rc = read_extent(reply, &reading->body);

    if (rc)
        return rc;
    struct version seen = reading->download->stat(reply, reading->body.total).version;
    if (!TAKE_AS(reading->has_version, true))
        reading->version = seen;
    bool ask = needs_asking(reading, reply, &seen);
    if (!(ask || is_version(&reading->version, &seen)) || seen.size < reading->end)
        return stale();
    reading->unconfirmed |= ask;
    if (reading->body.start > reading->next || reading->body.end <= reading->next)
        return why_set(origin_detail(), -EPROTO, "the server sent another range than was asked");
    return 0;
}

static int take_bytes(struct receiver *receiver, const char *bytes, size_t size)
{
    struct reading *reading = CONTAINER(receiver, struct reading, receiver);
    struct extent *body = &reading->body;
    uint64_t start = body->start;

    if (size > body->end - start)
        return why_set(origin_detail(), -EPROTO, "the server sent more than its Content-Range");
    traffic_bytes(reading->download->traffic, TRAFFIC_read, size);
    body->start += size;
    if (body->start > reading->version.size)
        return stale();
    uint64_t stop = body->start < reading->end ? body->start : reading->end;
    if (stop > reading->next) {
        int rc = reading->sink(reading->context, bytes + (reading->next - start),
                               stop - reading->next, reading->next);
        if (rc < 0)
            return rc;
        reading->next = stop;
        receiver->progressed = true;
    }
    /* Without a length, only the body's end shows that the file is no longer than expected. */
    uint64_t end = body->end == UNKNOWN ? reading->version.size : body->end;
    return reading->next == reading->end && end - body->start > WORTH_DRAINING ? RECEIVER_DONE : 0;
}

static const char *wanted_range(struct receiver *receiver)
{
    struct reading *reading = CONTAINER(receiver, struct reading, receiver);

    /* A connection can break after the last wanted byte. */
    reading->next -= reading->next == reading->end;
    snprintf(reading->range, sizeof reading->range, "%" PRIu64 "-%" PRIu64, reading->next,
             MIN(reading->end, reading->next + MOST_RANGE) - 1);
    return reading->range;
}

static int get(struct reading *reading, enum traffic_kind kind, struct reply *reply)
{
    const struct download *download = reading->download;
    const char *const fresh[] = {"Cache-Control: no-cache", NULL};
    struct request request = {"GET",
                              download->url,
                              download->path,
                              kind,
                              kind == TRAFFIC_getattr ? fresh : NULL,
                              download->signing,
                              .receiver = &reading->receiver,
                              .stops_at_directory = true};

    return client_send(download->client, &request, reply);
}

int download_range(const struct download *download, const struct version *version, uint64_t offset,
                   uint64_t size, origin_sink_fn *sink, void *context)
{
    struct reading reading = {{check_head, take_bytes, wanted_range},
                              download,
                              .version = version ? *version : (struct version){0},
                              .has_version = version,
                              .next = offset,
                              .end = offset + size,
                              .sink = sink,
                              .context = context};

    if (version && size < version->size)
        let_settle(version, download->path);
    /* A server may send less than was asked, and say so. */
    while (reading.next < reading.end) {
        auto_reply struct reply reply = {0};
        uint64_t before = reading.next;
        int rc = get(&reading, TRAFFIC_read, &reply);
        if (rc)
            return reply.status == 416 || rc == -EISDIR ? stale() : rc;
        if (reading.next < reading.end && (reply.status == 200 || reading.next == before))
            return why_set(origin_detail(), -EIO, "the server's answer ends before the file does");
    }
    return reading.unconfirmed ? confirm(&reading) : 0;
}

static int probe_head(struct receiver *receiver, const struct reply *reply)
{
    struct reading *reading = CONTAINER(receiver, struct reading, receiver);
    int rc = read_extent(reply, &reading->body);

    if (rc)
        return rc;
    if (reading->body.total == UNKNOWN)
        return why_set(origin_detail(), -ENODATA,
                       "the server does not tell the file's size; give it with --inputs");
    reading->st = reading->download->stat(reply, reading->body.total);
    /* Fetching such a file in pieces would transfer its start again for each. */
    reading->st.whole = reply->status == 200 && reading->body.total > 1;
    /* XRootD announces the first byte even of an empty file. */
    bool empty = reply->status == 206 && !reading->body.total;
    return empty || reading->body.end - reading->body.start > WORTH_DRAINING ? RECEIVER_DONE : 0;
}

static int probe_bytes(struct receiver *receiver, const char *bytes, size_t size)
{
    struct extent *body = &CONTAINER(receiver, struct reading, receiver)->body;

    body->start += size;
    return body->start > body->end ? RECEIVER_DONE : 0;
}

int download_probe(const struct download *download, struct origin_stat *st)
{
    struct reading reading = {{probe_head, probe_bytes, wanted_range}, download, .end = 1};
    auto_reply struct reply reply = {0};
    int rc = get(&reading, TRAFFIC_getattr, &reply);

    if (rc && reply.status != 416)
        return rc;
    /* Only an empty file has no first byte. */
    struct origin_stat found = rc ? download->stat(&reply, 0) : reading.st;
    auto_free char *path = url_path(download->url);
    if ((rc = server_check_path(reply.server, path ?: "")))
        return rc;
    /* It may let a client read, and not ask. */
    if (reply.server && !has_validator(&found.version) && (rc = ask_version(download, &found)) &&
        !origin_lasting(rc))
        return rc;
    *st = found;
    return 0;
}
