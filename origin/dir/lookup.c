#include <fcntl.h>
#include <limits.h>
#include <linux/openat2.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include "origin/dir/internal.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

#define HOLD (O_PATH | O_NOFOLLOW | O_CLOEXEC)
#define STAT_FLAGS (AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)
#define LEAST_DEEP 4
#define STAT_MASK (STATX_BASIC_STATS | STATX_BTIME)

/* How many look-ups of ours are under way, by a hash of the name. */
static atomic_uint lookups[1024];

static atomic_uint *lookups_of(const char *name)
{
    return &lookups[text_hash(0, name, strlen(name)) % COUNT(lookups)];
}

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

void dir_name_count_lookup(const struct dir_name *at)
{
    struct traffic *traffic = at->dir->origin.traffic;

    traffic_end(traffic, TRAFFIC_getattr, traffic_begin(traffic, TRAFFIC_getattr), at->path);
}

/* This thread has counted the attributes that its latest change was answered with. */
static _Thread_local bool answer_counted;

/* A FUSE origin's daemon asks its own server for the attributes that it answers with. */
void dir_count_implied(const struct dir_name *at, enum traffic_kind kind)
{
    const bool makes = kind == TRAFFIC_mkdir || kind == TRAFFIC_create || kind == TRAFFIC_symlink ||
                       kind == TRAFFIC_link;

    if (makes || kind == TRAFFIC_rename)
        dir_name_count_lookup(at);
    if (kind == TRAFFIC_fsync || kind == TRAFFIC_unlink)
        return;
    answer_counted = at->dir->fuse && (makes || kind == TRAFFIC_setattr);
    if (answer_counted)
        dir_name_count_lookup(at);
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

static enum support birth_time_in(const struct statx *sx)
{
    return sx->stx_mask & STATX_BTIME ? SUPPORT_PRESENT : SUPPORT_LACKING;
}

static struct origin_stat stat_of(const struct statx *sx)
{
    const uint64_t occupied = MIN(512 * sx->stx_blocks, sx->stx_size);

    return (struct origin_stat){.version = {.id = identity(sx),
                                            .size = sx->stx_size,
                                            .mtime = nanoseconds(sx->stx_mtime),
                                            .stamp = (uint64_t)nanoseconds(sx->stx_ctime),
                                            .nlink = sx->stx_nlink,
                                            .mode = sx->stx_mode,
                                            .uid = sx->stx_uid,
                                            .gid = sx->stx_gid},
                                .ctime = nanoseconds(sx->stx_ctime),
                                .unallocated = sx->stx_size - occupied,
                                .rdev = makedev(sx->stx_rdev_major, sx->stx_rdev_minor)};
}

static int examine(const struct dir_name *at, int fd, const char *name, enum freshness freshness,
                   struct origin_stat *st)
{
    const int sync = freshness == FRESH        ? AT_STATX_FORCE_SYNC
                     : freshness == REMEMBERED ? AT_STATX_DONT_SYNC
                                               : 0;
    struct statx sx;
    int rc;

    /* Only an NFS client is known to have the attributes from its last answer. */
    if (freshness == FRESH || (freshness == CACHED && !at->dir->nfs && !answer_counted))
        rc = REQUEST(at, TRAFFIC_getattr, statx(fd, name, STAT_FLAGS | sync, STAT_MASK, &sx));
    else
        rc = statx(fd, name, STAT_FLAGS | sync, STAT_MASK, &sx) < 0 ? dir_error(errno) : 0;
    if (rc < 0)
        return rc;
    if (freshness == FRESH && at->dir->birth_times != SUPPORT_PRESENT)
        at->dir->birth_times = birth_time_in(&sx);
    *st = stat_of(&sx);
    return 0;
}

int dir_name_stat(const struct dir_name *at, enum freshness freshness, struct origin_stat *st)
{
    /* Looking up "." would take the right to search it. */
    return examine(at, at->parent, strcmp(at->name, ".") ? at->name : "", freshness, st);
}

int dir_name_fstat(const struct dir_name *at, int fd, enum freshness freshness,
                   struct origin_stat *st)
{
    return examine(at, fd, "", freshness, st);
}

int dir_name_refresh(const struct dir_name *at)
{
    struct origin_stat st;

    return at->dir->nfs ? dir_name_fstat(at, at->parent, FRESH, &st) : 0;
}

static bool is_name(const char *name)
{
    return *name && strcmp(name, ".") && strcmp(name, "..");
}

/* The directory of a deep path, in one call, if the kernel needs no look-up to find it; or -1. */
static int open_cached_parent(const struct dir_name *at)
{
    struct open_how how = {.flags = HOLD | O_DIRECTORY,
                           .resolve = RESOLVE_CACHED | RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS};
    unsigned depth = 0;

    for (const char *slash = at->path; depth < LEAST_DEEP && (slash = strchr(slash, '/')); slash++)
        depth++;
    if (depth < LEAST_DEEP || strstr(at->path, "./") || strstr(at->path, "//"))
        return -1;
    auto_free char *parent = must(strndup(at->path, path_name(at->path) - at->path - 1));
    return (int)syscall(SYS_openat2, at->dir->root, parent, &how, sizeof how);
}

/* The steps are not counted as requests: the origin's client nearly always knows them. */
static int walk(struct dir_name *at, bool refresh_all)
{
    const int cached = refresh_all ? -1 : open_cached_parent(at);
    const char *rest = cached < 0 ? at->path : path_name(at->path);

    at->parent = cached < 0 ? fcntl(at->dir->root, F_DUPFD_CLOEXEC, 0) : cached;
    if (at->parent < 0)
        return dir_error(errno);
    for (const char *slash; (slash = strchr(rest, '/')); rest = slash + 1) {
        auto_free char *name = must(strndup(rest, slash - rest));
        int rc = !is_name(name) ? -EINVAL : refresh_all ? dir_name_refresh(at) : 0;

        if (rc < 0)
            return rc;
        ++*lookups_of(name);
        int next = TEMP_FAILURE_RETRY(openat(at->parent, name, HOLD | O_DIRECTORY));
        --*lookups_of(name);
        if (next < 0)
            return errno == ENOTDIR || errno == ELOOP ? -ENOENT : dir_error(errno);
        close(at->parent);
        at->parent = next;
    }
    if (!*at->path) {
        at->name = ".";
        return 0;
    }
    at->name = rest;
    return is_name(rest) ? 0 : -EINVAL;
}

static int find(struct origin *origin, const char *path, bool refresh, struct dir_name *at)
{
    int rc = dir_user_begin();

    *at = (struct dir_name){(struct dir *)origin, -1, path, path, rc > 0};
    if (rc < 0)
        return rc;
    refresh &= !!*path;
    rc = walk(at, false) ?: refresh ? dir_name_refresh(at) : 0;
    /* What the client remembered of the way may be out of date. */
    if (rc == DIR_BAD_HANDLE || (rc == -ENOENT && at->dir->nfs)) {
        cleanup_close(&at->parent);
        rc = walk(at, true) ?: refresh ? dir_name_refresh(at) : 0;
    }
    return rc;
}

int dir_name_find(struct origin *origin, const char *path, struct dir_name *at)
{
    return find(origin, path, true, at);
}

int dir_name_reach(struct origin *origin, const char *path, struct dir_name *at)
{
    return find(origin, path, false, at);
}

/* 0 if the kernel can find the name without the origin; -EAGAIN if it cannot. */
static int find_cached(int parent, const char *name)
{
    struct open_how how = {.flags = HOLD, .resolve = RESOLVE_CACHED};
    auto_close int fd = (int)syscall(SYS_openat2, parent, name, &how, sizeof how);

    return fd < 0 ? -errno : 0;
}

/* As find_cached(), but -EAGAIN only if the client must ask about the name itself, and not merely
 * about its directory. Any other error leaves the question open. */
static int client_has(const struct dir_name *at)
{
    struct origin_stat parent;
    bool tells =
        at->dir->fuse || (at->dir->nfs && !dir_name_fstat(at, at->parent, CACHED, &parent));

    return tells && !find_cached(at->parent, ".") ? find_cached(at->parent, at->name) : -EOPNOTSUPP;
}

static long context_switches(void)
{
    struct rusage usage = {0};

    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw + usage.ru_nivcsw;
}

/* The kernel may refuse a cached look-up for reasons of its own. But if it has asked, this thread
 * has had to wait. */
static int look_up(const struct dir_name *at, struct statx *sx, bool *asked)
{
    long before = context_switches();
    int rc = statx(at->parent, at->name, STAT_FLAGS | AT_STATX_DONT_SYNC, STAT_MASK, sx);

    *asked = context_switches() != before;
    return rc;
}

/* When an NFS client was last made to ask about a directory, and so to check the names in it. */
struct refresh {
    uint64_t key;
    int64_t began;
};

static struct refresh refreshes[256];
static pthread_mutex_t refreshes_lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t refresh_key(const struct dir *dir, const char *path, size_t length, uint64_t id)
{
    return text_hash(text_hash((uintptr_t)dir, &id, sizeof id), path, length) | 1;
}

/* Returns the time of the latest, with the one that `began` then; INT64_MIN stands for none. */
static int64_t refresh_note(uint64_t key, int64_t began)
{
    struct refresh *slot = &refreshes[key / 2 % COUNT(refreshes)];

    pthread_mutex_lock(&refreshes_lock);
    if (slot->key == key)
        began = MAX(began, slot->began);
    *slot = (struct refresh){key, began};
    pthread_mutex_unlock(&refreshes_lock);
    return began;
}

/* A task has just asked about each directory on its way, and a scan about one for its last name. */
static int refresh_unless_recent(const struct dir_name *at)
{
    struct origin_freshness *freshness = origin_freshness;
    struct origin_stat parent;

    if (!at->dir->nfs || !freshness || !freshness->path || strcmp(freshness->path, at->path) ||
        dir_name_fstat(at, at->parent, REMEMBERED, &parent))
        return dir_name_refresh(at);
    size_t length = at->name == at->path ? 0 : at->name - at->path - 1;
    uint64_t key = refresh_key(at->dir, at->path, length, parent.version.id);
    int64_t latest = refresh_note(key, INT64_MIN), now = clock_now();
    if (latest != INT64_MIN && latest >= freshness->directory_since) {
        freshness->as_of = MIN(freshness->as_of, latest);
        return 0;
    }
    int rc = dir_name_refresh(at);
    if (!rc)
        refresh_note(key, now);
    return rc;
}

/* The answer to a look-up carries the attributes, so a name that is new to the client needs no
 * second question. That does not hold if it shares a look-up that began earlier. */
static int stat_found(const struct dir_name *at, bool alone, struct origin_stat *st)
{
    int cached = alone ? client_has(at) : -EBUSY;
    bool asked = false;
    struct statx sx;
    int rc = cached == -EAGAIN ? REQUEST(at, TRAFFIC_getattr, look_up(at, &sx, &asked)) : 0;

    if (rc && (asked || rc != -ENOENT))
        return rc;
    if (asked && birth_time_in(&sx) == at->dir->birth_times) {
        *st = stat_of(&sx);
        return 0;
    }
    rc = refresh_unless_recent(at);
    if (rc)
        return rc == -ENOENT ? DIR_BAD_HANDLE : rc;
    int64_t now = clock_now();
    rc = dir_name_stat(at, FRESH, st);
    if (!rc && at->dir->nfs && S_ISDIR(st->version.mode))
        refresh_note(refresh_key(at->dir, at->path, strlen(at->path), st->version.id), now);
    /* Where nothing tells, a name that exists is taken to be looked up, and then asked about. */
    if (!rc && cached && cached != -EAGAIN)
        dir_name_count_lookup(at);
    return rc;
}

int dir_path_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    auto_dir_name at = NO_DIR_NAME;
    int rc = dir_name_reach(origin, path, &at);

    if (rc || !*path)
        return rc ?: dir_name_stat(&at, FRESH, st);
    rc = stat_found(&at, !atomic_fetch_add(lookups_of(at.name), 1), st);
    --*lookups_of(at.name);
    if (rc != DIR_BAD_HANDLE)
        return rc;
    dir_name_close(&at);
    return dir_name_find(origin, path, &at) ?: dir_name_stat(&at, FRESH, st);
}

void dir_name_close(struct dir_name *at)
{
    cleanup_close(&at->parent);
    if (at->began_user)
        dir_user_end();
    *at = NO_DIR_NAME;
}

struct dir_name dir_name_beside(const struct dir_name *at, const char *path)
{
    const char *slash = strrchr(path, '/');

    return (struct dir_name){at->dir, at->parent, slash ? slash + 1 : path, path};
}

int dir_name_hold(const struct dir_name *at)
{
    int fd = TEMP_FAILURE_RETRY(openat(at->parent, at->name, HOLD));

    return fd < 0 ? dir_error(errno) : fd;
}

int dir_name_open(const struct dir_name *at, int flags, mode_t mode)
{
    /* O_NONBLOCK, for a FIFO that has taken the name. */
    const int always = O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
    int fd = REQUEST(at, flags & O_CREAT ? TRAFFIC_create : TRAFFIC_open,
                     openat(at->parent, at->name, flags | always, mode));

    return fd == -ELOOP || fd == -EISDIR || fd == -ENXIO ? -ESTALE : fd;
}
