#include "origin/inputs/source.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/origin.h"
#include "origin/remote/remote.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

#define LEAST_UNIQUE_SUM 28 /* bytes */

struct sources {
    const struct manifest *manifest;
    struct origin *inner;
    struct links *links;
    _Atomic int64_t *ctimes; /* for each node that is a file: at its latest stat, or 0 */
};

/* Files */

/* The path in the origin of a file that lies there, or NULL. The mount may cover the origin, and
 * the daemon must not read through its own mount. */
static const char *path_in_origin(const struct sources *sources, const char *file)
{
    const char *top = sources->inner->name;

    if (*top != '/' || !top[1] || !path_within(file, top) || strstr(file, "/../") ||
        strstr(file, "/./") || strstr(file, "//"))
        return NULL;
    return file[strlen(top)] ? file + strlen(top) + 1 : NULL;
}

/* The origin follows no symlink, so a source behind one is opened by its name. That cannot be done
 * for a name that the mount shows as an input. */
static bool origin_answers(const struct sources *sources, const char *path, int rc,
                           const struct origin_stat *st)
{
    const char *rest;

    return (!rc && S_ISREG(st->version.mode)) || (rc && rc != -ENOENT) ||
           manifest_find(sources->manifest, path, &rest)->source;
}

static int describe_file(int fd, struct origin_stat *st)
{
    struct stat found;

    if (fstat(fd, &found))
        return -errno;
    *st = (struct origin_stat){.version = {.size = found.st_size,
                                           .mtime = clock_from_timespec(found.st_mtim),
                                           .stamp = text_hash(0, &found.st_ino, sizeof(ino_t)),
                                           .mode = found.st_mode},
                               .ctime = clock_from_timespec(found.st_ctim)};
    return 0;
}

static int open_file(struct sources *sources, const char *file, int flags, struct origin_stat *st)
{
    int64_t began = traffic_begin(sources->inner->traffic, TRAFFIC_open);
    auto_close int fd = open(file, flags | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    int rc = fd < 0 ? -errno : describe_file(fd, st);

    traffic_end(sources->inner->traffic, TRAFFIC_open, began, file);
    return rc ?: TAKE_FD(fd);
}

static int stat_file(struct sources *sources, const char *file, struct origin_stat *st)
{
    const char *inside = path_in_origin(sources, file);
    int rc = inside ? sources->inner->ops->stat(sources->inner, inside, st) : 0;

    if (inside && origin_answers(sources, inside, rc, st))
        return rc;
    auto_close int fd = open_file(sources, file, O_PATH, st);
    return fd < 0 ? fd : 0;
}

static int copy_file(struct traffic *traffic, int fd, const char *file, uint64_t offset,
                     uint64_t end, origin_sink_fn *sink, void *context)
{
    auto_free char *buffer = must(malloc(MIB));

    for (size_t size; offset < end; offset += size) {
        size = end - offset < MIB ? end - offset : MIB;
        traffic_bytes(traffic, TRAFFIC_read, size);
        int64_t began = traffic_begin(traffic, TRAFFIC_read);
        ssize_t n = file_read_at(fd, buffer, size, offset);
        traffic_end(traffic, TRAFFIC_read, began, file);
        int rc = n < 0 ? (int)n : (size_t)n < size ? -ESTALE : sink(context, buffer, size, offset);
        if (rc < 0)
            return rc;
    }
    return 0;
}

static bool is_version(const struct version *wanted, const struct version *seen)
{
    return wanted->size == seen->size && wanted->mtime == seen->mtime &&
           wanted->stamp == seen->stamp;
}

static int read_file(struct sources *sources, const char *file, const struct version *version,
                     uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    struct origin *inner = sources->inner;
    const char *inside = path_in_origin(sources, file);
    struct origin_stat before = {0}, after = {0};
    int rc = inside ? inner->ops->stat(inner, inside, &before) : 0;

    if (inside && origin_answers(sources, inside, rc, &before)) {
        if (!rc && version && !is_version(version, &before.version))
            rc = -ESTALE;
        return rc ?: inner->ops->read(inner, inside, &before.version, offset, size, sink, context);
    }
    auto_close int fd = open_file(sources, file, O_RDONLY, &before);
    if (fd < 0)
        return fd;
    if (!S_ISREG(before.version.mode) || (version && !is_version(version, &before.version)))
        return -ESTALE;
    rc = copy_file(inner->traffic, fd, file, offset, offset + size, sink, context);
    return rc ?: describe_file(fd, &after) ?: is_version(&before.version, &after.version) ? 0 : -ESTALE;
}

/* Files and URLs */

static int explain(const struct input *input, int rc)
{
    if (rc && *input->source == '/')
        why_set(origin_detail(), rc, "%s: %s", input->source, strerror(-rc));
    return rc == -ENOENT || rc == -ENOTDIR || rc == -EISDIR ? -EIO : rc;
}

static _Atomic int64_t *ctime_of(const struct sources *sources, const struct input *input)
{
    size_t count;

    return &sources->ctimes[input - manifest_nodes(sources->manifest, &count)];
}

/* A URL may hold a secret, so only its hash is given. Different files with one MD5 or SHA-1 exist,
 * so those identify a file only with its URL. */
struct input_identity source_identity(const struct sources *sources, const struct input *input)
{
    struct input_identity identity = {NULL, input->sum, *input->source == '/',
                                      *ctime_of(sources, input)};

    if (identity.ctime)
        identity.text =
            text_format("file %" PRId64 " %s %s", identity.ctime, input->sum ?: "-", input->source);
    else if (!identity.file && input->sum && input->algorithm->size >= LEAST_UNIQUE_SUM)
        identity.text = text_format("%s %s", input->algorithm->key, input->sum);
    else if (!identity.file)
        identity.text =
            text_format("url %" PRIx64 " %s", text_hash(0, input->source, strlen(input->source)),
                        input->sum ?: "-");
    return identity;
}

static int stat_plain(struct sources *sources, const struct input *input, const char *path,
                      struct origin_stat *st)
{
#if HAVE_REMOTE
    if (*input->source != '/')
        return explain(input, links_stat(sources->links, input->source, path, st));
#endif
    int rc = explain(input, stat_file(sources, input->source, st));
    if (!rc && !S_ISREG(st->version.mode))
        return why_set(origin_detail(), -EIO, "%s is not a regular file", input->source);
    if (!rc)
        *ctime_of(sources, input) = st->ctime;
    return rc;
}

static int read_plain(struct sources *sources, const struct input *input, const char *path,
                      const struct version *version, uint64_t offset, uint64_t size,
                      origin_sink_fn *sink, void *context)
{
#if HAVE_REMOTE
    if (*input->source != '/')
        return explain(input, links_read(sources->links, input->source, path, version, offset, size,
                                         sink, context));
#endif
    return explain(input, read_file(sources, input->source, version, offset, size, sink, context));
}

/* A checksum is a better version than any validator. */
static void describe_input(const struct sources *sources, const struct input *input,
                           struct origin_stat *st)
{
    struct version *version = &st->version;

    if (input->sum) {
        version->mtime = manifest_mtime(sources->manifest);
        version->stamp = text_hash(0, input->sum, strlen(input->sum));
        st->whole = true;
    }
    version->id = 0;
    version->nlink = 1;
    version->mode = S_IFREG | 0444 | (version->mode & 0111);
    version->uid = geteuid();
    version->gid = getegid();
    st->ctime = version->mtime;
    st->fixed = true;
}

bool source_known(const struct sources *sources, const struct input *input, struct origin_stat *st)
{
    if (!input->sum || input->size == ROW_NO_SIZE || !input->size || *input->source == '/')
        return false;
    *st = (struct origin_stat){.version.size = input->size};
    describe_input(sources, input, st);
    return true;
}

static int check_sum(const struct input *input, const char *found)
{
    if (!strcmp(found, input->sum))
        return 0;
    return why_set(origin_detail(), -EBADMSG, "its %s is %s, but line %u of the manifest says %s",
                   input->algorithm->name, found, input->line, input->sum);
}

int source_stat(struct sources *sources, const struct input *input, const char *path,
                struct origin_stat *st)
{
    struct origin_stat found = {0};

    if (source_known(sources, input, st))
        return 0;
    int rc = stat_plain(sources, input, path, &found);
    if (rc == -ENODATA && input->size != ROW_NO_SIZE)
        found = (struct origin_stat){.version = {.size = input->size, .mtime = ORIGIN_NO_TIME},
                                     .whole = true};
    else if (rc)
        return rc;
    if (input->size != ROW_NO_SIZE && input->size != found.version.size)
        return why_set(origin_detail(), -EBADMSG,
                       "it has %" PRIu64 " bytes, but line %u of the manifest says %" PRIu64,
                       found.version.size, input->line, input->size);
    /* An empty file is never read, so this is its only check. */
    if (input->sum && !found.version.size && (rc = check_sum(input, input->algorithm->of_nothing)))
        return rc;
    describe_input(sources, input, &found);
    *st = found;
    return 0;
}

#if HAVE_REMOTE
struct checking {
    struct hash *digest;
    uint64_t next;       /* the first byte that is not in the digest */
    uint64_t start, end; /* what the caller wants */
    origin_sink_fn *sink;
    void *context;
};

static int check_bytes(void *context, const void *bytes, size_t size, uint64_t offset)
{
    struct checking *check = context;
    uint64_t start = offset > check->start ? offset : check->start;
    uint64_t end = offset + size < check->end ? offset + size : check->end;

    if (offset != check->next || hash_add(check->digest, bytes, size) < 0)
        return -EIO;
    check->next += size;
    if (start >= end)
        return 0;
    return check->sink(check->context, (const char *)bytes + (start - offset), end - start, start);
}

static int read_checked(struct sources *sources, const struct input *input, const char *path,
                        uint64_t total, struct checking *check)
{
    unsigned char sum[HASH_MOST_SIZE];
    struct checksum found;

    if (!check->digest)
        return why_set(origin_detail(), -EIO, "libcrypto refuses %s; give a SHA-256 instead",
                       input->algorithm->name);
    /* For a URL, this refuses a longer file that begins with the right bytes; a file's stat has. */
    const struct version *sized = *input->source == '/' ? NULL : &(struct version){.size = total};
    int rc = read_plain(sources, input, path, sized, 0, total, check_bytes, check);
    if (rc == -ESTALE && input->size != ROW_NO_SIZE)
        return why_set(origin_detail(), -EBADMSG,
                       "it does not have the %" PRIu64 " bytes that line %u of the manifest says",
                       input->size, input->line);
    if (rc || hash_finish(check->digest, sum) < 0)
        return rc ?: -EIO;
    checksum_set(&found, input->algorithm, sum);
    return check_sum(input, found.text);
}
#endif

int source_read(struct sources *sources, const struct input *input, const char *path,
                const struct version *version, uint64_t offset, uint64_t size, origin_sink_fn *sink,
                void *context)
{
#if HAVE_REMOTE
    if (input->sum) {
        struct origin_stat st = {0};
        int rc = source_stat(sources, input, path, &st);
        if (rc)
            return rc;
        if ((version && (version->size != st.version.size || version->stamp != st.version.stamp)) ||
            offset + size > st.version.size)
            return -ESTALE;
        struct checking check = {
            hash_new(input->algorithm->key), 0, offset, offset + size, sink, context};
        rc = read_checked(sources, input, path, st.version.size, &check);
        hash_free(check.digest);
        return rc;
    }
#endif
    return read_plain(sources, input, path, version, offset, size, sink, context);
}

static int check_input(struct sources *sources, const struct input *input, const char *mountpoint,
                       struct why *why)
{
    bool remote = *input->source != '/';

    if (mountpoint && path_within(input->source, mountpoint) &&
        !path_in_origin(sources, input->source))
        return why_set(why, -EDEADLK, "%s lies in the mount point; give its path at the origin",
                       input->source);
#if HAVE_REMOTE
    int rc = input->sum ? hash_load(why) : 0;
    return rc ?: remote ? links_add(sources->links, input->source, why) : 0;
#else
    if (remote || input->sum)
        return why_set(why, -EPROTONOSUPPORT, "no URLs or checksums: " REMOTE_MISSING);
    return 0;
#endif
}

int sources_open(const struct manifest *manifest, struct origin *inner,
                 const struct origin_options *options, struct sources **sources, struct why *why)
{
    struct sources *made = NEW(struct sources);
    size_t count;
    const struct input *nodes = manifest_nodes(manifest, &count);
    int rc = 0;

    *made = (struct sources){manifest, inner, .ctimes = must(calloc(count, sizeof *made->ctimes))};
    if (count == 1)
        log_warning("the manifest %s names no inputs", options->inputs);
#if HAVE_REMOTE
    made->links = links_new(options, inner->traffic);
#endif
    for (size_t i = 0; !rc && i < count; i++)
        if (nodes[i].source && (rc = check_input(made, &nodes[i], options->mountpoint, why)))
            why_set(why, rc, "%s, line %u: %s", options->inputs, nodes[i].line, why->text);
#if HAVE_REMOTE
    rc = rc ?: links_ready(made->links, inner->name, why);
#endif
    if (rc)
        sources_close(made);
    else
        *sources = made;
    return rc;
}

void sources_close(struct sources *sources)
{
    if (!sources)
        return;
#if HAVE_REMOTE
    links_free(sources->links);
#endif
    free(sources->ctimes);
    free(sources);
}
