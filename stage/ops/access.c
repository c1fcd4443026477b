/* Who may do what. The kernel checks modes and POSIX ACLs, where it is asked to. An ACL of another
 * kind is left to the origin:
 *
 * - On a shared mount it may deny more than the mode does, so the origin is asked as well.
 * - On a private one it may grant more, which the kernel would refuse. So there the stage makes all
 *   checks for the one user, and asks the origin where that may change the answer.
 */
#include <unistd.h>

#include "stage/ops/internal.h"

static bool is_owner(const struct call *call, const struct entry *entry)
{
    return call->uid == entry->uid;
}

static bool mode_allows(const struct stage *stage, const struct call *call,
                        const struct entry *entry, int mask)
{
    int shift = is_owner(call, entry) ? 6 : user_in_group(stage->core->self, entry->gid) ? 3 : 0;

    return !(mask & ~(entry->mode >> shift));
}

/* Reading a file or searching a directory needs no question where the mode allows it, since the
 * fetch or the lookup is one. */
static int check_private(struct stage *stage, struct call *call, const struct entry *entry,
                         int mask, bool exactly)
{
    bool allowed = mode_allows(stage, call, entry, mask);
    bool fetch_asks = !exactly && mask == (S_ISDIR(entry->mode) ? X_OK : R_OK);

    if (!entry_is_there(stage->cache, entry->ino) || entry->mode != entry->seen.mode ||
        !stage->core->config.origin->ops->access ||
        (allowed && (is_owner(call, entry) || fetch_asks)))
        return allowed ? 0 : -EACCES;
    return fetch_access(stage->fetcher, call, entry, mask);
}

static bool permissions_lag(struct cache *cache, const struct entry *entry)
{
    return entry->flags & (ENTRY_NEW_MODE | ENTRY_NEW_OWNER | ENTRY_NEW_ACLS | ENTRY_INTENT) &&
           entry_is_there(cache, entry->ino);
}

/* The origin is asked as the caller, so it must first have what another user has granted them
 * here, on the entry or on the way to it. */
static int flush_grants(struct stage *stage, struct call *call, const struct entry *entry)
{
    struct entry each = *entry;

    if (!call->user || !entry_is_there(stage->cache, entry->ino))
        return 0;
    for (struct place place; !permissions_lag(stage->cache, &each);)
        if (!link_find(stage->cache, each.ino, HERE, &place) ||
            !entry_get(stage->cache, place.dir, &each))
            return 0;
    return flush_others_first(stage->flusher, call, each.ino, false);
}

int access_fetch_acls(struct stage *stage, struct call *call, const struct entry *entry)
{
    bool asks = call->user && !acls_known(stage->core, entry, call->began);
    int rc = asks ? flush_grants(stage, call, entry) : 0;

    return rc ? rc : fetch_acls(stage->fetcher, call, entry);
}

/* Whether the entry has such an ACL; or, if the origin lacks it, whether it may inherit one. */
static int find_opaque(struct stage *stage, struct call *call, const struct entry *entry,
                       bool *opaque)
{
    struct entry holder = *entry;

    for (struct place place; !entry_is_there(stage->cache, holder.ino) &&
                             link_find(stage->cache, holder.ino, HERE, &place);)
        entry_get(stage->cache, place.dir, &holder);
    int rc = access_fetch_acls(stage, call, &holder);
    if (rc)
        return rc;
    struct acls acls = acls_of(stage->cache, &holder);
    free(acls.posix.bytes);
    *opaque = acls.opaque;
    return 0;
}

static int check_shared(struct stage *stage, struct call *call, const struct entry *entry, int mask)
{
    bool opaque = false;

    if (!call->uid || is_owner(call, entry) || call->uid == stage->core->owner)
        return 0;
    int rc = find_opaque(stage, call, entry, &opaque);
    if (rc || !opaque)
        return rc;
    /* Only root can ask as another user, and only about what the origin has. */
    if (stage->core->owner)
        return -EACCES;
    if (entry_is_there(stage->cache, entry->ino))
        return fetch_access(stage->fetcher, call, entry, mask);
    rc = flush_first(stage->flusher, call, entry->ino);
    return rc ? rc : -EACCES;
}

static int check(struct stage *stage, struct call *call, const struct entry *entry, int mask,
                 bool exactly)
{
    const struct core *core = stage->core;

    if (core->config.checks_access)
        return check_private(stage, call, entry, mask, exactly);
    if (!core->config.shared || !core->acls)
        return 0;
    bool cached = S_ISREG(entry->mode) && entry_complete(stage->cache, entry);
    int rc = cached ? 0 : flush_grants(stage, call, entry);
    if (rc || (S_ISDIR(entry->mode) && mask == X_OK && !origin_can(core, ORIGIN_OPAQUE_ACLS)))
        return rc;
    return check_shared(stage, call, entry, mask);
}

int access_check(struct stage *stage, struct call *call, const struct entry *entry, int mask)
{
    return check(stage, call, entry, mask, false);
}

int access_search(struct stage *stage, struct call *call, uint64_t ino, bool *alike)
{
    const struct core *core = stage->core;
    bool shared = core->config.shared && origin_can(core, ORIGIN_OPAQUE_ACLS), opaque = false;
    struct entry dir;

    *alike = true;
    if ((!core->config.shared && !core->config.checks_access) ||
        !entry_get(stage->cache, ino, &dir))
        return 0;
    int rc = shared ? find_opaque(stage, call, &dir, &opaque) : 0;
    *alike = !opaque;
    return rc ? rc : access_check(stage, call, &dir, X_OK);
}

int access_removal(struct stage *stage, const struct call *call, uint64_t ino,
                   const struct entry *entry)
{
    struct entry dir;

    return stage->core->config.checks_access && entry_get(stage->cache, ino, &dir) &&
                   dir.mode & S_ISVTX && !is_owner(call, &dir) && !is_owner(call, entry)
               ? -EPERM
               : 0;
}

int access_as_owner(const struct stage *stage, const struct call *call, const struct entry *entry)
{
    return !stage->core->config.checks_access || is_owner(call, entry) ? 0 : -EPERM;
}

bool access_keeps_setgid(const struct stage *stage, const struct call *call, gid_t gid)
{
    return !call->uid || user_in_group(call->user ? call->user : stage->core->self, gid);
}

int access_change(struct stage *stage, struct call *call, const struct entry *entry,
                  const struct change *change)
{
    unsigned set = change->set;
    bool times = set & (CHANGE_ATIME | CHANGE_MTIME) && !(set & CHANGE_SIZE);
    bool writes = (set & CHANGE_SIZE && !(set & CHANGE_BY_HANDLE)) ||
                  (times && set & CHANGE_TO_NOW && !is_owner(call, entry));

    if (stage->core->config.checks_access) {
        /* The kernel takes the set-id bits from a file that is written as if the writer did. */
        uint32_t dropped = (entry->mode ^ change->mode) & ~S_IFMT;
        bool only_set_id = dropped && !(dropped & ~(entry->mode & (S_ISUID | S_ISGID)));
        bool new_group = set & CHANGE_GID && change->gid != entry->gid;

        if ((set & CHANGE_UID && change->uid != entry->uid) ||
            (new_group && !user_in_group(stage->core->self, change->gid)))
            return -EPERM;
        if (!is_owner(call, entry) &&
            (set & (CHANGE_UID | CHANGE_GID) || (times && !(set & CHANGE_TO_NOW)) ||
             (set & CHANGE_MODE && !only_set_id)))
            return -EPERM;
        writes |= !is_owner(call, entry) && set & CHANGE_MODE;
    }
    return writes ? access_check(stage, call, entry, W_OK) : 0;
}

int op_access(struct stage *stage, struct call *call, uint64_t ino, int mask)
{
    struct entry entry;

    SERVING(stage, call);
    if (!entry_load(stage->inodes, ino, &entry) || entry.flags & ENTRY_DETACHED)
        return -ESTALE;
    return mask ? check(stage, call, &entry, mask, true) : 0;
}

int change_allowed(struct stage *stage, const struct call *call, enum rule_kind kind)
{
    if (stage->core->owner && call->uid != stage->core->owner)
        return -EACCES;
    return origin_can(stage->core, ORIGIN_WRITE) || kind == RULE_LOCAL ? 0 : -EROFS;
}

int entry_for_change(struct stage *stage, struct call *call, uint64_t ino, struct entry *entry,
                     struct rule *rule)
{
    if (!entry_load(stage->inodes, ino, entry) || entry->flags & ENTRY_DETACHED)
        return -ESTALE;
    *rule = entry_rule(stage->core, entry);
    if (entry->flags & ENTRY_FIXED)
        return -EROFS;
    int rc = change_allowed(stage, call, entry->names ? rule->kind : RULE_LOCAL);
    return rc ? rc : fetch_await_comparison(stage->fetcher, call, ino);
}
