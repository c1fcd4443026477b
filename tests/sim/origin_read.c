/* Reading the fake origin's files, by name or while they are held. */
#include <sys/param.h>

#include "tests/sim/fake.h"

struct origin_file {
    struct origin *origin;
    struct object *object;
};

static struct object *latest(struct object *object)
{
    while (object->successor)
        object = object->successor;
    return object;
}

static bool is_version(const struct object *object, const struct version *version, uint64_t end)
{
    return S_ISREG(object->version.mode) && object->version.size >= end &&
           (!version || version_same(version, &object->version));
}

static int read_object(struct object *object, const struct version *version, uint64_t offset,
                       uint64_t end, origin_sink_fn *sink, void *context)
{
    int rc = 0;

    NOTE(fetch);
    if (end - offset < object->version.size)
        NOTE(fetch_part);
    for (uint64_t at = offset; !rc; at += PIECE) {
        if (!is_version(latest(object), version, end))
            return -ESTALE;
        if (at >= end)
            break;
        object = latest(object);
        size_t piece = MIN(PIECE, end - at);
        auto_free char *copy = memcpy(must(malloc(piece)), object->bytes + at, piece);
        rc = reply();
        rc = rc ? rc : sink(context, copy, piece, at);
    }
    object->read_by[thread_host()->index] |= !rc && !offset && end == object->version.size;
    return rc;
}

int fake_read(struct origin *origin, const char *path, const struct version *version,
              uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    struct object *object;
    int rc = reach(origin, false, "read", path, &object);

    return rc ? rc : read_object(object, version, offset, offset + size, sink, context);
}

int fake_hold(struct origin *origin, const char *path, const struct version *version,
              struct origin_file **file)
{
    struct object *object;
    int rc = reach(origin, false, "hold", path, &object);

    if (rc || !is_version(object, version, 0))
        return rc ? rc : -ESTALE;
    *file = NEW(struct origin_file);
    **file = (struct origin_file){origin, object};
    return 0;
}

int fake_read_held(struct origin_file *file, const struct version *version, uint64_t offset,
                   uint64_t size, origin_sink_fn *sink, void *context)
{
    struct version unstamped = version ? *version : file->object->version;
    int rc = request(file->origin, false, "read", "a held file");

    unstamped.stamp = 0;
    if (!rc && !latest(file->object)->version.nlink)
        NOTE(read_after_loss);
    return rc ? rc : read_object(file->object, &unstamped, offset, offset + size, sink, context);
}

int fake_stat_held(struct origin_file *file, struct origin_stat *st)
{
    int rc = request(file->origin, false, "stat", "a held file");

    if (rc)
        return rc;
    describe(latest(file->object), st);
    return reply();
}

void fake_let_go(struct origin_file *file)
{
    free(file);
}
