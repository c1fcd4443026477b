#include <fcntl.h>
#include <linux/limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "origin/dir/internal.h"
#include "util/cleanup.h"
#include "util/clock.h"

#define USER_PREFIX "user."

static bool unsupported(int rc)
{
    return rc == -EOPNOTSUPP || rc == -ENOSYS;
}

/* EINVAL: an id that the server or the user namespace does not know. */
static bool owner_refused(int rc)
{
    return rc == -EPERM || rc == -EACCES || rc == -EINVAL || unsupported(rc);
}

static int change_owner(const struct dir_name *at, int fd, uid_t uid, gid_t gid)
{
    return REQUEST(at, TRAFFIC_setattr, fchownat(fd, "", uid, gid, AT_EMPTY_PATH));
}

int dir_set_owner(const struct dir_name *at, int fd, const struct origin_attrs *attrs,
                  struct version *now)
{
    int rc = -EPERM;

    if (!(attrs->set & ORIGIN_SET_OWNER))
        return 0;
    if (attrs->uid != now->uid)
        rc = change_owner(at, fd, attrs->uid, attrs->gid);
    if (owner_refused(rc) && attrs->gid != now->gid)
        rc = change_owner(at, fd, (uid_t)-1, attrs->gid);
    if (rc < 0)
        return owner_refused(rc) ? 0 : rc;

    /* It may have cleared the set-id bits. */
    struct origin_stat st;
    rc = dir_name_fstat(at, fd, CACHED, &st);
    if (rc == 0)
        *now = st.version;
    return rc;
}

int dir_set_mode(const struct dir_name *at, int fd, uint32_t mode, struct version *now)
{
    mode &= ALLPERMS;
    if (S_ISLNK(now->mode) || mode == (now->mode & ALLPERMS))
        return 0;
    int rc = REQUEST(at, TRAFFIC_setattr, chmod(dir_fd_path(fd).text, mode));
    if (rc == 0)
        now->mode = (now->mode & S_IFMT) | mode;
    return unsupported(rc) ? 0 : rc;
}

/* Returns the size of the names, each ended by a NUL. */
static int list_names(const struct dir_name *at, int fd, char **names)
{
    *names = must(malloc(XATTR_LIST_MAX));
    int size =
        REQUEST(at, TRAFFIC_getattr, listxattr(dir_fd_path(fd).text, *names, XATTR_LIST_MAX));

    return unsupported(size) ? 0 : size;
}

/* `value` has room for XATTR_SIZE_MAX bytes. */
static int get_value(const struct dir_name *at, int fd, const char *name, char *value)
{
    return REQUEST(at, TRAFFIC_getattr,
                   getxattr(dir_fd_path(fd).text, name, value, XATTR_SIZE_MAX));
}

static bool is_user_name(const char *name)
{
    return !strncmp(name, USER_PREFIX, strlen(USER_PREFIX));
}

int dir_get_xattrs(const struct dir_name *at, int fd, struct origin_xattrs *xattrs)
{
    auto_free char *names = NULL, *value = must(malloc(XATTR_SIZE_MAX));
    struct origin_xattrs all = {0};
    int end = list_names(at, fd, &names);

    if (end < 0)
        return end;
    for (const char *name = names; name < names + end; name += strlen(name) + 1) {
        int size = is_user_name(name) ? get_value(at, fd, name, value) : -ENODATA;

        if (size >= 0) {
            xattr_append(&all, &(struct xattr){name, value, size});
        } else if (size != -ENODATA) {
            free(all.bytes);
            return size;
        }
    }
    *xattrs = all;
    return 0;
}

/* Only who may write a file may change its extended attributes, so this can leave it writable. */
static int set_xattrs(const struct dir_name *at, int fd, const struct origin_xattrs *xattrs,
                      struct version *now)
{
    const struct fd_path path = dir_fd_path(fd);
    auto_free char *names = NULL;
    int end = list_names(at, fd, &names), rc = end < 0 ? end : 0;

    if (rc == 0 && (end || xattrs->size))
        rc = dir_set_mode(at, fd, now->mode | S_IWUSR, now);
    for (const char *name = names; rc == 0 && name < names + end; name += strlen(name) + 1)
        if (is_user_name(name) && !xattr_find(xattrs, name, &(struct xattr){0}))
            rc = REQUEST(at, TRAFFIC_setattr, removexattr(path.text, name));
    for (struct xattr item = {0}; rc == 0 && xattr_next(xattrs, &item);)
        rc = REQUEST(at, TRAFFIC_setattr, setxattr(path.text, item.name, item.value, item.size, 0));
    if (!unsupported(rc))
        return rc;
    if (!atomic_flag_test_and_set(&at->dir->warned_of_xattrs))
        log_warning("%s cannot hold extended attributes; files are flushed without them",
                    at->dir->origin.name);
    return 0;
}

int dir_set_rest(const struct dir_name *at, int fd, const struct origin_attrs *attrs,
                 struct version *now)
{
    uint32_t mode = attrs->set & ORIGIN_SET_MODE ? attrs->mode : now->mode;
    bool disowned =
        attrs->set & ORIGIN_SET_OWNER && (attrs->uid != now->uid || attrs->gid != now->gid);
    int rc = 0;

    if (disowned && !S_ISDIR(now->mode))
        mode &= ~(S_ISUID | S_ISGID);
    if (attrs->set & ORIGIN_SET_XATTRS && (S_ISREG(now->mode) || S_ISDIR(now->mode)))
        rc = set_xattrs(at, fd, &attrs->xattrs, now);

    int mode_rc = dir_set_mode(at, fd, mode, now);
    if (rc < 0 || mode_rc < 0)
        return rc < 0 ? rc : mode_rc;
    if (!(attrs->set & ORIGIN_SET_MTIME))
        return 0;

    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, clock_to_timespec(attrs->mtime)};
    rc = REQUEST(at, TRAFFIC_setattr, utimensat(AT_FDCWD, dir_fd_path(fd).text, times, 0));
    return unsupported(rc) ? 0 : rc;
}

/* Returns whether it changed anything. The new file may have an ACL from its directory that the old
 * one did not have. */
static int copy_acl(const struct dir_name *at, int from, int to, const char *name)
{
    auto_free char *wanted = must(malloc(XATTR_SIZE_MAX)), *present = must(malloc(XATTR_SIZE_MAX));
    int size = get_value(at, from, name, wanted), rc;

    if (size < 0 && size != -ENODATA)
        return unsupported(size) ? 0 : size;
    if (get_value(at, to, name, present) == size && (size < 0 || !memcmp(wanted, present, size)))
        return 0;
    if (size < 0)
        rc = REQUEST(at, TRAFFIC_setattr, fremovexattr(to, name));
    else
        rc = REQUEST(at, TRAFFIC_setattr, fsetxattr(to, name, wanted, size, 0));
    return rc < 0 ? rc : 1;
}

int dir_inherit(const struct dir_name *at, int fd, bool xattrs, struct version *now)
{
    auto_close int old = dir_name_hold(at);
    struct origin_stat st;

    if (old < 0)
        return old == -ENOENT ? 0 : old;
    if (xattrs) {
        struct origin_xattrs kept = {0};
        int rc = dir_get_xattrs(at, old, &kept);
        auto_free char *bytes = kept.bytes;

        if (rc == 0 && bytes)
            rc = set_xattrs(at, fd, &kept, now);
        if (rc < 0)
            return rc;
    }

    int changed = copy_acl(at, old, fd, "system.posix_acl_access");
    if (!changed && at->dir->nfs)
        changed = copy_acl(at, old, fd, "system.nfs4_acl");
    if (changed <= 0)
        return changed;
    /* An ACL sets the mode. */
    int rc = dir_name_fstat(at, fd, FRESH, &st);
    if (rc == 0)
        *now = st.version;
    return rc;
}
