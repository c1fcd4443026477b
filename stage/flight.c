/* Starting a step at the origin. A flight claims its paths, so that no other flight and no query
 * works on them meanwhile, and takes over the entry's record of the changes that it carries. Its
 * intent is committed before its thread starts.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "stage/flush.h"
#include "util/file.h"

#define LONGEST_LINE (64 * KIB)

static const char *const operations[] = {
    [STEP_MKDIR] = "mkdir",   [STEP_PUT] = "write",       [STEP_APPEND] = "append",
    [STEP_PATCH] = "spill",   [STEP_MOVE] = "rename",     [STEP_LINK] = "link",
    [STEP_REMOVE] = "remove", [STEP_SETATTR] = "setattr", [STEP_OPEN_UP] = "setattr",
    [STEP_FETCH] = "fetch",
};

static bool claims(const struct flight *flight, const char *path)
{
    const char *const own[] = {flight->from, flight->to};

    for (size_t i = 0; path && i < COUNT(own); i++)
        if (own[i] && (flight->below ? path_within(path, own[i]) : !strcmp(path, own[i])))
            return true;
    return false;
}

struct flight *flight_touching(struct stage *stage, const char *path)
{
    struct flight *flight;

    TAILQ_FOREACH (flight, &stage->flights, all)
        if (claims(flight, path))
            return flight;
    return NULL;
}

static struct flight *in_the_way(struct stage *stage, const struct flight *flight)
{
    struct flight *other;

    TAILQ_FOREACH (other, &stage->flights, all)
        if (claims(other, flight->from) || claims(other, flight->to) ||
            claims(flight, other->from) || claims(flight, other->to) ||
            claims(other, flight->source) || claims(flight, other->source))
            return other;
    return NULL;
}

static struct place hidden_place(struct stage *stage, uint64_t dir, uint64_t number)
{
    struct place place = {dir};

    snprintf(place.name, sizeof place.name, HIDDEN_PREFIX "%016" PRIx64 "-%" PRIx64 ".tmp",
             cache_identity(stage->cache), number);
    return place;
}

/* Returns NULL if the origin no longer has a directory that the intent names. */
static struct flight *flight_new(struct stage *stage, const struct entry *entry,
                                 const struct intent *intent)
{
    struct flight *flight = NEW(struct flight);
    enum step_kind kind = intent->kind;

    flight->ino = entry->ino;
    flight->intent = *intent;
    if (intent->from.dir)
        flight->from = place_path(stage->cache, &intent->from, THERE);
    else if (entry->ino == ROOT)
        flight->from = must(strdup(""));
    if (intent->to.dir) {
        struct place hidden = hidden_place(stage, intent->to.dir, intent->temporary);
        flight->to = place_path(stage->cache, &intent->to, THERE);
        flight->temporary = place_path(stage->cache, &hidden, THERE);
    }
    flight->below = S_ISDIR(intent->type) && kind != STEP_OPEN_UP &&
                    (kind != STEP_SETATTR || (entry->mode & S_IRWXU) != S_IRWXU);
    if ((intent->from.dir && !flight->from) || (intent->to.dir && !flight->to)) {
        flight_free(stage, flight);
        return NULL;
    }
    return flight;
}

void flight_unload(struct stage *stage, struct flight *flight)
{
    if (flight->node) {
        flight->node->snapshot = NULL;
        node_release(stage, TAKE(flight->node));
    }
    snapshot_free(TAKE(flight->snapshot));
    free(TAKE(flight->source));
    free(TAKE(flight->target));
    free(TAKE(flight->attrs.xattrs.bytes));
}

void flight_free(struct stage *stage, struct flight *flight)
{
    flight_unload(stage, flight);
    free(flight->from);
    free(flight->to);
    free(flight->temporary);
    free(flight);
}

void flight_record(struct flight *flight)
{
    struct stage *stage = flight->transfer.stage;

    LOCKED(stage);
    blob_put(stage->cache, BLOB_INTENT, flight->ino, &flight->intent, sizeof flight->intent);
}

static void run(struct job *job)
{
    struct flight *flight = CONTAINER(job, struct flight, transfer.job);
    struct stage *stage = flight->transfer.stage;
    int64_t span = trace_begin();

    transfer_enter(&flight->transfer);
    if (flight->intent.kind == STEP_FETCH) {
        flight->error = fetch_whole(stage, flight->ino);
        flight->outcome = flight->error ? OUTCOME_FAILED : OUTCOME_DONE;
    } else {
        perform(stage->origin, flight);
    }
    trace_span("flush", flight->transfer.operation, span, trace_cause, flight->transfer.path);
    LOCKED(stage);
    transfer_end(&flight->transfer);
    flight->running = false;
    trace_count("flushing", --stage->flying);
    flight_land(stage, flight, origin_detail()->text);
}

static void launch(struct stage *stage, struct pend *pend, struct flight *flight)
{
    const char *path = flight->to ? flight->to : flight->from ? flight->from : "";

    pend_unqueue(stage, pend);
    pend->state = PEND_FLYING;
    if (!pend->flight)
        TAILQ_INSERT_TAIL(&stage->flights, flight, all);
    pend->flight = flight;
    flight->running = true;
    flight->tick = ++stage->tick;
    flight->transfer.job.run = run;
    transfer_begin(stage, &flight->transfer, operations[flight->intent.kind], path, pend->cause);
    if (flight->from)
        queries_disturb(stage, flight->from, flight->below);
    if (flight->to)
        queries_disturb(stage, flight->to, flight->below);
    trace_count("flushing", ++stage->flying);
    stage_send(stage, LANE_FLUSH, &flight->transfer.job);
}

static void load_attrs(struct stage *stage, struct flight *flight, const struct entry *entry,
                       enum rule_kind rule)
{
    struct origin_attrs *attrs = &flight->attrs;
    enum step_kind kind = flight->intent.kind;
    bool own_mtime = rule != RULE_LOG && rule != RULE_MARKER && kind != STEP_APPEND;

    *attrs = (struct origin_attrs){ORIGIN_SET_MODE | ORIGIN_SET_OWNER,
                                   entry->mode,
                                   entry->uid,
                                   entry->gid,
                                   entry->mtime,
                                   entry->size};
    if (kind == STEP_SETATTR) {
        attrs->set = flight->intent.taken & ENTRY_NEW_ATTRS;
        attrs->set |= attrs->set & ORIGIN_SET_OWNER ? ORIGIN_SET_MODE : 0;
    } else if (kind == STEP_OPEN_UP) {
        attrs->set = ORIGIN_SET_MODE;
        attrs->mode = entry->seen.mode | S_IRWXU;
    } else if (kind == STEP_MKDIR) {
        attrs->mode |= S_IRWXU;
    } else if (own_mtime) {
        attrs->set |= ORIGIN_SET_MTIME;
    }
    flight->shared = entry->flags & ENTRY_APPENDED;
    if (S_ISLNK(entry->mode))
        flight->target = blob_get(stage->cache, BLOB_TARGET, entry->ino, NULL);
    if (!(entry->flags & ENTRY_XATTRS_KNOWN)) {
        flight->keep_xattrs = flight->intent.replaced == entry->ino;
    } else if (stage->config.xattrs && stage_can(stage, ORIGIN_XATTRS) && kind != STEP_OPEN_UP) {
        attrs->xattrs.bytes = blob_get(stage->cache, BLOB_XATTRS, entry->ino, &attrs->xattrs.size);
        if (kind != STEP_SETATTR && (attrs->xattrs.size || kind == STEP_PATCH))
            attrs->set |= ORIGIN_SET_XATTRS;
    }
}

static bool sends_bytes(const struct intent *intent)
{
    return S_ISREG(intent->type) &&
           (intent->kind == STEP_PUT || intent->kind == STEP_APPEND || intent->kind == STEP_PATCH);
}

/* A version that no stat can match stands for a log whose other lines this node has not seen. */
static struct version version_seen(const struct entry *entry)
{
    struct version seen = entry->seen;

    seen.mtime = entry->flags & ENTRY_DIVERGED ? INT64_MIN : seen.mtime;
    return seen;
}

/* The origin's last copy is about to go: a body that somebody still uses must stay. */
static void keep_body(struct stage *stage, struct entry *entry)
{
    unsigned theres = 0;

    for (struct link link = {0}; link_next(stage->cache, entry->ino, &link);)
        theres += link.there;
    if (theres == 1 && S_ISREG(entry->mode) && (entry->names || node_find(stage, entry->ino)))
        entry->flags |= ENTRY_DIRTY;
}

static uint64_t last_line_end(struct node *node, struct range range)
{
    uint64_t start = MAX(range.start, range.end - MIN(range.end, LONGEST_LINE));
    auto_free char *tail = must(malloc(LONGEST_LINE));
    ssize_t n = node->fd < 0 ? 0 : file_read_at(node->fd, tail, range.end - start, start);
    const char *newline = n > 0 ? memrchr(tail, '\n', n) : NULL;

    return newline ? start + (newline - tail) + 1 : start > range.start ? range.end : range.start;
}

/* Fixes which bytes go. Returns 1 if there are none to send yet. */
static int load_bytes(struct stage *stage, struct pend *pend, struct flight *flight,
                      struct entry *entry, bool lines)
{
    struct intent *intent = &flight->intent;
    struct node *node = flight->node = node_hold(stage, entry);
    bool appends = intent->kind == STEP_APPEND, kept = intent->replaced == entry->ino;

    node_drain(node);
    passthrough_look(stage, node);
    if (node->silent)
        node_stamp(node);
    entry_load(stage, entry->ino, entry);
    node_measure(stage, node, entry);
    node->dirty = false;
    intent->bytes = (struct range){0, entry->size};
    intent->taken = entry->flags & ENTRY_CHANGES;
    if (appends) {
        intent->bytes.start =
            kept || !entry_is_there(stage, entry->ino) ? MIN(entry->sent, entry->size) : 0;
        if (lines && node->writers)
            intent->bytes.end = last_line_end(node, intent->bytes);
        intent->taken &= ENTRY_NEW_MTIME | (intent->bytes.end == entry->size ? ENTRY_DIRTY : 0) |
                         (kept ? 0 : ENTRY_NEW_ATTRS);
        if (intent->bytes.start == intent->bytes.end && (kept || (lines && node->writers))) {
            entry->flags &= kept ? ~intent->taken : ~0U;
            entry_put(stage->cache, entry);
            return 1;
        }
    }
    bool firm =
        intent->kind != STEP_PUT || pend_urgent(pend) || pend->spill || !LIST_EMPTY(&pend->waiters);
    int rc = snapshot_take(stage, node, entry, intent->bytes.end, firm, &flight->snapshot);
    node->snapshot = flight->snapshot;
    return rc;
}

/* What was never fetched comes from the origin's copy, which may have another name. */
static void find_source(struct stage *stage, struct flight *flight, const struct entry *entry)
{
    flight->copy_xattrs = stage->config.xattrs && stage_can(stage, ORIGIN_XATTRS) &&
                          !(entry->flags & (ENTRY_XATTRS_KNOWN | ENTRY_FROM_PACK)) &&
                          flight->intent.kind == STEP_PUT && flight->intent.replaced != entry->ino;
    if (flight->copy_xattrs || !entry_complete(stage->cache, entry))
        flight->source = source_of(stage, entry).path;
}

static void commit_intent(struct stage *stage, struct flight *flight, struct entry *entry)
{
    struct intent *intent = &flight->intent;
    struct entry other;

    if (intent->kind == STEP_MKDIR || intent->kind == STEP_SETATTR ||
        (intent->kind == STEP_PUT && !S_ISREG(entry->mode)))
        intent->taken =
            entry->flags & ENTRY_CHANGES & (intent->kind == STEP_SETATTR ? ENTRY_NEW_ATTRS : ~0U);
    intent->seen = version_seen(entry);
    intent->sent = entry->sent;
    intent->expected.mtime = entry->mtime;
    if (intent->replaced && entry_get(stage->cache, intent->replaced, &other)) {
        intent->replaces = version_seen(&other);
        if (other.ino != entry->ino) {
            keep_body(stage, &other);
            entry_put(stage->cache, &other);
        }
    }
    if (intent->kind == STEP_REMOVE)
        keep_body(stage, entry);
    if (sends_bytes(intent))
        entry->sent = intent->bytes.end;
    entry->flags = (entry->flags & ~intent->taken) | ENTRY_INTENT;
    flight->last = !(entry->flags & ENTRY_CHANGES);
    entry_put(stage->cache, entry);
    blob_put(stage->cache, BLOB_INTENT, entry->ino, intent, sizeof *intent);
}

uint64_t flight_start(struct stage *stage, struct pend *pend, const struct step *step, bool lines)
{
    struct intent intent = {.kind = step->kind, .from = step->from, .to = step->to};
    struct entry entry;

    entry_load(stage, step->ino, &entry);
    intent.type = entry.mode & S_IFMT;
    if (intent.to.dir) {
        if (!intent.to.name[0])
            intent.to = hidden_place(stage, intent.to.dir, cache_new_number(stage->cache));
        intent.temporary = cache_new_number(stage->cache);
        intent.replaced = slot_get(stage->cache, &intent.to).there;
    }
    struct flight *flight = flight_new(stage, &entry, &intent);
    if (flight && sends_bytes(&intent))
        find_source(stage, flight, &entry);
    struct flight *other = flight ? in_the_way(stage, flight) : NULL;
    int rc = !flight ? -EUCLEAN : other ? 1 : 0;
    if (!rc && sends_bytes(&intent))
        rc = load_bytes(stage, pend, flight, &entry, lines);
    if (rc) {
        if (flight)
            flight_free(stage, flight);
        if (rc < 0)
            pend_refuse(stage, pend, rc);
        else if (!other && (!lines || !(entry.flags & ENTRY_DIRTY)))
            pend_queue(stage, pend);
        else if (!other)
            pend_unqueue(stage, pend);
        return other ? other->ino : 0;
    }
    if (step->kind != STEP_FETCH)
        commit_intent(stage, flight, &entry);
    load_attrs(stage, flight, &entry, pend->kind);
    launch(stage, pend, flight);
    return 0;
}

void flight_retry(struct stage *stage, struct pend *pend)
{
    struct flight *flight = pend->flight;
    struct entry entry;
    int rc = 0;

    entry_load(stage, pend->ino, &entry);
    flight->again = true;
    flight->last = false;
    if (flight->intent.kind == STEP_APPEND) {
        flight->node = node_hold(stage, &entry);
        rc = snapshot_take(stage, flight->node, &entry, MIN(flight->intent.bytes.end, entry.size),
                           true, &flight->snapshot);
        flight->node->snapshot = flight->snapshot;
    }
    if (rc) {
        flight_unload(stage, flight);
        pend_refuse(stage, pend, rc);
        return;
    }
    load_attrs(stage, flight, &entry, pend->kind);
    launch(stage, pend, flight);
}

int flight_restore(struct stage *stage, struct pend *pend)
{
    struct entry entry;
    size_t size = 0;
    auto_free struct intent *intent = blob_get(stage->cache, BLOB_INTENT, pend->ino, &size);

    if (!intent || size != sizeof *intent || !intent->kind || intent->kind > STEP_OPEN_UP ||
        !entry_get(stage->cache, pend->ino, &entry))
        return -EUCLEAN;
    pend->flight = flight_new(stage, &entry, intent);
    if (pend->flight)
        TAILQ_INSERT_TAIL(&stage->flights, pend->flight, all);
    else
        intent_withdraw(stage, &entry, intent);
    return 0;
}
