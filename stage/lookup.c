/* Finding names and attributes, and deciding when the cache's answer is fresh enough. */
#include <string.h>
#include <sys/param.h>

#include "stage/flush.h"

/* A listing costs the origin about a request for each page of the directory, and a few more. */
#define LISTING_PAGE (4 * KIB)
#define LISTING_BASE 8
#define MOST_LISTED_AHEAD (4 * MIB)

int64_t rule_ttl(const struct stage *stage, const struct rule *rule)
{
    if (rule->ttl != RULE_NO_TTL)
        return rule->ttl;
    return rule->kind == RULE_THROUGH ? 0 : stage->config.ttl;
}

int64_t fresh_for_task(struct stage *stage, struct call *call, const struct rule *rule)
{
    task_identify(stage, call);
    return call->task && rule->ttl != FOREVER ? call->task_began : ANY_TIME;
}

static int64_t fresh_for_ttl(struct stage *stage, const struct call *call, const struct rule *rule)
{
    int64_t ttl = rule_ttl(stage, rule);

    return ttl == FOREVER ? ANY_TIME : call->began - ttl;
}

int64_t fresh_since(struct stage *stage, struct call *call, const struct rule *rule)
{
    int64_t task = fresh_for_task(stage, call, rule), ttl = fresh_for_ttl(stage, call, rule);

    return MAX(task, ttl);
}

static bool origin_holds_names(const struct stage *stage)
{
    return !stage_can(stage, ORIGIN_DISCARD) || stage_can(stage, ORIGIN_INPUTS);
}

bool entry_follows_origin(struct stage *stage, const struct entry *entry)
{
    if (entry->flags & ENTRY_UNSTATED)
        return true;
    /* A packed file may be unpacked there. */
    struct place place;
    if (entry->flags & ENTRY_PACKED &&
        !(!pack_pend(stage, entry->ino) && link_find(stage->cache, entry->ino, HERE, &place) &&
          entry_is_there(stage, place.dir)))
        return false;
    return entry->names && !(entry->flags & ENTRY_WRITING) && !stage_can(stage, ORIGIN_DISCARD) &&
           !pend_find(stage, entry->ino);
}

/* The root cannot vanish, and a `private` directory that does is made again when it is needed. So
 * a task need not wait for news of either. */
static bool concerns_tasks(const struct entry *entry, const struct rule *rule)
{
    return entry->ino != ROOT && !(S_ISDIR(entry->mode) && rule->private);
}

static int64_t last_asked(struct stage *stage, const struct place *place)
{
    struct map_slot slot = map_get(&stage->asked, place_hash(place));

    return slot.key ? (int64_t)slot.number : LONG_AGO;
}

static int revalidate(struct stage *stage, struct call *call, const struct entry *entry,
                      const struct place *place, const struct rule *rule, int64_t since)
{
    int64_t asked = entry->names > 1 ? last_asked(stage, place) : FOREVER;
    int64_t checked = MIN(asked, entry->checked);
    int64_t for_task = fresh_for_task(stage, call, rule);

    if (entry->flags & ENTRY_UNSTATED)
        return query_ask(stage, call, QUERY_STAT, place, since, false);
    if (!concerns_tasks(entry, rule)) {
        int64_t for_ttl = fresh_for_ttl(stage, call, rule);
        since = MIN(since, for_ttl);
        for_task = ANY_TIME;
    }
    if (checked >= since || !entry_follows_origin(stage, entry))
        return 0;
    return query_ask(stage, call, QUERY_STAT, place, since, checked >= for_task);
}

int fresh_entry(struct stage *stage, struct call *call, const struct entry *entry,
                const struct rule *rule, int64_t since)
{
    struct place place = {0};

    if (entry->checked >= since ||
        (entry->ino != ROOT && !link_find(stage->cache, entry->ino, HERE, &place)))
        return 0;
    return revalidate(stage, call, entry, &place, rule, since);
}

/* A directory that the origin lacks is complete, unless another node has made it since. That is
 * asked, of the highest such directory, for a task and for one that was lost. */
static int fresh_local_directory(struct stage *stage, struct call *call, uint64_t dir,
                                 const struct rule *rule, int64_t since)
{
    int64_t for_task = rule->private ? ANY_TIME : fresh_for_task(stage, call, rule);
    struct place place;
    struct entry top;

    for (; link_find(stage->cache, dir, HERE, &place); dir = place.dir) {
        if (!entry_is_there(stage, place.dir))
            continue;
        if (!entry_get(stage->cache, dir, &top) || slot_get(stage->cache, &place).there)
            break;
        since = top.flags & (ENTRY_LOST | ENTRY_PACKED) ? since : for_task;
        if (top.checked < since)
            return query_ask(stage, call, QUERY_STAT, &place, since, top.checked >= for_task);
        break;
    }
    return 0;
}

int64_t known_absent(struct stage *stage, const struct entry *dir, const struct place *place)
{
    int64_t asked = last_asked(stage, place);

    if (!entry_is_there(stage, dir->ino))
        return dir->checked;
    return dir->flags & ENTRY_LISTED && !stage_can(stage, ORIGIN_PARTIAL_LISTS) && dir->ino != ROOT
               ? MAX(dir->used, asked)
               : asked;
}

static int fresh_miss(struct stage *stage, struct call *call, const struct place *place,
                      const struct rule *rule, int64_t since)
{
    struct entry dir;

    if (!entry_get(stage->cache, place->dir, &dir) || dir.flags & ENTRY_DETACHED)
        return -ESTALE;
    if (!dir.names || !origin_holds_names(stage) || name_hidden(place->name) ||
        (rule->private && !(dir.flags & ENTRY_EVICTED)))
        return 0;
    if (!entry_is_there(stage, dir.ino))
        return fresh_local_directory(stage, call, dir.ino, rule, since);
    /* A launcher enters a new run's directory before it can say that a task begins. */
    if (dir.ino == ROOT)
        since = call->began;
    int64_t absent = known_absent(stage, &dir, place);
    if (absent != LONG_AGO && absent >= since)
        return 0;
    return query_ask(stage, call, QUERY_STAT, place, since, false);
}

int fresh_name(struct stage *stage, struct call *call, const struct place *place,
               const struct rule *rule, int64_t since, struct entry *entry)
{
    struct slot slot = slot_get(stage->cache, place);

    if (entry_load(stage, slot.here, entry))
        return revalidate(stage, call, entry, place, rule, since);
    int rc = slot.there ? 0 : fresh_miss(stage, call, place, rule, since);
    return rc ? rc : -ENOENT;
}

int fresh_listing(struct stage *stage, struct call *call, uint64_t ino)
{
    struct entry dir;

    if (!entry_get(stage->cache, ino, &dir) || dir.flags & ENTRY_DETACHED)
        return -ESTALE;
    if (!dir.names || !origin_holds_names(stage))
        return 0;
    /* The rule for whatever is in the directory; it says more about a listing than its own. */
    struct rule rule = plan_place_rule(&stage->planner, &(struct place){ino, "\1"}, false);
    int64_t since = fresh_since(stage, call, &rule);
    if (!entry_is_there(stage, ino))
        return fresh_local_directory(stage, call, ino, &rule, since);
    bool listed = dir.flags & ENTRY_LISTED;
    if (listed && dir.used >= since)
        return 0;
    return query_ask(stage, call, QUERY_LIST, &(struct place){ino}, since,
                     listed && dir.used >= fresh_for_task(stage, call, &rule));
}

/* Each new name is looked up first, and while a rename waits for that the kernel holds up all
 * others. So where a listing costs less than those questions, it is renewed before it expires. It
 * cannot serve a task, which needs news from after its own start. */
void fresh_ahead(struct stage *stage, struct call *call, uint64_t ino, const struct rule *rule)
{
    int64_t ttl = rule_ttl(stage, rule), now = call->began;
    struct entry dir;

    if (ino == ROOT || rule->private || ttl < STALL ||
        fresh_for_task(stage, call, rule) != ANY_TIME ||
        stage_can(stage, ORIGIN_PARTIAL_LISTS | ORIGIN_DISCARD) ||
        !entry_get(stage->cache, ino, &dir) || dir.flags & ENTRY_EVICTED || !dir.seen.size ||
        dir.seen.size > MOST_LISTED_AHEAD)
        return;
    if (now - stage->made_since > stage->config.ttl) {
        map_clear(&stage->made);
        stage->made_since = now;
    }
    uint64_t made = ++map_put(&stage->made, ino)->number;
    if (made < LISTING_BASE + dir.seen.size / LISTING_PAGE ||
        (dir.flags & ENTRY_LISTED && now - dir.used < ttl / 2))
        return;
    map_remove(&stage->made, ino);
    query_list_ahead(stage, call, ino);
}

void entry_describe(struct stage *stage, const struct entry *entry, const struct rule *rule,
                    struct found *found)
{
    int64_t ttl = rule_ttl(stage, rule);
    bool follows = entry_follows_origin(stage, entry);
    int64_t until = ttl == FOREVER ? FOREVER : (follows ? entry->checked : clock_now()) + ttl;

    /* The kernel's cache serves all processes, so it may hold only what suits every task. */
    if (follows && stage->task_count && entry->checked < stage->newest_task &&
        rule->ttl != FOREVER && concerns_tasks(entry, rule))
        until = 0;
    if (until == FOREVER && rule->ttl != FOREVER)
        until--;
    kernel_describe(stage, entry, entry->flags & ENTRY_DETACHED ? 0 : until, found);
}

int op_lookup(struct stage *stage, struct call *call, uint64_t dir, const char *name,
              struct found *found)
{
    struct place place = place_of(dir, name);
    struct entry entry;

    if (strlen(name) > NAME_MAX)
        return -ENAMETOOLONG;
    LOCKED(stage);
    uint64_t ino = slot_get(stage->cache, &place).here;
    passthrough_look(stage, node_find(stage, ino));
    bool is_dir = stage->config.rules && entry_load(stage, ino, &entry) && S_ISDIR(entry.mode);
    struct rule rule = plan_place_rule(&stage->planner, &place, is_dir);
    int rc = fresh_name(stage, call, &place, &rule, fresh_since(stage, call, &rule), &entry);
    if (rc)
        return rc;
    entry_describe(stage, &entry, &rule, found);
    kernel_refer(stage, entry.ino);
    return 0;
}

static int load_fresh(struct stage *stage, struct call *call, uint64_t ino, struct entry *entry,
                      struct rule *rule)
{
    struct node *node = node_find(stage, ino);

    passthrough_look(stage, node);
    if (!entry_load(stage, ino, entry) || (entry->flags & ENTRY_DETACHED && !(node && node->opens)))
        return -ESTALE;
    *rule = plan_rule(&stage->planner, entry);
    return fresh_entry(stage, call, entry, rule, fresh_since(stage, call, rule));
}

int op_getattr(struct stage *stage, struct call *call, uint64_t ino, struct found *found)
{
    struct entry entry;
    struct rule rule;

    LOCKED(stage);
    int rc = load_fresh(stage, call, ino, &entry, &rule);
    if (!rc)
        entry_describe(stage, &entry, &rule, found);
    return rc;
}

int op_readlink(struct stage *stage, struct call *call, uint64_t ino, char **target)
{
    struct entry entry;
    struct rule rule;

    LOCKED(stage);
    int rc = load_fresh(stage, call, ino, &entry, &rule);
    if (rc)
        return rc;
    *target = blob_get(stage->cache, BLOB_TARGET, ino, NULL);
    return *target ? 0 : -EINVAL;
}
