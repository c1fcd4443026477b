/* Changing attributes, and extended attributes. */
#include <assert.h>
#include <string.h>
#include <sys/xattr.h>

#include "stage/flush.h"

#define XATTR_PREFIX "user."
#define MOST_XATTRS (128 * KIB) /* bytes for one entry */

static int resize(struct stage *stage, struct call *call, struct entry *entry, uint64_t size)
{
    struct node *node = node_hold(stage, entry);
    bool alone = !node->writers;

    if (alone)
        node_add_writer(stage, node, entry);
    int rc = node_truncate(stage, call, node, entry, size);
    if (alone)
        node_drop_writer(stage, node, entry);
    node_release(stage, node);
    return rc;
}

/* Returns `flag` if the origin can hold that attribute, and otherwise says once that it cannot. */
static uint32_t if_held(struct stage *stage, unsigned can, uint32_t flag, const char *what)
{
    if (stage_can(stage, can))
        return flag;
    if (stage_can(stage, ORIGIN_WRITE) && !(stage->warned & can))
        log_warning("%s cannot hold a file's %s; changes to it stay on this node",
                    stage->origin->name, what);
    stage->warned |= can;
    return 0;
}

/* Returns the flags of what the origin must be told. */
static uint32_t apply(struct stage *stage, struct entry *entry, const struct change *change)
{
    struct node *node = node_find(stage, entry->ino);
    uint32_t mode = (entry->mode & S_IFMT) | (change->mode & ~S_IFMT), flags = 0;

    if (change->set & CHANGE_MODE && mode != entry->mode) {
        entry->mode = mode;
        entry->flags |= ENTRY_OWN_MODE;
        flags |= if_held(stage, ORIGIN_MODES, ENTRY_NEW_MODE, "mode");
    }
    if ((change->set & CHANGE_UID && change->uid != entry->uid) ||
        (change->set & CHANGE_GID && change->gid != entry->gid)) {
        entry->uid = change->set & CHANGE_UID ? change->uid : entry->uid;
        entry->gid = change->set & CHANGE_GID ? change->gid : entry->gid;
        flags |= if_held(stage, ORIGIN_OWNERS, ENTRY_NEW_OWNER, "owner");
    }
    if (change->set & CHANGE_ATIME)
        entry->atime = change->atime;
    if (change->set & CHANGE_MTIME) {
        entry->mtime = change->mtime;
        flags |= S_ISDIR(entry->mode) ? 0 : if_held(stage, ORIGIN_MTIMES, ENTRY_NEW_MTIME, "mtime");
        if (node && node->writers) {
            node->mtime = change->mtime;
            node_stamp(node);
        }
    }
    return flags;
}

/* Under `through`, a file that is open for writing waits for its close. */
static int finish(struct stage *stage, struct call *call, struct entry *entry,
                  const struct rule *rule, uint32_t flags)
{
    entry->ctime = clock_wall();
    entry->flags |= flags;
    if (flags || entry->flags & ENTRY_WITHHELD)
        pending_changed(stage, call, entry, rule);
    else
        entry_put(stage->cache, entry);
    if (rule->kind != RULE_THROUGH || entry->flags & ENTRY_WRITING)
        return 0;
    return call_flush(stage, call, entry->ino, 0, 0);
}

/* Whether `mode` lets the owner read what the origin's copy keeps, or is about to keep, from the
 * daemon. Until the origin has that mode too, its lookups and fetches would be refused. */
static bool unlocks(const struct entry *entry, uint32_t mode)
{
    uint32_t needed = S_ISDIR(entry->mode) ? S_IRUSR | S_IXUSR : S_IRUSR;
    uint32_t gained = mode & ~entry->mode & needed;

    return gained && !(entry->flags & ENTRY_DIRTY) &&
           (entry->flags & ENTRY_INTENT || (entry->seen.mode && gained & ~entry->seen.mode));
}

static int change_attributes(struct stage *stage, struct call *call, uint64_t ino,
                             const struct change *change)
{
    struct entry entry;
    struct rule rule;

    passthrough_look(stage, node_find(stage, ino));
    int rc = entry_for_change(stage, call, ino, &entry, &rule);
    rc = rc ? rc : fresh_entry(stage, call, &entry, &rule, fresh_for_task(stage, call, &rule));
    if (!rc && change->set & CHANGE_SIZE)
        rc = S_ISREG(entry.mode) ? resize(stage, call, &entry, change->size) : -EINVAL;
    if (rc)
        return rc;
    bool at_once = change->set & CHANGE_MODE && unlocks(&entry, change->mode);
    rc = finish(stage, call, &entry, &rule, apply(stage, &entry, change));
    if (at_once && rule.kind != RULE_THROUGH)
        return call_hasten(stage, call, ino);
    return rc;
}

int op_setattr(struct stage *stage, struct call *call, uint64_t ino, const struct change *change,
               struct found *found)
{
    struct entry entry;

    LOCKED(stage);
    int rc =
        call->barrier ? call_flushed(stage, call) : change_attributes(stage, call, ino, change);
    if (rc || !entry_load(stage, ino, &entry))
        return rc ? rc : -ESTALE;
    struct rule rule = plan_rule(&stage->planner, &entry);
    entry_describe(stage, &entry, &rule, found);
    return 0;
}

static int load_xattrs(struct stage *stage, struct call *call, const struct entry *entry,
                       struct origin_xattrs *all)
{
    if (!(entry->flags & ENTRY_XATTRS_KNOWN) && stage_can(stage, ORIGIN_XATTRS) &&
        !stage_can(stage, ORIGIN_DISCARD) && (S_ISREG(entry->mode) || S_ISDIR(entry->mode)) &&
        entry_is_there(stage, entry->ino)) {
        int rc = query_ask(stage, call, QUERY_XATTRS, &(struct place){entry->ino}, ANY_TIME, false);
        assert(rc);
        return rc;
    }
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
    LOCKED(stage);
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
    LOCKED(stage);
    if (call->barrier)
        return call_flushed(stage, call);
    int rc = entry_for_change(stage, call, ino, &entry, &rule);
    if (!rc && rule.kind != RULE_LOCAL && !stage_can(stage, ORIGIN_XATTRS))
        rc = -EOPNOTSUPP;
    rc = rc ? rc : load_xattrs(stage, call, &entry, &all);
    if (rc)
        return rc;
    auto_free char *bytes = all.bytes;
    rc = replace_xattr(stage, ino, &all, name, value, size, flags);
    return rc ? rc : finish(stage, call, &entry, &rule, ENTRY_NEW_XATTRS | ENTRY_XATTRS_KNOWN);
}
