#include "origin/kinds/null.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "util/cleanup.h"
#include "util/clock.h"

static void count(struct origin *origin, enum traffic_kind kind, const char *path)
{
    traffic_end(origin->traffic, kind, traffic_begin(origin->traffic, kind), path);
}

static struct origin_stat describe(const struct origin_attrs *attrs, uint64_t size)
{
    int64_t now = clock_wall();
    bool owner = attrs->set & ORIGIN_SET_OWNER;

    return (struct origin_stat){
        .version = {.size = size,
                    .mtime = attrs->set & ORIGIN_SET_MTIME ? attrs->mtime : now,
                    .nlink = 1,
                    .mode = attrs->mode,
                    .uid = owner ? attrs->uid : geteuid(),
                    .gid = owner ? attrs->gid : getegid()},
        .ctime = now,
        .rdev = attrs->rdev};
}

static int null_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    count(origin, TRAFFIC_getattr, path);
    if (*path)
        return -ENOENT;
    *st = describe(&(struct origin_attrs){.mode = S_IFDIR | 0755}, 0);
    return 0;
}

static int null_readlink(struct origin *origin, const char *path, char **target)
{
    count(origin, TRAFFIC_readlink, path);
    return -ENOENT;
}

static int null_list(struct origin *origin, const char *path, origin_name_fn *each, void *context)
{
    count(origin, TRAFFIC_readdir, path);
    return 0;
}

static int null_read(struct origin *origin, const char *path, const struct version *version,
                     uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    count(origin, TRAFFIC_read, path);
    return -ENOENT;
}

static int null_xattrs(struct origin *origin, const char *path, struct origin_xattrs *xattrs)
{
    count(origin, TRAFFIC_getattr, path);
    *xattrs = (struct origin_xattrs){0};
    return 0;
}

static int null_statfs(struct origin *origin, struct statvfs *st)
{
    return -EOPNOTSUPP;
}

static int null_mkdir(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                      struct origin_stat *st)
{
    count(origin, TRAFFIC_mkdir, path);
    *st = describe(attrs, 0);
    return 0;
}

static void count_write(struct origin *origin, const char *path, uint64_t size)
{
    if (!size)
        return;
    traffic_bytes(origin->traffic, TRAFFIC_write, size);
    count(origin, TRAFFIC_write, path);
}

static int null_put(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    int rc = put->publishing ? put->publishing(put->context, NULL) : 0;

    put->litter = false;
    if (rc < 0)
        return rc;
    count(origin,
          put->link     ? TRAFFIC_link
          : put->target ? TRAFFIC_symlink
                        : TRAFFIC_create,
          put->path);
    count_write(origin, put->path, put->link ? 0 : put->source.size);
    *st = describe(&put->attrs, put->target ? strlen(put->target) : put->source.size);
    return 0;
}

static int null_append(struct origin *origin, struct origin_append *append, struct origin_stat *st)
{
    struct origin_stat before = describe(&append->attrs, append->from);
    int rc = append->starting ? append->starting(append->context, &before.version) : 0;

    if (rc < 0)
        return rc;
    count_write(origin, append->path, append->source.size - append->from);
    *st = describe(&append->attrs, append->source.size);
    return 0;
}

static int null_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
                       const struct version *replaces, struct origin_stat *st)
{
    count(origin, TRAFFIC_rename, to);
    *st = describe(&(struct origin_attrs){.mode = type}, 0);
    return 0;
}

static int null_remove(struct origin *origin, const char *path, uint32_t type,
                       const struct version *seen)
{
    count(origin, S_ISDIR(type) ? TRAFFIC_rmdir : TRAFFIC_unlink, path);
    return 0;
}

static int null_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                        struct origin_stat *st)
{
    count(origin, TRAFFIC_setattr, path);
    *st = describe(attrs, 0);
    return 0;
}

static void null_close(struct origin *origin)
{
    free(origin);
}

struct origin *null_open(struct traffic *traffic)
{
    static const struct origin_ops ops = {.stat = null_stat,
                                          .readlink = null_readlink,
                                          .list = null_list,
                                          .read = null_read,
                                          .xattrs = null_xattrs,
                                          .statfs = null_statfs,
                                          .mkdir = null_mkdir,
                                          .put = null_put,
                                          .append = null_append,
                                          .rename = null_rename,
                                          .remove = null_remove,
                                          .setattr = null_setattr,
                                          .close = null_close};
    struct origin *origin = NEW(struct origin);

    origin->ops = &ops;
    origin->can = ORIGIN_WRITE | ORIGIN_SYMLINKS | ORIGIN_HARD_LINKS | ORIGIN_SPECIAL_FILES |
                  ORIGIN_MODES | ORIGIN_MTIMES | ORIGIN_OWNERS | ORIGIN_XATTRS | ORIGIN_APPEND |
                  ORIGIN_DISCARD;
    origin->name = must(strdup("null:"));
    origin->traffic = traffic;
    return origin;
}
