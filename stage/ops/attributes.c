/* Changing attributes. */
#include "stage/ops/internal.h"

static int resize(struct stage *stage, struct call *call, struct entry *entry, uint64_t size)
{
    struct open_file *file = open_file_hold(stage->inodes, entry);
    bool alone = !open_info(stage->inodes, entry->ino).writers;

    if (alone)
        open_file_add_writer(file, entry);
    int rc = truncate_entry(stage, call, file, entry, size);
    if (alone)
        open_file_drop_writer(file, entry);
    open_file_release(file);
    return rc;
}

/* Returns `flag` if the origin can hold that attribute, and otherwise says once that it cannot. */
static uint32_t if_held(struct stage *stage, const struct rule *rule, unsigned can, uint32_t flag,
                        const char *what)
{
    if (origin_holds(stage, rule, can))
        return flag;
    if (origin_can(stage->core, ORIGIN_WRITE) && !(stage->warned & can))
        log_warning("%s cannot hold a file's %s; changes to it stay on this node",
                    stage->core->config.origin->name, what);
    stage->warned |= can;
    return 0;
}

/* Returns the flags of what the origin must be told. */
static uint32_t apply(struct stage *stage, const struct call *call, struct entry *entry,
                      const struct rule *rule, const struct change *change)
{
    uint32_t mode = change->set & CHANGE_DROP_SET_ID ? without_set_id(entry->mode) : entry->mode,
             flags = 0;

    if (change->set & CHANGE_DROP_SET_ID && !S_ISDIR(mode) &&
        !access_keeps_setgid(stage, call, entry->gid))
        mode &= ~S_ISGID;
    if (change->set & CHANGE_MODE) {
        mode = (entry->mode & S_IFMT) | (change->mode & ~S_IFMT);
        if (stage->core->config.checks_access && !access_keeps_setgid(stage, call, entry->gid))
            mode &= ~S_ISGID;
        acls_mode_chosen(stage->cache, entry->ino);
    }
    if (mode != entry->mode) {
        entry_mode_set_here(entry, mode);
        flags |= if_held(stage, rule, ORIGIN_MODES, ENTRY_NEW_MODE, "mode");
    }
    if ((change->set & CHANGE_UID && change->uid != entry->uid) ||
        (change->set & CHANGE_GID && change->gid != entry->gid)) {
        entry->uid = change->set & CHANGE_UID ? change->uid : entry->uid;
        entry->gid = change->set & CHANGE_GID ? change->gid : entry->gid;
        flags |= if_held(stage, rule, ORIGIN_OWNERS, ENTRY_NEW_OWNER, "owner");
    }
    if (change->set & CHANGE_ATIME)
        entry->atime = change->atime;
    if (change->set & CHANGE_MTIME) {
        entry->mtime = change->mtime;
        if (!S_ISDIR(entry->mode)) {
            flags |= if_held(stage, rule, ORIGIN_MTIMES, ENTRY_NEW_MTIME, "mtime");
        } else if (keeps_directory_times(stage)) {
            entry_dir_keeps_mtime(entry);
            flags |= ENTRY_NEW_MTIME;
        }
        open_file_set_mtime(stage->inodes, entry->ino, change->mtime);
    }
    return flags;
}

int attributes_changed(struct stage *stage, struct call *call, struct entry *entry,
                       const struct rule *rule, uint32_t flags)
{
    entry->ctime = clock_wall();
    entry_attrs_changed(entry, flags);
    if (flags || entry->flags & ENTRY_WITHHELD)
        flush_changed(stage->flusher, call, entry, rule);
    else
        entry_put(stage->cache, entry);
    if (rule->kind != RULE_THROUGH || entry->flags & ENTRY_WRITING)
        return 0;
    return flush_call(stage->flusher, call, entry->ino, 0, 0);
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

    passthrough_look(stage->inodes, ino);
    int rc = entry_for_change(stage, call, ino, &entry, &rule);
    rc = rc ? rc : fetch_entry(stage->fetcher, call, &entry, &rule, fresh_for_task(call, &rule));
    rc = rc ? rc : access_change(stage, call, &entry, change);
    rc = rc ? rc
            : flush_others_first(stage->flusher, call, ino,
                                 S_ISDIR(entry.mode) &&
                                     change->set & (CHANGE_MODE | CHANGE_UID | CHANGE_GID));
    if (!rc && change->set & CHANGE_SIZE)
        rc = direct_for_change(stage, call, ino, change->set & CHANGE_BY_HANDLE);
    /* The origin sets the times and the mode that go with it. */
    if (rc > 0)
        return direct_resize(stage, call, &entry, change->size, change->set & CHANGE_BY_HANDLE);
    if (!rc && change->set & CHANGE_SIZE)
        rc = S_ISREG(entry.mode) ? resize(stage, call, &entry, change->size) : -EINVAL;
    if (rc)
        return rc;
    bool at_once = change->set & CHANGE_MODE && unlocks(&entry, change->mode);
    rc = attributes_changed(stage, call, &entry, &rule, apply(stage, call, &entry, &rule, change));
    if (at_once && rule.kind != RULE_THROUGH)
        return flush_call_leniently(stage->flusher, call, ino);
    return rc;
}

int op_setattr(struct stage *stage, struct call *call, uint64_t ino, const struct change *change,
               struct found *found)
{
    struct entry entry;

    SERVING(stage, call);
    int rc = call->barrier ? flush_call_resume(call) : change_attributes(stage, call, ino, change);
    if (rc || !entry_load(stage->inodes, ino, &entry))
        return rc ? rc : -ESTALE;
    struct rule rule = entry_rule(stage->core, &entry);
    kernel_describe(stage->inodes, &entry, &rule, found);
    return 0;
}
