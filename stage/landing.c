/* Takes the outcome of a step into the cache. The names here may have changed in any way since the
 * step began; only the names there, which the flight has claimed, are as it left them.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/flush.h"

#define MOST_BOUNCES 100
#define LEFT_OPEN (10 * MILLISECOND)

static void end_intent(struct stage *stage, struct entry *entry)
{
    entry->flags &= ~(ENTRY_INTENT | ENTRY_PINNED);
    blob_delete(stage->cache, BLOB_INTENT, entry->ino);
}

void intent_withdraw(struct stage *stage, struct entry *entry, const struct intent *intent)
{
    end_intent(stage, entry);
    entry->flags |= intent->taken;
    entry->sent = MIN(entry->sent, intent->sent);
    /* A link that was removed again, or some of the extended attributes, may have moved the ctime
     * and left no other trace. */
    if (intent->kind == STEP_LINK ||
        (intent->kind == STEP_SETATTR && intent->taken & ENTRY_NEW_XATTRS))
        entry->seen.stamp = 0;
    entry_put(stage->cache, entry);
}

/* One of an object's links has gone, which also moves its ctime. */
static void unlinked(struct entry *entry)
{
    entry->seen.nlink -= entry->seen.nlink > 1;
    entry->seen.stamp = 0;
}

/* Gives `to` to the entry there. Returns the entry that had it, if another. */
static uint64_t arrive(struct stage *stage, const struct entry *entry, const struct place *to)
{
    uint64_t holder = slot_get(stage->cache, to).there;
    struct entry old;

    slot_set(stage->cache, to, THERE, entry->ino);
    if (holder == entry->ino || !entry_get(stage->cache, holder, &old))
        return 0;
    unlinked(&old);
    entry_put(stage->cache, &old);
    return holder;
}

static void leave(struct stage *stage, const struct entry *entry, const struct place *from)
{
    if (slot_get(stage->cache, from).there == entry->ino)
        slot_set(stage->cache, from, THERE, 0);
    map_remove(&stage->asked, place_hash(from));
}

/* The entry is a new object at `to`. Its other names there still lead to the old one, which lives
 * on as an entry without a name here, until they are replaced or removed. */
static uint64_t split(struct stage *stage, const struct entry *entry, const struct place *to)
{
    struct entry old = {0};

    for (struct link link = {0}; link_next(stage->cache, entry->ino, &link);) {
        if (!link.there || (link.place.dir == to->dir && !strcmp(link.place.name, to->name)))
            continue;
        if (!old.ino) {
            old = entry_new(stage, entry->mode, entry->uid, entry->gid);
            old.flags = entry->flags & ENTRY_DIVERGED;
            old.seen = entry->seen;
            if (slot_get(stage->cache, to).there == entry->ino)
                unlinked(&old);
            entry_put(stage->cache, &old);
        }
        slot_set(stage->cache, &link.place, THERE, old.ino);
    }
    return old.ino;
}

static void take_version(struct stage *stage, struct entry *entry, const struct flight *flight)
{
    entry->seen = flight->st.version;
    entry->checked = flight->transfer.began;
    entry->sent = MIN(entry->sent, flight->intent.bytes.end);
    if (flight->attrs.set & ORIGIN_SET_MTIME || entry->flags & (ENTRY_DIRTY | ENTRY_NEW_MTIME) ||
        stage_can(stage, ORIGIN_DISCARD))
        return;
    struct node *node = node_find(stage, entry->ino);
    entry->mtime = entry->seen.mtime;
    if (node)
        node->mtime = entry->mtime;
}

/* After a step that keeps the bytes. What others did to mode and owner is left to be found. */
static void take_identity(struct entry *entry, const struct flight *flight)
{
    const struct version *now = &flight->st.version;

    if (flight->foreign) {
        entry->checked = LONG_AGO;
        entry->flags |= flight->shared ? ENTRY_DIVERGED : 0;
        return;
    }
    entry->seen = (struct version){now->id,    now->size,        now->mtime,      now->stamp,
                                   now->nlink, entry->seen.mode, entry->seen.uid, entry->seen.gid};
}

static void land_directory(struct entry *dir, const struct flight *flight)
{
    const struct version *now = &flight->st.version;
    bool ours = flight->outcome == OUTCOME_DONE || (flight->again && now->uid == geteuid());

    dir->flags &= ~(ENTRY_LOST | ENTRY_PACKED | ENTRY_LISTED | ENTRY_EVICTED);
    dir->checked = dir->used = flight->transfer.began;
    if (flight->outcome == OUTCOME_DONE)
        dir->flags |= ENTRY_LISTED;
    else
        dir->flags |= flight->intent.taken;
    if (!ours) {
        if (!(dir->flags & ENTRY_NEW_XATTRS))
            dir->flags &= ~ENTRY_XATTRS_KNOWN;
        learn_attributes(dir, &flight->st);
        return;
    }
    dir->seen = *now;
    if (flight->outcome == OUTCOME_MERGED)
        dir->flags |= (now->mode != dir->mode ? ENTRY_NEW_MODE : 0) |
                      (now->uid != dir->uid || now->gid != dir->gid ? ENTRY_NEW_OWNER : 0);
    else if ((dir->mode & S_IRWXU) != S_IRWXU)
        dir->flags |= ENTRY_NEW_MODE;
}

static void land_append(struct entry *entry, const struct flight *flight, bool kept)
{
    const struct intent *intent = &flight->intent;
    bool apart = intent->expected.size != intent->bytes.start ||
                 flight->st.version.size != intent->bytes.end ||
                 (kept && entry->seen.id != flight->st.version.id);

    if (!kept)
        entry->flags &=
            ~(ENTRY_DIVERGED | ENTRY_SHED | ENTRY_SPILLED | ENTRY_FROM_PACK | ENTRY_WHOLE);
    if (kept &&
        (entry->seen.id != flight->st.version.id || intent->expected.size < intent->bytes.start))
        entry->flags |= ENTRY_SHED;
    entry->flags |= ENTRY_APPENDED | (apart ? ENTRY_DIVERGED : 0);
}

static void land_attributes(struct entry *entry, const struct flight *flight)
{
    const struct origin_attrs *attrs = &flight->attrs;
    const struct version *now = &flight->st.version;

    take_identity(entry, flight);
    if (attrs->set & ORIGIN_SET_MODE)
        entry->seen.mode = flight->foreign ? attrs->mode : now->mode;
    if (attrs->set & ORIGIN_SET_OWNER && !flight->foreign) {
        entry->seen.uid = now->uid;
        entry->seen.gid = now->gid;
    }
    if (flight->intent.kind == STEP_OPEN_UP && entry->mode != attrs->mode)
        entry->flags |= ENTRY_NEW_MODE;
}

/* Returns the entry that the step has split off, or 0, and sets the one that it has replaced. */
static uint64_t land_done(struct stage *stage, struct entry *entry, const struct flight *flight,
                          uint64_t *replaced)
{
    const struct intent *intent = &flight->intent;
    const uint32_t of_old_copy =
        ENTRY_APPENDED | ENTRY_DIVERGED | ENTRY_SHED | ENTRY_FROM_PACK | ENTRY_WHOLE;
    bool kept = intent->to.dir && slot_get(stage->cache, &intent->to).there == entry->ino;
    uint64_t old = 0;

    end_intent(stage, entry);
    if (flight->redo && intent->kind != STEP_LINK)
        entry->flags |= intent->taken |
                        (S_ISREG(entry->mode) ? ENTRY_DIRTY : ENTRY_NEW_ATTRS & ~ENTRY_NEW_XATTRS);
    if (intent->kind == STEP_PUT || (intent->kind == STEP_APPEND && !kept))
        old = split(stage, entry, &intent->to);
    if (intent->kind == STEP_MOVE || intent->kind == STEP_REMOVE)
        leave(stage, entry, &intent->from);
    if (intent->to.dir) {
        *replaced = arrive(stage, entry, &intent->to);
        if (!name_hidden(intent->to.name))
            entry->flags &= ~(ENTRY_EXCLUSIVE | ENTRY_SPILLED);
    }
    switch (intent->kind) {
    case STEP_MKDIR:
        land_directory(entry, flight);
        break;
    case STEP_PUT:
        entry->flags =
            (entry->flags & ~of_old_copy) | (name_hidden(intent->to.name) ? ENTRY_SPILLED : 0);
        take_version(stage, entry, flight);
        break;
    case STEP_APPEND:
        land_append(entry, flight, kept);
        take_version(stage, entry, flight);
        break;
    case STEP_PATCH:
        take_version(stage, entry, flight);
        break;
    case STEP_REMOVE:
        unlinked(entry);
        break;
    case STEP_SETATTR:
    case STEP_OPEN_UP:
        land_attributes(entry, flight);
        break;
    default:
        take_identity(entry, flight);
    }
    if (stage_can(stage, ORIGIN_DISCARD))
        entry->flags &= ~(ENTRY_DIVERGED | ENTRY_SHED);
    if (!entry_is_there(stage, entry->ino)) {
        entry->seen = (struct version){0};
        entry->sent = 0;
        entry->flags &= ~(ENTRY_SPILLED | ENTRY_APPENDED | ENTRY_DIVERGED);
    }
    entry_put(stage->cache, entry);
    return old;
}

static void land_conflict(struct stage *stage, uint64_t ino, const struct place *place)
{
    struct entry entry;

    learn_gone(stage, place);
    learn_unknown(stage, place);
    if (slot_get(stage->cache, place).here != ino || !entry_load(stage, ino, &entry))
        return;
    if (entry.flags & ENTRY_EXCLUSIVE && !entry_has_children(stage, ino, HERE) &&
        !node_find(stage, ino) && !entry.sent) {
        entry_unname(stage, &entry, place);
        entry_put(stage->cache, &entry);
    } else {
        conflict_rename(stage, ino, place);
    }
}

static void land_changed(struct stage *stage, const struct flight *flight)
{
    const struct place *from = &flight->intent.from;
    enum step_kind kind = flight->intent.kind;

    if (flight->outcome == OUTCOME_CHANGED && !S_ISDIR(flight->intent.type) &&
        (kind == STEP_REMOVE || kind == STEP_SETATTR))
        conflict_report(stage, flight->ino, flight->from,
                        kind == STEP_REMOVE
                            ? "it has changed at the origin, so it was not removed there"
                            : "it has changed at the origin, so its attributes were not set there");
    learn_gone(stage, from);
    if (flight->outcome != OUTCOME_VANISHED)
        learn_unknown(stage, from);
}

static bool paths_hold(struct stage *stage, const struct flight *flight)
{
    auto_free char *to = flight->to ? place_path(stage->cache, &flight->intent.to, THERE) : NULL;

    return !flight->to || (to && !strcmp(to, flight->to));
}

/* Turns outcomes that would repeat for ever into failures. */
static void judge(struct stage *stage, struct pend *pend, struct flight *flight,
                  const struct entry *entry)
{
    enum outcome *outcome = &flight->outcome;
    bool of_root =
        *outcome == OUTCOME_NO_PARENT ? flight->intent.to.dir == ROOT : entry->ino == ROOT;

    if (*outcome == OUTCOME_MERGED && entry->flags & ENTRY_EXCLUSIVE && !flight->again)
        *outcome = OUTCOME_CONFLICT;
    if (*outcome <= OUTCOME_MERGED && !paths_hold(stage, flight))
        *outcome = OUTCOME_UNDONE;
    if (*outcome <= OUTCOME_MERGED || *outcome >= OUTCOME_SPARED || flight->error == -ECANCELED) {
        pend->bounces = 0;
    } else if (++pend->bounces >= MOST_BOUNCES || (of_root && *outcome != OUTCOME_UNDONE)) {
        pend->bounces = 0;
        flight->error = of_root ? -ENOENT : -EIO;
        *outcome = OUTCOME_FAILED;
    }
}

static const char *explain(const struct flight *flight, const char *detail)
{
    if (flight->error == -ESTALE)
        return "the origin's copy, which has the parts that were not fetched, has changed or gone; "
               "remove the file, or save the rest with 'stagefs check'";
    return *detail ? detail : strerror(-flight->error);
}

static void land_fetch(struct stage *stage, struct flight *flight, struct entry *entry)
{
    if (flight->outcome == OUTCOME_DONE && entry_complete(stage->cache, entry)) {
        entry->flags |= ENTRY_DIRTY;
        entry_put(stage->cache, entry);
    } else if (flight->error == -ESTALE) {
        flight->outcome = OUTCOME_UNDONE;
        learn_all_gone(stage, entry->ino);
    }
}

static void land_step(struct stage *stage, struct pend *pend, struct flight *flight,
                      struct entry *entry)
{
    const struct intent *intent = &flight->intent;
    uint64_t replaced = 0;

    if (flight->outcome <= OUTCOME_MERGED) {
        uint64_t old = land_done(stage, entry, flight, &replaced);
        /* What it was opened for must get its turn before it is closed. */
        if (intent->kind == STEP_OPEN_UP)
            pend->not_before = clock_now() + LEFT_OPEN;
        if (old)
            pending_bequeath(stage, pend, old);
        if (replaced)
            pending_review(stage, replaced);
        if (flight->last && !flight->redo && intent->kind != STEP_OPEN_UP &&
            !(S_ISDIR(entry->mode) && entry->flags & ENTRY_NEW_ATTRS) &&
            plan_names_agree(&stage->planner, entry) && !(entry->flags & ENTRY_SPILLED)) {
            pend->tick = flight->tick;
            pend->since = flight->transfer.began;
            pend->released &= pend->urged > flight->tick;
        }
        return;
    }
    intent_withdraw(stage, entry, intent);
    if (flight->outcome == OUTCOME_CONFLICT)
        land_conflict(stage, entry->ino, &intent->to);
    else if (flight->outcome == OUTCOME_NO_PARENT)
        learn_all_gone(stage, intent->to.dir);
    else if (flight->outcome != OUTCOME_UNDONE && flight->outcome != OUTCOME_FAILED)
        land_changed(stage, flight);
}

void flight_land(struct stage *stage, struct flight *flight, const char *detail)
{
    struct pend *pend = pend_find(stage, flight->ino);
    uint64_t ino = flight->ino;
    struct entry entry;

    flight_unload(stage, flight);
    stage->stirred = true;
    bool exists = entry_load(stage, ino, &entry);
    if (exists && flight->intent.kind != STEP_FETCH)
        judge(stage, pend, flight, &entry);
    if (flight->outcome != OUTCOME_UNCERTAIN) {
        TAILQ_REMOVE(&stage->flights, flight, all);
        if (exists && flight->intent.kind == STEP_FETCH)
            land_fetch(stage, flight, &entry);
        else if (exists)
            land_step(stage, pend, flight, &entry);
        pend->flight = NULL;
    }
    pend->state = PEND_IDLE;
    if (flight->outcome >= OUTCOME_FAILED) {
        pend_fail(stage, pend, flight->tick, flight->error, explain(flight, detail), false);
    } else {
        if (flight->outcome != OUTCOME_UNDONE)
            pend_recover(pend);
        pend->spill &= flight->outcome > OUTCOME_MERGED || !S_ISREG(flight->intent.type);
        barriers_pass(stage, pend, false);
    }
    if (!pend->flight)
        flight_free(stage, flight);
    /* A file that was removed in flight need not keep its body until the removal is flushed. */
    if (exists && !entry.names)
        entry_reap(stage, ino);
    pending_review(stage, ino);
    queries_resume(stage);
    space_review(stage);
}
