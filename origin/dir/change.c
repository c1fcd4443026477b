#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/dir/internal.h"
#include "util/cleanup.h"

static int remove_name(const struct dir_name *at, uint32_t type)
{
    return REQUEST(at, S_ISDIR(type) ? TRAFFIC_rmdir : TRAFFIC_unlink,
                   unlinkat(at->parent, at->name, S_ISDIR(type) ? AT_REMOVEDIR : 0));
}

int dir_undo(const struct dir_name *at, uint32_t type, int error)
{
    int rc = remove_name(at, type);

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

int dir_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                struct origin_stat *st)
{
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
    int rc = dir_name_find(origin, path, &at);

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

static bool holds(const struct dir_name *at, const struct origin_stat *object,
                  struct origin_stat *st)
{
    return dir_name_stat(at, FRESH, st) == 0 && st->version.id == object->version.id;
}

int dir_move(const struct dir_name *from, const struct dir_name *to,
             const struct origin_stat *moved, struct origin_stat *st)
{
    const uint32_t type = moved->version.mode & S_IFMT;
    struct origin_stat now;
    int rc = REQUEST(to, TRAFFIC_rename, renameat(from->parent, from->name, to->parent, to->name));

    /* An NFS request that is sent twice fails the second time. */
    if (rc == -ENOENT && dir_name_refresh(to) == 0 && holds(to, moved, &now))
        rc = 0;
    if (rc < 0)
        return rc == -EISDIR || rc == -ENOTDIR ? -ESTALE : rc;

    /* A rename between two names of one file does nothing. */
    if (!S_ISDIR(type) && moved->version.nlink > 1) {
        rc = dir_name_stat(from, FRESH, &now);
        if (rc == 0 && now.version.id == moved->version.id)
            rc = remove_name(from, type);
        if (rc < 0 && rc != -ENOENT)
            return dir_unsure(rc);
    }

    /* Whatever another node has done to it since must not pass for our version. */
    if (holds(to, moved, &now) &&
        (S_ISDIR(type) || version_same_object(&now.version, &moved->version))) {
        *st = now;
    } else {
        *st = *moved;
        st->version.stamp = 0;
    }
    return dir_unsure(dir_sync_names(to));
}

int dir_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
               struct origin_stat *st)
{
    auto_dir_name source = NO_DIR_NAME;
    auto_dir_name target = NO_DIR_NAME;
    struct origin_stat moved;
    int rc = dir_name_find(origin, from, &source);

    if (rc == 0)
        rc = dir_name_find(origin, to, &target);
    if (rc == 0)
        rc = dir_name_stat(&source, FRESH, &moved);
    if (rc)
        return rc;
    if ((moved.version.mode ^ type) & S_IFMT)
        return -ESTALE;
    if (!strcmp(from, to)) {
        *st = moved;
        return 0;
    }
    rc = dir_move(&source, &target, &moved, st);

    size_t parent = source.name - from;
    if (rc < 0 || (parent == (size_t)(target.name - to) && !strncmp(from, to, parent)))
        return rc;
    return dir_unsure(dir_sync_names(&source));
}

int dir_remove(struct origin *origin, const char *path, uint32_t type)
{
    auto_dir_name at = NO_DIR_NAME;
    int rc = dir_name_find(origin, path, &at);

    if (rc == 0)
        rc = remove_name(&at, type);
    if (rc == 0)
        return dir_unsure(dir_sync_names(&at));
    return rc == -EEXIST ? -ENOTEMPTY : rc == -EISDIR || rc == -ENOTDIR ? -ESTALE : rc;
}
