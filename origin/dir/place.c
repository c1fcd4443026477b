#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "origin/dir/dir.h"
#include "util/cleanup.h"
#include "util/clock.h"

#define HOLD (O_PATH | O_NOFOLLOW | O_CLOEXEC)

int dir_unsure(int error)
{
    bool final = origin_lasting(error) || error == -ENOENT || error == -EEXIST ||
                 error == -ENOTEMPTY || error == -ESTALE;

    return final ? why_set(origin_detail(), -EIO, "%s", strerror(-error)) : error;
}

struct fd_path dir_fd_path(int fd)
{
    struct fd_path path;

    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", fd);
    return path;
}

void place_count_lookup(const struct place *place)
{
    struct traffic *traffic = place->dir->origin.traffic;

    traffic_end(traffic, TRAFFIC_getattr, traffic_begin(traffic, TRAFFIC_getattr), place->path);
}

static int64_t nanoseconds(struct statx_timestamp t)
{
    return clock_from_timespec((struct timespec){.tv_sec = t.tv_sec, .tv_nsec = t.tv_nsec});
}

/* Inode numbers are reused at once; the birth time tells the new file from the old. The device is
 * left out, as its number changes when the origin is mounted again. */
static uint64_t identity(const struct statx *sx)
{
    uint64_t birth = sx->stx_mask & STATX_BTIME ? (uint64_t)nanoseconds(sx->stx_btime) : 0;

    return sx->stx_ino ^ birth * UINT64_C(0x9e3779b97f4a7c15);
}

static int examine(const struct place *place, int fd, const char *name, enum freshness freshness,
                   struct origin_stat *st)
{
    const int flags = AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH;
    const int sync = freshness == FRESH ? AT_STATX_FORCE_SYNC : 0;
    const unsigned mask = STATX_BASIC_STATS | STATX_BTIME;
    struct statx sx;
    int rc;

    /* Only an NFS client is known to have the attributes from its last answer. */
    if (freshness == FRESH || !place->dir->nfs)
        rc = REQUEST(place, TRAFFIC_getattr, statx(fd, name, flags | sync, mask, &sx));
    else
        rc = statx(fd, name, flags, mask, &sx) < 0 ? dir_error(errno) : 0;
    if (rc < 0)
        return rc;
    *st = (struct origin_stat){.version = {.id = identity(&sx),
                                           .size = sx.stx_size,
                                           .mtime = nanoseconds(sx.stx_mtime),
                                           .stamp = (uint64_t)nanoseconds(sx.stx_ctime),
                                           .nlink = sx.stx_nlink,
                                           .mode = sx.stx_mode,
                                           .uid = sx.stx_uid,
                                           .gid = sx.stx_gid},
                               .ctime = nanoseconds(sx.stx_ctime),
                               .rdev = makedev(sx.stx_rdev_major, sx.stx_rdev_minor)};
    return 0;
}

int place_stat(const struct place *place, enum freshness freshness, struct origin_stat *st)
{
    return examine(place, place->parent, place->name, freshness, st);
}

int place_fstat(const struct place *place, int fd, enum freshness freshness, struct origin_stat *st)
{
    return examine(place, fd, "", freshness, st);
}

int place_refresh(const struct place *place)
{
    struct origin_stat st;

    return place->dir->nfs ? place_fstat(place, place->parent, FRESH, &st) : 0;
}

static bool is_name(const char *name)
{
    return *name && strcmp(name, ".") && strcmp(name, "..");
}

/* The steps are not counted as requests: the origin's client nearly always knows them. */
static int walk(struct place *place, bool refresh_all)
{
    const char *rest = place->path;

    place->parent = fcntl(place->dir->root, F_DUPFD_CLOEXEC, 0);
    if (place->parent < 0)
        return -errno;
    for (const char *slash; (slash = strchr(rest, '/')); rest = slash + 1) {
        auto_free char *name = must(strndup(rest, slash - rest));
        int rc = !is_name(name) ? -EINVAL : refresh_all ? place_refresh(place) : 0;

        if (rc < 0)
            return rc;
        int next = TEMP_FAILURE_RETRY(openat(place->parent, name, HOLD | O_DIRECTORY));
        if (next < 0)
            return errno == ENOTDIR || errno == ELOOP ? -ENOENT : dir_error(errno);
        close(place->parent);
        place->parent = next;
    }
    if (!*place->path) {
        place->name = ".";
        return 0;
    }
    place->name = rest;
    return is_name(rest) ? place_refresh(place) : -EINVAL;
}

int place_find(struct origin *origin, const char *path, struct place *place)
{
    *place = (struct place){.dir = (struct dir *)origin, .parent = -1, .path = path};
    int rc = walk(place, false);

    /* What the client remembered of the way may be out of date. */
    if (rc == DIR_BAD_HANDLE || (rc == -ENOENT && place->dir->nfs)) {
        place_close(place);
        rc = walk(place, true);
    }
    return rc;
}

void place_close(struct place *place)
{
    cleanup_close(&place->parent);
    place->parent = -1;
}

struct place place_beside(const struct place *place, const char *path)
{
    const char *slash = strrchr(path, '/');

    return (struct place){place->dir, place->parent, slash ? slash + 1 : path, path};
}

int place_hold(const struct place *place)
{
    int fd = TEMP_FAILURE_RETRY(openat(place->parent, place->name, HOLD));

    return fd < 0 ? dir_error(errno) : fd;
}

int place_open(const struct place *place, int flags, mode_t mode)
{
    /* O_NONBLOCK, for a FIFO that has taken the name. */
    const int always = O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
    int fd = REQUEST(place, flags & O_CREAT ? TRAFFIC_create : TRAFFIC_open,
                     openat(place->parent, place->name, flags | always, mode));

    return fd == -ELOOP || fd == -EISDIR || fd == -ENXIO ? -ESTALE : fd;
}

int place_sync_attrs(const struct place *place, int held, uint32_t type)
{
    if (place->dir->nfs)
        return 0;
    /* What cannot be opened goes to disk with its directory. */
    bool openable = S_ISREG(type) || S_ISDIR(type);
    auto_close int fd =
        open(dir_fd_path(openable ? held : place->parent).text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);

    if (fd < 0)
        return errno == EACCES ? 0 : dir_error(errno);
    int rc = REQUEST(place, TRAFFIC_fsync, fsync(fd));
    return rc == -EINVAL ? 0 : rc; /* a filesystem with nothing to sync */
}

int place_sync_names(const struct place *place)
{
    return place_sync_attrs(place, place->parent, S_IFDIR);
}
