/* Who may read what, as far as the mode and group of an archive can say that. */
#include <endian.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>

#include "origin/packed/internal.h"

/* `needed` has the bits for others. */
static struct readers narrowed(struct readers readers, uint32_t mode, uint32_t gid, uint32_t needed)
{
    if ((mode >> 3 & needed) != needed)
        return (struct readers){0};
    if ((mode & needed) == needed)
        return readers;
    return readers.bits & S_IROTH || (readers.bits && readers.gid == gid)
               ? (struct readers){S_IRGRP, gid}
               : (struct readers){0};
}

struct readers readers_within(struct readers above, uint32_t mode, uint32_t gid)
{
    return narrowed(above, mode, gid, S_ISDIR(mode) ? S_IROTH | S_IXOTH : S_IROTH);
}

struct readers readers_common(struct readers a, struct readers b)
{
    return narrowed(a, b.bits, b.gid, S_IROTH);
}

bool readers_include(struct readers all, struct readers some)
{
    return all.bits & S_IROTH || !some.bits || (all.bits == some.bits && all.gid == some.gid);
}

bool version_closes(const struct version *was, const struct version *now)
{
    return !readers_include(readers_within(EVERYONE, now->mode, now->gid),
                            readers_within(EVERYONE, was->mode, was->gid));
}

uint32_t mode_under_acls(uint32_t mode, const struct origin_xattrs *acls)
{
    struct posix_acl_xattr_entry entry;
    struct xattr acl;

    if (xattr_find(acls, ACL_OPAQUE, &acl))
        return mode & ~(S_IRWXG | S_IRWXO);
    if (!xattr_find(acls, ACL_ACCESS, &acl))
        return mode;
    const uint32_t mask = mode >> 3;
    for (size_t at = sizeof(struct posix_acl_xattr_header); at + sizeof entry <= acl.size;
         at += sizeof entry) {
        memcpy(&entry, acl.value + at, sizeof entry);
        const unsigned tag = le16toh(entry.e_tag);
        const uint32_t denied = ~(le16toh(entry.e_perm) & mask) & (S_IROTH | S_IXOTH);

        /* Whom an entry names may be among the others, and a user also in the group. */
        if (tag == ACL_USER || tag == ACL_GROUP)
            mode &= ~denied;
        if (tag == ACL_USER || tag == ACL_GROUP_OBJ)
            mode &= ~(denied << 3);
    }
    return mode;
}

int ordinary_acls(struct origin *inner, const char *path, struct origin_xattrs *acls)
{
    return inner->can & (ORIGIN_POSIX_ACLS | ORIGIN_OPAQUE_ACLS)
               ? inner->ops->acls(inner, path, acls)
               : 0;
}

int ordinary_rights(struct origin *inner, const char *path, struct origin_stat *st, bool *has_acls)
{
    struct origin_xattrs acls = {0};
    int rc = inner->ops->stat(inner, path, st) ?: ordinary_acls(inner, path, &acls);

    if (!rc)
        st->version.mode = mode_under_acls(st->version.mode, &acls);
    if (has_acls)
        *has_acls = acls.size;
    free(acls.bytes);
    return rc;
}
