/* Takes what the origin has into the cache. A file that has changed there gets a new entry, so that
 * neither a handle nor the kernel's pages can mix two versions. Nothing unflushed is ever dropped.
 */
#include <string.h>

#include "stage/flush.h"

#define MOST_ASKED 65536

uint64_t place_hash(const struct place *place)
{
    uint64_t hash = text_hash(0, &place->dir, sizeof place->dir);

    return text_hash(hash, place->name, strlen(place->name)) | 1;
}

static void note_asked(struct stage *stage, const struct place *place, int64_t time)
{
    if (stage->asked.count >= MOST_ASKED)
        map_clear(&stage->asked);
    struct map_slot *slot = map_put(&stage->asked, place_hash(place));
    if ((int64_t)slot->number < time)
        slot->number = time;
}

void learn_unknown(struct stage *stage, const struct place *place)
{
    struct entry dir;

    map_remove(&stage->asked, place_hash(place));
    if (entry_get(stage->cache, place->dir, &dir)) {
        dir.flags = (dir.flags & ~ENTRY_LISTED) | ENTRY_EVICTED;
        entry_put(stage->cache, &dir);
    }
}

void learn_attributes(struct entry *entry, const struct origin_stat *st)
{
    const struct version *version = &st->version, *seen = &entry->seen;
    bool first = !seen->mode, device = S_ISCHR(version->mode) || S_ISBLK(version->mode);

    /* What the origin could not keep stays as it was set here, until the origin's changes. */
    if (!(entry->flags & ENTRY_NEW_MODE) && (first || seen->mode != version->mode)) {
        entry->mode = version->mode;
        entry->flags &= ~ENTRY_OWN_MODE;
    }
    if (!(entry->flags & ENTRY_NEW_OWNER) &&
        (first || seen->uid != version->uid || seen->gid != version->gid)) {
        entry->uid = version->uid;
        entry->gid = version->gid;
    }
    if (first || seen->mtime != version->mtime)
        entry->mtime = version->mtime;
    if (first)
        entry->atime = version->mtime;
    if (first || (seen->stamp && seen->stamp != version->stamp)) {
        entry->ctime = st->ctime;
        if (!(entry->flags & ENTRY_NEW_XATTRS))
            entry->flags &= ~ENTRY_XATTRS_KNOWN;
    }
    entry->size = device ? st->rdev : version->size;
    entry->sent = version->size;
    entry->seen = *version;
    entry->flags &= ~(ENTRY_UNSTATED | ENTRY_FIXED | ENTRY_WHOLE);
    entry->flags |= (st->fixed ? ENTRY_FIXED : 0) | (st->whole ? ENTRY_WHOLE : 0);
}

/* Takes a name here from an entry that the origin no longer has. */
static void detach(struct stage *stage, struct entry *entry, const struct place *place)
{
    entry_unname(stage, entry, place);
    if (!entry->names)
        entry->flags = (entry->flags | ENTRY_DETACHED) & ~ENTRY_CHANGES;
    if (map_get(&stage->references, entry->ino).key) {
        kernel_drop_attributes(stage, entry->ino);
        kernel_drop_name(stage, place);
    }
}

static void settle(struct stage *stage, const struct entry *entry)
{
    entry_put(stage->cache, entry);
    pending_review(stage, entry->ino);
    cache_checkpoint(stage->cache);
}

static void lose_directory(struct stage *stage, uint64_t ino);

/* Drops what is clean in a directory; with `all`, new directories that hold no file too. */
static void lose_children(struct stage *stage, uint64_t dir, bool all)
{
    struct entry entry;
    struct slot slot;

    for (struct place place = {dir}; slot_next(stage->cache, &place, &slot);) {
        if (slot.there)
            learn_gone(stage, &place);
        if (slot.here == slot.there ||
            !entry_load(stage, slot_get(stage->cache, &place).here, &entry))
            continue;
        if (S_ISDIR(entry.mode) && !entry_is_there(stage, entry.ino) &&
            (all || entry.flags & ENTRY_PACKED)) {
            lose_directory(stage, entry.ino);
        } else if (entry.flags & ENTRY_PACKED && !pack_pend(stage, entry.ino)) {
            detach(stage, &entry, &place);
            settle(stage, &entry);
        }
    }
    if (entry_get(stage->cache, dir, &entry)) {
        entry.flags &= ~ENTRY_LISTED;
        entry_put(stage->cache, &entry);
    }
}

static void lose_directory(struct stage *stage, uint64_t ino)
{
    struct place place;
    struct entry dir;

    lose_children(stage, ino, true);
    if (!entry_get(stage->cache, ino, &dir))
        return;
    if (link_find(stage->cache, ino, THERE, &place))
        slot_set(stage->cache, &place, THERE, 0);
    dir.seen = (struct version){0};
    dir.flags &= ~(ENTRY_CHANGES | ENTRY_EVICTED);
    if (entry_has_children(stage, ino, HERE)) {
        dir.flags |= ENTRY_LOST;
        dir.checked = clock_now();
    } else if (link_find(stage->cache, ino, HERE, &place)) {
        detach(stage, &dir, &place);
    }
    settle(stage, &dir);
}

/* Takes a name there from a file. Its other names are judged when they are looked up. */
static void lose_file(struct stage *stage, struct entry *entry, const struct place *place)
{
    bool unflushed = entry->flags & (ENTRY_DIRTY | ENTRY_WRITING | ENTRY_INTENT | ENTRY_SPILLED);
    struct place other;

    if (slot_get(stage->cache, place).here == entry->ino && !unflushed)
        detach(stage, entry, place);
    slot_set(stage->cache, place, THERE, 0);
    if (entry_is_there(stage, entry->ino) || !entry->names) {
        settle(stage, entry);
        return;
    }
    if (unflushed || entry_complete(stage->cache, entry)) {
        entry->seen = (struct version){0};
        entry->flags &= ~(ENTRY_SPILLED | ENTRY_APPENDED | ENTRY_DIVERGED);
        /* A log goes on with its new lines; anything else is written anew. */
        if (plan_rule(&stage->planner, entry).kind != RULE_LOG)
            entry->sent = 0;
        entry->flags |= ENTRY_DIRTY;
    } else {
        auto_free char *path = entry_path_any(stage->cache, entry->ino);
        conflict_report(stage, entry->ino, path,
                        "the file that was moved or linked to this name is gone from the origin");
        while (link_find(stage->cache, entry->ino, HERE, &other))
            detach(stage, entry, &other);
    }
    settle(stage, entry);
}

void learn_gone(struct stage *stage, const struct place *place)
{
    struct entry entry;

    map_remove(&stage->asked, place_hash(place));
    if (!entry_load(stage, slot_get(stage->cache, place).there, &entry))
        return;
    if (S_ISDIR(entry.mode)) {
        lose_directory(stage, entry.ino);
    } else {
        entry.seen.stamp = 0; /* losing a link moves the ctime */
        lose_file(stage, &entry, place);
    }
}

void learn_all_gone(struct stage *stage, uint64_t ino)
{
    for (struct place place; link_find(stage->cache, ino, THERE, &place);) {
        learn_gone(stage, &place);
        learn_unknown(stage, &place);
    }
}

static void enter(struct stage *stage, struct entry *entry, const struct place *place)
{
    entry_name(stage, entry, place);
    slot_set(stage->cache, place, THERE, entry->ino);
    entry_put(stage->cache, entry);
}

void learn_name(struct stage *stage, const struct place *place, uint32_t type)
{
    struct slot slot = slot_get(stage->cache, place);
    struct entry entry;

    if (type && slot.here == slot.there && entry_get(stage->cache, slot.here, &entry) &&
        (entry.mode & S_IFMT) != type && entry_follows_origin(stage, &entry)) {
        learn_gone(stage, place);
        slot = slot_get(stage->cache, place);
    }
    if (slot.here || slot.there)
        return;
    entry = entry_new(stage, type, 0, 0);
    entry.flags = ENTRY_UNSTATED;
    enter(stage, &entry, place);
}

/* The entry that already stands for this object under another name. */
static bool find_twin(struct stage *stage, const struct version *version, struct entry *twin)
{
    return version->nlink > 1 && version->id && !S_ISDIR(version->mode) &&
           entry_load(stage, entry_with_id(stage->cache, version->id), twin) &&
           version_same(&twin->seen, version) && !(twin->flags & (ENTRY_INTENT | ENTRY_DETACHED)) &&
           entry_is_there(stage, twin->ino) && twin->names;
}

/* Whether another entry stands for this one's object, as when a link that another node has made or
 * moved was met under its new name first. An open entry stays, for its readers. */
static bool yields_to_twin(struct stage *stage, const struct entry *entry,
                           const struct version *version)
{
    struct entry twin;

    return find_twin(stage, version, &twin) && twin.ino != entry->ino &&
           !node_find(stage, entry->ino);
}

static void confirm(struct stage *stage, struct entry *entry, const struct origin_stat *st,
                    const char *target, int64_t time)
{
    if (target && entry->flags & ENTRY_UNSTATED)
        blob_put(stage->cache, BLOB_TARGET, entry->ino, target, strlen(target));
    learn_attributes(entry, st);
    entry->checked = time;
    entry_put(stage->cache, entry);
}

static void confirm_directory(struct stage *stage, uint64_t ino, const struct origin_stat *st,
                              int64_t time)
{
    struct entry dir;

    if (entry_get(stage->cache, ino, &dir) && dir.seen.mode && dir.seen.id != st->version.id)
        lose_children(stage, ino, false);
    if (entry_get(stage->cache, ino, &dir))
        confirm(stage, &dir, st, NULL, time);
}

/* Returns whether a packed file stands. It gives way to what `unpack` would make or keep. */
static bool learn_packed(struct stage *stage, const struct place *place, struct entry *entry,
                         const struct origin_stat *st, int64_t time)
{
    int64_t ours = st && st->version.mtime % SECOND ? entry->mtime : entry->mtime / SECOND * SECOND;
    bool unpacked = st && st->version.mtime >= ours && entry_follows_origin(stage, entry);

    entry->checked = entry->checked > time ? entry->checked : time;
    if (unpacked)
        detach(stage, entry, place);
    settle(stage, entry);
    return !unpacked;
}

/* A directory made here merges with one of its name at the origin. */
static void learn_local(struct stage *stage, const struct place *place, struct entry *dir,
                        const struct origin_stat *st, int64_t time)
{
    if (!S_ISDIR(dir->mode) || entry_is_there(stage, dir->ino))
        return;
    dir->checked = dir->checked > time ? dir->checked : time;
    if (st && S_ISDIR(st->version.mode) && !(dir->flags & (ENTRY_EXCLUSIVE | ENTRY_INTENT))) {
        slot_set(stage->cache, place, THERE, dir->ino);
        dir->flags &= ~(ENTRY_LOST | ENTRY_LISTED | ENTRY_PACKED);
        learn_attributes(dir, st);
    } else if (dir->flags & ENTRY_LOST && !entry_has_children(stage, dir->ino, HERE)) {
        detach(stage, dir, place);
        if (!st)
            note_asked(stage, place, time);
    }
    settle(stage, dir);
}

/* Starts a log that nobody has open afresh. It keeps its inode number: one that many nodes append
 * to would otherwise change under every open. */
static void renew_log(struct stage *stage, struct entry *entry)
{
    body_drop(stage->cache, entry);
    entry->flags &= ~(ENTRY_DIVERGED | ENTRY_SHED);
    entry->size = entry->sent = entry->seen.size;
    entry->mtime = entry->seen.mtime;
    kernel_drop_attributes(stage, entry->ino);
}

void learn_log(struct stage *stage, struct entry *entry)
{
    if (node_find(stage, entry->ino) || !entry_follows_origin(stage, entry))
        return;
    renew_log(stage, entry);
    entry_put(stage->cache, entry);
}

/* Makes room in a log for what others have appended. Returns whether that is all that happened. */
static bool follow_log(struct stage *stage, struct entry *entry, const struct version *now)
{
    struct version log = version_growing(entry->seen);
    struct node *node = node_find(stage, entry->ino);

    if (!S_ISREG(entry->mode) || now->size <= log.size || !version_same(&log, now) ||
        plan_rule(&stage->planner, entry).kind != RULE_LOG)
        return false;
    if (!node) {
        renew_log(stage, entry);
        return true;
    }
    if (node->passed || entry->flags & ENTRY_DIVERGED || node_body(stage, node, entry) < 0 ||
        ftruncate(node->fd, (off_t)now->size) < 0)
        return false;
    gap_add(stage->cache, entry->ino, (struct range){entry->size, now->size});
    node->complete = false;
    return true;
}

/* Returns whether the entry that has the name on both sides stands. */
static bool learn_known(struct stage *stage, const struct place *place, struct entry *entry,
                        const struct origin_stat *st, const char *target, int64_t time)
{
    bool same_type = st && !((entry->mode ^ st->version.mode) & S_IFMT);

    if (entry->names > 1)
        note_asked(stage, place, time);
    if (entry->checked > time || !entry_follows_origin(stage, entry))
        return true;
    if (same_type && !(entry->flags & ENTRY_UNSTATED) && follow_log(stage, entry, &st->version)) {
        confirm(stage, entry, st, NULL, time);
        return true;
    }
    if (same_type && S_ISDIR(entry->mode))
        confirm_directory(stage, entry->ino, st, time);
    else if (same_type && !yields_to_twin(stage, entry, &st->version) &&
             (entry->flags & ENTRY_UNSTATED ||
              (version_same(&entry->seen, &st->version) && !(entry->flags & ENTRY_DIVERGED))))
        confirm(stage, entry, st, target, time);
    else
        return false;
    return true;
}

void learn_stat(struct stage *stage, const struct place *place, const struct origin_stat *st,
                const char *target, int64_t time)
{
    struct entry entry;

    if (!place->dir) {
        confirm_directory(stage, ROOT, st, time);
        return;
    }
    struct slot slot = slot_get(stage->cache, place);
    if (slot.here == slot.there && entry_load(stage, slot.here, &entry)) {
        if (learn_known(stage, place, &entry, st, target, time))
            return;
        /* If the name still leads to the object, no lost link explains a new ctime. */
        if (st && S_ISREG(entry.mode) && entry.names > 1 && st->version.id == entry.seen.id)
            lose_file(stage, &entry, place);
        else
            learn_gone(stage, place);
        slot = slot_get(stage->cache, place);
    }
    if (slot.there)
        return;
    if (entry_load(stage, slot.here, &entry) && entry.flags & ENTRY_PACKED &&
        !S_ISDIR(entry.mode)) {
        if (learn_packed(stage, place, &entry, st, time))
            return;
        slot.here = 0;
    }
    if (entry_load(stage, slot.here, &entry)) {
        learn_local(stage, place, &entry, st, time);
    } else if (!st) {
        note_asked(stage, place, time);
    } else if (find_twin(stage, &st->version, &entry)) {
        entry.seen = st->version;
        enter(stage, &entry, place);
        note_asked(stage, place, time);
    } else {
        entry = entry_new(stage, st->version.mode, 0, 0);
        entry.flags = ENTRY_UNSTATED;
        entry_name(stage, &entry, place);
        slot_set(stage->cache, place, THERE, entry.ino);
        confirm(stage, &entry, st, target, time);
    }
}
