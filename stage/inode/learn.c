/* Takes what the origin has into the cache. A file that has changed there gets a new entry, so that
 * neither a handle nor the kernel's pages can mix two versions. Nothing unflushed is ever dropped.
 */
#include <string.h>

#include "stage/inode/internal.h"

void learn_unknown(struct inodes *inodes, const struct place *place)
{
    struct entry dir;

    place_forget_answer(inodes, place);
    miss_revoke(inodes, place);
    if (entry_get(inodes->cache, place->dir, &dir)) {
        entry_dir_lacks_names(&dir);
        entry_put(inodes->cache, &dir);
    }
}

void learn_own_change(struct inodes *inodes, uint64_t ino, int64_t ctime)
{
    struct entry dir;

    if (!entry_get(inodes->cache, ino, &dir) || !S_ISDIR(dir.mode) || (int64_t)dir.sent >= ctime)
        return;
    dir.sent = ctime;
    entry_put(inodes->cache, &dir);
}

static void learn_times(struct entry *entry, const struct origin_stat *st)
{
    const struct version *version = &st->version, *seen = &entry->seen;
    bool first = !seen->mode, dir = S_ISDIR(version->mode);
    bool moved = first || seen->mtime != version->mtime;
    bool restamped = first || (seen->stamp && seen->stamp != version->stamp);

    if (restamped)
        entry_xattrs_outdated(entry);
    /* The calls that this node's flushes stand for have moved a directory's times already. */
    if (dir && !first && (st->ctime <= (int64_t)entry->sent || entry->flags & ENTRY_INTENT))
        return;
    if (first)
        entry->atime = version->mtime;
    if (restamped)
        entry->ctime = st->ctime;
    /* A directory that is merged keeps a time that was set here. */
    if (!moved || (dir && first && entry->flags & ENTRY_NEW_MTIME))
        return;
    entry->mtime = version->mtime;
    if (dir) {
        entry->size = version->size;
        entry_dir_changed_there(entry);
    }
}

void learn_attributes(struct entry *entry, const struct origin_stat *st)
{
    const struct version *version = &st->version, *seen = &entry->seen;
    bool first = !seen->mode, device = S_ISCHR(version->mode) || S_ISBLK(version->mode);

    /* What the origin could not keep stays as it was set here, until the origin's changes. */
    if (!(entry->flags & ENTRY_NEW_MODE) && (first || seen->mode != version->mode))
        entry_mode_set_there(entry, version->mode);
    if (!(entry->flags & ENTRY_NEW_OWNER) &&
        (first || seen->uid != version->uid || seen->gid != version->gid)) {
        entry->uid = version->uid;
        entry->gid = version->gid;
    }
    learn_times(entry, st);
    if (!S_ISDIR(version->mode)) {
        entry->size = device ? st->rdev : version->size;
        entry->sent = version->size;
    }
    entry->seen = version_renewed(seen, *version, entry->names);
    entry_stated(entry, st->fixed, st->whole);
}

/* Takes a name here from an entry that the origin no longer has. */
static void detach(struct inodes *inodes, struct entry *entry, const struct place *place)
{
    entry_unname(inodes->cache, entry, place);
    if (!entry->names)
        entry_detached(entry);
    if (kernel_knows(inodes, entry->ino)) {
        kernel_drop_attributes(inodes, entry->ino);
        kernel_drop_name(inodes, place);
    }
}

static void settle(struct inodes *inodes, const struct entry *entry)
{
    entry_put(inodes->cache, entry);
    inodes->events.learned(inodes->events.context, entry->ino);
    cache_checkpoint(inodes->cache);
}

static void lose_directory(struct inodes *inodes, uint64_t ino);

/* Drops what is clean in a directory; with `all`, new directories that hold no file too. */
static void lose_children(struct inodes *inodes, uint64_t dir, bool all)
{
    struct entry entry;
    struct slot slot;

    for (struct place place = {dir}; slot_next(inodes->cache, &place, &slot);) {
        if (slot.there)
            learn_gone(inodes, &place);
        if (slot.here == slot.there ||
            !entry_load(inodes, slot_get(inodes->cache, &place).here, &entry))
            continue;
        if (S_ISDIR(entry.mode) && !entry_is_there(inodes->cache, entry.ino) &&
            (all || packed_now(&entry))) {
            lose_directory(inodes, entry.ino);
        } else if (packed_durably(inodes, &entry)) {
            detach(inodes, &entry, &place);
            settle(inodes, &entry);
        }
    }
    if (entry_get(inodes->cache, dir, &entry)) {
        entry_dir_unlisted(&entry);
        entry_put(inodes->cache, &entry);
    }
}

static void lose_directory(struct inodes *inodes, uint64_t ino)
{
    struct place place;
    struct entry dir;

    lose_children(inodes, ino, true);
    if (!entry_get(inodes->cache, ino, &dir))
        return;
    if (link_find(inodes->cache, ino, THERE, &place))
        slot_set(inodes->cache, &place, THERE, 0);
    bool stays = entry_has_children(inodes->cache, ino, HERE);
    entry_dir_gone_there(&dir, stays);
    if (stays)
        dir.checked = clock_now();
    else if (link_find(inodes->cache, ino, HERE, &place))
        detach(inodes, &dir, &place);
    settle(inodes, &dir);
}

/* Takes a name there from a file. Its other names are judged when they are looked up. */
static void lose_file(struct inodes *inodes, struct entry *entry, const struct place *place)
{
    bool unflushed = entry->flags & (ENTRY_DIRTY | ENTRY_WRITING | ENTRY_INTENT | ENTRY_SPILLED);
    struct place other;

    if (slot_get(inodes->cache, place).here == entry->ino && !unflushed)
        detach(inodes, entry, place);
    slot_set(inodes->cache, place, THERE, 0);
    if (entry_is_there(inodes->cache, entry->ino) || !entry->names) {
        settle(inodes, entry);
        return;
    }
    if (unflushed || entry_complete(inodes->cache, entry)) {
        entry_copy_gone(entry);
        /* A log goes on with its new lines; anything else is written anew. */
        if (entry_rule(inodes->core, entry).kind != RULE_LOG)
            entry->sent = 0;
        entry_body_is_only_copy(entry);
    } else {
        auto_free char *path = entry_path_any(inodes->cache, entry->ino);
        inodes->events.conflict(
            inodes->events.context, entry->ino, path,
            "the file that was moved or linked to this name is gone from the origin");
        while (link_find(inodes->cache, entry->ino, HERE, &other))
            detach(inodes, entry, &other);
    }
    settle(inodes, entry);
}

void learn_gone(struct inodes *inodes, const struct place *place)
{
    struct entry entry;

    place_forget_answer(inodes, place);
    if (!entry_load(inodes, slot_get(inodes->cache, place).there, &entry))
        return;
    if (S_ISDIR(entry.mode)) {
        lose_directory(inodes, entry.ino);
    } else {
        entry.seen.stamp = 0; /* losing a link moves the ctime */
        lose_file(inodes, &entry, place);
    }
}

void learn_all_gone(struct inodes *inodes, uint64_t ino)
{
    for (struct place place; link_find(inodes->cache, ino, THERE, &place);) {
        learn_gone(inodes, &place);
        learn_unknown(inodes, &place);
    }
}

static void enter(struct inodes *inodes, struct entry *entry, const struct place *place)
{
    miss_revoke(inodes, place);
    entry_name(inodes->cache, entry, place);
    entry_name_there(inodes, entry->ino, place);
    entry_put(inodes->cache, entry);
}

void learn_name(struct inodes *inodes, const struct place *place, uint32_t type)
{
    struct slot slot = slot_get(inodes->cache, place);
    struct entry entry;

    if (type && slot.here == slot.there && entry_get(inodes->cache, slot.here, &entry) &&
        (entry.mode & S_IFMT) != type && entry_follows_origin(inodes, &entry)) {
        learn_gone(inodes, place);
        slot = slot_get(inodes->cache, place);
    }
    if (slot.here || slot.there)
        return;
    entry = entry_new(inodes, type, 0, 0);
    entry_born_there(&entry);
    enter(inodes, &entry, place);
}

/* The entry that already stands for this object under another name. */
static bool find_twin(struct inodes *inodes, const struct version *version, struct entry *twin)
{
    return version->nlink > 1 && version->id && !S_ISDIR(version->mode) &&
           entry_load(inodes, entry_with_id(inodes->cache, version->id), twin) &&
           version_same(&twin->seen, version) && !(twin->flags & (ENTRY_INTENT | ENTRY_DETACHED)) &&
           entry_is_there(inodes->cache, twin->ino) && twin->names;
}

/* Whether another entry stands for this one's object, as when a link that another node has made or
 * moved was met under its new name first. An open entry stays, for its readers. */
static bool yields_to_twin(struct inodes *inodes, const struct entry *entry,
                           const struct version *version)
{
    struct entry twin;

    return find_twin(inodes, version, &twin) && twin.ino != entry->ino &&
           !open_file_find(inodes, entry->ino);
}

static void confirm(struct inodes *inodes, struct entry *entry, const struct origin_stat *st,
                    const char *target, int64_t time)
{
    if (target && entry->flags & ENTRY_UNSTATED)
        blob_put(inodes->cache, BLOB_TARGET, entry->ino, target, strlen(target));
    learn_attributes(entry, st);
    sparse_learn(inodes->cache, entry, st);
    entry->checked = time;
    entry_put(inodes->cache, entry);
}

static void confirm_directory(struct inodes *inodes, uint64_t ino, const struct origin_stat *st,
                              int64_t time)
{
    struct entry dir;

    if (entry_get(inodes->cache, ino, &dir) && dir.seen.mode &&
        !version_same_id(&dir.seen, &st->version))
        lose_children(inodes, ino, false);
    if (entry_get(inodes->cache, ino, &dir))
        confirm(inodes, &dir, st, NULL, time);
}

/* Returns whether a packed file stands. It gives way to what `unpack` would make or keep. */
static bool learn_packed(struct inodes *inodes, const struct place *place, struct entry *entry,
                         const struct origin_stat *st, int64_t time)
{
    bool unpacked = st && packed_yields_to(entry, st) && entry_follows_origin(inodes, entry);

    entry->checked = entry->checked > time ? entry->checked : time;
    if (unpacked)
        detach(inodes, entry, place);
    settle(inodes, entry);
    return !unpacked;
}

/* A directory made here merges with one of its name at the origin. */
static void learn_local(struct inodes *inodes, const struct place *place, struct entry *dir,
                        const struct origin_stat *st, int64_t time)
{
    if (!S_ISDIR(dir->mode) || entry_is_there(inodes->cache, dir->ino))
        return;
    dir->checked = dir->checked > time ? dir->checked : time;
    if (st && S_ISDIR(st->version.mode) && !(dir->flags & (ENTRY_EXCLUSIVE | ENTRY_INTENT))) {
        entry_name_there(inodes, dir->ino, place);
        entry_dir_found_there(dir);
        /* What was set on ours must not land on another user's. */
        if (origin_can(inodes->core, ORIGIN_OWNERS) && st->version.uid != dir->uid)
            entry_changes_need_no_step(dir, ENTRY_CHANGES);
        learn_attributes(dir, st);
    } else if (dir->flags & ENTRY_LOST && !entry_has_children(inodes->cache, dir->ino, HERE)) {
        detach(inodes, dir, place);
        if (!st)
            place_note_answer(inodes, place, time);
    }
    settle(inodes, dir);
}

/* Makes room in a log for what others have appended. Returns whether that is all that happened. */
static bool follow_log(struct inodes *inodes, struct entry *entry, const struct version *now)
{
    struct version log = version_growing(entry->seen);
    struct open_file *file = open_file_find(inodes, entry->ino);

    if (!S_ISREG(entry->mode) || now->size <= log.size || !version_same(&log, now) ||
        entry_rule(inodes->core, entry).kind != RULE_LOG)
        return false;
    if (file)
        return open_file_extend(file, entry, now->size);
    entry_renew_log(inodes, entry);
    return true;
}

bool entry_may_follow(const struct inodes *inodes, const struct entry *entry)
{
    const uint32_t ours = ENTRY_DIRTY | ENTRY_INTENT | ENTRY_SPILLED;
    const uint32_t diverged_log = ENTRY_APPENDED | ENTRY_DIVERGED;
    const struct open_file *file = open_file_find(inodes, entry->ino);

    return S_ISREG(entry->mode) && entry->seen.mode && !(entry->flags & ours) &&
           (entry->flags & diverged_log) != diverged_log && source_is_plain(entry) &&
           !(file && (file->direct || file->evicted || (file->passthrough.on && file->writers)));
}

/* Whether an open may be under way: the kernel asks again between its lookup and its open, and
 * tries only twice. */
static bool about_to_open(struct inodes *inodes, const struct entry *entry, int64_t time)
{
    return entry->checked > time - SECOND && kernel_knows(inodes, entry->ino) &&
           !kernel_has_read(inodes, entry->ino);
}

/* An open file that was touched or has grown is worth comparing. So is any whose version came too
 * early to show a change. */
static bool needs_comparing(struct inodes *inodes, const struct entry *entry,
                            const struct origin_stat *st, int64_t time)
{
    if (!st || !S_ISREG(st->version.mode) || !version_same_id(&st->version, &entry->seen) ||
        entry->checked > time)
        return false;
    bool same = version_same(&entry->seen, &st->version);
    if (same ? !(entry->flags & ENTRY_BODY) || !unsettled_find(inodes->cache, entry, NULL)
             : !(open_info(inodes, entry->ino).opens || about_to_open(inodes, entry, time)) ||
                   entry_rule(inodes->core, entry).kind == RULE_LOG)
        return false;
    return entry_may_follow(inodes, entry) && entry_follows_origin(inodes, entry);
}

/* Returns whether the entry that has the name on both sides stands. */
static bool learn_known(struct inodes *inodes, const struct place *place, struct entry *entry,
                        const struct origin_stat *st, const char *target, int64_t time)
{
    bool same_type = st && !((entry->mode ^ st->version.mode) & S_IFMT);

    if (entry->names > 1)
        place_note_answer(inodes, place, time);
    if (entry->checked > time || !entry_follows_origin(inodes, entry))
        return true;
    if (open_info(inodes, entry->ino).direct)
        return learn_direct_name(inodes, entry, st, time);
    if (same_type && !(entry->flags & ENTRY_UNSTATED) && follow_log(inodes, entry, &st->version)) {
        confirm(inodes, entry, st, NULL, time);
        return true;
    }
    if (same_type && S_ISDIR(entry->mode))
        confirm_directory(inodes, entry->ino, st, time);
    else if (same_type && !yields_to_twin(inodes, entry, &st->version) &&
             (entry->flags & ENTRY_UNSTATED ||
              (version_same(&entry->seen, &st->version) && !(entry->flags & ENTRY_DIVERGED))))
        confirm(inodes, entry, st, target, time);
    else
        return false;
    return true;
}

static void take_stat(struct inodes *inodes, const struct place *place,
                      const struct origin_stat *st, const char *target, int64_t time)
{
    struct entry entry;

    if (!place->dir) {
        confirm_directory(inodes, ROOT, st, time);
        return;
    }
    struct slot slot = slot_get(inodes->cache, place);
    if (slot.here == slot.there && entry_load(inodes, slot.here, &entry)) {
        if (learn_known(inodes, place, &entry, st, target, time))
            return;
        /* If the name still leads to the object, no lost link explains a new ctime. */
        if (st && S_ISREG(entry.mode) && entry.names > 1 && st->version.id == entry.seen.id)
            lose_file(inodes, &entry, place);
        else
            learn_gone(inodes, place);
        slot = slot_get(inodes->cache, place);
    }
    if (slot.there)
        return;
    if (entry_load(inodes, slot.here, &entry) && packed_now(&entry) && !S_ISDIR(entry.mode)) {
        if (learn_packed(inodes, place, &entry, st, time))
            return;
        slot.here = 0;
    }
    if (entry_load(inodes, slot.here, &entry)) {
        learn_local(inodes, place, &entry, st, time);
    } else if (!st) {
        place_note_answer(inodes, place, time);
    } else if (find_twin(inodes, &st->version, &entry)) {
        entry.seen = st->version;
        enter(inodes, &entry, place);
        place_note_answer(inodes, place, time);
    } else {
        entry = entry_new(inodes, st->version.mode, 0, 0);
        entry_born_there(&entry);
        miss_revoke(inodes, place);
        entry_name(inodes->cache, &entry, place);
        entry_name_there(inodes, entry.ino, place);
        confirm(inodes, &entry, st, target, time);
    }
}

uint64_t learn_stat(struct inodes *inodes, const struct place *place, const struct origin_stat *st,
                    const char *target, int64_t time)
{
    struct slot slot = place->dir ? slot_get(inodes->cache, place) : (struct slot){0};
    struct entry entry;

    if (slot.here != slot.there || !entry_load(inodes, slot.here, &entry) ||
        !needs_comparing(inodes, &entry, st, time)) {
        take_stat(inodes, place, st, target, time);
        return 0;
    }
    if (entry.names > 1)
        place_note_answer(inodes, place, time);
    return entry.ino;
}

bool learn_followed(struct open_file *file, struct entry *entry, const struct origin_stat *st,
                    struct range gap, int64_t checked)
{
    struct inodes *inodes = file->inodes;
    uint64_t size = st->version.size;

    open_file_drain(file);
    /* After a kill, a clean body of the wrong size is dropped. */
    if (size != entry->size && ftruncate(file->fd, (off_t)size) < 0)
        return false;
    gap_remove(inodes->cache, entry->ino, (struct range){size, UINT64_MAX});
    if (gap.start < gap.end)
        gap_add(inodes->cache, entry->ino, gap);
    if (!entry->names && !version_same(&entry->seen, &st->version))
        entry_diverged(entry);
    learn_attributes(entry, st);
    entry->checked = checked > entry->checked ? checked : entry->checked;
    entry_put(inodes->cache, entry);
    file->size = size;
    file->mtime = entry->mtime;
    file->complete = entry_complete(inodes->cache, entry);
    kernel_drop_attributes(inodes, entry->ino);
    return true;
}
