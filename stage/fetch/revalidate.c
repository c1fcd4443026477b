/* Deciding which question a call has to wait for, if any. */
#include <sys/param.h>

#include "stage/fetch/internal.h"

/* A listing costs the origin about a request for each page of the directory, and a few more. */
#define LISTING_PAGE (4 * KIB)
#define LISTING_BASE 8
#define MOST_LISTED_AHEAD (4 * MIB)

static bool origin_holds_names(const struct fetcher *fetcher)
{
    return !origin_can(fetcher->core, ORIGIN_DISCARD) || origin_can(fetcher->core, ORIGIN_INPUTS);
}

static int revalidate(struct fetcher *fetcher, struct call *call, const struct entry *entry,
                      const struct place *place, const struct rule *rule, int64_t since)
{
    int64_t asked = entry->names > 1 ? place_asked(fetcher->inodes, place) : FOREVER;
    int64_t checked = MIN(asked, entry->checked);
    int64_t for_task = fresh_for_task(call, rule);

    if (entry->flags & ENTRY_UNSTATED)
        return query_ask(fetcher, call, QUERY_STAT, place, since, false);
    if (!entry_concerns_tasks(entry, rule)) {
        int64_t for_ttl = fresh_for_ttl(fetcher->core, call, rule);
        since = MIN(since, for_ttl);
        for_task = ANY_TIME;
    }
    if (checked >= since || !entry_follows_origin(fetcher->inodes, entry))
        return 0;
    return query_ask(fetcher, call, QUERY_STAT, place, since, checked >= for_task);
}

int fetch_entry(struct fetcher *fetcher, struct call *call, const struct entry *entry,
                const struct rule *rule, int64_t since)
{
    struct place place = {0};

    if (entry->checked >= since ||
        (entry->ino != ROOT && !link_find(fetcher->cache, entry->ino, HERE, &place)))
        return 0;
    return revalidate(fetcher, call, entry, &place, rule, since);
}

/* The highest directory, from `dir` up, that the origin lacks; false if its name is taken there. */
static bool highest_unflushed(struct cache *cache, uint64_t dir, struct entry *top,
                              struct place *place)
{
    for (; link_find(cache, dir, HERE, place); dir = place->dir)
        if (entry_is_there(cache, place->dir))
            return entry_get(cache, dir, top) && !slot_get(cache, place).there;
    return false;
}

/* A directory that the origin lacks is complete, unless another node has made it since. That is
 * asked, of the highest such directory, for a task and for one that was lost. */
static int fresh_local_directory(struct fetcher *fetcher, struct call *call, uint64_t dir,
                                 const struct rule *rule, int64_t since)
{
    int64_t for_task = rule->private ? ANY_TIME : fresh_for_task(call, rule);
    struct place place;
    struct entry top;

    if (!highest_unflushed(fetcher->cache, dir, &top, &place))
        return 0;
    since = entry_may_reappear(&top) ? since : for_task;
    return top.checked < since
               ? query_ask(fetcher, call, QUERY_STAT, &place, since, top.checked >= for_task)
               : 0;
}

static int fresh_miss(struct fetcher *fetcher, struct call *call, const struct place *place,
                      const struct rule *rule, int64_t since)
{
    struct entry dir;

    if (!entry_get(fetcher->cache, place->dir, &dir) || dir.flags & ENTRY_DETACHED)
        return -ESTALE;
    if (!dir.names || !origin_holds_names(fetcher) || name_hidden(place->name) ||
        (rule->private && !(dir.flags & ENTRY_EVICTED)))
        return 0;
    if (!entry_is_there(fetcher->cache, dir.ino))
        return fresh_local_directory(fetcher, call, dir.ino, rule, since);
    /* A launcher enters a new run's directory before it can say that a task begins. */
    if (dir.ino == ROOT)
        since = call->began;
    int64_t absent = known_absent(fetcher->inodes, &dir, place);
    if (absent != LONG_AGO && absent >= since)
        return 0;
    return query_ask(fetcher, call, QUERY_STAT, place, since, false);
}

int fetch_name(struct fetcher *fetcher, struct call *call, const struct place *place,
               const struct rule *rule, int64_t since, struct entry *entry)
{
    struct slot slot = slot_get(fetcher->cache, place);

    if (entry_load(fetcher->inodes, slot.here, entry))
        return revalidate(fetcher, call, entry, place, rule, since);
    int rc = slot.there ? 0 : fresh_miss(fetcher, call, place, rule, since);
    return rc ? rc : -ENOENT;
}

int fetch_listing(struct fetcher *fetcher, struct call *call, uint64_t ino)
{
    struct entry dir;

    if (!entry_get(fetcher->cache, ino, &dir) || dir.flags & ENTRY_DETACHED)
        return -ESTALE;
    if (!dir.names || !origin_holds_names(fetcher))
        return 0;
    /* The rule for whatever is in the directory; it says more about a listing than its own. */
    struct rule rule = place_rule(fetcher->core, &(struct place){ino, "\1"}, false);
    int64_t since = fresh_since(fetcher->core, call, &rule);
    if (!entry_is_there(fetcher->cache, ino))
        return fresh_local_directory(fetcher, call, ino, &rule, since);
    bool listed = dir.flags & ENTRY_LISTED;
    if (listed && dir.used >= since)
        return 0;
    return query_ask(fetcher, call, QUERY_LIST, &(struct place){ino}, since,
                     listed && dir.used >= fresh_for_task(call, &rule));
}

bool listing_pays(struct fetcher *fetcher, uint64_t ino, const struct rule *rule, uint64_t names)
{
    struct entry dir;

    return !rule->private && !origin_can(fetcher->core, ORIGIN_PARTIAL_LISTS | ORIGIN_DISCARD) &&
           entry_get(fetcher->cache, ino, &dir) && !(dir.flags & ENTRY_EVICTED) && dir.seen.size &&
           dir.seen.size <= MOST_LISTED_AHEAD &&
           names >= LISTING_BASE + dir.seen.size / LISTING_PAGE;
}

/* Each new name is looked up first, and while a rename waits for that the kernel holds up all
 * others. So where a listing costs less than those questions, it is renewed before it expires. It
 * cannot serve a task, which needs news from after its own start. */
void fetch_listing_ahead(struct fetcher *fetcher, struct call *call, uint64_t ino,
                         const struct rule *rule)
{
    int64_t ttl = rule_ttl(fetcher->core, rule), now = call->began;
    struct entry dir;

    if (ino == ROOT || ttl < STALL || fresh_for_task(call, rule) != ANY_TIME ||
        !listing_pays(fetcher, ino, rule, UINT64_MAX))
        return;
    if (now - fetcher->made_since > fetcher->core->config.ttl) {
        map_clear(&fetcher->made);
        fetcher->made_since = now;
    }
    uint64_t made = ++map_put(&fetcher->made, ino)->number;
    if (!listing_pays(fetcher, ino, rule, made) || !entry_get(fetcher->cache, ino, &dir) ||
        (dir.flags & ENTRY_LISTED && now - dir.used < ttl / 2))
        return;
    map_remove(&fetcher->made, ino);
    query_list_ahead(fetcher, call, ino);
}

int fetch_xattrs(struct fetcher *fetcher, struct call *call, const struct entry *entry)
{
    if (entry->flags & ENTRY_XATTRS_KNOWN || !origin_can(fetcher->core, ORIGIN_XATTRS) ||
        origin_can(fetcher->core, ORIGIN_DISCARD) ||
        !(S_ISREG(entry->mode) || S_ISDIR(entry->mode)) ||
        !entry_is_there(fetcher->cache, entry->ino))
        return 0;
    return query_ask(fetcher, call, QUERY_XATTRS, &(struct place){entry->ino}, ANY_TIME, false);
}

int fetch_statfs(struct fetcher *fetcher, struct call *call, struct statvfs *st)
{
    int64_t since = call->began - MIN(fetcher->core->config.ttl, 60 * SECOND);

    if (origin_can(fetcher->core, ORIGIN_WRITE) && fetcher->origin_space_at < since &&
        query_ask(fetcher, call, QUERY_STATFS, &(struct place){0}, since, true))
        return PARKED;
    *st = fetcher->origin_space;
    return 0;
}

/* Others are checked against the ACLs, so on a shared mount any new ctime outdates them. */
int fetch_acls(struct fetcher *fetcher, struct call *call, const struct entry *entry)
{
    const struct core *core = fetcher->core;
    int64_t since = core->config.shared
                        ? call->began
                        : fresh_for_ttl(core, call, &(struct rule){.ttl = RULE_NO_TTL});

    /* What is stored has passed through the wall clock, and is less exact. */
    if (acls_known(core, entry, since == ANY_TIME ? since : since - MILLISECOND))
        return 0;
    struct acls old = acls_of(fetcher->cache, entry);
    free(old.posix.bytes);
    bool may_be_old = old.stored && (!core->config.shared || call->uid == entry->uid);
    return query_ask(fetcher, call, QUERY_ACLS, &(struct place){entry->ino}, since, may_be_old);
}

int fetch_access(struct fetcher *fetcher, struct call *call, const struct entry *entry, int mask)
{
    struct rule rule = entry_rule(fetcher->core, entry);
    int64_t since = fresh_for_ttl(fetcher->core, call, &rule);
    struct map_slot answer = map_get(&fetcher->access, access_key(entry, call->user, mask));

    if (answer.key && (int64_t)(answer.number >> 1) >= since)
        return answer.number & 1 ? 0 : -EACCES;
    return query_ask(fetcher, call, QUERY_ACCESS, &(struct place){entry->ino, {(char)mask}}, since,
                     false);
}

int fetch_namesake(struct fetcher *fetcher, struct call *call, const struct entry *dir,
                   bool *unanswered)
{
    struct rule rule = entry_rule(fetcher->core, dir);
    struct place place;
    struct entry top;

    if (rule.private || rule.kind == RULE_LOCAL || !origin_holds_names(fetcher) ||
        entry_is_there(fetcher->cache, dir->ino) ||
        !highest_unflushed(fetcher->cache, dir->ino, &top, &place) || top.checked >= call->began)
        return 0;
    int rc = query_ask(fetcher, call, QUERY_STAT, &place, call->began, true);
    *unanswered = !rc;
    return rc;
}
