/* Entries as the stage sees them: their names here, their end, and who may change them. */
#include <fcntl.h>
#include <string.h>

#include "stage/flush.h"

/* What a dead daemon's writers left in the body. A cleared mtime says that the entry's holds. */
static void read_body(struct stage *stage, struct entry *entry)
{
    auto_close int fd = body_open(stage->cache, entry->ino, O_PATH);
    struct stat st;

    if (fd < 0 || fstat(fd, &st) < 0)
        return;
    int64_t mtime = clock_from_timespec(st.st_mtim);
    if (entry->flags & ENTRY_MAPPED ||
        (entry->flags & ENTRY_PASSED && (mtime || entry->size != (uint64_t)st.st_size)))
        entry->flags |=
            ENTRY_DIRTY | (entry->flags & ENTRY_MAPPED && entry->sent ? ENTRY_REWRITTEN : 0);
    if (mtime && entry->flags & (ENTRY_DIRTY | ENTRY_INTENT))
        entry->mtime = mtime;
    entry->size = st.st_size;
    entry->stored = 512 * (uint64_t)st.st_blocks;
}

bool entry_load(struct stage *stage, uint64_t ino, struct entry *entry)
{
    if (!ino || !entry_get(stage->cache, ino, entry))
        return false;
    struct node *node = entry->flags & ENTRY_WRITING ? node_find(stage, ino) : NULL;
    if (!node && entry->flags & ENTRY_WRITING && entry->flags & ENTRY_BODY)
        read_body(stage, entry);
    if (node && (node->mtime != entry->mtime || node->size != entry->size)) {
        entry->size = node->size;
        entry->mtime = node->mtime;
        entry->ctime = node->mtime > entry->ctime ? node->mtime : entry->ctime;
    }
    return true;
}

struct entry entry_new(struct stage *stage, uint32_t mode, uid_t uid, gid_t gid)
{
    int64_t now = clock_wall();

    space_note_entry(stage);
    return (struct entry){.ino = cache_new_number(stage->cache),
                          .mode = mode,
                          .uid = uid,
                          .gid = gid,
                          .atime = now,
                          .mtime = now,
                          .ctime = now,
                          .checked = LONG_AGO};
}

static void count_name(struct stage *stage, struct entry *entry, uint64_t dir, int step)
{
    struct entry parent;

    entry->names += step;
    if (S_ISDIR(entry->mode) && entry_get(stage->cache, dir, &parent)) {
        parent.subdirs += step;
        entry_put(stage->cache, &parent);
    }
}

void entry_name(struct stage *stage, struct entry *entry, const struct place *place)
{
    slot_set(stage->cache, place, HERE, entry->ino);
    count_name(stage, entry, place->dir, 1);
}

void entry_unname(struct stage *stage, struct entry *entry, const struct place *place)
{
    slot_set(stage->cache, place, HERE, 0);
    count_name(stage, entry, place->dir, -1);
}

bool entry_is_there(struct stage *stage, uint64_t ino)
{
    struct place place;

    return ino == ROOT || link_find(stage->cache, ino, THERE, &place);
}

bool entry_has_children(struct stage *stage, uint64_t dir, enum side side)
{
    struct slot slot;

    for (struct place place = {dir}; slot_next(stage->cache, &place, &slot);)
        if (side == HERE ? slot.here : slot.there)
            return true;
    return false;
}

void entry_reap(struct stage *stage, uint64_t ino)
{
    struct entry entry;

    if (node_find(stage, ino) || !entry_get(stage->cache, ino, &entry))
        return;
    if (entry.flags & ENTRY_DIVERGED)
        learn_log(stage, &entry);
    if (entry.names || entry.flags & ENTRY_INTENT)
        return;
    if (map_get(&stage->references, ino).key || entry_is_there(stage, ino)) {
        body_drop(stage->cache, &entry);
        entry_put(stage->cache, &entry);
    } else {
        entry_delete(stage->cache, ino);
    }
}

uint64_t entry_at(struct stage *stage, const char *path)
{
    auto_free char *copy = must(strdup(path));
    uint64_t ino = ROOT;

    for (char *rest = copy, *name; ino && (name = strsep(&rest, "/"));)
        if (*name) {
            struct place place = place_of(ino, name);
            ino = slot_get(stage->cache, &place).here;
        }
    return ino;
}

int change_allowed(struct stage *stage, const struct call *call, enum rule_kind kind)
{
    if (stage->owner && call->uid != stage->owner)
        return -EACCES;
    return stage_can(stage, ORIGIN_WRITE) || kind == RULE_LOCAL ? 0 : -EROFS;
}

int entry_for_change(struct stage *stage, struct call *call, uint64_t ino, struct entry *entry,
                     struct rule *rule)
{
    if (!entry_load(stage, ino, entry) || entry->flags & ENTRY_DETACHED)
        return -ESTALE;
    *rule = plan_rule(&stage->planner, entry);
    if (entry->flags & ENTRY_FIXED)
        return -EROFS;
    return change_allowed(stage, call, entry->names ? rule->kind : RULE_LOCAL);
}
