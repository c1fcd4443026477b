/* Keeps the cache within its limit. In this order: clean bodies are evicted, changes are flushed
 * early, open and held files spill, and only then a writer gets ENOSPC. Fetches never wait.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "stage/flush.h"

#define RESERVE (2 * MIB) /* of the bodies' filesystem, for the namespace to grow */
#define PROBE_EVERY (4 * MIB)
#define BEHIND MIB                    /* of an open file stays, behind its reader */
#define WRITER_PATIENCE (30 * SECOND) /* for errors that may pass */
#define RETRY_AFTER (2 * SECOND)      /* a writer has a refused flush tried again */

#define ENTRY_SIZE 400
#define LEAST_ENTRIES 4096
#define MOST_ENTRIES 262144
#define SWEEP_BATCH 2048

uint64_t space_used(struct stage *stage)
{
    return cache_totals(stage->cache)->stored + stage->unmeasured + stage->incoming;
}

static uint64_t dirty_bytes(struct stage *stage)
{
    return cache_totals(stage->cache)->dirty + stage->unmeasured;
}

void space_probe(struct stage *stage)
{
    struct statvfs st;

    stage->since_probe = 0;
    stage->limit = stage->config.cache_size;
    if (body_space(stage->cache, &st) < 0 || !st.f_blocks)
        return;
    uint64_t reach = space_used(stage) - stage->incoming + st.f_bavail * st.f_frsize;
    uint64_t reserve = MIN(RESERVE + stage->limit / 64, reach / 4);
    stage->limit = MIN(stage->limit, reach - reserve);
}

/* Whether the bytes can be had again, and may go. */
static bool evictable(struct stage *stage, const struct entry *entry)
{
    struct source source = source_of(stage, entry);
    auto_free char *path = source.path;

    return path && !(entry->flags & (ENTRY_DIRTY | ENTRY_INTENT | ENTRY_DIVERGED)) &&
           (entry->mode & entry->seen.mode & S_IRUSR || !stage->owner ||
            entry->flags & ENTRY_FROM_PACK) &&
           !plan_rule(&stage->planner, entry).pin;
}

static void evict_body(struct stage *stage, struct entry *entry)
{
    body_drop(stage->cache, entry);
    entry_put(stage->cache, entry);
    cache_checkpoint(stage->cache);
}

static void evict_closed(struct stage *stage, uint64_t target)
{
    for (struct entry at = {0};
         space_used(stage) > target && entry_next_clean(stage->cache, &at);) {
        struct entry entry = at;
        if (node_find(stage, entry.ino))
            continue;
        if (evictable(stage, &entry)) {
            evict_body(stage, &entry);
        } else if (!(entry.flags & ENTRY_FROM_PACK)) {
            entry.flags |= ENTRY_PINNED;
            entry_put(stage->cache, &entry);
            cache_checkpoint(stage->cache);
        }
    }
    cache_commit(stage->cache);
}

static void evict_range(struct stage *stage, struct node *node, struct range range)
{
    struct range gap;

    if (range.start >= range.end || (gap_next(stage->cache, node->ino, range.start, &gap) &&
                                     gap.start <= range.start && gap.end >= range.end))
        return;
    gap_add(stage->cache, node->ino, range);
    node->complete = false;
    cache_commit(stage->cache);
    fetch_cancel(node, range);
    node_drain(node);
    fallocate(node->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)range.start,
              (off_t)(range.end - range.start));
}

/* How much of an open log may go, though it has lines that are not flushed. */
static uint64_t sent_lines(struct stage *stage, const struct entry *entry)
{
    const uint32_t state = ENTRY_APPENDED | ENTRY_REWRITTEN | ENTRY_INTENT;
    /* What goes of a diverged one cannot be read again through this handle. */
    bool worth = !(entry->flags & ENTRY_DIVERGED) || entry->stored > stage->limit / 16;

    return (entry->flags & state) == ENTRY_APPENDED && worth && entry->names &&
                   entry_is_there(stage, entry->ino)
               ? entry->sent
               : 0;
}

/* An open file keeps only what its reader is near. */
static void evict_open(struct stage *stage, uint64_t target)
{
    struct entry entry;

    map_each (slot, &stage->nodes) {
        struct node *node = slot->pointer;
        if (space_used(stage) <= target)
            break;
        if (!node->opens || node->keepers || node->passed ||
            !entry_load(stage, node->ino, &entry) || !entry.stored || entry.flags & ENTRY_WHOLE ||
            node_body(stage, node, &entry) < 0)
            continue;
        uint64_t end = evictable(stage, &entry) ? entry.size : sent_lines(stage, &entry);
        if (end && entry.flags & ENTRY_DIVERGED) {
            entry.flags |= ENTRY_SHED;
            entry_put(stage->cache, &entry);
        }
        uint64_t cursor = MIN(node->cursor, end),
                 behind = node->cursor == NO_CURSOR ? 0 : MIN(BEHIND, stage->limit / 16);
        uint64_t ahead =
            node->writers && !node->cursor ? stage->planner.fetch_limit : 2 * fetch_window(stage);
        evict_range(stage, node, (struct range){0, cursor - MIN(cursor, behind)});
        evict_range(stage, node, (struct range){cursor + MAX(ahead, MIB) + MIB / 4, end});
        node_measure(stage, node, &entry);
        entry_put(stage->cache, &entry);
    }
}

static void measure_open(struct stage *stage)
{
    struct entry entry;

    map_each (slot, &stage->nodes) {
        struct node *node = slot->pointer;
        if (!node->unmeasured || !entry_load(stage, node->ino, &entry))
            continue;
        node_drain(node);
        node_measure(stage, node, &entry);
        entry_put(stage->cache, &entry);
        cache_checkpoint(stage->cache);
    }
}

void space_prepare(struct stage *stage, uint64_t bytes)
{
    stage->since_probe += bytes ? bytes : MIN(stage->incoming, PROBE_EVERY / 4);
    if (stage->since_probe >= MIN(PROBE_EVERY, stage->limit / 16))
        space_probe(stage);
    if (space_used(stage) + bytes > stage->limit) {
        uint64_t slack = bytes + MIN(stage->limit / 32, 16 * MIB);
        measure_open(stage);
        evict_closed(stage, stage->limit - MIN(slack, stage->limit));
        evict_open(stage, stage->limit - MIN(bytes, stage->limit));
    }
    if (!stage->pressure && dirty_bytes(stage) + bytes > stage->limit / 4 * 3)
        stage->pressure = stage->stirred = true;
}

static bool may_spill(struct stage *stage, uint64_t ino)
{
    const struct node *node = node_find(stage, ino);

    return !(node && node->passed) &&
           plan_spill(&stage->planner, ino, node ? node->last_dir : 0).kind;
}

static bool spill_unlinked(struct stage *stage)
{
    struct entry entry;
    bool any = false;

    map_each (slot, &stage->nodes)
        if (!pend_find(stage, slot->key) && entry_get(stage->cache, slot->key, &entry) &&
            entry.stored && may_spill(stage, slot->key)) {
            struct pend *pend = pend_ensure(stage, &entry);
            any = pend->spill = true;
            pend_queue(stage, pend);
        }
    return any;
}

/* Starts on what has not been tried, and returns whether anything may still leave. */
static bool seek_relief(struct stage *stage, uint64_t least)
{
    int64_t now = clock_now();
    uint64_t spilling = 0;
    struct entry entry;
    bool hope = false;

    map_each (slot, &stage->pends) {
        struct pend *pend = slot->pointer;
        const struct failure *failure = pend->failure;
        if (!entry_get(stage->cache, pend->ino, &entry) || entry.stored < least)
            continue;
        if (pend->state == PEND_RETRY && now - failure->last > RETRY_AFTER) {
            pend->due = now;
            pend_queue(stage, pend);
            hope = true;
        } else if (pend->state == PEND_RETRY) {
            hope |= !origin_lasting(failure->error) && now - failure->first < WRITER_PATIENCE;
        } else if (spilling < stage->limit / 2 && may_spill(stage, pend->ino)) {
            spilling += entry.stored;
            pend->spill = true;
            pend_queue(stage, pend);
            hope = true;
        }
    }
    return hope;
}

int space_claim(struct stage *stage, struct call *call, uint64_t bytes)
{
    space_prepare(stage, bytes);
    if (space_used(stage) + bytes > stage->limit)
        space_probe(stage);
    /* With nothing to wait for, one write goes through, however much is pinned or open. */
    if (space_used(stage) + bytes <= stage->limit || !dirty_bytes(stage))
        return 0;
    stage->stirred |= !stage->pressure || stage->queue.count;
    stage->pressure = true;
    if (stage->flying || stage->queue.count || stage->incoming ||
        seek_relief(stage, stage->limit / 64) || spill_unlinked(stage) || seek_relief(stage, 1))
        return call_park(stage, call, &stage->cramped, clock_now() + SECOND);
    return -ENOSPC;
}

void space_review(struct stage *stage)
{
    if (LIST_EMPTY(&stage->cramped) && dirty_bytes(stage) < stage->limit / 2)
        stage->pressure = false;
    calls_wake(stage, &stage->cramped, 0);
}

/* What can be written is what the origin can take, since the cache passes all on to it. The cache's
 * own figures stand in where the origin has none, or does not answer. */
int op_statfs(struct stage *stage, struct call *call, struct statvfs *st)
{
    const uint64_t block = 4 * KIB;
    struct statvfs bodies = {0};

    LOCKED(stage);
    int64_t since = call->began - MIN(stage->config.ttl, 60 * SECOND);
    if (stage_can(stage, ORIGIN_WRITE) && stage->origin_space_at < since &&
        query_ask(stage, call, QUERY_STATFS, &(struct place){0}, since, true))
        return PARKED;
    passthrough_look_all(stage);
    uint64_t dirty = dirty_bytes(stage);
    if (stage->origin_space.f_blocks && stage->origin_space.f_frsize) {
        *st = stage->origin_space;
        uint64_t unflushed = howmany(dirty, st->f_frsize);
        st->f_bfree -= MIN(unflushed, st->f_bfree);
        st->f_bavail -= MIN(unflushed, st->f_bavail);
        st->f_namemax = NAME_MAX;
        return 0;
    }
    space_probe(stage);
    body_space(stage->cache, &bodies);
    uint64_t available = (stage->limit - MIN(dirty, stage->limit)) / block;
    uint64_t files = bodies.f_bavail * bodies.f_frsize / ENTRY_SIZE;
    *st = (struct statvfs){.f_bsize = block,
                           .f_frsize = block,
                           .f_blocks = stage->config.cache_size / block,
                           .f_bfree = available,
                           .f_bavail = available,
                           .f_files = cache_totals(stage->cache)->entries + files,
                           .f_ffree = files,
                           .f_favail = files,
                           .f_namemax = NAME_MAX};
    return 0;
}

int stage_evict(struct stage *stage, const char *path, struct stage_amount *dropped)
{
    *dropped = (struct stage_amount){0};
    LOCKED(stage);
    for (struct entry entry = {0}; entry_next(stage->cache, entry.ino, &entry);) {
        if (!(entry.flags & ENTRY_BODY) || node_find(stage, entry.ino))
            continue;
        bool inside = false;
        for (struct link link = {0}; !inside && link_next(stage->cache, entry.ino, &link);) {
            auto_free char *at = link.here ? place_path(stage->cache, &link.place, HERE) : NULL;
            inside = at && path_within(at, path);
        }
        if (!inside || !evictable(stage, &entry))
            continue;
        dropped->entries++;
        dropped->bytes += entry.stored;
        evict_body(stage, &entry);
    }
    return 0;
}

/* Metadata may take a quarter as much as the bodies. */
static uint64_t most_entries(const struct stage *stage)
{
    return MIN(MAX(stage->config.cache_size / 4 / ENTRY_SIZE, LEAST_ENTRIES), MOST_ENTRIES);
}

void space_note_entry(struct stage *stage)
{
    uint64_t most = most_entries(stage);

    if (cache_totals(stage->cache)->entries > MAX(most, stage->sweep_above))
        stage_alarm(stage, clock_now() + 10 * MILLISECOND);
}

static void evict_entry(struct stage *stage, struct entry *entry, int64_t now)
{
    struct link link = {0};

    if (entry->ino == ROOT || entry->names != 1 || entry->flags & ENTRY_ARCHIVE ||
        node_find(stage, entry->ino) || pend_find(stage, entry->ino) ||
        !link_next(stage->cache, entry->ino, &link) || !link.there ||
        node_find(stage, link.place.dir) || entry->used > now - SECOND ||
        entry->checked > now - SECOND ||
        (entry->flags & ENTRY_BODY && plan_rule(&stage->planner, entry).pin))
        return;
    /* The entry goes on a later round, once the kernel has forgotten it. A directory may be
     * somebody's current one, so the kernel is left to decide. */
    if (map_get(&stage->references, entry->ino).key) {
        if (!S_ISDIR(entry->mode))
            kernel_drop_name(stage, &link.place);
        return;
    }
    if (S_ISDIR(entry->mode) && (entry_has_children(stage, entry->ino, HERE) ||
                                 entry_has_children(stage, entry->ino, THERE)))
        return;
    entry_unname(stage, entry, &link.place);
    slot_set(stage->cache, &link.place, THERE, 0);
    entry_delete(stage->cache, entry->ino);
    learn_unknown(stage, &link.place);
    cache_checkpoint(stage->cache);
}

/* Goes through the entries oldest first, twice: the second round takes what the kernel has let go
 * in the first. What is left then cannot go, so the next sweep waits for an eighth more. */
bool space_sweep(struct stage *stage)
{
    const struct cache_totals *totals = cache_totals(stage->cache);
    uint64_t most = most_entries(stage), target = most - most / 8;
    int64_t now = clock_now();
    struct entry entry;

    if (!stage->sweep_rounds && totals->entries <= MAX(most, stage->sweep_above))
        return false;
    if (!stage->sweep_rounds)
        stage->sweep_rounds = 2;
    if (stage->notices)
        return true;
    for (unsigned i = 0; i < SWEEP_BATCH; i++) {
        if (totals->entries <= target + (stage->sweep_rounds == 2 ? stage->sweep_asked : 0) ||
            !entry_next(stage->cache, stage->sweep_at, &entry)) {
            stage->sweep_at = stage->sweep_asked = 0;
            stage->sweep_above = totals->entries + totals->entries / 8;
            return --stage->sweep_rounds;
        }
        stage->sweep_at = entry.ino;
        unsigned notices = stage->notices;
        evict_entry(stage, &entry, now);
        stage->sweep_asked += stage->notices - notices;
    }
    return true;
}
