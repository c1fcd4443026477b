/* What a stage says about itself: its status, and what is pending. */
#include <string.h>

#include "stage/flush.h"

#define STUCK_AFTER (5 * SECOND)

static double seconds(int64_t span)
{
    return (double)span / SECOND;
}

static json_t *amount_json(struct stage_amount amount)
{
    return json_pack("{sI sI}", "entries", (json_int_t)amount.entries, "bytes",
                     (json_int_t)amount.bytes);
}

struct listing {
    json_t *items;
    json_int_t count;
};

static bool list_more(struct listing *listing)
{
    return listing->count++ < MOST_LISTED;
}

static void list_error(struct stage *stage, struct listing *listing, const struct pend *pend,
                       const char *text, int64_t age)
{
    if (!list_more(listing))
        return;
    auto_free char *path = entry_path_any(stage->cache, pend->ino);
    json_array_append_new(listing->items, json_pack("{so so sf}", "path", text_json(path), "error",
                                                    text_json(text), "age", seconds(age)));
}

static void list_stuck(struct stage *stage, struct listing *stuck, int64_t now)
{
    struct transfer *transfer;

    TAILQ_FOREACH (transfer, &stage->transfers, all)
        if (now - transfer->progressed > STUCK_AFTER && list_more(stuck))
            json_array_append_new(stuck->items,
                                  json_pack("{so ss sf}", "path", text_json(transfer->path),
                                            "operation", transfer->operation, "age",
                                            seconds(now - transfer->progressed)));
}

struct stage_amount stage_unflushed(struct stage *stage)
{
    LOCKED(stage);
    passthrough_look_all(stage);
    return pending_amount(stage, false);
}

json_t *stage_status(struct stage *stage)
{
    struct listing failed = {json_array()}, stuck = {json_array()}, withheld = {json_array()};
    int64_t now = clock_now(), oldest = now;
    json_t *sent = traffic_json(stage->origin->traffic);

    LOCKED(stage);
    passthrough_look_all(stage);
    map_each (slot, &stage->pends) {
        const struct pend *pend = slot->pointer;
        const struct failure *failure = pend->failure;
        bool marker = pend->kind == RULE_MARKER;
        auto_free char *why =
            marker ? blob_get(stage->cache, BLOB_WITHHELD, pend->ino, NULL) : NULL;
        if (pend->kind != RULE_LOCAL && pend->since < oldest)
            oldest = pend->since;
        if (why)
            list_error(stage, &withheld, pend, why, now - pend->since);
        else if (failure)
            list_error(stage, marker && failure->inherited ? &withheld : &failed, pend,
                       failure->text, now - failure->first);
    }
    list_stuck(stage, &stuck, now);
    const struct cache_totals *totals = cache_totals(stage->cache);
    json_t *pending = amount_json(pending_amount(stage, false));
    json_object_set_new(pending, "oldest", json_real(seconds(now - oldest)));
    json_t *cache =
        json_pack("{sI sI sI sI sI}", "used", (json_int_t)space_used(stage), "limit",
                  (json_int_t)stage->config.cache_size, "unflushed",
                  (json_int_t)totals->dirty + (json_int_t)stage->unmeasured, "entries",
                  (json_int_t)totals->entries, "metadata", (json_int_t)totals->metadata);
    json_t *counts =
        json_pack("{sI sI sI sI}", "failed", failed.count, "stuck", stuck.count, "conflicts",
                  (json_int_t)stage->conflict_count, "withheld", withheld.count);
    return json_pack("{so so so si si si so so so so so so}", "cache", cache, "pending", pending,
                     "local", amount_json(pending_amount(stage, true)), "flushing", stage->flying,
                     "fetching", stage->fetches, "tasks", stage->task_count, "failed", failed.items,
                     "stuck", stuck.items, "conflicts", json_deep_copy(stage->conflicts),
                     "withheld", withheld.items, "counts", counts, "sent", sent);
}

static const char *change_of(struct stage *stage, const struct entry *entry)
{
    if (!entry->names)
        return "remove";
    if (!entry_is_there(stage, entry->ino))
        return "create";
    if (entry->flags & (ENTRY_DIRTY | ENTRY_SPILLED))
        return "write";
    for (struct link link = {0}; link_next(stage->cache, entry->ino, &link);)
        if (link.here != link.there)
            return "rename";
    return entry->flags & ENTRY_NEW_ATTRS ? "attributes" : "write";
}

static const char *reason_of(struct stage *stage, const struct pend *pend,
                             const struct entry *entry)
{
    if (pend->failure)
        return pend->failure->text;
    if (pend->state == PEND_FLYING)
        return "being flushed";
    if (pend->kind == RULE_LOCAL && pending_local(stage, entry))
        return "local: never flushed";
    if (!stage->origin)
        return "no daemon";
    if (pend->state == PEND_WAITING)
        return pend->kind == RULE_MARKER ? "waits for the files before it"
                                         : "waits for another name";
    if (entry->flags & ENTRY_WRITING && pend->kind != RULE_LOG && pend->kind != RULE_HOLD)
        return "open for writing";
    if (pend->state == PEND_QUEUED)
        return pend->item.due > clock_now() ? "waits for its flush delay" : "waits for its turn";
    if (pend->kind == RULE_HOLD)
        return "held until a sync or its task's end";
    return pend->kind == RULE_MARKER ? "waits for its task's end" : "still open";
}

static int by_age(const void *a, const void *b)
{
    const struct pend *x = *(struct pend *const *)a, *y = *(struct pend *const *)b;

    return x->since != y->since ? (x->since > y->since) - (x->since < y->since)
                                : (x->ino > y->ino) - (x->ino < y->ino);
}

json_t *stage_pending(struct stage *stage)
{
    json_t *list = json_array();
    struct entry entry;
    size_t count = 0;

    LOCKED(stage);
    passthrough_look_all(stage);
    auto_free void **pends = must(calloc(stage->pends.count + 1, sizeof *pends));
    map_each (slot, &stage->pends)
        pends[count++] = slot->pointer;
    qsort(pends, count, sizeof *pends, by_age);
    for (size_t i = 0; i < count; i++) {
        const struct pend *pend = pends[i];
        if (!entry_load(stage, pend->ino, &entry))
            continue;
        auto_free char *path = entry_path_any(stage->cache, pend->ino);
        auto_free char *why = blob_get(stage->cache, BLOB_WITHHELD, pend->ino, NULL);
        json_array_append_new(list,
                              json_pack("{so ss ss sI sf so sb}", "path", text_json(path), "change",
                                        change_of(stage, &entry), "rule",
                                        rule_kind_name(plan_rule(&stage->planner, &entry).kind),
                                        "bytes", (json_int_t)pending_bytes(&entry), "age",
                                        seconds(clock_now() - pend->since), "reason",
                                        text_json(why ? why : reason_of(stage, pend, &entry)),
                                        "open", !!(entry.flags & ENTRY_WRITING)));
    }
    return list;
}
