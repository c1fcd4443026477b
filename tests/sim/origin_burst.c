#include "tests/sim/origin_burst.h"

#include "tests/sim/fake.h"
#include "util/map.h"

#define HIDDEN_NUMBER_AT strlen(".stagefs-0123456789abcdef-")

static struct origin_ops plain;
/* Of an object's id: its host's index and crashes. A node that lives on writes back by itself. */
static struct map unsynced;
static const struct host *hosts[MOST_HOSTS];

bool is_being_built(const char *path)
{
    for (const char *at = path; (at = strstr(at, ".stagefs-")); at++)
        if (at[HIDDEN_NUMBER_AT] != '0' && strchr(at, '/'))
            return true;
    return false;
}

bool is_unsynced(const struct object *object)
{
    struct map_slot slot =
        setup.ids ? map_get(&unsynced, object->version.id) : (struct map_slot){0};

    return slot.key && hosts[slot.number % MOST_HOSTS]->crashes == slot.number / MOST_HOSTS;
}

static void sync_beside(const char *path)
{
    size_t size = path_name(path) - path;
    auto_free char *dir = must(strndup(path, size - !!size));

    for (const struct stored *at = NULL; (at = store_next(dir, at));)
        if (is_child(at->path, dir))
            map_remove(&unsynced, at->object->version.id);
}

static int sync_now(struct origin *origin, const char *path)
{
    if (request(origin, true, "sync beside", path) || !store_has_parent(path))
        return -EIO;
    NOTE(shared_sync);
    sync_beside(path);
    return reply();
}

static int sync_or_leave(struct origin *origin, const char *path, bool is_new, int rc)
{
    struct origin_sync *later = origin_sync_later;
    const struct object *object = store_find(path);
    const struct host *host = thread_host();

    if (rc)
        return rc;
    if (!later || !later->path || strcmp(later->path, path)) {
        sync_beside(path);
        return 0;
    }
    *later = (struct origin_sync){later->path, origin, sync_now};
    hosts[host->index] = host;
    if (object && is_new)
        map_put(&unsynced, object->version.id)->number = host->crashes * MOST_HOSTS + host->index;
    return 0;
}

static int make_directory(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                          struct origin_stat *st)
{
    return sync_or_leave(origin, path, true, plain.mkdir(origin, path, attrs, st));
}

static int put_unseen(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    int rc = request(origin, true, "create", put->path);

    REQUIRE(is_being_built(put->path), "3 (whole)", "%s is made in place, where others can see it",
            put->path);
    if (rc || !store_has_parent(put->path) || store_find(put->path))
        return rc ?: store_find(put->path) ? -ESTALE : -ENOENT;
    struct object *object = object_new(put->attrs.mode);
    object->partial = true;
    store_link(put->path, object);
    if (put->target) {
        object_resize(object, strlen(put->target));
        memcpy(object->bytes, put->target, object->version.size);
    }
    rc = reply() ?: put->target ? 0 : copy_source(origin, put->path, object, &put->source);
    if (origin_lasting(rc))
        store_unlink(put->path);
    if (rc)
        return rc;
    object_set(object, &put->attrs);
    object->partial = false;
    return done(object, st);
}

static int put_file(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    const bool in_subdir = !put->unseen && is_being_built(put->temporary);

    if (thread_host()->over_quota && strstr(put->path, OVER_QUOTA))
        return plain.put(origin, put, st);
    int rc = (put->unseen ? put_unseen : plain.put)(origin, put, st);
    if (in_subdir && !rc)
        NOTE(put_in_subdir);
    if (in_subdir && rc == -ENOENT && store_has_parent(put->path))
        return -EAGAIN;
    return sync_or_leave(origin, put->path, !put->replaces && !put->link, rc);
}

static int append_to(struct origin *origin, struct origin_append *append, struct origin_stat *st)
{
    const bool is_new = !store_find(append->path);
    int rc = plain.append(origin, append, st);

    return is_new ? sync_or_leave(origin, append->path, true, rc) : rc;
}

static int remove_name(struct origin *origin, const char *path, uint32_t type,
                       const struct version *seen)
{
    return sync_or_leave(origin, path, false, plain.remove(origin, path, type, seen));
}

static int rename_any(struct origin *origin, const char *from, const char *to, uint32_t type,
                      const struct version *replaces, struct origin_stat *st)
{
    auto_free char *inside = text_format("%s/", from);

    for (const struct stored *at = NULL; is_being_built(inside) && (at = store_next(from, at));)
        REQUIRE(!at->object->partial && !is_unsynced(at->object), "3 (whole)",
                "%s is published while %s is not whole and durable", to, at->path);
    int rc = plain.rename(origin, from, to, type, replaces, st);
    if (!rc)
        sync_beside(to);
    if (!rc && is_being_built(inside))
        tally->rare[is_being_built(from) ? RARE_tree_merged : RARE_tree_published]++;
    return rc;
}

static int abandon_tree(struct origin *origin, const char *path, const char *temporary)
{
    for (const struct stored *at; (at = store_next(temporary, NULL));) {
        while (store_has_children(at->path))
            at = store_next(at->path, NULL);
        auto_free char *leaf = must(strdup(at->path));
        int rc = request(origin, true, "abandon", leaf);
        if (rc)
            return rc;
        NOTE(tree_abandoned);
        store_unlink(leaf);
    }
    return fake_abandon(origin, path, temporary);
}

struct origin *with_bursts(struct origin *origin)
{
    static struct origin_ops ops;

    if (!setup.ids)
        return origin;
    ops = plain = *origin->ops;
    ops.mkdir = make_directory;
    ops.put = put_file;
    ops.append = append_to;
    ops.remove = remove_name;
    ops.rename = rename_any;
    ops.abandon = abandon_tree;
    origin->ops = &ops;
    origin->can |= ORIGIN_SUBDIRS | ORIGIN_TREES;
    return origin;
}
