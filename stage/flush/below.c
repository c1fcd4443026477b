/* What is pending in a part of the tree. A walk down from its top finds that, unless the part is
 * larger than all that is pending: then it is cheaper to look at each of those.
 */
#include <string.h>

#include "stage/flush/op.h"

#define LEAST_STEPS 64

struct walk {
    struct cache *cache;
    struct map found;
    uint64_t *unopened;
    size_t count, room;
};

static void reach(struct walk *walk, uint64_t ino)
{
    if (!ino || TAKE_AS(map_put(&walk->found, ino)->number, 1))
        return;
    if (walk->count == walk->room) {
        walk->room = 2 * walk->room + LEAST_STEPS;
        walk->unopened = must(reallocarray(walk->unopened, walk->room, sizeof *walk->unopened));
    }
    walk->unopened[walk->count++] = ino;
}

/* Keeps only what has that name in one of the directories reached so far. */
static void descend(struct walk *walk, const char *name)
{
    struct map dirs = TAKE_AS(walk->found, (struct map){0});

    walk->count = 0;
    map_each (dir, &dirs) {
        struct place place = place_of(dir->key, name);
        struct slot slot = slot_get(walk->cache, &place);

        reach(walk, slot.here);
        reach(walk, slot.there);
    }
    map_clear(&dirs);
}

static bool spread(struct walk *walk, size_t steps)
{
    struct slot slot;

    while (walk->count)
        for (struct place place = {walk->unopened[--walk->count]};
             slot_next(walk->cache, &place, &slot);) {
            if (!steps--)
                return false;
            reach(walk, slot.here);
            reach(walk, slot.there);
        }
    return true;
}

bool entries_below(struct flusher *flusher, uint64_t dir, const char *path, struct map *found)
{
    auto_free char *copy = must(strdup(path));
    struct walk walk = {flusher->cache};

    if (dir == ROOT && !*path)
        return false;
    reach(&walk, dir);
    for (char *rest = copy, *name; (name = strsep(&rest, "/"));)
        if (*name)
            descend(&walk, name);
    bool whole = spread(&walk, flusher->dirty.count + LEAST_STEPS);
    free(walk.unopened);
    if (whole)
        *found = walk.found;
    else
        map_clear(&walk.found);
    return whole;
}

static bool named_within(struct flusher *flusher, const struct dirty_entry *dirty, const char *top)
{
    const struct flush_op *op = dirty->op;

    /* A file that was removed during its first flush has no name on either side yet. */
    if (op && op->claim.to) {
        auto_free char *path = place_path_any(flusher->cache, &op->intent.to, HERE);
        if (path_within(path, top) || path_within(op->claim.to, top))
            return true;
    }
    for (struct link link = {0}; link_next(flusher->cache, dirty->ino, &link);)
        for (enum side side = HERE; side <= THERE; side++) {
            auto_free char *path = place_path_any(flusher->cache, &link.place, side);
            if (path_within(path, top))
                return true;
        }
    return false;
}

struct map dirty_within(struct flusher *flusher, const char *top)
{
    struct map below = {0}, within = {0};
    const bool walked = entries_below(flusher, ROOT, top, &below);
    const struct flush_op *op;

    LIST_FOREACH (op, &flusher->ops, all)
        map_put(&below, op->ino)->number = 1;
    map_each (slot, walked ? &below : &flusher->dirty) {
        struct dirty_entry *dirty = dirty_find(flusher, slot->key);

        if (dirty && (!*top || named_within(flusher, dirty, top)))
            map_put(&within, dirty->ino)->pointer = dirty;
    }
    map_clear(&below);
    return within;
}
