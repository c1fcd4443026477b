/* An entry's names here. */
#include <string.h>

#include "stage/inode/internal.h"

static void count_name(struct cache *cache, struct entry *entry, uint64_t dir, int step)
{
    struct entry parent;

    entry->names += step;
    if (S_ISDIR(entry->mode) && entry_get(cache, dir, &parent)) {
        parent.subdirs += step;
        entry_put(cache, &parent);
    }
}

void entry_name(struct cache *cache, struct entry *entry, const struct place *place)
{
    slot_set(cache, place, HERE, entry->ino);
    count_name(cache, entry, place->dir, 1);
}

void entry_unname(struct cache *cache, struct entry *entry, const struct place *place)
{
    slot_set(cache, place, HERE, 0);
    count_name(cache, entry, place->dir, -1);
}

bool entry_is_there(struct cache *cache, uint64_t ino)
{
    struct place place;

    return ino == ROOT || link_find(cache, ino, THERE, &place);
}

bool entry_has_children(struct cache *cache, uint64_t dir, enum side side)
{
    struct slot slot;

    for (struct place place = {dir}; slot_next(cache, &place, &slot);)
        if (side == HERE ? slot.here : slot.there)
            return true;
    return false;
}

uint64_t entry_at(struct cache *cache, const char *path)
{
    auto_free char *copy = must(strdup(path));
    uint64_t ino = ROOT;

    for (char *rest = copy, *name; ino && (name = strsep(&rest, "/"));)
        if (*name) {
            struct place place = place_of(ino, name);
            ino = slot_get(cache, &place).here;
        }
    return ino;
}
