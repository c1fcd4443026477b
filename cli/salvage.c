#include "cli/salvage.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>

#include "daemon/control/control.h"
#include "daemon/state/state.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/tar.h"
#include "util/text.h"
#include "util/units.h"

#define BLOCK (64 * KIB)

struct target {
    int fd;
    struct tar *tar; /* NULL for a directory */
    int failures;
    bool private; /* only the caller can enter the directory */
};

/* Writes the body to the archive, or else to `out`, where blocks of zeros stay holes. */
static int copy_body(const struct stage_file *file, struct tar *tar, int out)
{
    static char block[BLOCK];
    uint64_t size = file->st.st_size;

    if (file->absent)
        log_warning("%s is incomplete: only the origin has %s of it, which read as zeros in the "
                    "copy",
                    file->path, units_size(file->absent).text);
    for (uint64_t at = 0; at < size; at += BLOCK) {
        size_t length = size - at < BLOCK ? size - at : BLOCK;
        ssize_t n = file->fd < 0 ? 0 : file_read_at(file->fd, block, length, at);
        if (n < 0)
            return (int)n;
        memset(block + n, 0, length - n);
        bool hole = !block[0] && !memcmp(block, block + 1, length - 1);
        int rc = tar    ? tar_write(tar, block, length)
                 : hole ? 0
                        : file_write_at(out, block, length, at);
        if (rc < 0)
            return rc;
    }
    return !tar && ftruncate(out, (off_t)size) < 0 ? -errno : 0;
}

/* Makes and opens the directory that is to hold `path`. A damaged state may hold any name, so
 * neither ".." nor a symlink is followed. */
static int open_parent(int top, const char *path)
{
    auto_free char *copy = must(strdup(path));
    auto_close int fd = fcntl(top, F_DUPFD_CLOEXEC, 0);

    for (char *rest = copy, *name; fd >= 0 && (name = strsep(&rest, "/")) && rest;) {
        auto_close int above = TAKE_FD(fd);
        if (!strcmp(name, ".."))
            return -EINVAL;
        mkdirat(above, name, 0700);
        fd = openat(above, name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    }
    return fd < 0 ? -errno : TAKE_FD(fd);
}

/* Root keeps the owner, and others the group where they may. Returns whether the group is kept. */
static bool keep_owner(int at, const char *name, const struct stat *st)
{
    return !fchownat(at, name, geteuid() ? (uid_t)-1 : st->st_uid, st->st_gid,
                     AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH);
}

/* Anything but a regular file. */
static int make_node(int parent, const char *name, const struct stage_file *file, mode_t mode)
{
    if (S_ISLNK(file->st.st_mode))
        return !file->target ? -EINVAL : symlinkat(file->target, parent, name) < 0 ? -errno : 0;
    int rc = S_ISDIR(file->st.st_mode)
                 ? mkdirat(parent, name, mode | 0700)
                 : mknodat(parent, name, (file->st.st_mode & S_IFMT) | mode, file->st.st_rdev);
    return rc < 0 ? -errno : 0;
}

/* The directories and ACLs that kept others from a file at the origin are not copied, so its mode
 * is safe only in a private directory. Only there can no name be swapped before its chown. */
static int copy_file(const struct target *target, const struct stage_file *file)
{
    auto_close int parent = open_parent(target->fd, file->path);
    const char *name = path_name(file->path);
    mode_t mode = file->st.st_mode & (target->private ? 0777 : 0700);

    if (parent < 0)
        return parent;
    if (!S_ISREG(file->st.st_mode)) {
        int rc = make_node(parent, name, file, mode);
        if (!rc && target->private)
            keep_owner(parent, name, &file->st);
        return rc == -EEXIST && S_ISDIR(file->st.st_mode) ? 0 : rc;
    }
    auto_close int out = openat(parent, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    int rc = out < 0 ? -errno : copy_body(file, NULL, out);
    const struct timespec times[] = {file->st.st_atim, file->st.st_mtim};
    if (!rc && !keep_owner(out, "", &file->st))
        mode &= ~S_IRWXG | mode << 3;
    if (!rc && (fchmod(out, mode) < 0 || futimens(out, times) < 0 || fsync(out) < 0))
        rc = -errno;
    return rc;
}

static int export_one(void *context, const struct stage_file *file)
{
    struct target *target = context;

    if (!*file->path || (target->tar && S_ISSOCK(file->st.st_mode)))
        return 0;
    if (file->lost) {
        if (target->failures++ < MOST_NAMED)
            log_error("cannot copy %s: its bytes are missing", file->path);
        return 0;
    }
    if (target->tar) {
        int rc = tar_add(target->tar, file->path, &file->st, file->target);
        return rc || !S_ISREG(file->st.st_mode) ? rc : copy_body(file, target->tar, -1);
    }
    int rc = copy_file(target, file);
    if (rc < 0) {
        log_error("cannot copy %s: %s", file->path, strerror(-rc));
        target->failures++;
    }
    return 0;
}

static json_t *export_directory(struct stage *stage, void *context)
{
    struct target *target = context;
    int rc = stage_export(stage, export_one, target);

    return json_pack("{sisi}", "code", rc, "failures", target->failures);
}

static json_t *export_archive(struct stage *stage, void *context)
{
    struct target *target = context;
    int rc = tar_open(target->fd, &target->tar);

    if (!rc) {
        rc = stage_export(stage, export_one, target);
        int closed = tar_close(target->tar);
        rc = rc ? rc : closed;
    }
    return json_pack("{si}", "code", rc);
}

static struct target *nameless; /* nftw() takes no context */

static int export_nameless(const char *path, const struct stat *st, int kind, struct FTW *walk)
{
    if (kind != FTW_F || !S_ISREG(st->st_mode))
        return 0;
    auto_free char *name =
        text_format("lost+found/%s-%llu", path + walk->base, (unsigned long long)st->st_ino);
    auto_close int fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd < 0 ? 0 : export_one(nameless, &(struct stage_file){name, *st, NULL, fd});
}

/* Makes the last directory of `path` if need be, and opens it. Root follows only its own symlinks:
 * -ELOOP for another's. */
static int open_target(const char *path)
{
    auto_free char *copy = must(strdup(path));
    auto_close int fd = open(*path == '/' ? "/" : ".", O_PATH | O_CLOEXEC);
    struct stat st;

    for (char *rest = copy, *name; fd >= 0 && (name = strsep(&rest, "/"));) {
        if (!*name)
            continue;
        auto_close int above = TAKE_FD(fd);
        if ((!rest || !rest[strspn(rest, "/")]) && mkdirat(above, name, 0700) < 0 &&
            errno != EEXIST)
            return -errno;
        fd = openat(above, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
        if (fd < 0 || fstat(fd, &st) < 0)
            return -errno;
        if (!S_ISLNK(st.st_mode))
            continue;
        /* Whoever may write in the directory could swap the link after this look. */
        if (!geteuid() && (st.st_uid || fstat(above, &st) < 0 || st.st_uid ||
                           (st.st_mode & 022 && !(st.st_mode & S_ISVTX))))
            return -ELOOP;
        close(fd);
        fd = openat(above, name, O_PATH | O_CLOEXEC);
    }
    int opened = fd < 0 ? -1 : openat(fd, ".", O_PATH | O_DIRECTORY | O_CLOEXEC);
    return opened < 0 ? -errno : opened;
}

int salvage_to_directory(const struct state *state, const char *directory, struct why *why)
{
    auto_close int fd = *directory ? open_target(directory) : -ENOENT;
    json_auto_t *result = NULL;
    struct stat st;

    if (fd < 0)
        return why_set(why, fd, "cannot copy to %s: %s", directory,
                       fd == -ELOOP ? "it leads through a symlink that another user controls; "
                                      "give the real path"
                                    : strerror(-fd));
    struct target target = {fd, .private = !fstat(fd, &st) && st.st_uid == geteuid() &&
                                           !(st.st_mode & 077)};
    int rc = inspect_state(state, export_directory, &target, &result, why);
    if (rc < 0 || message_number(result, "code") < 0) {
        auto_free char *bodies = path_join(state->data, "bodies");
        nameless = &target;
        nftw(bodies, export_nameless, 16, FTW_PHYS);
        nameless = NULL;
        return why_set(why, -EUCLEAN,
                       "not all names could be read, so the files' bytes are in %s/lost+found, "
                       "without names and among cached inputs",
                       directory);
    }
    if (message_number(result, "failures"))
        return why_set(why, -EIO,
                       "%lld files were not copied; unless their bytes are missing, try again with "
                       "a new directory",
                       (long long)message_number(result, "failures"));
    return 0;
}

int salvage_to_archive(const struct state *state, const char *archive, struct why *why)
{
    auto_free char *draft = text_format("%s.part", archive);
    auto_close int fd = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    json_auto_t *result = NULL;

    if (fd < 0)
        return why_set(why, -errno, "cannot write %s: %m", draft);
    int rc = inspect_state(state, export_archive, &(struct target){fd}, &result, why);
    if (!rc) {
        rc = (int)message_number(result, "code");
        if (!rc && (fsync(fd) < 0 || rename(draft, archive) < 0))
            rc = -errno;
        why_set(why, rc, "cannot write %s: %s", archive, strerror(-rc));
    }
    if (rc < 0)
        unlink(draft);
    return rc;
}
