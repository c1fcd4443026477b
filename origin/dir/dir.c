#include "origin/dir/dir.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "origin/dir/internal.h"
#include "util/cleanup.h"

#define LIST_BUFFER (64 << 10)

static int stat_once(struct origin *origin, const char *path, struct origin_stat *st)
{
    auto_dir_name at = NO_DIR_NAME;
    int rc = dir_name_find(origin, path, &at);

    if (rc == 0)
        rc = dir_name_stat(&at, FRESH, st);
    /* A name that exists is looked up, and then asked about. */
    if (rc == 0 && *path)
        dir_name_count_lookup(&at);
    return rc;
}

static int dir_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    int rc = stat_once(origin, path, st);

    return rc == DIR_BAD_HANDLE ? stat_once(origin, path, st) : rc;
}

static int dir_readlink(struct origin *origin, const char *path, char **target)
{
    auto_dir_name at = NO_DIR_NAME;
    char text[PATH_MAX];
    int rc = dir_name_find(origin, path, &at);

    if (rc < 0)
        return rc;
    rc = REQUEST(&at, TRAFFIC_readlink, readlinkat(at.parent, at.name, text, sizeof text));
    if (rc < 0)
        return rc == -EINVAL ? -ESTALE : rc;
    *target = must(strndup(text, rc));
    return 0;
}

static int list_one(const struct dir_name *inside, const struct dirent64 *entry,
                    origin_name_fn *each, void *context)
{
    struct dir_name child = {inside->dir, inside->parent, entry->d_name, inside->path};
    struct origin_stat st;

    if (!strcmp(child.name, ".") || !strcmp(child.name, ".."))
        return 0;
    if (entry->d_type != DT_UNKNOWN)
        return each(context, child.name, DTTOIF(entry->d_type), NULL);
    int rc = dir_name_stat(&child, FRESH, &st);
    if (rc < 0)
        return rc == -ENOENT ? 0 : rc;
    return each(context, child.name, st.version.mode & S_IFMT, &st);
}

static int dir_list(struct origin *origin, const char *path, origin_name_fn *each, void *context)
{
    auto_dir_name at = NO_DIR_NAME;
    int rc = dir_name_find(origin, path, &at);

    if (rc < 0)
        return rc;
    auto_close int fd = dir_name_open(&at, O_RDONLY | O_DIRECTORY, 0);
    if (fd < 0)
        return fd == -ENOTDIR || fd == -ESTALE ? -ENOENT : fd;

    struct dir_name inside = {at.dir, fd, ".", path};
    auto_free char *buffer = must(malloc(LIST_BUFFER));
    int size = dir_name_refresh(&inside);

    while (size >= 0 &&
           (size = REQUEST(&at, TRAFFIC_readdir, getdents64(fd, buffer, LIST_BUFFER))) > 0) {
        for (int next = 0; next < size;) {
            const struct dirent64 *entry = (const struct dirent64 *)(buffer + next);

            rc = list_one(&inside, entry, each, context);
            if (rc < 0)
                return rc;
            next += entry->d_reclen;
        }
    }
    return size;
}

static int check_open_file(const struct dir_name *at, int fd, enum freshness freshness,
                           const struct version *version, uint64_t end)
{
    struct origin_stat st;
    int rc = dir_name_fstat(at, fd, freshness, &st);

    if (rc < 0)
        return rc == DIR_BAD_HANDLE ? -ESTALE : rc;
    if (!S_ISREG(st.version.mode) || st.version.size < end)
        return -ESTALE;
    return !version || version_same(version, &st.version) ? 0 : -ESTALE;
}

static int dir_read(struct origin *origin, const char *path, const struct version *version,
                    uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    const uint64_t end = offset + size;
    auto_dir_name at = NO_DIR_NAME;
    int rc = dir_name_find(origin, path, &at);

    if (rc < 0)
        return rc;
    auto_close int fd = dir_name_open(&at, O_RDONLY, 0);
    if (fd < 0)
        return fd;
    /* The check that counts is the one after the last byte. This one spares a useless transfer. */
    rc = check_open_file(&at, fd, CACHED, version, end);
    if (rc == -ESTALE)
        rc = check_open_file(&at, fd, FRESH, version, end);
    if (rc < 0)
        return rc;
    /* The fetcher reads ahead; the kernel's own would only fetch bytes twice. */
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);

    auto_free char *buffer = must(malloc(MIN(size + 1, TRAFFIC_PIECE_MAX)));
    while (offset < end) {
        size_t piece = traffic_piece(origin->traffic);

        piece = MIN(piece, end - offset);
        traffic_bytes(origin->traffic, TRAFFIC_read, piece);
        int got = REQUEST(&at, TRAFFIC_read, pread(fd, buffer, piece, (off_t)offset));
        if (got <= 0)
            return !got || got == DIR_BAD_HANDLE ? -ESTALE : got;
        rc = sink(context, buffer, got, offset);
        if (rc < 0)
            return rc;
        offset += got;
    }
    return version ? check_open_file(&at, fd, FRESH, version, end) : 0;
}

static int dir_xattrs(struct origin *origin, const char *path, struct origin_xattrs *xattrs)
{
    auto_dir_name at = NO_DIR_NAME;
    int rc = dir_name_find(origin, path, &at);

    if (rc < 0)
        return rc;
    auto_close int fd = dir_name_hold(&at);
    return fd < 0 ? fd : dir_get_xattrs(&at, fd, xattrs);
}

static int dir_statfs(struct origin *origin, struct statvfs *st)
{
    struct dir_name root = {.dir = (struct dir *)origin, .path = ""};

    return REQUEST(&root, TRAFFIC_statfs, fstatvfs(root.dir->root, st));
}

static void dir_close(struct origin *origin)
{
    close(((struct dir *)origin)->root);
    free(origin);
}

static int refuse(const char *location, int error, struct why *why)
{
    const char *remedy = error == ENOENT    ? "create the directory, or check the path"
                         : error == ENOTDIR ? "give a directory, a URL or null:"
                         : error == EACCES  ? "this user must be able to enter and list it"
                                            : "check that its filesystem is mounted and answers";

    return why_set(why, -error, "cannot open the origin %s: %s; %s", location, strerror(error),
                   remedy);
}

int dir_open(const char *location, struct traffic *traffic, struct origin **origin, struct why *why)
{
    static const struct origin_ops ops = {.stat = dir_stat,
                                          .readlink = dir_readlink,
                                          .list = dir_list,
                                          .read = dir_read,
                                          .xattrs = dir_xattrs,
                                          .statfs = dir_statfs,
                                          .mkdir = dir_mkdir,
                                          .put = dir_put,
                                          .append = dir_append,
                                          .patch = dir_patch,
                                          .rename = dir_rename,
                                          .remove = dir_remove,
                                          .setattr = dir_setattr,
                                          .close = dir_close};
    auto_free char *name = realpath(location, NULL);
    auto_close int root = name ? open(location, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
    auto_close int listing = root < 0 ? -1 : openat(root, ".", O_RDONLY | O_CLOEXEC);
    struct statfs fs;
    struct stat st;

    if (listing < 0 || fstatfs(root, &fs) < 0)
        return refuse(location, errno, why);
    if (lstat(dir_fd_path(root).text, &st) < 0)
        return why_set(why, -ENOSYS, "cannot use the origin %s without /proc; mount it", location);

    struct dir *dir = NEW(struct dir);
    dir->origin =
        (struct origin){.ops = &ops,
                        .can = ORIGIN_WRITE | ORIGIN_SYMLINKS | ORIGIN_HARD_LINKS |
                               ORIGIN_SPECIAL_FILES | ORIGIN_MODES | ORIGIN_MTIMES | ORIGIN_OWNERS |
                               ORIGIN_XATTRS | ORIGIN_APPEND | ORIGIN_PATCH,
                        .name = TAKE(name),
                        .traffic = traffic};
    dir->root = TAKE_FD(root);
    dir->nfs = fs.f_type == NFS_SUPER_MAGIC;
    *origin = &dir->origin;
    return 0;
}
