/* Making, linking, removing and renaming. Each changes names here, and leaves the rest to the
 * flusher; under `through` it then waits for that.
 */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "stage/ops/internal.h"

/* A name that a call is about to change. */
struct site {
    struct place place;
    struct rule rule;
    struct entry entry; /* ino is 0 if the name is free */
    bool alike;         /* see access_search() */
    bool unanswered;    /* see fetch_namesake() */
};

static int check_directory(struct stage *stage, struct call *call, const struct entry *dir,
                           bool *alike)
{
    int rc = access_search(stage, call, dir->ino, alike);

    rc = rc ? rc : access_check(stage, call, dir, W_OK | X_OK);
    return rc ? rc : flush_others_first(stage->flusher, call, dir->ino, false);
}

/* What is put in a directory may get an ACL from it, or must be kept from that. */
static int know_acls(struct stage *stage, struct call *call, uint64_t ino)
{
    struct entry dir;

    return stage->core->acls && entry_get(stage->cache, ino, &dir)
               ? access_fetch_acls(stage, call, &dir)
               : 0;
}

static int find_site(struct stage *stage, struct call *call, uint64_t dir, const char *name,
                     bool for_directory, struct site *site)
{
    struct entry parent;

    if (strlen(name) > NAME_MAX)
        return -ENAMETOOLONG;
    site->place = place_of(dir, name);
    if (name_hidden(name) || place_is_for_pack(stage->core, &site->place))
        return -EPERM;
    if (!entry_get(stage->cache, dir, &parent) || parent.flags & ENTRY_DETACHED)
        return -ESTALE;
    if (!parent.names)
        return -ENOENT;
    site->unanswered = false;
    if (entry_load(stage->inodes, slot_get(stage->cache, &site->place).here, &site->entry))
        for_directory = S_ISDIR(site->entry.mode);
    else
        site->entry.ino = 0;
    site->rule = place_rule(stage->core, &site->place, for_directory);
    int rc = change_allowed(stage, call, site->rule.kind);
    return rc ? rc : check_directory(stage, call, &parent, &site->alike);
}

/* Checks that what has the name may lose it. */
static int check_loser(struct stage *stage, struct call *call, struct site *site)
{
    int rc = fetch_name(stage->fetcher, call, &site->place, &site->rule,
                        fresh_for_task(call, &site->rule), &site->entry);

    rc = rc ? rc : access_removal(stage, call, site->place.dir, &site->entry);
    return rc ? rc : site->entry.flags & ENTRY_FIXED ? -EROFS : 0;
}

static int check_removal(struct stage *stage, struct call *call, struct site *site, bool directory)
{
    int rc = check_loser(stage, call, site);

    if (rc)
        return rc;
    if (!S_ISDIR(site->entry.mode))
        return directory ? -ENOTDIR : fetch_before_loss(stage, call, &site->entry);
    if (!directory)
        return -EISDIR;
    rc = fetch_listing(stage->fetcher, call, site->entry.ino);
    return rc ? rc : entry_has_children(stage->cache, site->entry.ino, HERE) ? -ENOTEMPTY : 0;
}

static void touch_directory(struct stage *stage, uint64_t ino)
{
    struct entry dir;

    if (!entry_get(stage->cache, ino, &dir))
        return;
    dir.mtime = dir.ctime = clock_wall();
    entry_put(stage->cache, &dir);
}

static void changed(struct stage *stage, struct call *call, struct entry *entry,
                    const struct rule *rule)
{
    entry->ctime = clock_wall();
    flush_changed(stage->flusher, call, entry, entry->names == 1 ? rule : NULL);
}

static void take_name(struct stage *stage, struct call *call, struct site *site)
{
    open_file_set_last_dir(stage->inodes, site->entry.ino,
                           site->rule.kind == RULE_LOCAL ? 0 : site->place.dir);
    entry_unname(stage->cache, &site->entry, &site->place);
    changed(stage, call, &site->entry, NULL);
}

static int origin_can_hold(const struct stage *stage, const struct rule *rule, unsigned can)
{
    return !can || rule->kind == RULE_LOCAL || origin_holds(stage, rule, can) ? 0 : -EPERM;
}

static unsigned type_needs(uint32_t mode)
{
    if (S_ISREG(mode) || S_ISDIR(mode) || S_ISFIFO(mode) || S_ISSOCK(mode))
        return 0;
    return S_ISLNK(mode) ? ORIGIN_SYMLINKS : ORIGIN_SPECIAL_FILES;
}

static struct entry make_entry(struct stage *stage, const struct call *call,
                               const struct site *site, const struct making *making)
{
    struct entry entry = entry_new(stage->inodes, making->mode, call->uid, call->gid), parent = {0};

    entry_get(stage->cache, site->place.dir, &parent);
    if (parent.mode & S_ISGID) {
        entry.gid = parent.gid;
        entry.mode |= S_ISDIR(entry.mode) ? S_ISGID : 0;
    }
    entry_born_here(&entry);
    acls_inherit(stage->core, &parent, &entry, making->umask);
    if (S_ISDIR(entry.mode)) {
        /* Under `through` a directory is a lock, and its time is the origin's own. */
        if (keeps_directory_times(stage) && site->rule.kind != RULE_THROUGH)
            entry_dir_keeps_mtime(&entry);
        entry.size = 4096;
        entry.checked = known_absent(stage->inodes, &parent, &site->place);
    } else if (!S_ISREG(entry.mode)) {
        entry.size = making->target ? strlen(making->target) : making->rdev;
    }
    return entry;
}

static int present(struct stage *stage, struct call *call, struct entry *entry,
                   const struct site *site, struct opening *opening, struct found *found)
{
    int rc = opening ? open_entry(stage, call, entry, &site->rule, opening) : 0;

    if (rc)
        return rc;
    kernel_describe(stage->inodes, entry, &site->rule, found);
    found->name_lease = site->alike ? found->name_lease : 0;
    kernel_refer(stage->inodes, entry->ino);
    return 0;
}

/* The end of a call that has waited for the origin to take its new name. */
static int present_flushed(struct stage *stage, struct call *call, int rc, struct opening *opening,
                           struct found *found)
{
    struct site site = {0};

    if (rc == PARKED)
        return rc;
    if (!entry_load(stage->inodes, call->ino, &site.entry) || !site.entry.names)
        return rc ? rc : -EEXIST;
    if (rc && site.entry.flags & ENTRY_EXCLUSIVE &&
        link_find(stage->cache, call->ino, HERE, &site.place))
        take_name(stage, call, &site);
    site.rule = entry_rule(stage->core, &site.entry);
    return rc ? rc : present(stage, call, &site.entry, &site, opening, found);
}

int op_make(struct stage *stage, struct call *call, uint64_t dir, const char *name,
            const struct making *making, struct found *found)
{
    struct opening *opening = making->opening;
    bool exclusive = !opening || opening->flags & O_EXCL;
    struct site site;

    SERVING(stage, call);
    if (opening)
        opening->flags = (opening->flags | O_CREAT) & ~O_TRUNC;
    if (call->barrier)
        return present_flushed(stage, call, flush_call_resume(call), opening, found);
    int rc = find_site(stage, call, dir, name, S_ISDIR(making->mode), &site);
    rc = rc ? rc : origin_can_hold(stage, &site.rule, type_needs(making->mode));
    if (rc)
        return rc;
    if (site.entry.ino)
        return exclusive ? -EEXIST : -ESTALE;
    if (!S_ISLNK(making->mode) && (rc = know_acls(stage, call, dir)))
        return rc;
    if ((rc = space_claim_name(stage->space, call)))
        return rc;
    site.entry = make_entry(stage, call, &site, making);
    bool through = site.rule.kind == RULE_THROUGH && exclusive;
    if (through)
        entry_require_free_name(&site.entry);
    if (making->target)
        blob_put(stage->cache, BLOB_TARGET, site.entry.ino, making->target, site.entry.size);
    entry_name(stage->cache, &site.entry, &site.place);
    touch_directory(stage, dir);
    fetch_listing_ahead(stage->fetcher, call, dir, &site.rule);
    flush_changed(stage->flusher, call, &site.entry, &site.rule);
    if (through) {
        call->ino = site.entry.ino;
        return present_flushed(stage, call, flush_call(stage->flusher, call, call->ino, 0, 0),
                               opening, found);
    }
    rc = present(stage, call, &site.entry, &site, opening, found);
    if (rc)
        take_name(stage, call, &site);
    return rc;
}

int op_make_unnamed(struct stage *stage, struct call *call, uint64_t dir,
                    const struct making *making, struct found *found)
{
    struct site site;

    SERVING(stage, call);
    making->opening->flags = (making->opening->flags | O_CREAT) & ~O_TRUNC;
    /* It has the rule of whatever is in the directory. */
    int rc = find_site(stage, call, dir, "\1", false, &site);
    rc = rc ? rc : know_acls(stage, call, dir);
    rc = rc ? rc : space_claim_name(stage->space, call);
    if (rc)
        return rc;
    site.entry = make_entry(stage, call, &site, making);
    entry_put(stage->cache, &site.entry);
    rc = present(stage, call, &site.entry, &site, making->opening, found);
    if (rc)
        return rc;
    open_file_set_last_dir(stage->inodes, site.entry.ino, site.rule.kind == RULE_LOCAL ? 0 : dir);
    return 0;
}

static bool hard_links_are_protected(void)
{
    auto_close int fd = open("/proc/sys/fs/protected_hardlinks", O_RDONLY | O_CLOEXEC);
    char setting;

    return fd < 0 || read(fd, &setting, 1) != 1 || setting != '0';
}

/* The kernel checks the type and the set-id bits of another user's file in any case. */
static int check_link_source(struct stage *stage, struct call *call, const struct entry *entry)
{
    int rc = call->uid == entry->uid ? 0 : access_check(stage, call, entry, R_OK | W_OK);

    return rc != -EACCES ? rc : hard_links_are_protected() ? -EPERM : 0;
}

int op_link(struct stage *stage, struct call *call, uint64_t ino, uint64_t dir, const char *name,
            struct found *found)
{
    struct entry entry;
    struct rule rule;
    struct site site;

    SERVING(stage, call);
    if (call->barrier)
        return present_flushed(stage, call, flush_call_resume(call), NULL, found);
    int rc = find_site(stage, call, dir, name, false, &site);
    rc = rc ? rc : entry_for_change(stage, call, ino, &entry, &rule);
    if (!rc && rule.kind != RULE_LOCAL && entry.names)
        rc = origin_can_hold(stage, &site.rule, ORIGIN_HARD_LINKS);
    rc = rc ? rc : origin_can_hold(stage, &site.rule, type_needs(entry.mode));
    rc = rc ? rc : check_link_source(stage, call, &entry);
    rc = rc ? rc : flush_others_first(stage->flusher, call, ino, false);
    rc = rc ? rc : know_acls(stage, call, dir);
    if (rc)
        return rc;
    /* The kernel links a file without a name only if it was made so. */
    if (site.entry.ino || (!entry.names && !open_info(stage->inodes, ino).opens))
        return site.entry.ino ? -EEXIST : -ENOENT;
    if ((rc = space_claim_name(stage->space, call)))
        return rc;
    entry_name(stage->cache, &entry, &site.place);
    touch_directory(stage, dir);
    changed(stage, call, &entry, NULL);
    call->ino = ino;
    if (site.rule.kind == RULE_THROUGH)
        return present_flushed(stage, call, flush_call(stage->flusher, call, ino, 0, 0), NULL,
                               found);
    return present(stage, call, &entry, &site, NULL, found);
}

int op_remove(struct stage *stage, struct call *call, uint64_t dir, const char *name,
              bool directory)
{
    struct site site;

    SERVING(stage, call);
    if (call->barrier)
        return flush_call_resume(call);
    int rc = find_site(stage, call, dir, name, directory, &site);
    rc = rc ? rc : site.entry.ino ? check_removal(stage, call, &site, directory) : -ESTALE;
    if (!rc && site.entry.names > 1)
        rc = flush_others_first(stage->flusher, call, site.entry.ino, false);
    if (!rc && directory)
        rc = flush_others_first(stage->flusher, call, site.entry.ino, true);
    rc = rc ? rc : locks_before_removal(stage, call, site.entry.ino);
    if (rc)
        return rc;
    uint64_t there = slot_get(stage->cache, &site.place).there;
    touch_directory(stage, dir);
    take_name(stage, call, &site);
    /* The origin may still have an older file under the name. */
    if (there && there != site.entry.ino && flush_is_pending(stage->flusher, there))
        flush_involved(stage->flusher, call, there);
    return site.rule.kind == RULE_THROUGH
               ? flush_call(stage->flusher, call, site.entry.ino, there, 0)
               : 0;
}

/* What cannot follow a rename is refused as it is between filesystems, so that mv copies it. */
static int check_move(struct stage *stage, const struct entry *entry, const struct rule *to)
{
    if (packed_in_place(entry) ||
        (direct_is(stage, entry->ino) && (to->kind == RULE_LOCAL || to->kind == RULE_LOG)))
        return -EXDEV;
    if (to->kind != RULE_LOCAL)
        return origin_can_hold(stage, to, type_needs(entry->mode));
    if (!entry_is_there(stage->cache, entry->ino))
        return 0;
    return S_ISDIR(entry->mode) ||
                   (entry->size > stage->core->fetch_limit && !entry_complete(stage->cache, entry))
               ? -EXDEV
               : 0;
}

/* What other nodes have put in a directory of that name must move with it. */
static int prepare_move(struct stage *stage, struct call *call, struct site *site, uint64_t new_dir)
{
    const struct entry *entry = &site->entry;
    bool dir = S_ISDIR(entry->mode);
    int rc = dir && new_dir != site->place.dir ? access_check(stage, call, entry, W_OK) : 0;

    rc = rc || !dir ? rc : fetch_namesake(stage->fetcher, call, entry, &site->unanswered);
    rc = rc ? rc : flush_others_first(stage->flusher, call, entry->ino, dir);
    return rc || entry_is_there(stage->cache, entry->ino) ? rc : know_acls(stage, call, new_dir);
}

static int check_rename(struct stage *stage, struct call *call, struct site *from, struct site *to,
                        unsigned flags)
{
    if (!from->entry.ino || (flags & RENAME_EXCHANGE && !to->entry.ino))
        return -ESTALE;
    if (flags & RENAME_NOREPLACE && to->entry.ino)
        return -EEXIST;
    int rc = check_loser(stage, call, from);
    if (!rc && flags & RENAME_EXCHANGE) {
        rc = check_loser(stage, call, to);
        rc = rc ? rc : check_move(stage, &to->entry, &from->rule);
        rc = rc ? rc : prepare_move(stage, call, to, from->place.dir);
    } else if (!rc && to->entry.ino) {
        rc = check_removal(stage, call, to, S_ISDIR(from->entry.mode));
    }
    rc = rc ? rc : check_move(stage, &from->entry, &to->rule);
    rc = rc ? rc : prepare_move(stage, call, from, to->place.dir);
    return rc ? rc : space_claim_name(stage->space, call);
}

int op_rename(struct stage *stage, struct call *call, uint64_t dir, const char *name,
              uint64_t new_dir, const char *new_name, unsigned flags)
{
    struct site from, to;

    if (flags & ~(RENAME_NOREPLACE | RENAME_EXCHANGE))
        return -EINVAL;
    SERVING(stage, call);
    if (call->barrier)
        return flush_call_resume(call);
    int rc = find_site(stage, call, dir, name, false, &from);
    bool directory = !rc && from.entry.ino && S_ISDIR(from.entry.mode);
    rc = rc ? rc : find_site(stage, call, new_dir, new_name, directory, &to);
    rc = rc ? rc : check_rename(stage, call, &from, &to, flags);
    if (rc || from.entry.ino == to.entry.ino)
        return rc;
    uint64_t older = slot_get(stage->cache, &from.place).there;
    if (from.unanswered)
        flush_check_old_name(stage->flusher, from.entry.ino);
    if (to.unanswered)
        flush_check_old_name(stage->flusher, to.entry.ino);
    entry_unname(stage->cache, &from.entry, &from.place);
    if (to.entry.ino && !(flags & RENAME_EXCHANGE))
        open_file_set_last_dir(stage->inodes, to.entry.ino,
                               to.rule.kind == RULE_LOCAL ? 0 : new_dir);
    if (to.entry.ino)
        entry_unname(stage->cache, &to.entry, &to.place);
    entry_name(stage->cache, &from.entry, &to.place);
    if (flags & RENAME_EXCHANGE)
        entry_name(stage->cache, &to.entry, &from.place);
    touch_directory(stage, dir);
    if (new_dir != dir)
        touch_directory(stage, new_dir);
    fetch_listing_ahead(stage->fetcher, call, new_dir, &to.rule);
    changed(stage, call, &from.entry, flags & RENAME_EXCHANGE ? NULL : &to.rule);
    if (to.entry.ino)
        changed(stage, call, &to.entry, NULL);
    if (to.entry.ino && !to.entry.names)
        flush_renamed_over(stage->flusher, to.entry.ino);
    if (older && older != from.entry.ino && flush_is_pending(stage->flusher, older))
        flush_involved(stage->flusher, call, older);
    bool other_directory = flags & RENAME_EXCHANGE && S_ISDIR(to.entry.mode);
    if (directory)
        flush_directory_moved(stage->flusher, from.entry.ino);
    if (other_directory)
        flush_directory_moved(stage->flusher, to.entry.ino);
    if (directory || other_directory)
        misses_review(stage->inodes);
    if (from.alike && !to.alike)
        kernel_drop_name(stage->inodes, &to.place);
    if (from.rule.kind != RULE_THROUGH && to.rule.kind != RULE_THROUGH)
        return 0;
    return flush_call(stage->flusher, call, from.entry.ino, to.entry.ino, older);
}
