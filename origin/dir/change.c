#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/dir/dir.h"
#include "util/cleanup.h"

static int remove_name(const struct place *place, uint32_t type)
{
    return REQUEST(place, S_ISDIR(type) ? TRAFFIC_rmdir : TRAFFIC_unlink,
                   unlinkat(place->parent, place->name, S_ISDIR(type) ? AT_REMOVEDIR : 0));
}

int dir_undo(const struct place *place, uint32_t type, int error)
{
    int rc = remove_name(place, type);

    return rc == 0 || rc == -ENOENT ? error : dir_unsure(error);
}

static int apply(const struct place *place, int fd, enum freshness freshness,
                 const struct origin_attrs *attrs, struct origin_stat *st)
{
    struct origin_stat now;
    int rc = place_fstat(place, fd, freshness, &now);

    if (rc < 0)
        return rc;
    if ((now.version.mode ^ attrs->mode) & S_IFMT)
        return -ESTALE;
    rc = dir_set_owner(place, fd, attrs, &now.version);
    if (rc == 0)
        rc = dir_set_rest(place, fd, attrs, &now.version);
    return rc < 0 ? rc : dir_unsure(place_fstat(place, fd, CACHED, st));
}

int dir_dress(const struct place *place, const struct origin_attrs *attrs, struct origin_stat *st)
{
    auto_close int fd = place_hold(place);

    return fd < 0 ? fd : apply(place, fd, CACHED, attrs, st);
}

int dir_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                struct origin_stat *st)
{
    auto_place place = NO_PLACE;
    int rc = place_find(origin, path, &place);

    if (rc < 0)
        return rc;
    auto_close int fd = place_hold(&place);
    rc = fd < 0 ? fd : apply(&place, fd, FRESH, attrs, st);
    return rc < 0 ? rc : dir_unsure(place_sync_attrs(&place, fd, attrs->mode));
}

int dir_mkdir(struct origin *origin, const char *path, const struct origin_attrs *attrs,
              struct origin_stat *st)
{
    auto_place place = NO_PLACE;
    int rc = place_find(origin, path, &place);

    if (rc == 0)
        rc = REQUEST(&place, TRAFFIC_mkdir,
                     mkdirat(place.parent, place.name, attrs->mode & (ACCESSPERMS | S_ISVTX)));
    if (rc < 0)
        return rc;
    rc = dir_dress(&place, attrs, st);
    if (rc == 0)
        rc = place_sync_names(&place);
    return rc < 0 ? dir_undo(&place, S_IFDIR, rc) : 0;
}

static bool holds(const struct place *place, const struct origin_stat *object,
                  struct origin_stat *st)
{
    return place_stat(place, FRESH, st) == 0 && st->version.id == object->version.id;
}

int dir_move(const struct place *from, const struct place *to, const struct origin_stat *moved,
             struct origin_stat *st)
{
    const uint32_t type = moved->version.mode & S_IFMT;
    struct origin_stat now;
    int rc = REQUEST(to, TRAFFIC_rename, renameat(from->parent, from->name, to->parent, to->name));

    /* An NFS request that is sent twice fails the second time. */
    if (rc == -ENOENT && place_refresh(to) == 0 && holds(to, moved, &now))
        rc = 0;
    if (rc < 0)
        return rc == -EISDIR || rc == -ENOTDIR ? -ESTALE : rc;

    /* A rename between two names of one file does nothing. */
    if (!S_ISDIR(type) && moved->version.nlink > 1) {
        rc = place_stat(from, FRESH, &now);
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
    return dir_unsure(place_sync_names(to));
}

int dir_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
               struct origin_stat *st)
{
    auto_place source = NO_PLACE;
    auto_place target = NO_PLACE;
    struct origin_stat moved;
    int rc = place_find(origin, from, &source);

    if (rc == 0)
        rc = place_find(origin, to, &target);
    if (rc == 0)
        rc = place_stat(&source, FRESH, &moved);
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
    return dir_unsure(place_sync_names(&source));
}

int dir_remove(struct origin *origin, const char *path, uint32_t type)
{
    auto_place place = NO_PLACE;
    int rc = place_find(origin, path, &place);

    if (rc == 0)
        rc = remove_name(&place, type);
    if (rc == 0)
        return dir_unsure(place_sync_names(&place));
    return rc == -EEXIST ? -ENOTEMPTY : rc == -EISDIR || rc == -ENOTDIR ? -ESTALE : rc;
}
