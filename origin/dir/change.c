#include <fcntl.h>
#include <sys/stat.h>

#include "origin/dir/internal.h"
#include "util/cleanup.h"
#include "util/clock.h"

int dir_unlink(const struct dir_name *at, uint32_t type)
{
    return REQUEST(at, S_ISDIR(type) ? TRAFFIC_rmdir : TRAFFIC_unlink,
                   unlinkat(at->parent, at->name, S_ISDIR(type) ? AT_REMOVEDIR : 0));
}

int dir_undo(const struct dir_name *at, uint32_t type, int error)
{
    int rc = dir_unlink(at, type);

    return rc == 0 || rc == -ENOENT ? error : dir_unsure(error);
}

static int apply(const struct dir_name *at, int fd, enum freshness freshness,
                 const struct origin_attrs *attrs, struct origin_stat *st)
{
    struct origin_stat now;
    int rc = dir_name_fstat(at, fd, freshness, &now);

    if (rc < 0)
        return rc;
    if ((now.version.mode ^ attrs->mode) & S_IFMT)
        return -ESTALE;
    rc = dir_set_owner(at, fd, attrs, &now.version);
    if (rc == 0)
        rc = dir_set_rest(at, fd, attrs, &now.version);
    return rc < 0 ? rc : dir_unsure(dir_name_fstat(at, fd, CACHED, st));
}

int dir_apply_attrs(const struct dir_name *at, const struct origin_attrs *attrs,
                    struct origin_stat *st)
{
    auto_close int fd = dir_name_hold(at);

    return fd < 0 ? fd : apply(at, fd, CACHED, attrs, st);
}

/* Follows many flushes, so it is one request. */
static int set_directory_time(struct origin *origin, const char *path, int64_t mtime,
                              struct origin_stat *st)
{
    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, clock_to_timespec(mtime)};
    auto_dir_name at = NO_DIR_NAME;
    auto_close int fd = dir_name_reach(origin, path, &at) ?: dir_name_hold(&at);
    int rc = fd < 0 ? fd : dir_name_fstat(&at, fd, REMEMBERED, st);

    if (rc || !S_ISDIR(st->version.mode))
        return rc ?: -ESTALE;
    rc = REQUEST(&at, TRAFFIC_setattr, utimensat(AT_FDCWD, dir_fd_path(fd).text, times, 0));
    return rc ?: dir_unsure(dir_name_fstat(&at, fd, CACHED, st));
}

int dir_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                struct origin_stat *st)
{
    if (S_ISDIR(attrs->mode) && attrs->set == ORIGIN_SET_MTIME)
        return set_directory_time(origin, path, attrs->mtime, st);

    auto_dir_name at = NO_DIR_NAME;
    int rc = dir_name_find(origin, path, &at);

    if (rc < 0)
        return rc;
    auto_close int fd = dir_name_hold(&at);
    struct origin_attrs exact = *attrs;
    exact.umasked = 0;
    rc = fd < 0 ? fd : apply(&at, fd, FRESH, &exact, st);
    return rc < 0 ? rc : dir_unsure(dir_sync_attrs(&at, fd, attrs->mode));
}

int dir_mkdir(struct origin *origin, const char *path, const struct origin_attrs *attrs,
              struct origin_stat *st)
{
    auto_dir_name at = NO_DIR_NAME;
    int rc = dir_name_reach(origin, path, &at);

    if (rc < 0)
        return rc;
    struct origin_attrs wanted = *attrs;
    mode_t mode = dir_creation_begin(&at, &wanted);
    rc = REQUEST(&at, TRAFFIC_mkdir, mkdirat(at.parent, at.name, mode));
    dir_creation_end(&wanted);
    if (rc < 0)
        return rc;
    rc = dir_apply_attrs(&at, &wanted, st);
    if (rc == 0)
        rc = dir_sync_names(&at);
    return rc < 0 ? dir_undo(&at, S_IFDIR, rc) : 0;
}
