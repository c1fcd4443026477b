#include "tests/sim/store.h"

#include <stdio.h>

#include "origin/pack/pack.h"
#include "tests/sim/origin_burst.h"
#include "tests/sim/shown.h"
#include "util/map.h"

#define MOST_STORED 2048

static struct stored table[MOST_STORED];
static unsigned count;
/* A path's hash -> the host that removed a file there which was found half written, to begin anew.
 */
static struct map begun_anew;

static uint64_t path_key(const char *path)
{
    return text_hash(0, path, strlen(path)) | 1;
}

bool is_temporary(const char *path)
{
    return !strncmp(path_name(path), ".stagefs-", strlen(".stagefs-"));
}

bool is_hidden(const char *path)
{
    return strstr(path, ".stagefs-");
}

bool is_child(const char *path, const char *dir)
{
    size_t size = strlen(dir);

    return *path && path_within(path, dir) && path_name(path) == path + size + !!size;
}

void path_move(char path[PATH_SIZE], const char *from, const char *to)
{
    auto_free char *moved = text_format("%s%s", to, path + strlen(from));

    if (snprintf(path, PATH_SIZE, "%s", moved) >= PATH_SIZE)
        abort();
}

int64_t store_time(int64_t time)
{
    return setup.whole_seconds ? time - time % SECOND : time;
}

struct object *object_new(uint32_t mode)
{
    static uint64_t ids;
    struct object *object = NEW(struct object);
    int64_t now = store_time(sim_wall());

    object->version =
        (struct version){.id = setup.ids ? ++ids : 0, .mtime = now, .stamp = now, .mode = mode};
    object->version.size = S_ISDIR(mode) ? 4096 : 0;
    object->bytes = must(calloc(1, 1));
    object->author = thread_host();
    return object;
}

/* A ctime moves with every change, and an ETag only with the bytes. */
static void touch(struct object *object)
{
    if (setup.ids)
        object->version.stamp = store_time(sim_wall());
}

void object_resize(struct object *object, uint64_t size)
{
    object->bytes = must(realloc(object->bytes, size + 1));
    if (size > object->version.size)
        memset(object->bytes + object->version.size, 0, size - object->version.size);
    object->bytes[size] = 0;
    object->version.size = size;
    object->version.stamp = object->version.mtime = store_time(sim_wall());
}

void object_set(struct object *object, const struct origin_attrs *attrs)
{
    struct version *version = &object->version;

    if (attrs->set & ORIGIN_SET_MODE && setup.can & ORIGIN_MODES && attrs->mode != version->mode) {
        bool opens = S_ISDIR(version->mode) && attrs->mode == (version->mode | S_IRWXU);
        object->opened_from = opens ? version->mode : 0;
        version->mode = attrs->mode;
    }
    if (attrs->set & ORIGIN_SET_MTIME && setup.can & ORIGIN_MTIMES)
        version->mtime = store_time(attrs->mtime);
    if (attrs->set & ORIGIN_SET_OWNER && setup.can & ORIGIN_OWNERS) {
        version->uid = attrs->uid;
        version->gid = attrs->gid;
    }
    if (attrs->set & ORIGIN_SET_XATTRS) {
        object->xattrs = (struct origin_xattrs){0};
        for (struct xattr each = {0}; xattr_next(&attrs->xattrs, &each);)
            xattr_append(&object->xattrs, &each);
    }
    touch(object);
}

char object_xattr(const struct object *object)
{
    struct xattr xattr;

    return xattr_find(&object->xattrs, XATTR_NAME, &xattr) ? xattr.value[0] : '\0';
}

static struct stored *find(const char *path)
{
    for (unsigned i = 0; i < count; i++)
        if (!strcmp(table[i].path, path))
            return &table[i];
    return NULL;
}

struct object *store_find(const char *path)
{
    const struct stored *stored = find(path);

    return stored ? stored->object : NULL;
}

static struct object *parent_of(const char *path)
{
    const char *name = path_name(path);
    auto_free char *above = must(strndup(path, name == path ? 0 : name - path - 1));

    return store_find(above);
}

static void touch_parent(const char *path)
{
    struct object *parent = parent_of(path);

    if (parent && setup.ids)
        parent->version.stamp = parent->version.mtime = store_time(sim_wall());
}

bool store_has_parent(const char *path)
{
    const struct object *parent = parent_of(path);

    return parent && S_ISDIR(parent->version.mode);
}

const struct stored *store_next(const char *top, const struct stored *after)
{
    for (const struct stored *each = after ? after + 1 : table; each < table + count; each++)
        if (path_within(each->path, top) && strcmp(each->path, top))
            return each;
    return NULL;
}

bool store_has_children(const char *path)
{
    return store_next(path, NULL);
}

static bool has_other_name(const struct stored *stored)
{
    for (const struct stored *each = table; each < table + count; each++)
        if (each != stored && each->object == stored->object && !is_temporary(each->path))
            return true;
    return false;
}

static void take_name(const char *path, bool replaced)
{
    struct stored *stored = find(path);

    if (!stored)
        return;
    watch_name_freed(path);
    if (!--stored->object->version.nlink || !has_other_name(stored))
        watch_loss(path, stored->object, replaced);
    touch(stored->object);
    *stored = table[--count];
    touch_parent(path);
}

void store_unlink(const char *path)
{
    const struct object *object = store_find(path);

    if (object && object->partial && object->found_partial)
        map_put(&begun_anew, path_key(path))->pointer = thread_host();
    take_name(path, false);
    if (pack_is_name(path_name(path)))
        shown_review(path);
}

void store_link(const char *path, struct object *object)
{
    if (!object->version.nlink++)
        object->firm = UINT64_MAX;
    if (map_get(&begun_anew, path_key(path)).key)
        object->found_partial |= map_get(&begun_anew, path_key(path)).pointer == thread_host();
    map_remove(&begun_anew, path_key(path));
    take_name(path, true);
    touch_parent(path);
    REQUIRE(count < MOST_STORED, "9 (idle)", "the origin fills up with names");
    if (snprintf(table[count].path, PATH_SIZE, "%s", path) >= PATH_SIZE)
        abort();
    table[count++].object = object;
    touch(object);
    if (pack_is_name(path_name(path)))
        shown_review(path);
    else
        watch_arrival(path, object);
}

void store_rename(const char *from, const char *to)
{
    struct object *object = store_find(from);

    store_link(to, object);
    store_unlink(from);
    for (unsigned i = 0; i < count; i++) {
        if (!path_within(table[i].path, from))
            continue;
        bool appears = is_being_built(table[i].path);
        path_move(table[i].path, from, to);
        if (appears)
            watch_arrival(table[i].path, table[i].object);
    }
}

struct object *store_write(const char *path, const struct content *content)
{
    struct object *object = object_new(S_IFREG | 0644);

    object_resize(object, content->size);
    content_copy(content, object->bytes, 0, content->size);
    store_link(path, object);
    return object;
}
