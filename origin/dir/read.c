/* Reading a file, by its name or while it is held. */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "origin/dir/internal.h"
#include "util/cleanup.h"

struct origin_file {
    struct dir *dir;
    int fd;
    char *path; /* that it was opened by, for the trace */
    uint64_t id;
    _Atomic uint64_t renamed[2]; /* its stamps before and after a rename */
    atomic_bool nameless;        /* see has_lost_name() */
};

static int stat_open_file(const struct dir_name *at, int fd, enum freshness freshness,
                          struct origin_stat *st)
{
    int rc = dir_name_fstat(at, fd, freshness, st);

    return rc == DIR_BAD_HANDLE || rc == -ENOENT ? -ESTALE : rc;
}

static int check_open_file(const struct dir_name *at, int fd, enum freshness freshness,
                           const struct version *version, uint64_t end)
{
    struct origin_stat st;
    int rc = stat_open_file(at, fd, freshness, &st);

    if (rc < 0)
        return rc;
    if (!S_ISREG(st.version.mode) || st.version.size < end)
        return -ESTALE;
    return !version || version_same(version, &st.version) ? 0 : -ESTALE;
}

/* The check that counts is the one after the last byte. This one spares a useless transfer. */
static int check_early(const struct dir_name *at, int fd, enum freshness freshness,
                       const struct version *version, uint64_t end)
{
    int rc = check_open_file(at, fd, freshness, version, end);

    return rc == -ESTALE ? check_open_file(at, fd, FRESH, version, end) : rc;
}

static int open_version(const struct dir_name *at, enum freshness freshness,
                        const struct version *version, uint64_t end)
{
    auto_close int fd = dir_name_open(at, O_RDONLY, 0);
    int rc = fd < 0 ? fd : check_early(at, fd, freshness, version, end);

    if (rc < 0)
        return rc;
    /* The fetcher reads ahead; the kernel's own would only fetch bytes twice. */
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    return TAKE_FD(fd);
}

static int read_range(const struct dir_name *at, int fd, const struct version *version,
                      uint64_t offset, uint64_t end, origin_sink_fn *sink, void *context)
{
    struct traffic *traffic = at->dir->origin.traffic;
    auto_free char *buffer = must(malloc(MIN(end - offset + 1, TRAFFIC_PIECE_MAX)));

    while (offset < end) {
        size_t piece = traffic_piece(traffic);

        piece = MIN(piece, end - offset);
        traffic_bytes(traffic, TRAFFIC_read, piece);
        int got = REQUEST(at, TRAFFIC_read, pread(fd, buffer, piece, (off_t)offset));
        if (got <= 0)
            return !got || got == DIR_BAD_HANDLE || got == -ENOENT ? -ESTALE : got;
        int rc = AS_DAEMON(sink(context, buffer, got, offset));
        if (rc < 0)
            return rc;
        offset += got;
    }
    return version ? check_open_file(at, fd, FRESH, version, end) : 0;
}

/* Reads past the client's cache, and asks for more than there should be. One answer of exactly the
 * right length is the whole of one version. Returns -ESTALE after any other. */
static int read_at_once(struct origin *origin, const char *path, const struct version *version,
                        origin_sink_fn *sink, void *context)
{
    const size_t page = getpagesize(), room = roundup(version->size + 1, page);
    auto_dir_name at = NO_DIR_NAME;
    auto_close int fd =
        dir_name_reach(origin, path, &at) ?: open_version(&at, REMEMBERED, version, version->size);

    if (fd < 0)
        return fd == -ENOENT || fd == DIR_BAD_HANDLE ? -ESTALE : fd;
    if (fcntl(fd, F_SETFL, O_DIRECT) < 0)
        return read_range(&at, fd, version, 0, version->size, sink, context);
    /* The kernel would make up a short answer from cached pages. */
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    auto_free char *buffer = must(aligned_alloc(page, room));
    traffic_bytes(origin->traffic, TRAFFIC_read, version->size);
    int got = REQUEST(&at, TRAFFIC_read, pread(fd, buffer, room, 0));
    if (got < 0 && got != -EINVAL && got != -ENOENT && got != DIR_BAD_HANDLE)
        return got;
    return got == (int)version->size ? AS_DAEMON(sink(context, buffer, got, 0)) : -ESTALE;
}

static bool is_one_read(const struct dir *dir, const struct version *version, uint64_t size)
{
    return version && origin_just_seen && !memcmp(version, origin_just_seen, sizeof *version) &&
           size == version->size && size < dir->one_read &&
           size <= traffic_piece(dir->origin.traffic);
}

int dir_read(struct origin *origin, const char *path, const struct version *version,
             uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    int rc = !offset && is_one_read((struct dir *)origin, version, size)
                 ? read_at_once(origin, path, version, sink, context)
                 : -ESTALE;

    if (rc != -ESTALE)
        return rc;
    auto_dir_name at = NO_DIR_NAME;
    auto_close int fd =
        dir_name_find(origin, path, &at)
            ?: open_version(&at, version ? REMEMBERED : CACHED, version, offset + size);
    return fd < 0 ? fd : read_range(&at, fd, version, offset, offset + size, sink, context);
}

int dir_hold(struct origin *origin, const char *path, const struct version *version,
             struct origin_file **file)
{
    auto_dir_name at = NO_DIR_NAME;
    int fd = dir_name_find(origin, path, &at) ?: open_version(&at, CACHED, version, 0);

    if (fd < 0)
        return fd;
    *file = NEW(struct origin_file);
    **file = (struct origin_file){at.dir, fd, must(strdup(path)), version->id};
    return 0;
}

static int use_held(const struct origin_file *file, struct dir_name *at)
{
    int rc = dir_user_begin();

    *at = (struct dir_name){file->dir, -1, .path = file->path, .began_user = rc > 0};
    return MIN(rc, 0);
}

/* Some FUSE filesystems answer fstat by the path, and cache pages by it too, though their reads go
 * to the open file. Once that path is gone or is another file's, ours can no longer be examined; it
 * is taken as unchanged, and read past the cache. */
static bool has_lost_name(struct origin_file *file, const struct dir_name *at)
{
    struct origin_stat st;
    int rc = stat_open_file(at, file->fd, FRESH, &st);

    if ((rc ? rc == -ESTALE : st.version.id != file->id) && file->id != VERSION_ANY_ID &&
        file->dir->fuse && !fcntl(file->fd, F_SETFL, O_DIRECT))
        file->nameless = true;
    return file->nameless;
}

/* Whether a rename explains why the file's stamp alone is not the version's. */
static bool was_renamed(struct origin_file *file, const struct dir_name *at,
                        const struct version *version)
{
    auto_dir_name old = NO_DIR_NAME;
    struct origin_stat st;

    if (file->renamed[0])
        return file->renamed[0] == version->stamp;
    if (stat_open_file(at, file->fd, FRESH, &st) || !version_same_object(version, &st.version) ||
        (!dir_name_find(&file->dir->origin, file->path, &old) && dir_name_holds(&old, version)))
        return false;
    file->renamed[1] = st.version.stamp;
    file->renamed[0] = version->stamp;
    return true;
}

static int read_version(struct origin_file *file, const struct dir_name *at, struct version version,
                        uint64_t offset, uint64_t end, origin_sink_fn *sink, void *context)
{
    if (version.stamp && version.stamp == file->renamed[0])
        version.stamp = file->renamed[1];
    return check_early(at, file->fd, REMEMBERED, &version, end)
               ?: read_range(at, file->fd, &version, offset, end, sink, context);
}

int dir_read_held(struct origin_file *file, const struct version *version, uint64_t offset,
                  uint64_t size, origin_sink_fn *sink, void *context)
{
    auto_dir_name at = NO_DIR_NAME;
    int rc = use_held(file, &at);

    if (rc)
        return rc;
    if (version && !file->nameless) {
        rc = read_version(file, &at, *version, offset, offset + size, sink, context);
        if (rc == -ESTALE && was_renamed(file, &at, version))
            rc = read_version(file, &at, *version, offset, offset + size, sink, context);
        if (rc != -ESTALE || !has_lost_name(file, &at))
            return rc;
    }
    return read_range(&at, file->fd, NULL, offset, offset + size, sink, context);
}

int dir_stat_held(struct origin_file *file, struct origin_stat *st)
{
    auto_dir_name at = NO_DIR_NAME;

    return use_held(file, &at) ?: stat_open_file(&at, file->fd, FRESH, st);
}

void dir_let_go(struct origin_file *file)
{
    if (!file)
        return;
    close(file->fd);
    free(file->path);
    free(file);
}
