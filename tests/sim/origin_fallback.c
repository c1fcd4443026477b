/* What the fake origin offers where it refuses to move or replace a file: a copy, and a change in
 * place.
 */
#include <sys/param.h>

#include "tests/sim/fake.h"
#include "tests/sim/model.h"

bool crosses_boundary(const char *from, const char *to)
{
    const struct object *object = store_find(from);
    size_t dir = path_name(from) - from;

    return setup.boundaries && object && S_ISREG(object->version.mode) &&
           object->version.nlink == 1 && (path_name(to) != to + dir || strncmp(from, to, dir));
}

bool must_change_in_place(const struct origin_put *put)
{
    return put->keep_owner && model_of(put->path) && store_find(put->path);
}

int fake_copy(struct origin *origin, const char *from, const char *temporary, int64_t *began,
              struct origin_stat *st)
{
    struct object *object;

    *began = store_time(sim_wall());
    int rc = reach(origin, true, "copy", from, &object);
    if (rc || !store_has_parent(temporary))
        return rc ? rc : -ENOENT;
    NOTE(step_copy);
    struct object *copy = object_new(object->version.mode);
    object_resize(copy, object->version.size);
    memcpy(copy->bytes, object->bytes, object->version.size);
    copy->version.mtime = object->version.mtime;
    copy->xattrs = object->xattrs;
    store_link(temporary, copy);
    return done(copy, st);
}

int fake_remove_copied(struct origin *origin, const char *from, const char *to, int64_t began)
{
    int rc = request(origin, true, "remove the copied", from);
    const struct object *object = store_find(from), *copy = store_find(to);

    if (!rc && object && copy && version_copy_of(&object->version, &copy->version))
        store_unlink(from);
    return rc ? rc : reply();
}

int fake_abandon(struct origin *origin, const char *path, const char *temporary)
{
    int rc = store_find(temporary) ? request(origin, true, "abandon", temporary) : 0;

    if (!rc)
        store_unlink(temporary);
    return rc;
}

/* Such a file need not be whole meanwhile, so the checks see it only at the end. */
int fake_rewrite(struct origin *origin, const struct origin_put *put, uint64_t keep,
                 struct origin_stat *st)
{
    struct object *object;
    int rc = reach(origin, true, "open to rewrite", put->path, &object);

    if (rc || !version_same(put->replaces, &object->version))
        return rc ? rc : -ESTALE;
    rc = put->publishing(put->context, &object->version) ?: request(origin, true, "cut", put->path);
    if (rc)
        return rc;
    NOTE(step_rewrite);
    object->partial = true;
    object->firm = 0;
    object_resize(object, MIN(keep, object->version.size));
    if ((rc = copy_source(origin, put->path, object, &put->source)))
        return rc;
    object_set(object, &put->attrs);
    object->partial = false;
    watch_arrival(put->path, object);
    return done(object, st);
}
