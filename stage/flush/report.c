/* What the flusher says about itself: its status, and what is pending. */
#include <string.h>

#include "stage/flush/op.h"
#include "stage/flush/order.h"

#define STUCK_AFTER (5 * SECOND)

static double seconds(int64_t span)
{
    return (double)span / SECOND;
}

/* Whether it is pending only under `local`. */
static bool pending_local(struct flusher *flusher, const struct entry *entry)
{
    if (entry->flags & ENTRY_INTENT)
        return false;
    if (entry_rule(flusher->core, entry).kind == RULE_LOCAL)
        return plan_names_agree(&flusher->planner, entry);
    if (entry->names < 2 || entry->flags & ENTRY_CHANGES)
        return false;
    /* A flushed file may have a hard link that stays. */
    for (struct link link = {0}; link_next_of(flusher->cache, entry->ino, LINKS_PENDING, &link);)
        if (link.there || place_rule(flusher->core, &link.place, false).kind != RULE_LOCAL)
            return false;
    return true;
}

static struct stage_amount amount_for(struct flusher *flusher, uid_t user, bool local)
{
    struct stage_amount amount = {0};
    struct entry entry;

    map_each (slot, &flusher->dirty) {
        bool kind_local = ((const struct dirty_entry *)slot->pointer)->kind == RULE_LOCAL;
        if (dirty_belongs_to(slot->pointer, user) &&
            entry_load(flusher->inodes, slot->key, &entry) &&
            ((kind_local || entry.names > 1) && pending_local(flusher, &entry)) == local) {
            amount.entries++;
            amount.bytes += bytes_to_send(&entry);
        }
    }
    return amount;
}

struct stage_amount flush_amount(struct flusher *flusher, bool local)
{
    return amount_for(flusher, ALL_USERS, local);
}

void flush_each(struct flusher *flusher, void (*each)(void *context, uint64_t ino), void *context)
{
    map_each (slot, &flusher->dirty)
        each(context, slot->key);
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

static void list_error(struct flusher *flusher, struct listing *listing,
                       const struct dirty_entry *dirty, const char *text, int64_t age)
{
    if (!list_more(listing))
        return;
    auto_free char *path = entry_path_any(flusher->cache, dirty->ino);
    json_array_append_new(listing->items, json_pack("{so so sf}", "path", text_json(path), "error",
                                                    text_json(text), "age", seconds(age)));
}

static void list_stuck(struct flusher *flusher, uid_t user, struct listing *stuck, int64_t now)
{
    for (const struct transfer *transfer = NULL;
         (transfer = transfer_next(flusher->core, transfer));)
        if (now - transfer->progressed > STUCK_AFTER &&
            (user == ALL_USERS || (transfer->user && transfer->user->uid == user)) &&
            list_more(stuck))
            json_array_append_new(stuck->items,
                                  json_pack("{so ss sf}", "path", text_json(transfer->path),
                                            "operation", transfer->operation, "age",
                                            seconds(now - transfer->progressed)));
}

static struct listing list_conflicts(const struct flusher *flusher, uid_t user)
{
    struct listing own = {json_array()};

    if (user == ALL_USERS)
        own.count = (json_int_t)(flusher->conflict_count - json_array_size(flusher->conflicts));
    for (size_t i = 0; i < json_array_size(flusher->conflicts); i++) {
        const json_t *conflict = json_array_get(flusher->conflicts, i);
        if (user == ALL_USERS || json_integer_value(json_object_get(conflict, "uid")) == user) {
            json_array_append_new(own.items, json_deep_copy(conflict));
            own.count++;
        }
    }
    return own;
}

json_t *flush_status(struct flusher *flusher, uid_t user)
{
    struct listing failed = {json_array()}, stuck = {json_array()}, withheld = {json_array()};
    struct listing conflicts = list_conflicts(flusher, user);
    int64_t now = clock_now(), oldest = now;

    map_each (slot, &flusher->dirty) {
        const struct dirty_entry *dirty = slot->pointer;
        if (!dirty_belongs_to(dirty, user))
            continue;
        const struct failure *failure = dirty->failure;
        bool marker = dirty->kind == RULE_MARKER;
        auto_free char *why =
            marker ? blob_get(flusher->cache, BLOB_WITHHELD, dirty->ino, NULL) : NULL;
        if (dirty->kind != RULE_LOCAL && dirty->since < oldest)
            oldest = dirty->since;
        if (why)
            list_error(flusher, &withheld, dirty, why, now - dirty->since);
        else if (failure)
            list_error(flusher, marker && failure->inherited ? &withheld : &failed, dirty,
                       failure->text, now - failure->first);
    }
    list_stuck(flusher, user, &stuck, now);
    json_t *pending = amount_json(amount_for(flusher, user, false));
    json_object_set_new(pending, "oldest", json_real(seconds(now - oldest)));
    json_t *counts = json_pack("{sI sI sI sI}", "failed", failed.count, "stuck", stuck.count,
                               "conflicts", conflicts.count, "withheld", withheld.count);
    return json_pack("{so so si so so so so so}", "pending", pending, "local",
                     amount_json(amount_for(flusher, user, true)), "flushing",
                     flusher->running_count, "failed", failed.items, "stuck", stuck.items,
                     "conflicts", conflicts.items, "withheld", withheld.items, "counts", counts);
}

static const char *change_of(struct flusher *flusher, const struct entry *entry)
{
    if (!entry->names)
        return "remove";
    if (!entry_is_there(flusher->cache, entry->ino))
        return "create";
    const struct flush_op *op = dirty_find(flusher, entry->ino)->op;
    if (entry->flags & (ENTRY_DIRTY | ENTRY_SPILLED))
        return "write";
    if (links_count(flusher->cache, entry->ino, LINKS_PENDING))
        return "rename";
    return entry->flags & ENTRY_NEW_ATTRS || (op && op->intent.kind == STEP_SETATTR) ? "attributes"
                                                                                     : "write";
}

static const char *reason_of(struct flusher *flusher, const struct dirty_entry *dirty,
                             const struct entry *entry)
{
    if (dirty->failure)
        return dirty->failure->text;
    if (dirty->state == DIRTY_RUNNING)
        return "being flushed";
    if (dirty->kind == RULE_LOCAL && pending_local(flusher, entry))
        return "local: never flushed";
    if (!flusher->core->config.origin)
        return "no daemon";
    if (dirty->state == DIRTY_WAITING)
        return dirty->kind == RULE_MARKER ? "waits for the files before it"
                                          : "waits for another name";
    if (entry->flags & ENTRY_WRITING && dirty->kind != RULE_LOG && dirty->kind != RULE_HOLD)
        return "open for writing";
    if (dirty->state == DIRTY_QUEUED)
        return dirty->item.due > clock_now() ? "waits for its flush delay" : "waits for its turn";
    if (dirty->kind == RULE_HOLD)
        return "held until a sync or its task's end";
    if (dirty->kind == RULE_MARKER)
        return "waits for its task's end";
    return entry->flags & ENTRY_WRITING ? "still open" : "waits for another name";
}

/* For the caller to free. */
static char *full_reason(struct flusher *flusher, const struct dirty_entry *dirty,
                         const struct entry *entry)
{
    char *withheld = blob_get(flusher->cache, BLOB_WITHHELD, dirty->ino, NULL);
    uint64_t blocker =
        entry->names || dirty->failure || dirty->op ? 0 : order_first_awaited(flusher, dirty);
    auto_free char *path = blocker ? entry_path_any(flusher->cache, blocker) : NULL;

    if (withheld)
        return withheld;
    return path ? text_format("waits for %s, which was written before it", path)
                : must(strdup(reason_of(flusher, dirty, entry)));
}

static int by_age(const void *a, const void *b)
{
    const struct dirty_entry *x = *(struct dirty_entry *const *)a,
                             *y = *(struct dirty_entry *const *)b;

    return x->since != y->since ? (x->since > y->since) - (x->since < y->since)
                                : (x->ino > y->ino) - (x->ino < y->ino);
}

json_t *flush_listing(struct flusher *flusher, uid_t user)
{
    json_t *list = json_array();
    struct entry entry;
    size_t count = 0;

    auto_free void **sorted = must(calloc(flusher->dirty.count + 1, sizeof *sorted));
    map_each (slot, &flusher->dirty)
        if (dirty_belongs_to(slot->pointer, user))
            sorted[count++] = slot->pointer;
    qsort(sorted, count, sizeof *sorted, by_age);
    for (size_t i = 0; i < count; i++) {
        const struct dirty_entry *dirty = sorted[i];
        if (!entry_load(flusher->inodes, dirty->ino, &entry))
            continue;
        auto_free char *path = entry_path_any(flusher->cache, dirty->ino);
        auto_free char *why = full_reason(flusher, dirty, &entry);
        json_array_append_new(list,
                              json_pack("{so ss ss sI sf so sb}", "path", text_json(path), "change",
                                        change_of(flusher, &entry), "rule",
                                        rule_kind_name(entry_rule(flusher->core, &entry).kind),
                                        "bytes", (json_int_t)bytes_to_send(&entry), "age",
                                        seconds(clock_now() - dirty->since), "reason",
                                        text_json(why), "open", !!(entry.flags & ENTRY_WRITING)));
    }
    return list;
}
