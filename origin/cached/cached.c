#include "origin/cached/cached.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>

#include "cache/input/input.h"
#include "origin/cached/key.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/map.h"
#include "util/pool.h"
#include "util/text.h"

#define MOST_GRANTS (1U << 18)

_Static_assert(offsetof(struct origin_ops, statfs) - offsetof(struct origin_ops, hold) ==
                   4 * sizeof(void (*)(void)),
               "an op that takes or gives a struct origin_file must be wrapped here");

struct cached {
    struct origin_ops ops;
    const struct origin_ops *inner;
    struct input_cache *cache;
    bool has_inputs;
    atomic_bool hides_stamps; /* the origin's listings lack an ETag that tells more than they do */

    pthread_mutex_t lock;
    struct map grants; /* hashes of the unchecked keys that the origin has let this mount read */
};

/* What `hold` gives out as a struct origin_file. */
struct cached_file {
    struct origin *origin;
    char *path;
    struct version version;
    struct key key;
    struct input_copy *copy; /* kept from eviction, where it stands in for `inner` */
    _Atomic(struct origin_file *) inner;
};

/* One read, by name or of a held file. */
struct request {
    struct origin *origin;
    const char *path;
    struct cached_file *file;
    const struct version *version;
    const struct key *key;
};

static struct cached *cached_of(const struct origin *origin)
{
    return CONTAINER(origin->ops, struct cached, ops);
}

static uint64_t grant_hash(const struct key *key)
{
    return text_hash(0, key->text, strlen(key->text)) | 1;
}

static void note_grant(struct cached *cached, const struct key *key)
{
    if (!key->text || !key->unchecked)
        return;
    pthread_mutex_lock(&cached->lock);
    if (cached->grants.count >= MOST_GRANTS)
        map_clear(&cached->grants);
    map_put(&cached->grants, grant_hash(key))->number = 1;
    pthread_mutex_unlock(&cached->lock);
}

static bool is_granted(struct cached *cached, const struct key *key)
{
    if (!key->unchecked)
        return true;
    pthread_mutex_lock(&cached->lock);
    bool granted = map_get(&cached->grants, grant_hash(key)).key;
    pthread_mutex_unlock(&cached->lock);
    return granted;
}

static int cached_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    struct cached *cached = cached_of(origin);
    int rc = cached->inner->stat(origin, path, st);

    if (!rc && !st->version.id) {
        struct key key = key_of(origin, cached->has_inputs, path, &st->version);
        note_grant(cached, &key);
        free(key.text);
    }
    return rc;
}

/* Makes the hold that has been put off, if need be. */
static int hold_inner(struct cached_file *file, const struct version *version)
{
    const struct origin_ops *ops = cached_of(file->origin)->inner;
    struct origin_file *made, *none = NULL;

    if (file->inner)
        return 0;
    int rc = ops->hold(file->origin, file->path, version, &made);
    if (!rc && !atomic_compare_exchange_strong(&file->inner, &none, made))
        ops->let_go(made);
    return rc;
}

static int lost_is_stale(int rc)
{
    return rc == -ENOENT ? -ESTALE : rc;
}

static int fetch(void *context, uint64_t offset, uint64_t size, origin_sink_fn *sink, void *to)
{
    const struct request *request = context;
    struct cached *cached = cached_of(request->origin);
    struct cached_file *file = request->file;
    const struct version *version = request->version;
    int rc = file ? lost_is_stale(hold_inner(file, version ?: &file->version)) : 0;

    if (!rc && file)
        rc = cached->inner->read_held(file->inner, version, offset, size, sink, to);
    else if (!rc)
        rc = cached->inner->read(request->origin, request->path, version, offset, size, sink, to);
    if (!rc && size)
        note_grant(cached, request->key);
    return rc;
}

static int discard(void *context, const void *bytes, size_t size, uint64_t offset)
{
    return 0;
}

/* A server lists what it would refuse to send, so there one byte is asked for. */
static int admit(void *context)
{
    const struct request *request = context;

    return is_granted(cached_of(request->origin), request->key)
               ? 0
               : fetch(context, 0, 1, discard, NULL);
}

static int read_copy(struct input_copy *copy, struct request request, uint64_t offset,
                     uint64_t size, origin_sink_fn *sink, void *context)
{
    struct version version = *request.version;
    /* What is kept under a version must be that very one. */
    const struct version *just_seen = TAKE(origin_just_seen);

    version.stamp = version.stamp ?: request.key->assumed;
    request.version = &version;
    int rc = input_copy_read(copy, offset, size, &(struct input_source){fetch, admit, &request},
                             sink, context);
    origin_just_seen = just_seen;
    return rc;
}

static int read_through(struct request *request, uint64_t offset, uint64_t size,
                        origin_sink_fn *sink, void *context)
{
    struct cached *cached = cached_of(request->origin);
    const struct key *key = request->key;
    bool usable = key->text && !origin_uncached && clock_wall() >= key->settled && size &&
                  offset + size <= request->version->size &&
                  !(key->assumed && cached->hides_stamps);
    struct input_copy *copy =
        usable ? input_copy_open(cached->cache, key->text, request->version->size, true) : NULL;

    if (!copy)
        return fetch(request, offset, size, sink, context);
    int rc = read_copy(copy, *request, offset, size, sink, context);
    input_copy_close(copy);
    if (rc != -ESTALE || !key->assumed)
        return rc;
    /* Either the file has changed, or its ETag is of another kind. This read must grant nothing. */
    rc = fetch(&(struct request){request->origin, request->path, request->file, request->version,
                                 &(struct key){0}},
               offset, size, sink, context);
    if (!rc && !atomic_exchange(&cached->hides_stamps, true))
        log_warning(
            "%s leaves ETags out of its listings, so the input cache is not used for its files",
            request->origin->name);
    return rc;
}

static int cached_read(struct origin *origin, const char *path, const struct version *version,
                       uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    struct key key = key_of(origin, cached_of(origin)->has_inputs, path, version);
    auto_free char *text = key.text;

    return read_through(&(struct request){origin, path, NULL, version, &key}, offset, size, sink,
                        context);
}

static void cached_let_go(struct origin_file *held)
{
    struct cached_file *file = (struct cached_file *)held;

    if (!file)
        return;
    if (file->inner)
        cached_of(file->origin)->inner->let_go(file->inner);
    input_copy_close(file->copy);
    free(file->key.text);
    free(file->path);
    free(file);
}

/* A complete copy holds the file as well as the origin would. With a part, only the origin can keep
 * the rest for a handle; but the reader of a pack that has gone finds its members elsewhere. */
static struct input_copy *stand_in(struct cached *cached, const struct key *key, uint64_t size)
{
    struct input_copy *copy = key->text && !key->unchecked
                                  ? input_copy_open(cached->cache, key->text, size, false)
                                  : NULL;

    if (copy && (key->archive ? !input_copy_empty(copy) : input_copy_complete(copy)))
        return copy;
    input_copy_close(copy);
    return NULL;
}

static int cached_hold(struct origin *origin, const char *path, const struct version *version,
                       struct origin_file **held)
{
    struct cached *cached = cached_of(origin);
    struct cached_file *file = NEW(struct cached_file);

    *file = (struct cached_file){origin, must(strdup(path)), *version,
                                 key_of(origin, cached->has_inputs, path, version)};
    file->copy = stand_in(cached, &file->key, version->size);
    int rc = file->copy ? 0 : hold_inner(file, version);
    if (rc)
        cached_let_go((struct origin_file *)file);
    else
        *held = (struct origin_file *)file;
    return rc;
}

/* A version that the handle has followed to is not cached: the origin has not been asked whether
 * this user may open it. */
static int cached_read_held(struct origin_file *held, const struct version *version,
                            uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    struct cached_file *file = (struct cached_file *)held;
    bool same = version && version->mtime != VERSION_GROWING && version->stamp &&
                version_same(version, &file->version);
    const struct key none = {0};

    return read_through(
        &(struct request){file->origin, file->path, file, version, same ? &file->key : &none},
        offset, size, sink, context);
}

static int cached_stat_held(struct origin_file *held, struct origin_stat *st)
{
    struct cached_file *file = (struct cached_file *)held;
    const struct origin_ops *ops = cached_of(file->origin)->inner;

    if (file->inner)
        return ops->stat_held(file->inner, st);
    int rc = lost_is_stale(ops->stat(file->origin, file->path, st));
    return rc ?: version_same_id(&st->version, &file->version) ? 0 : -ESTALE;
}

static void cached_close(struct origin *origin)
{
    auto_free struct cached *cached = cached_of(origin);

    map_clear(&cached->grants);
    origin->ops = cached->inner;
    origin->ops->close(origin);
}

void cached_attach(struct origin *origin, struct input_cache *cache, bool stat_reads,
                   bool has_inputs)
{
    struct cached *cached = NEW(struct cached);

    *cached = (struct cached){*origin->ops, origin->ops, cache, has_inputs,
                              .lock = PTHREAD_MUTEX_INITIALIZER};
    cached->ops.read = cached_read;
    cached->ops.close = cached_close;
    if (stat_reads)
        cached->ops.stat = cached_stat;
    if (origin->ops->hold) {
        cached->ops.hold = cached_hold;
        cached->ops.read_held = cached_read_held;
        cached->ops.stat_held = cached_stat_held;
        cached->ops.let_go = cached_let_go;
    }
    origin->ops = &cached->ops;
}
