/* Copying a tree across a boundary that no rename or link can cross, and removing what was copied.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/dir/internal.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/map.h"
#include "util/text.h"

/* A ctime in whole seconds may be this much earlier than its change. */
#define CTIME_SLACK (2 * SECOND)

struct copy {
    struct origin *origin;
    struct map linked; /* by a source's id: the path of its first copy */
    int64_t began;
};

typedef int visit_fn(struct copy *copy, const char *path, const char *other);

static int visit_children(struct copy *copy, const char *path, const char *other, visit_fn *visit)
{
    struct origin_xattrs names = {0};
    int rc = origin_names(copy->origin, path, &names);
    auto_free char *bytes = names.bytes;

    for (struct xattr each = {0}; !rc && bytes && xattr_next(&names, &each);) {
        auto_free char *child = path_join(path, each.name);
        auto_free char *other_child = path_join(other, each.name);

        rc = visit(copy, child, other_child);
    }
    return rc;
}

static int stat_path(const struct copy *copy, const char *path, struct origin_stat *st)
{
    return copy->origin->ops->stat(copy->origin, path, st);
}

/* Copying */

struct open_source {
    const struct dir_name *at;
    int fd;
};

static int read_source(void *context, void *buffer, size_t size, uint64_t offset)
{
    const struct open_source *source = context;

    traffic_bytes(source->at->dir->origin.traffic, TRAFFIC_read, size);
    for (size_t done = 0; done < size;) {
        int got =
            REQUEST(source->at, TRAFFIC_read,
                    pread(source->fd, (char *)buffer + done, size - done, (off_t)(offset + done)));
        if (got <= 0)
            return got ?: -EAGAIN;
        done += got;
    }
    return 0;
}

static bool find_data(void *context, uint64_t offset, uint64_t *start, uint64_t *end)
{
    const struct open_source *source = context;
    off_t data = lseek(source->fd, (off_t)offset, SEEK_DATA);

    if (data < 0 && errno == ENXIO)
        return false;
    *start = data < 0 ? offset : (uint64_t)data;
    *end = data < 0 ? UINT64_MAX : (uint64_t)lseek(source->fd, data, SEEK_HOLE);
    return true;
}

/* The caller frees both lists, also after a failure. */
static int load_attrs(struct copy *copy, const char *path, struct origin_stat *st,
                      struct origin_attrs *attrs)
{
    auto_dir_name at = NO_DIR_NAME;
    auto_close int fd = dir_name_find(copy->origin, path, &at) ?: dir_name_hold(&at);
    const struct version *version = &st->version;
    int rc = fd < 0 ? fd : dir_name_fstat(&at, fd, FRESH, st);

    if (rc)
        return rc;
    *attrs = (struct origin_attrs){ORIGIN_SET_MODE | ORIGIN_SET_OWNER | ORIGIN_SET_MTIME |
                                       ORIGIN_SET_ACLS | ORIGIN_SET_XATTRS,
                                   version->mode,
                                   version->uid,
                                   version->gid,
                                   version->mtime,
                                   st->rdev};
    if (S_ISREG(version->mode) || S_ISDIR(version->mode))
        rc = dir_get_xattrs(&at, fd, &attrs->xattrs);
    return rc ?: dir_get_acls(&at, fd, version->mode, &attrs->acls);
}

static int copy_regular(struct copy *copy, const char *from, const struct version *version,
                        struct origin_put *put)
{
    auto_dir_name at = NO_DIR_NAME;
    auto_close int fd = dir_name_find(copy->origin, from, &at) ?: dir_name_open(&at, O_RDONLY, 0);
    struct open_source source = {&at, fd};
    struct origin_stat st;

    if (fd < 0)
        return fd;
    put->source = (struct origin_source){version->size, read_source, find_data, &source};
    int rc = dir_create(copy->origin, put, &st) ?: dir_name_fstat(&at, fd, FRESH, &st);
    put->source = (struct origin_source){0};
    if (rc || version_same(version, &st.version) ||
        (st.version.id == version->id && st.version.size > version->size))
        return rc;
    return why_set(origin_detail(), -EAGAIN, "%s changed while it was being copied", from);
}

static int copy_file(struct copy *copy, const char *from, const struct version *version,
                     struct origin_put *put)
{
    auto_free char *target = NULL;
    struct origin_stat st;
    int rc = 0;

    put->link = version->nlink > 1 ? map_get(&copy->linked, version->id ?: 1).pointer : NULL;
    if (S_ISLNK(version->mode))
        rc = copy->origin->ops->readlink(copy->origin, from, &target);
    put->target = target;
    if (!rc)
        rc = S_ISREG(version->mode) && !put->link ? copy_regular(copy, from, version, put)
                                                  : dir_create(copy->origin, put, &st);
    if (!rc && version->nlink > 1 && !put->link)
        map_put(&copy->linked, version->id ?: 1)->pointer = must(strdup(put->path));
    return rc;
}

static int copy_any(struct copy *copy, const char *from, const char *to);

/* What another node removes meanwhile is left out. */
static int copy_child(struct copy *copy, const char *from, const char *to)
{
    struct origin_stat st;
    int rc = copy_any(copy, from, to);

    return rc == -ENOENT && stat_path(copy, from, &st) == -ENOENT ? 0 : rc;
}

static int copy_any(struct copy *copy, const char *from, const char *to)
{
    const struct origin_attrs closed = {.mode = S_IFDIR | S_IRWXU};
    struct origin_put put = {to};
    struct origin_stat st;
    int rc = load_attrs(copy, from, &st, &put.attrs);

    if (!rc && !S_ISDIR(st.version.mode))
        rc = copy_file(copy, from, &st.version, &put);
    else if (!rc)
        rc = dir_mkdir(copy->origin, to, &closed, &st)
                 ?: visit_children(copy, from, to, copy_child)
                        ?: dir_setattr(copy->origin, to, &put.attrs, &st);
    free(put.attrs.xattrs.bytes);
    free(put.attrs.acls.bytes);
    return rc;
}

int dir_copy(struct origin *origin, const char *from, const char *temporary, int64_t *began,
             struct origin_stat *st)
{
    struct origin_put empty = {temporary, .attrs.mode = S_IFREG | S_IRUSR};
    struct copy copy = {origin};
    /* The origin's own clock is read from a new file. */
    int rc = dir_create(origin, &empty, st) ?: dir_remove(origin, temporary, S_IFREG, NULL);

    if (rc)
        return rc;
    *began = st->ctime;
    rc = copy_any(&copy, from, temporary) ?: stat_path(&copy, temporary, st);
    map_each (slot, &copy.linked)
        free(slot->pointer);
    map_clear(&copy.linked);
    return rc;
}

/* Removing */

/* A directory that stays gets its mode back. */
static int remove_directory(struct copy *copy, const char *path, const char *other, uint32_t mode,
                            visit_fn *visit)
{
    struct origin_attrs attrs = {ORIGIN_SET_MODE, mode | S_IRWXU};
    struct origin_stat st;
    bool opened = attrs.mode != mode && !dir_setattr(copy->origin, path, &attrs, &st);
    int rc =
        visit_children(copy, path, other, visit) ?: dir_remove(copy->origin, path, S_IFDIR, NULL);

    attrs.mode = mode;
    if (rc && opened)
        dir_setattr(copy->origin, path, &attrs, &st);
    return rc;
}

static int remove_tree(struct copy *copy, const char *path, const char *unused)
{
    struct origin_stat st;
    int rc = stat_path(copy, path, &st);

    if (!rc)
        rc = S_ISDIR(st.version.mode)
                 ? remove_directory(copy, path, path, st.version.mode, remove_tree)
                 : dir_remove(copy->origin, path, st.version.mode, NULL);
    return rc == -ENOENT ? 0 : rc;
}

int dir_abandon(struct origin *origin, const char *path, const char *temporary)
{
    return temporary ? remove_tree(&(struct copy){origin}, temporary, NULL) : 0;
}

/* -ESTALE if the file is not as its copy has it. */
static int check_copied(struct copy *copy, const char *from, const struct origin_stat *old,
                        const char *to, const struct origin_stat *new)
{
    auto_free char *target = NULL, *copied = NULL;
    struct origin *origin = copy->origin;

    if (old->version.size != new->version.size || old->rdev != new->rdev)
        return -ESTALE;
    if (S_ISLNK(old->version.mode))
        return origin->ops->readlink(origin, from, &target)
                   ?: origin->ops->readlink(origin, to, &copied)
                          ?: strcmp(target, copied) ? -ESTALE : 0;
    if (!S_ISREG(old->version.mode) || (old->ctime < copy->began - CTIME_SLACK &&
                                        old->version.mtime / SECOND == new->version.mtime / SECOND))
        return 0;
    return origin_compare_files(origin, from, &old->version, to, &new->version);
}

static int remove_copied(struct copy *copy, const char *from, const char *to)
{
    struct origin_stat old, new;
    int rc = stat_path(copy, from, &old);

    if (rc)
        return rc == -ENOENT ? 0 : rc;
    rc = stat_path(copy, to, &new);
    if (!rc && (old.version.mode ^ new.version.mode) & S_IFMT)
        rc = -ESTALE;
    else if (!rc && S_ISDIR(old.version.mode))
        rc = remove_directory(copy, from, to, old.version.mode, remove_copied);
    else if (!rc)
        rc = check_copied(copy, from, &old, to, &new)
                 ?: dir_remove(copy->origin, from, old.version.mode, &old.version);
    if (rc == -ESTALE || rc == -ENOENT || origin_lasting(rc))
        log_warning("%s stays at the origin after its move to %s: %s", from, to,
                    origin_lasting(rc) ? strerror(-rc) : "it was changed meanwhile");
    else if (rc != -ENOTEMPTY)
        return rc;
    return 0;
}

int dir_remove_copied(struct origin *origin, const char *from, const char *to, int64_t began)
{
    return remove_copied(&(struct copy){origin, .began = began}, from, to);
}
