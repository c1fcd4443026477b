/* Extended attributes: those of the user namespace with --xattrs, and POSIX ACLs. */
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "stage/ops/internal.h"

#define XATTR_PREFIX "user."
#define MOST_XATTRS (128 * KIB) /* bytes for one entry */

static int load_xattrs(struct stage *stage, struct call *call, const struct entry *entry,
                       struct origin_xattrs *all)
{
    int rc = fetch_xattrs(stage->fetcher, call, entry);

    if (rc)
        return rc;
    all->bytes = blob_get(stage->cache, BLOB_XATTRS, entry->ino, &all->size);
    if (!all->bytes)
        *all = (struct origin_xattrs){must(strdup("")), 0};
    return 0;
}

static bool is_user_name(const struct stage *stage, const char *name)
{
    return stage->core->config.xattrs && !strncmp(name, XATTR_PREFIX, strlen(XATTR_PREFIX));
}

static bool is_acl_name(const struct stage *stage, const char *name)
{
    return stage->core->acls && (!strcmp(name, ACL_ACCESS) || !strcmp(name, ACL_DEFAULT));
}

/* Those that may have that name, or with none all. */
static int load_wanted(struct stage *stage, struct call *call, const struct entry *entry,
                       const char *name, struct origin_xattrs *all)
{
    bool acls = name ? is_acl_name(stage, name) : stage->core->acls;
    int rc = acls   ? access_fetch_acls(stage, call, entry)
             : name ? access_check(stage, call, entry, R_OK)
                    : 0;

    if (!rc && (name ? !acls : stage->core->config.xattrs))
        rc = load_xattrs(stage, call, entry, all);
    if (rc || !acls)
        return rc;
    struct origin_xattrs posix = acls_of(stage->cache, entry).posix;
    for (struct xattr each = {0}; xattr_next(&posix, &each);)
        xattr_append(all, &each);
    free(posix.bytes);
    return 0;
}

int op_getxattr(struct stage *stage, struct call *call, uint64_t ino, const char *name,
                char **value)
{
    struct origin_xattrs all = {0};
    struct xattr xattr = {0};
    struct entry entry;
    size_t size = 0;

    if (name && !is_user_name(stage, name) && !is_acl_name(stage, name))
        return stage->core->config.xattrs ? -ENODATA : -EOPNOTSUPP;
    SERVING(stage, call);
    int rc = entry_get(stage->cache, ino, &entry) ? load_wanted(stage, call, &entry, name, &all)
                                                  : -ESTALE;
    if (rc)
        return rc;
    auto_free char *bytes = all.bytes;
    if (name && !xattr_find(&all, name, &xattr))
        return -ENODATA;
    *value = must(malloc(all.size + 1));
    if (name)
        memcpy(*value, xattr.value, size = xattr.size);
    while (!name && xattr_next(&all, &xattr))
        size = (char *)mempcpy(*value + size, xattr.name, strlen(xattr.name) + 1) - *value;
    return (int)size;
}

static int replace_xattr(struct stage *stage, uint64_t ino, const struct origin_xattrs *all,
                         const char *name, const char *value, uint32_t size, int flags)
{
    struct xattr old;
    bool exists = xattr_find(all, name, &old);

    if (exists ? flags & XATTR_CREATE : !value || flags & XATTR_REPLACE)
        return exists ? -EEXIST : -ENODATA;
    struct origin_xattrs next = {0};
    for (struct xattr each = {0}; xattr_next(all, &each);)
        if (strcmp(each.name, name))
            xattr_append(&next, &each);
    if (value)
        xattr_append(&next, &(struct xattr){name, value, size});
    auto_free char *bytes = next.bytes;
    if (next.size > MOST_XATTRS || (value && cache_full(stage->cache)))
        return -ENOSPC;
    blob_put(stage->cache, BLOB_XATTRS, ino, bytes ?: "", next.size);
    return 0;
}

static int set_user_xattr(struct stage *stage, struct call *call, struct entry *entry,
                          const struct rule *rule, const struct xattr *xattr, int flags)
{
    struct origin_xattrs all = {0};

    if (rule->kind != RULE_LOCAL && !origin_can(stage->core, ORIGIN_XATTRS))
        return -EOPNOTSUPP;
    int rc = access_check(stage, call, entry, W_OK);
    rc = rc ? rc : flush_others_first(stage->flusher, call, entry->ino, false);
    rc = rc ? rc : load_xattrs(stage, call, entry, &all);
    if (rc)
        return rc;
    auto_free char *bytes = all.bytes;
    rc = replace_xattr(stage, entry->ino, &all, xattr->name, xattr->value, xattr->size, flags);
    if (rc)
        return rc;
    entry_xattrs_learned(entry);
    return attributes_changed(stage, call, entry, rule, ENTRY_NEW_XATTRS);
}

static int set_acl(struct stage *stage, struct call *call, struct entry *entry,
                   const struct rule *rule, const struct xattr *xattr)
{
    uint32_t mode = entry->mode;

    if (!origin_can(stage->core, ORIGIN_POSIX_ACLS) || S_ISLNK(mode))
        return -EOPNOTSUPP;
    int rc = access_as_owner(stage, call, entry);
    rc = rc ? rc : flush_others_first(stage->flusher, call, entry->ino, S_ISDIR(mode));
    rc = rc ? rc : fetch_acls(stage->fetcher, call, entry);
    if (rc || cache_full(stage->cache))
        return rc ? rc : -ENOSPC;
    rc = acls_set(stage->cache, entry, xattr);
    if (rc < 0)
        return rc;
    if (xattr->value && !strcmp(xattr->name, ACL_ACCESS) &&
        !access_keeps_setgid(stage, call, entry->gid))
        entry->mode &= ~S_ISGID;
    return attributes_changed(stage, call, entry, rule,
                              (rc ? ENTRY_NEW_ACLS : 0) |
                                  (entry->mode != mode ? ENTRY_NEW_MODE : 0));
}

int op_setxattr(struct stage *stage, struct call *call, uint64_t ino, const char *name,
                const char *value, size_t size, int flags)
{
    const struct xattr xattr = {name, value, value ? size : 0};
    bool acl = is_acl_name(stage, name);
    struct entry entry;
    struct rule rule;

    if (!acl && !is_user_name(stage, name))
        return value || !stage->core->config.xattrs ? -EOPNOTSUPP : -ENODATA;
    SERVING(stage, call);
    if (call->barrier)
        return flush_call_resume(call);
    int rc = entry_for_change(stage, call, ino, &entry, &rule);
    if (rc)
        return rc;
    return acl ? set_acl(stage, call, &entry, &rule, &xattr)
               : set_user_xattr(stage, call, &entry, &rule, &xattr, flags);
}
