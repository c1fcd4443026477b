/* Misses that the kernel keeps. That is allowed only where no call, not even a task's, would ask
 * the origin again. Each is recorded, so that it can be taken back if the name turns up all the
 * same.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/inode/internal.h"

#define MOST_MISSES 8192
#define PRIVATE_LEASE SECOND

struct miss {
    struct place place;
    int64_t lease, until;
};

static int64_t longest_lease(struct inodes *inodes, const struct place *place,
                             const struct rule *rule)
{
    struct entry dir;

    if ((!rule->private && rule->ttl != FOREVER) || strstr(place->name, CONFLICT_MARK) ||
        !entry_get(inodes->cache, place->dir, &dir) || dir.flags & ENTRY_EVICTED)
        return 0;
    if (rule->ttl == FOREVER &&
        (rule->private || (dir.ino != ROOT && entry_is_there(inodes->cache, dir.ino))))
        return LONGEST_LEASE;
    int64_t ttl = rule_ttl(inodes->core, rule);
    return rule->private ? MIN(ttl, PRIVATE_LEASE) : 0;
}

/* Drops the records that are of no more use. With `review`, takes back what is no longer allowed.
 */
static void prune(struct inodes *inodes, bool review)
{
    struct map old = TAKE_AS(inodes->misses.kept, (struct map){0});
    int64_t now = inodes->misses.pruned_at = clock_now();

    map_each (slot, &old) {
        auto_free struct miss *miss = slot->pointer;
        const struct place *place = &miss->place;

        if (miss->until < now || (place->dir != ROOT && !kernel_knows(inodes, place->dir)) ||
            slot_get(inodes->cache, place).here)
            continue;
        struct rule rule = review ? place_rule(inodes->core, place, false) : (struct rule){0};
        if (review && longest_lease(inodes, place, &rule) < miss->lease)
            kernel_drop_miss(inodes, place);
        else
            map_put(&inodes->misses.kept, slot->key)->pointer = TAKE(miss);
    }
    map_clear(&old);
}

/* Most misses in scratch space come once, just before the name is made. */
static bool is_repeated(struct misses *misses, uint64_t hash)
{
    if (misses->seen.count >= MOST_MISSES)
        map_clear(&misses->seen);
    return TAKE_AS(map_put(&misses->seen, hash)->number, 1);
}

int64_t miss_grant(struct inodes *inodes, const struct place *place, const struct rule *rule)
{
    struct misses *misses = &inodes->misses;
    int64_t lease = longest_lease(inodes, place, rule);

    if (!lease || (rule->ttl != FOREVER && !is_repeated(misses, place_hash(place))))
        return 0;
    int64_t now = clock_now();
    if (misses->kept.count >= MOST_MISSES && now - misses->pruned_at > SECOND)
        prune(inodes, false);
    if (misses->kept.count >= MOST_MISSES)
        return 0;
    struct map_slot *slot = map_put(&misses->kept, place_hash(place));
    struct miss *miss = slot->pointer = slot->pointer ?: NEW(struct miss);
    /* The kernel counts from the reply, and in ticks. */
    *miss = (struct miss){*place, lease, now + lease + SECOND};
    return lease;
}

void miss_revoke(struct inodes *inodes, const struct place *place)
{
    if (!inodes->misses.kept.count)
        return;
    uint64_t hash = place_hash(place);
    auto_free struct miss *miss = map_get(&inodes->misses.kept, hash).pointer;

    map_remove(&inodes->misses.kept, hash);
    if (miss && miss->until >= clock_now() && !slot_get(inodes->cache, place).here)
        kernel_drop_miss(inodes, place);
}

void miss_asked_again(struct inodes *inodes, const struct place *place)
{
    if (!inodes->misses.kept.count)
        return;
    uint64_t hash = place_hash(place);

    free(map_get(&inodes->misses.kept, hash).pointer);
    map_remove(&inodes->misses.kept, hash);
}

void misses_review(struct inodes *inodes)
{
    prune(inodes, true);
}

bool misses_in_doubt(const struct inodes *inodes, uint64_t dir)
{
    return map_get(&inodes->misses.revoking, dir).key;
}
