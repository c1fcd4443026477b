/* ACLs: POSIX ones, and those that only the origin interprets. Inside this folder, a packed list
 * holds the latter with its real name and value.
 */
#include <endian.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sched.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>

#include "origin/dir/internal.h"
#include "origin/dir/nfs4_acl.h"
#include "util/cleanup.h"

#define ACL_NFS4 "system.nfs4_acl"
#define ACL_GPFS "system.gpfs_nfs4_acl"

static bool knows(const struct dir *dir, const char *name)
{
    return getxattr(dir_fd_path(dir->root).text, name, NULL, 0) >= 0 || errno == ENODATA;
}

void dir_probe_acls(struct dir *dir)
{
    dir->opaque_acl = knows(dir, ACL_NFS4) ? ACL_NFS4 : knows(dir, ACL_GPFS) ? ACL_GPFS : NULL;
    /* What has never heard of a name may say that the file lacks it. */
    if (dir->opaque_acl && knows(dir, "system.stagefs_none") &&
        getxattr(dir_fd_path(dir->root).text, dir->opaque_acl, NULL, 0) < 0)
        dir->opaque_acl = NULL;
    dir->origin.can |= (knows(dir, ACL_ACCESS) ? ORIGIN_POSIX_ACLS : 0) |
                       (dir->opaque_acl ? ORIGIN_OPAQUE_ACLS : 0);
}

static bool has_posix(const struct dir_name *at)
{
    return at->dir->origin.can & ORIGIN_POSIX_ACLS;
}

bool dir_has_acls(const struct dir_name *at)
{
    return has_posix(at) || at->dir->opaque_acl;
}

static bool absent(int rc)
{
    return rc == -ENODATA || dir_unsupported(rc);
}

bool dir_may_inherit(const struct dir_name *at)
{
    auto_free char *value = must(malloc(XATTR_SIZE_MAX));

    return at->dir->opaque_acl || !absent(dir_get_xattr(at, at->parent, ACL_DEFAULT, value));
}

static int add_acl(const struct dir_name *at, int fd, const char *name, struct origin_xattrs *acls)
{
    auto_free char *value = must(malloc(XATTR_SIZE_MAX));
    int size = dir_get_xattr(at, fd, name, value);

    if (size > 0)
        xattr_append(acls, &(struct xattr){name, value, size});
    return size >= 0 || absent(size) ? 0 : size;
}

/* A directory may have two, and nearly always has neither. */
static int add_directory_acls(const struct dir_name *at, int fd, struct origin_xattrs *acls)
{
    auto_free char *names = NULL;
    int end = dir_list_xattrs(at, fd, &names), rc = 0;

    if (end == -EACCES)
        return add_acl(at, fd, ACL_ACCESS, acls) ?: add_acl(at, fd, ACL_DEFAULT, acls);
    if (end < 0)
        return end;
    for (const char *name = names; !rc && name < names + end; name += strlen(name) + 1)
        if (!strcmp(name, ACL_ACCESS) || !strcmp(name, ACL_DEFAULT))
            rc = add_acl(at, fd, name, acls);
    return rc;
}

int dir_get_acls(const struct dir_name *at, int fd, uint32_t type, struct origin_xattrs *acls)
{
    struct origin_xattrs all = {0};
    int rc = 0;

    if (has_posix(at) && !S_ISLNK(type))
        rc = S_ISDIR(type) ? add_directory_acls(at, fd, &all) : add_acl(at, fd, ACL_ACCESS, &all);
    if (!rc && at->dir->opaque_acl && !all.size && !S_ISLNK(type))
        rc = add_acl(at, fd, at->dir->opaque_acl, &all);
    if (rc)
        free(all.bytes);
    else
        *acls = all;
    return rc;
}

static bool find_opaque(const struct dir_name *at, const struct origin_xattrs *acls,
                        struct xattr *acl)
{
    return at->dir->opaque_acl && xattr_find(acls, at->dir->opaque_acl, acl);
}

int dir_acls(struct origin *origin, const char *path, struct origin_xattrs *acls)
{
    auto_dir_name at = NO_DIR_NAME;
    struct origin_xattrs found = {0};
    struct origin_stat st;
    struct xattr acl;

    if (!(origin->can & (ORIGIN_POSIX_ACLS | ORIGIN_OPAQUE_ACLS))) {
        *acls = found;
        return 0;
    }
    int rc = dir_name_reach(origin, path, &at);
    auto_close int fd = rc ?: dir_name_hold(&at);
    rc = fd < 0 ? fd : dir_name_fstat(&at, fd, REMEMBERED, &st);
    rc = rc ?: dir_get_acls(&at, fd, st.version.mode, &found);
    if (rc)
        return rc;
    if (find_opaque(&at, &found, &acl)) {
        bool trivial =
            !strcmp(acl.name, ACL_NFS4) && nfs4_acl_is_mode(acl.value, acl.size, st.version.mode);

        free(found.bytes);
        found = (struct origin_xattrs){0};
        if (!trivial)
            xattr_append(&found, &(struct xattr){ACL_OPAQUE, "", 0});
    }
    *acls = found;
    return 0;
}

int dir_access(struct origin *origin, const char *path, int mask)
{
    auto_dir_name at = NO_DIR_NAME;
    int rc = dir_name_find(origin, path, &at);
    auto_close int fd = rc ?: dir_name_hold(&at);

    if (fd < 0)
        return fd;
    /* Where the kernel lacks this call, libc would answer from the mode alone. */
    rc = REQUEST(&at, TRAFFIC_getattr,
                 syscall(SYS_faccessat2, fd, "", mask, AT_EACCESS | AT_EMPTY_PATH));
    if (rc == -ENOSYS && origin_user)
        return why_set(origin_detail(), -EACCES, "asking for another user needs Linux 5.8");
    if (rc == -ENOSYS)
        rc = REQUEST(&at, TRAFFIC_getattr, access(dir_fd_path(fd).text, mask));
    return rc == -EPERM || rc == -EROFS || rc == -ETXTBSY ? -EACCES : rc;
}

/* Does to an access ACL what chmod would. */
static void limit_posix_acl(char *value, size_t size, uint32_t mode)
{
    struct posix_acl_xattr_entry *first = (void *)(value + sizeof(struct posix_acl_xattr_header));
    struct posix_acl_xattr_entry *group = NULL;

    for (struct posix_acl_xattr_entry *each = first; (char *)(each + 1) <= value + size; each++) {
        unsigned tag = le16toh(each->e_tag);

        if (tag == ACL_USER_OBJ || tag == ACL_OTHER)
            each->e_perm = htole16((tag == ACL_OTHER ? mode : mode >> 6) & S_IRWXO);
        else if (tag == ACL_MASK || (tag == ACL_GROUP_OBJ && !group))
            group = each;
    }
    if (group)
        group->e_perm = htole16(mode >> 3 & S_IRWXO);
}

static int set_acl(const struct dir_name *at, int fd, const struct xattr *acl, uint32_t mode)
{
    auto_free char *value = memcpy(must(malloc(acl->size + 1)), acl->value, acl->size);

    if (!strcmp(acl->name, ACL_ACCESS))
        limit_posix_acl(value, acl->size, mode);
    else if (!strcmp(acl->name, ACL_NFS4))
        nfs4_acl_limit(value, acl->size, mode);
    return REQUEST(at, TRAFFIC_setattr,
                   setxattr(dir_fd_path(fd).text, acl->name, value, acl->size, 0));
}

static int set_or_remove(const struct dir_name *at, int fd, const struct origin_xattrs *acls,
                         const char *name, uint32_t mode)
{
    struct xattr acl;

    if (xattr_find(acls, name, &acl))
        return set_acl(at, fd, &acl, mode);
    int rc = REQUEST(at, TRAFFIC_setattr, removexattr(dir_fd_path(fd).text, name));
    return absent(rc) ? 0 : rc;
}

int dir_set_acls(const struct dir_name *at, int fd, const struct origin_xattrs *acls, uint32_t mode,
                 struct version *now)
{
    struct origin_stat st;
    struct xattr acl;
    int rc;

    if (S_ISLNK(now->mode))
        return 0;
    if (find_opaque(at, acls, &acl)) {
        rc = set_acl(at, fd, &acl, mode) ?: dir_name_fstat(at, fd, FRESH, &st);
        if (!rc)
            *now = st.version;
        return rc;
    }
    if (!has_posix(at))
        return 0;
    /* Without its ACL, the mask would become the group's permissions. */
    bool kept = xattr_find(acls, ACL_ACCESS, &acl);
    rc = kept ? 0 : dir_set_mode(at, fd, now->mode & (mode | ~S_IRWXG), now);
    rc = rc ?: set_or_remove(at, fd, acls, ACL_ACCESS, mode);
    if (!rc && kept)
        now->mode = (now->mode & ~ACCESSPERMS) | (mode & ACCESSPERMS);
    return rc || !S_ISDIR(now->mode) ? rc : set_or_remove(at, fd, acls, ACL_DEFAULT, mode);
}

static bool gets_other_group(const struct dir_name *at, const struct origin_attrs *attrs)
{
    struct origin_stat parent;

    if (!(attrs->set & ORIGIN_SET_OWNER))
        return false;
    return dir_name_fstat(at, at->parent, REMEMBERED, &parent) < 0 ||
           attrs->gid != (parent.version.mode & S_ISGID ? parent.version.gid : dir_user_gid());
}

/* Whether the new name gets just these ACLs from its directory, but for what its mode decides.
 * Setting them would cost a directory its set-group-ID bit, if its group is not one of ours. */
static bool inherits_acls(const struct dir_name *at, const struct origin_attrs *attrs)
{
    struct xattr access, passed = {0};

    if (!has_posix(at) || at->dir->opaque_acl || !xattr_find(&attrs->acls, ACL_ACCESS, &access) ||
        (S_ISDIR(attrs->mode) && !xattr_find(&attrs->acls, ACL_DEFAULT, &passed)))
        return false;
    auto_free char *given = must(malloc(XATTR_SIZE_MAX));
    auto_free char *wanted = memcpy(must(malloc(access.size + 1)), access.value, access.size);
    const size_t size = access.size;
    if (dir_get_xattr(at, at->parent, ACL_DEFAULT, given) != (int)size ||
        (passed.value && (passed.size != size || memcmp(passed.value, given, size) != 0)))
        return false;
    limit_posix_acl(given, size, attrs->mode);
    limit_posix_acl(wanted, size, attrs->mode);
    return !memcmp(given, wanted, size);
}

mode_t dir_creation_begin(const struct dir_name *at, struct origin_attrs *attrs)
{
    const mode_t mode = attrs->mode & (ACCESSPERMS | (S_ISDIR(attrs->mode) ? S_ISVTX : 0));

    if (attrs->set & ORIGIN_SET_ACLS && inherits_acls(at, attrs)) {
        attrs->set &= ~ORIGIN_SET_ACLS;
        attrs->umasked = 0;
    }
    if ((attrs->set & ORIGIN_SET_ACLS && dir_has_acls(at)) || gets_other_group(at, attrs)) {
        attrs->umasked = 0;
        return mode & ~(S_IRWXG | S_IRWXO);
    }
    /* The origin alone knows whether the umask counts, so this thread gets one of its own. */
    const mode_t mask = attrs->umasked & ACCESSPERMS & ~mode;
    if (!dir_has_acls(at) || (mask && unshare(CLONE_FS) < 0)) {
        attrs->umasked = 0;
        return mode;
    }
    attrs->umasked = (attrs->umasked & S_IFMT) | mask;
    if (mask)
        umask(mask);
    return mode | mask;
}

void dir_creation_end(const struct origin_attrs *attrs)
{
    if (attrs->umasked & ACCESSPERMS)
        umask(0);
}
