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

/* EINVAL: an id that the server or the user namespace does not know. */
static bool owner_refused(int rc)
{
    return rc == -EPERM || rc == -EACCES || rc == -EINVAL || dir_unsupported(rc);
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
    /* The origin has cleared them itself, if a write called for that. */
    if (rc == -EPERM && !(mode & ~now->mode) &&
        !(now->mode & ALLPERMS & ~(mode | S_ISUID | S_ISGID)))
        return 0;
    return dir_unsupported(rc) ? 0 : rc;
}

int dir_list_xattrs(const struct dir_name *at, int fd, char **names)
{
    *names = must(malloc(XATTR_LIST_MAX));
    int size =
        REQUEST(at, TRAFFIC_getattr, listxattr(dir_fd_path(fd).text, *names, XATTR_LIST_MAX));

    return dir_unsupported(size) ? 0 : size;
}

int dir_get_xattr(const struct dir_name *at, int fd, const char *name, char *value)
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
    int end = dir_list_xattrs(at, fd, &names);

    if (end < 0)
        return end;
    for (const char *name = names; name < names + end; name += strlen(name) + 1) {
        int size = is_user_name(name) ? dir_get_xattr(at, fd, name, value) : -ENODATA;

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
    int end = dir_list_xattrs(at, fd, &names), rc = end < 0 ? end : 0;

    if (rc == 0 && (end || xattrs->size))
        rc = dir_set_mode(at, fd, now->mode | S_IWUSR, now);
    for (const char *name = names; rc == 0 && name < names + end; name += strlen(name) + 1)
        if (is_user_name(name) && !xattr_find(xattrs, name, &(struct xattr){0}))
            rc = REQUEST(at, TRAFFIC_setattr, removexattr(path.text, name));
    for (struct xattr item = {0}; rc == 0 && xattr_next(xattrs, &item);)
        rc = REQUEST(at, TRAFFIC_setattr, setxattr(path.text, item.name, item.value, item.size, 0));
    if (!dir_unsupported(rc))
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

    if (attrs->umasked && dir_has_acls(at) && !(attrs->set & ORIGIN_SET_ACLS))
        mode = (mode & ~ACCESSPERMS) | (now->mode & ACCESSPERMS);
    if (disowned && !S_ISDIR(now->mode))
        mode &= ~(S_ISUID | S_ISGID);
    if (attrs->set & ORIGIN_SET_XATTRS && (S_ISREG(now->mode) || S_ISDIR(now->mode)))
        rc = set_xattrs(at, fd, &attrs->xattrs, now);
    if (attrs->set & ORIGIN_SET_ACLS) {
        int acl_rc = dir_set_acls(at, fd, &attrs->acls, mode, now);
        if (acl_rc < 0)
            return acl_rc;
    }

    int mode_rc = dir_set_mode(at, fd, mode, now);
    if (rc < 0 || mode_rc < 0)
        return rc < 0 ? rc : mode_rc;
    if (!(attrs->set & ORIGIN_SET_MTIME))
        return 0;

    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, clock_to_timespec(attrs->mtime)};
    rc = REQUEST(at, TRAFFIC_setattr, utimensat(AT_FDCWD, dir_fd_path(fd).text, times, 0));
    if (rc == -EPERM && now->uid != dir_user_uid() &&
        REQUEST(at, TRAFFIC_setattr, utimensat(AT_FDCWD, dir_fd_path(fd).text, NULL, 0)) == 0)
        return 0;
    return dir_unsupported(rc) ? 0 : rc;
}
