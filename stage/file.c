/* Opening, closing and syncing files. */
#include <fcntl.h>
#include <sys/param.h>

#include "stage/flush.h"

#define SMALL_FILE MIB
#define FIRST_FETCH (128 * KIB)
#define JUST_NOW (20 * MILLISECOND)

/* An open is the last moment at which a new version can be chosen, whereas a read can only fail.
 * So a file with gaps is tried at the origin: by its first fetch, where one is sure to come. */
static int try_version(struct stage *stage, struct call *call, struct entry *entry,
                       const struct rule *rule, int flags)
{
    if (flags & O_TRUNC || (flags & O_APPEND && rule->kind == RULE_LOG) ||
        call->ino == entry->ino || entry_complete(stage->cache, entry))
        return 0;
    if ((flags & O_ACCMODE) != O_RDONLY ||
        entry->flags & (ENTRY_BODY | ENTRY_WHOLE | ENTRY_FROM_PACK))
        return rule->ttl == FOREVER ? 0
                                    : fresh_entry(stage, call, entry, rule, call->began - JUST_NOW);
    struct node *node = node_hold(stage, entry);
    uint64_t size = entry->size <= SMALL_FILE ? entry->size : FIRST_FETCH;
    int rc = fetch_range(stage, call, node, (struct range){0, size}, 0);
    node_release(stage, node);
    return rc;
}

/* The rest of an open that has begun with a fetch. */
static int await_version(struct stage *stage, struct call *call, const struct entry *entry)
{
    struct node *node = node_find(stage, entry->ino);

    if (call->error)
        return call->error;
    if (!node || LIST_EMPTY(&node->fetches))
        return 0;
    return fetch_range(stage, call, node, (struct range){0, 1}, 0);
}

static int begin_writing(struct stage *stage, struct call *call, struct node *node,
                         struct entry *entry, const struct rule *rule, int flags)
{
    bool fresh = flags & O_CREAT && !entry->size;
    node_add_writer(stage, node, entry);
    int rc = fresh && rule->kind != RULE_MARKER ? node_body(stage, node, entry) : 0;
    if (!rc && flags & O_TRUNC) {
        if (call->uid && entry->mode & (S_ISUID | S_ISGID)) {
            entry->mode &= ~(S_ISUID | (entry->mode & S_IXGRP ? S_ISGID : 0));
            entry->flags |= ENTRY_NEW_MODE;
        }
        rc = node_truncate(stage, call, node, entry, 0);
    } else if (fresh && entry->flags & ENTRY_DIRTY) {
        node->dirty = true;
        node->sent = entry->sent;
    }
    if (rc)
        node_drop_writer(stage, node, entry);
    else
        task_note(stage, call, entry->ino);
    return rc;
}

int file_open(struct stage *stage, struct call *call, struct entry *entry, const struct rule *rule,
              struct opening *opening)
{
    bool writer = (opening->flags & O_ACCMODE) != O_RDONLY || opening->flags & O_TRUNC;
    struct node *node = node_hold(stage, entry);

    opening->keep_cache = entry->flags & ENTRY_BODY;
    int rc = writer ? begin_writing(stage, call, node, entry, rule, opening->flags) : 0;
    if (rc) {
        node_release(stage, node);
        return rc;
    }
    /* The order of use costs a transaction, and need be exact only when eviction is near. */
    int64_t leeway = space_used(stage) > stage->limit / 2 ? 0 : SECOND / 10;
    if (!writer && entry->flags & ENTRY_BODY && entry->used < call->began - leeway) {
        entry->used = call->began;
        entry_put(stage->cache, entry);
    }
    opening->handle = NEW(struct handle);
    *opening->handle = (struct handle){.node = node, .writer = writer};
    opening->flush = rule->kind == RULE_THROUGH && (writer || opening->flags & O_CREAT);
    opening->handle->through = opening->flush;
    passthrough_open(stage, entry, rule, opening);
    node->opens++;
    return 0;
}

int op_open(struct stage *stage, struct call *call, uint64_t ino, struct opening *opening)
{
    bool writer = (opening->flags & O_ACCMODE) != O_RDONLY || opening->flags & O_TRUNC;
    struct entry entry;
    struct rule rule;

    LOCKED(stage);
    struct node *node = node_find(stage, ino);
    if (passthrough_await(stage, call, node, opening->flags) == PARKED)
        return PARKED;
    passthrough_look(stage, node);
    if (!entry_load(stage, ino, &entry) || entry.flags & ENTRY_DETACHED ||
        (!entry.names && !(node && node->opens)))
        return -ESTALE;
    rule = plan_rule(&stage->planner, &entry);
    int rc = writer ? entry_for_change(stage, call, ino, &entry, &rule) : 0;
    if (!rc && call->ino)
        rc = await_version(stage, call, &entry);
    rc = rc ? rc : fresh_entry(stage, call, &entry, &rule, fresh_for_task(stage, call, &rule));
    bool had_body = entry.flags & ENTRY_BODY;
    rc = rc ? rc : try_version(stage, call, &entry, &rule, opening->flags);
    if (rc == PARKED && !had_body && entry_get(stage->cache, ino, &entry) &&
        entry.flags & ENTRY_BODY)
        call->ino = ino;
    if (rc)
        return rc;
    opening->flags &= ~O_CREAT;
    rc = file_open(stage, call, &entry, &rule, opening);
    opening->keep_cache &= !call->ino;
    return rc;
}

int op_release(struct stage *stage, struct handle *handle)
{
    struct entry entry;

    LOCKED(stage);
    struct node *node = handle->node;
    node->opens--;
    int backing = passthrough_release(stage, handle);
    if (handle->writer && entry_load(stage, node->ino, &entry))
        node_drop_writer(stage, node, &entry);
    else if (!node->opens && pend_find(stage, node->ino))
        pending_review(stage, node->ino);
    node_release(stage, node);
    free(handle);
    if (!LIST_EMPTY(&stage->cramped))
        space_review(stage);
    return backing;
}

int op_flush(struct stage *stage, struct call *call, struct handle *handle)
{
    LOCKED(stage);
    if (!handle->through)
        return 0;
    return call->barrier ? call_flushed(stage, call)
                         : call_flush(stage, call, handle->node->ino, 0, 0);
}

static bool in_progress(struct stage *stage, uint64_t ino)
{
    struct entry entry;

    return entry_get(stage->cache, ino, &entry) && entry.names && entry.flags & ENTRY_WRITING &&
           entry.flags & (ENTRY_DIRTY | ENTRY_SPILLED);
}

/* What a sync of a directory must cover: names made and removed in it, but no file in progress. */
static void cover_names(struct stage *stage, struct barrier *barrier, uint64_t dir)
{
    struct slot slot;

    for (struct place place = {dir}; slot_next(stage->cache, &place, &slot);) {
        const uint64_t both[] = {slot.here, slot.there};
        for (size_t i = 0; slot.here != slot.there && i < COUNT(both); i++) {
            struct pend *pend = pend_find(stage, both[i]);
            if (pend && pend->kind != RULE_HOLD && pend->kind != RULE_MARKER &&
                !in_progress(stage, both[i]))
                barrier_add(barrier, both[i]);
        }
    }
}

int op_fsync(struct stage *stage, struct call *call, uint64_t ino)
{
    struct entry entry;

    LOCKED(stage);
    if (call->barrier)
        return call_flushed(stage, call);
    if (stage->config.fsync_local || !entry_get(stage->cache, ino, &entry) || !entry.names)
        return 0;
    enum rule_kind kind = plan_rule(&stage->planner, &entry).kind;
    if (kind == RULE_HOLD || kind == RULE_LOCAL)
        return 0;
    call->barrier = barrier_new(stage, URGENT_TASK);
    barrier_add(call->barrier, ino);
    if (S_ISDIR(entry.mode))
        cover_names(stage, call->barrier, ino);
    return call_flushed(stage, call);
}
