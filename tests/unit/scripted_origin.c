#include "tests/unit/scripted_origin.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "tests/unit/unit.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

struct object {
    struct version version;
    char *bytes; /* with a NUL added */
};

struct name {
    char path[128];
    struct object *object; /* NULL: the slot is free */
};

struct fault {
    const char *request;
    int error, times;
    bool after;
};

static struct {
    bool ids;
    uint64_t numbers;
    struct name names[256];
    struct fault faults[8];
    char requests[16384][96];
    size_t fault_count, request_count;
} there;

static bool begins(const char *text, const char *start)
{
    return !strncmp(text, start, strlen(start));
}

/* The scripted error for the latest request, before or after it takes effect. */
static int fault(bool after)
{
    for (struct fault *each = there.faults; each < there.faults + there.fault_count; each++)
        if (each->times && each->after == after &&
            begins(there.requests[there.request_count - 1], each->request)) {
            each->times -= each->times != ALWAYS;
            return each->error;
        }
    return 0;
}

static int receive(const char *call, const char *path)
{
    assert_true(there.request_count < COUNT(there.requests));
    snprintf(there.requests[there.request_count++], sizeof *there.requests, "%s %s", call, path);
    return fault(false);
}

static struct object *find(const char *path)
{
    for (struct name *name = there.names; name < there.names + COUNT(there.names); name++)
        if (name->object && !strcmp(name->path, path))
            return name->object;
    return NULL;
}

static bool is_child(const char *path, const char *dir)
{
    size_t length = strlen(dir);

    return *path && path_within(path, dir) && path_name(path) == path + length + !!length;
}

static bool has_parent(const char *path)
{
    for (struct name *name = there.names; name < there.names + COUNT(there.names); name++)
        if (name->object && S_ISDIR(name->object->version.mode) && is_child(path, name->path))
            return true;
    return false;
}

static void touch(struct object *object)
{
    object->version.stamp = ++there.numbers;
}

void there_remove(const char *path)
{
    for (struct name *name = there.names; name < there.names + COUNT(there.names); name++) {
        if (!name->object || !path_within(name->path, path))
            continue;
        struct object *object = TAKE(name->object);
        touch(object);
        if (!--object->version.nlink) {
            free(object->bytes);
            free(object);
        }
    }
}

static struct object *add_name(const char *path, struct object *object)
{
    object->version.nlink++;
    touch(object);
    there_remove(path);
    for (struct name *name = there.names; name < there.names + COUNT(there.names); name++)
        if (!name->object) {
            snprintf(name->path, sizeof name->path, "%s", path);
            return name->object = object;
        }
    abort();
}

static struct object *make(const char *path, uint32_t mode, char *bytes, size_t size)
{
    struct object *object = NEW(struct object);

    object->version = (struct version){.id = there.ids ? ++there.numbers : 0,
                                       .size = size,
                                       .mtime = clock_wall(),
                                       .mode = mode,
                                       .uid = geteuid(),
                                       .gid = getegid()};
    object->bytes = bytes;
    return add_name(path, object);
}

static int describe(const struct object *object, struct origin_stat *st)
{
    if (!object)
        return -ENOENT;
    *st = (struct origin_stat){object->version, object->version.mtime};
    return 0;
}

static int changed(struct object *object, const struct origin_attrs *attrs, struct origin_stat *st)
{
    if (attrs && attrs->set & ORIGIN_SET_MODE)
        object->version.mode = attrs->mode;
    if (attrs && attrs->set & ORIGIN_SET_MTIME)
        object->version.mtime = attrs->mtime;
    touch(object);
    int rc = fault(true);
    return rc ? rc : describe(object, st);
}

static int do_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    int rc = receive("stat", path);

    return rc ? rc : describe(find(path), st);
}

static int do_list(struct origin *origin, const char *path, origin_name_fn *each, void *context)
{
    int rc = receive("list", path);
    struct origin_stat st;

    for (struct name *name = there.names; name < there.names + COUNT(there.names); name++)
        if (!rc && is_child(name->path, path) && !describe(name->object, &st))
            rc = each(context, path_name(name->path), st.version.mode & S_IFMT, &st);
    return rc ? rc : find(path) ? 0 : -ENOENT;
}

static int do_read(struct origin *origin, const char *path, const struct version *version,
                   uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    const struct object *object = find(path);
    int rc = receive("read", path);

    if (rc || !object)
        return rc ? rc : -ENOENT;
    if ((version && !version_same(version, &object->version)) ||
        offset + size > object->version.size)
        return -ESTALE;
    return sink(context, object->bytes + offset, size, offset);
}

static int do_mkdir(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                    struct origin_stat *st)
{
    int rc = receive("mkdir", path);

    if (rc || find(path) || !has_parent(path))
        return rc ? rc : find(path) ? -EEXIST : -ENOENT;
    return changed(make(path, attrs->mode, NULL, 0), attrs, st);
}

static int do_put(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    size_t size = put->link ? 0 : put->source.size;
    auto_free char *bytes = must(calloc(1, size + 1));
    int rc = receive("put", put->path);

    if (rc || !has_parent(put->path))
        return rc ? rc : -ENOENT;
    if (size && (rc = put->source.read(put->source.context, bytes, size, 0)))
        return rc;
    const struct version *old = there_version(put->path);
    if (old && !(put->replaces && version_same(put->replaces, old)))
        return -ESTALE;
    rc = put->publishing ? put->publishing(put->context, NULL) : 0;
    if (rc)
        return rc;
    return put->link
               ? changed(add_name(put->path, find(put->link)), NULL, st)
               : changed(make(put->path, put->attrs.mode, TAKE(bytes), size), &put->attrs, st);
}

static int do_patch(struct origin *origin, const char *path, uint64_t keep,
                    const struct origin_source *source, const struct origin_attrs *attrs,
                    struct origin_stat *st)
{
    struct object *object = find(path);
    int rc = receive("patch", path);

    if (rc || !object)
        return rc ? rc : -ENOENT;
    char *bytes = must(calloc(1, source->size + 1));
    keep = keep < source->size ? keep : source->size;
    memcpy(bytes, object->bytes, keep < object->version.size ? keep : object->version.size);
    free(object->bytes);
    object->bytes = bytes;
    object->version.size = source->size;
    for (uint64_t start, end = 0; !rc && source->data(source->context, end, &start, &end);)
        rc = source->read(source->context, bytes + start, end - start, start);
    return rc ? rc : changed(object, attrs, st);
}

static int do_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
                     const struct version *replaces, struct origin_stat *st)
{
    int rc = receive("rename", from);

    if (rc || !find(from) || !has_parent(to))
        return rc ? rc : -ENOENT;
    if (find(to) && !(replaces && version_same(replaces, there_version(to))))
        return -EEXIST;
    there_remove(to);
    for (struct name *name = there.names; name < there.names + COUNT(there.names); name++)
        if (name->object && path_within(name->path, from)) {
            auto_free char *path = text_format("%s%s", to, name->path + strlen(from));
            snprintf(name->path, sizeof name->path, "%s", path);
        }
    return changed(find(to), NULL, st);
}

static int do_remove(struct origin *origin, const char *path, uint32_t type,
                     const struct version *seen)
{
    int rc = receive("remove", path);

    if (rc || !find(path))
        return rc ? rc : -ENOENT;
    if (seen && !version_same(seen, there_version(path)))
        return -ESTALE;
    for (struct name *name = there.names; name < there.names + COUNT(there.names); name++)
        if (name->object && is_child(name->path, path))
            return -ENOTEMPTY;
    there_remove(path);
    return fault(true);
}

static int do_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                      struct origin_stat *st)
{
    int rc = receive("setattr", path);

    return rc ? rc : find(path) ? changed(find(path), attrs, st) : -ENOENT;
}

struct origin *there_reset(bool ids)
{
    static const struct origin_ops ops = {.stat = do_stat,
                                          .list = do_list,
                                          .read = do_read,
                                          .mkdir = do_mkdir,
                                          .put = do_put,
                                          .patch = do_patch,
                                          .rename = do_rename,
                                          .remove = do_remove,
                                          .setattr = do_setattr};
    static struct origin origin = {&ops, .name = "scripted"};

    there_remove("");
    there.ids = ids;
    there.fault_count = there.request_count = 0;
    there_mkdir("");
    origin.can = ORIGIN_WRITE | ORIGIN_MODES | ORIGIN_MTIMES;
    origin.can |= ids ? ORIGIN_HARD_LINKS | ORIGIN_PATCH : 0;
    origin.traffic = origin.traffic ? origin.traffic : traffic_new();
    return &origin;
}

void there_write(const char *path, const char *text)
{
    make(path, S_IFREG | 0644, must(strdup(text)), strlen(text));
}

void there_fill(const char *path, char byte, size_t size)
{
    make(path, S_IFREG | 0644, memset(must(calloc(1, size + 1)), byte, size), size);
}

void there_set_mtime(const char *path, int64_t mtime)
{
    find(path)->version.mtime = mtime;
}

void there_mkdir(const char *path)
{
    make(path, S_IFDIR | 0755, NULL, 0);
}

void there_link(const char *from, const char *to)
{
    add_name(to, find(from));
}

const struct version *there_version(const char *path)
{
    const struct object *object = find(path);

    return object ? &object->version : NULL;
}

const char *there_text(const char *path)
{
    const struct object *object = find(path);

    return object ? object->bytes : NULL;
}

const char *there_find(const char *part)
{
    for (struct name *name = there.names; name < there.names + COUNT(there.names); name++)
        if (name->object && strstr(name->path, part))
            return name->path;
    return NULL;
}

static void script(struct fault next)
{
    assert_true(there.fault_count < COUNT(there.faults));
    there.faults[there.fault_count++] = next;
}

void there_refuse(const char *request, int error, int times)
{
    script((struct fault){request, error, times});
}

void there_lose_reply(const char *request)
{
    script((struct fault){request, -EIO, 1, true});
}

void there_mend(void)
{
    there.fault_count = 0;
}

unsigned there_count(const char *request)
{
    unsigned count = 0;

    for (size_t i = 0; i < there.request_count; i++)
        count += begins(there.requests[i], request);
    return count;
}
