/* How fresh the cache must be for a call, and how fresh it is. */
#include <string.h>
#include <sys/param.h>

#include "stage/inode/internal.h"
#include "util/text.h"

#define MOST_ASKED 65536

int64_t rule_ttl(const struct core *core, const struct rule *rule)
{
    if (rule->ttl != RULE_NO_TTL)
        return rule->ttl;
    return rule->kind == RULE_THROUGH ? 0 : core->config.ttl;
}

int64_t fresh_for_task(const struct call *call, const struct rule *rule)
{
    return call->task_began && rule->ttl != FOREVER ? call->task_began : ANY_TIME;
}

int64_t fresh_for_ttl(const struct core *core, const struct call *call, const struct rule *rule)
{
    int64_t ttl = rule_ttl(core, rule);

    return ttl == FOREVER ? ANY_TIME : call->began - ttl;
}

int64_t fresh_since(const struct core *core, const struct call *call, const struct rule *rule)
{
    int64_t task = fresh_for_task(call, rule), ttl = fresh_for_ttl(core, call, rule);

    return MAX(task, ttl);
}

/* The root cannot vanish, and a `private` directory that does is made again when it is needed. So
 * a task need not wait for news of either. */
bool entry_concerns_tasks(const struct entry *entry, const struct rule *rule)
{
    return entry->ino != ROOT && !(S_ISDIR(entry->mode) && rule->private);
}

bool entry_follows_origin(struct inodes *inodes, const struct entry *entry)
{
    if (entry->flags & ENTRY_UNSTATED)
        return true;
    /* The origin shows no archive, but what is in it. */
    if (packed_into(entry))
        return false;
    struct place place;
    if (packed_now(entry) &&
        !(packed_durably(inodes, entry) && link_find(inodes->cache, entry->ino, HERE, &place) &&
          entry_is_there(inodes->cache, place.dir)))
        return false;
    return entry->names && !(entry->flags & ENTRY_WRITING) &&
           !origin_can(inodes->core, ORIGIN_DISCARD) && !entry_unflushed(inodes, entry->ino);
}

bool entry_may_reappear(const struct entry *entry)
{
    return entry->flags & ENTRY_LOST || packed_now(entry);
}

uint64_t place_hash(const struct place *place)
{
    uint64_t hash = text_hash(0, &place->dir, sizeof place->dir);

    return text_hash(hash, place->name, strlen(place->name)) | 1;
}

void place_note_answer(struct inodes *inodes, const struct place *place, int64_t time)
{
    if (inodes->asked.count >= MOST_ASKED)
        map_clear(&inodes->asked);
    struct map_slot *slot = map_put(&inodes->asked, place_hash(place));
    if ((int64_t)slot->number < time)
        slot->number = time;
}

int64_t place_asked(struct inodes *inodes, const struct place *place)
{
    struct map_slot slot = map_get(&inodes->asked, place_hash(place));

    return slot.key ? (int64_t)slot.number : LONG_AGO;
}

void place_forget_answer(struct inodes *inodes, const struct place *place)
{
    map_remove(&inodes->asked, place_hash(place));
}

int64_t known_absent(struct inodes *inodes, const struct entry *dir, const struct place *place)
{
    int64_t asked = place_asked(inodes, place);

    if (!entry_is_there(inodes->cache, dir->ino))
        return dir->checked;
    return dir->flags & ENTRY_LISTED && !origin_can(inodes->core, ORIGIN_PARTIAL_LISTS) &&
                   dir->ino != ROOT
               ? MAX(dir->used, asked)
               : asked;
}
