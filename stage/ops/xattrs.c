/* Extended attributes. */
#include <string.h>
#include <sys/xattr.h>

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

static bool xattr_supported(const char *name)
{
    return !strncmp(name, XATTR_PREFIX, strlen(XATTR_PREFIX));
}

int op_getxattr(struct stage *stage, struct call *call, uint64_t ino, const char *name,
                char **value)
{
    struct origin_xattrs all = {0};
    struct xattr xattr = {0};
    struct entry entry;
    size_t size = 0;

    if (name && !xattr_supported(name))
        return -ENODATA;
    SERVING(stage, call);
    int rc =
        entry_get(stage->cache, ino, &entry) ? load_xattrs(stage, call, &entry, &all) : -ESTALE;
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

int op_setxattr(struct stage *stage, struct call *call, uint64_t ino, const char *name,
                const char *value, size_t size, int flags)
{
    struct origin_xattrs all = {0};
    struct entry entry;
    struct rule rule;

    if (!xattr_supported(name))
        return value ? -EOPNOTSUPP : -ENODATA;
    SERVING(stage, call);
    if (call->barrier)
        return flush_call_resume(call);
    int rc = entry_for_change(stage, call, ino, &entry, &rule);
    if (!rc && rule.kind != RULE_LOCAL && !origin_can(stage->core, ORIGIN_XATTRS))
        rc = -EOPNOTSUPP;
    rc = rc ? rc : load_xattrs(stage, call, &entry, &all);
    if (rc)
        return rc;
    auto_free char *bytes = all.bytes;
    rc = replace_xattr(stage, ino, &all, name, value, size, flags);
    if (rc)
        return rc;
    entry_xattrs_learned(&entry);
    return attributes_changed(stage, call, &entry, &rule, ENTRY_NEW_XATTRS);
}
