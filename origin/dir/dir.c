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
#define LUSTRE_MAGIC 0x0bd00bd0
#define GPFS_MAGIC 0x47504653
#define ONE_READ (128 << 10)

static int dir_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    int rc = dir_path_stat(origin, path, st);

    return rc == DIR_BAD_HANDLE ? dir_path_stat(origin, path, st) : rc;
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

/* Is called as the daemon. */
static int list_one(const struct dir_name *inside, const struct dirent64 *entry,
                    origin_name_fn *each, void *context)
{
    struct dir_name child = {inside->dir, inside->parent, entry->d_name, inside->path};
    struct origin_stat st;

    if (!strcmp(child.name, ".") || !strcmp(child.name, ".."))
        return 0;
    if (entry->d_type != DT_UNKNOWN)
        return each(context, child.name, DTTOIF(entry->d_type), NULL);
    int rc = dir_user_begin();
    rc = rc < 0 ? rc : dir_name_stat(&child, FRESH, &st);
    dir_user_end();
    if (rc == -EACCES)
        return each(context, child.name, 0, NULL);
    if (rc < 0)
        return rc == -ENOENT ? 0 : rc;
    return each(context, child.name, st.version.mode & S_IFMT, &st);
}

static int list_batch(const struct dir_name *inside, const char *buffer, int size,
                      origin_name_fn *each, void *context)
{
    int rc = 0;

    for (int next = 0; rc >= 0 && next < size;) {
        const struct dirent64 *entry = (const struct dirent64 *)(buffer + next);

        rc = list_one(inside, entry, each, context);
        next += entry->d_reclen;
    }
    return rc;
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
        rc = AS_DAEMON(list_batch(&inside, buffer, size, each, context));
        if (rc < 0)
            return rc;
    }
    return size;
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

/* None of the three knows a flag for rename. */
static void choose_sequence(struct dir *dir, long type)
{
    dir->nfs = type == NFS_SUPER_MAGIC;
    dir->lustre = type == LUSTRE_MAGIC;
    dir->tmpfile = type == GPFS_MAGIC;
    if (dir->nfs || dir->lustre || dir->tmpfile)
        dir->noreplace = dir->exchange = SUPPORT_LACKING;
    dir->origin.can |= (dir->lustre ? 0 : ORIGIN_TREES) | (dir->tmpfile ? 0 : ORIGIN_SUBDIRS);
}

int dir_open(const char *location, struct traffic *traffic, struct origin **origin, struct why *why)
{
    static const struct origin_ops ops = {.stat = dir_stat,
                                          .readlink = dir_readlink,
                                          .list = dir_list,
                                          .read = dir_read,
                                          .xattrs = dir_xattrs,
                                          .acls = dir_acls,
                                          .access = dir_access,
                                          .hold = dir_hold,
                                          .read_held = dir_read_held,
                                          .stat_held = dir_stat_held,
                                          .let_go = dir_let_go,
                                          .statfs = dir_statfs,
                                          .mkdir = dir_mkdir,
                                          .put = dir_put,
                                          .append = dir_append,
                                          .patch = dir_patch,
                                          .rewrite = dir_rewrite,
                                          .edit = dir_edit,
                                          .rename = dir_rename,
                                          .copy = dir_copy,
                                          .remove_copied = dir_remove_copied,
                                          .abandon = dir_abandon,
                                          .remove = dir_remove,
                                          .setattr = dir_setattr,
                                          .open_direct = dir_open_direct,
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
    choose_sequence(dir, fs.f_type);
    dir->fuse = fs.f_type == FUSE_SUPER_MAGIC;
    dir->one_read = dir->fuse ? ONE_READ : dir->nfs ? MIN(ONE_READ, fs.f_bsize) : 0;
    dir_probe_acls(dir);
    *origin = &dir->origin;
    return 0;
}
