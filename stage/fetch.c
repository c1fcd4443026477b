/* The fetcher: fills the gaps of bodies from the origin. Each range is fetched once, however many
 * calls wait for it, and its gap is removed only when the origin has vouched for all of it.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "stage/flush.h"
#include "util/file.h"

#define LEAST_PIECE (128 * KIB)
#define MOST_PIECE (4 * MIB)
#define MOST_PIECES 8 /* at once for one file, beyond those that a call waits for */
#define LEAST_HOLE (64 * KIB)

struct fetch {
    struct transfer transfer;
    struct node *node;
    struct range range;
    struct source source;
    atomic_bool cancelled;
    struct call_list waiters;
    LIST_ENTRY(fetch) of_node;
};

struct source source_of(struct stage *stage, const struct entry *entry)
{
    struct source source = {.version = entry->seen,
                            .any_version = entry->flags & ENTRY_SPILLED,
                            .whole = entry->flags & ENTRY_WHOLE};
    uint64_t holder = entry->ino;

    if (entry->flags & ENTRY_SHED)
        return source;
    if (entry->flags & ENTRY_APPENDED || plan_rule(&stage->planner, entry).kind == RULE_LOG)
        source.version = version_growing(entry->seen);
    if (entry->flags & ENTRY_FROM_PACK) {
        auto_free struct packed *packed = blob_get(stage->cache, BLOB_PACK, entry->ino, NULL);
        struct entry archive;
        if (!packed || !entry_get(stage->cache, packed->archive, &archive))
            return source;
        source = (struct source){.version = archive.seen, .base = packed->offset};
        holder = archive.ino;
    }
    source.path = entry_path(stage->cache, holder, THERE);
    return source;
}

struct shifted {
    origin_sink_fn *sink;
    void *context;
    struct range range;
    uint64_t base;
};

static int shift(void *context, const void *bytes, size_t size, uint64_t offset)
{
    const struct shifted *shifted = context;
    uint64_t at = offset - shifted->base;
    uint64_t start = MAX(at, shifted->range.start), end = MIN(at + size, shifted->range.end);

    return start < end ? shifted->sink(shifted->context, (const char *)bytes + (start - at),
                                       end - start, start)
                       : 0;
}

int fetch_into(struct origin *origin, const struct source *source, struct range range,
               origin_sink_fn *sink, void *context)
{
    struct shifted shifted = {sink, context, range, source->base};

    if (!source->path)
        return -ESTALE;
    if (source->whole)
        range = (struct range){0, source->version.size};
    int rc =
        origin->ops->read(origin, source->path, source->any_version ? NULL : &source->version,
                          source->base + range.start, range.end - range.start, shift, &shifted);
    return rc == -ENOENT ? -ESTALE : rc;
}

static bool all_zeros(const char *bytes, size_t size)
{
    return !*bytes && !memcmp(bytes, bytes + 1, size - 1);
}

/* Zeros become holes, so that a sparse file is still one when it goes back. */
static int store(int fd, const char *bytes, size_t size, uint64_t offset)
{
    for (size_t start = 0, end; start < size; start = end) {
        bool hole = size - start >= LEAST_HOLE && all_zeros(bytes + start, LEAST_HOLE);
        for (end = start + LEAST_HOLE;
             end + LEAST_HOLE <= size && all_zeros(bytes + end, LEAST_HOLE) == hole;)
            end += LEAST_HOLE;
        end = MIN(end, size);
        if (hole && !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                               (off_t)(offset + start), (off_t)(end - start)))
            continue;
        int rc = file_write_at(fd, bytes + start, end - start, offset + start);
        if (rc)
            return rc;
    }
    return 0;
}

static int fill(void *context, const void *bytes, size_t size, uint64_t offset)
{
    struct fetch *fetch = context;

    fetch->transfer.progressed = clock_now();
    pthread_rwlock_rdlock(&fetch->node->io);
    int rc = fetch->cancelled ? -ECANCELED : store(fetch->node->fd, bytes, size, offset);
    pthread_rwlock_unlock(&fetch->node->io);
    return rc;
}

/* Returns the error for the waiting calls; 0 has them try again. */
static int explain_failure(struct stage *stage, struct fetch *fetch, const struct entry *entry,
                           int rc)
{
    struct source now = source_of(stage, entry);
    auto_free char *path = now.path;

    if (rc == -ENOSPC)
        space_probe(stage);
    if (rc != -ESTALE) {
        log_warning("cannot fetch %s: %s", fetch->source.path,
                    *origin_detail()->text ? origin_detail()->text : strerror(-rc));
        return rc == -ENOSPC || rc == -EACCES ? rc : -EIO;
    }
    if (flight_touching(stage, fetch->source.path)) {
        calls_move(&fetch->waiters, &stage->displaced);
        return 0;
    }
    if (path && (strcmp(path, fetch->source.path) || now.any_version != fetch->source.any_version ||
                 memcmp(&now.version, &fetch->source.version, sizeof now.version)))
        return 0;
    if (entry_follows_origin(stage, entry))
        learn_all_gone(stage, entry->ino);
    return rc;
}

static void run(struct job *job)
{
    auto_free struct fetch *fetch = CONTAINER(job, struct fetch, transfer.job);
    struct stage *stage = fetch->transfer.stage;
    struct node *node = fetch->node;
    int64_t span = trace_begin();
    struct entry entry;

    transfer_enter(&fetch->transfer);
    int rc = fetch_into(stage->origin, &fetch->source, fetch->range, fill, fetch);
    trace_span("fetch", "fetch", span, trace_cause, fetch->source.path);
    LOCKED(stage);
    LIST_REMOVE(fetch, of_node);
    transfer_end(&fetch->transfer);
    trace_count("fetch queue", --stage->fetches);
    stage->incoming -= fetch->range.end - fetch->range.start;
    if (entry_load(stage, node->ino, &entry)) {
        if (!rc && !fetch->cancelled)
            gap_remove(stage->cache, entry.ino, fetch->range);
        node->complete = entry_complete(stage->cache, &entry);
        node_measure(stage, node, &entry);
        entry.used = clock_now();
        entry_put(stage->cache, &entry);
        rc = rc && !fetch->cancelled ? explain_failure(stage, fetch, &entry, rc) : 0;
    }
    calls_wake(stage, &fetch->waiters, rc);
    node_release(stage, node);
    free(fetch->source.path);
    if (!LIST_EMPTY(&stage->cramped))
        space_review(stage);
}

void fetch_cancel(struct node *node, struct range range)
{
    struct fetch *fetch;

    LIST_FOREACH (fetch, &node->fetches, of_node)
        if (fetch->range.start < range.end && range.start < fetch->range.end)
            fetch->cancelled = true;
}

/* The fetch that has the start of `range`; or NULL, with the range cut short of the next one. */
static struct fetch *covering(struct node *node, struct range *range, unsigned *count)
{
    struct fetch *fetch, *found = NULL;

    *count = 0;
    LIST_FOREACH (fetch, &node->fetches, of_node) {
        if (fetch->cancelled)
            continue;
        ++*count;
        if (fetch->range.start > range->start)
            range->end = MIN(range->end, fetch->range.start);
        else if (fetch->range.end > range->start)
            found = fetch;
    }
    return found;
}

static struct fetch *start(struct stage *stage, const struct call *call, const struct entry *entry,
                           struct range range)
{
    struct source source = source_of(stage, entry);

    if (!source.path)
        return NULL;
    struct fetch *fetch = NEW(struct fetch);
    fetch->transfer.job.run = run;
    fetch->node = node_hold(stage, entry);
    fetch->range = range;
    fetch->source = source;
    LIST_INSERT_HEAD(&fetch->node->fetches, fetch, of_node);
    transfer_begin(stage, &fetch->transfer, "fetch", source.path, call->id);
    trace_count("fetch queue", ++stage->fetches);
    stage->incoming += range.end - range.start;
    stage_send(stage, LANE_FETCH, &fetch->transfer.job);
    return fetch;
}

uint64_t fetch_window(const struct stage *stage)
{
    return MIN(MOST_PIECES * MOST_PIECE, stage->limit / 8);
}

int fetch_range(struct stage *stage, struct call *call, struct node *node, struct range needed,
                uint64_t ahead)
{
    struct fetch *awaited = NULL;
    uint64_t piece = LEAST_PIECE, before = stage->incoming;
    struct entry entry;
    struct range gap;
    unsigned count;

    if (!entry_load(stage, node->ino, &entry))
        return -ESTALE;
    int rc = entry.size || entry.flags & ENTRY_BODY ? node_body(stage, node, &entry) : 0;
    if (rc)
        return rc;
    bool missing = gap_next(stage->cache, entry.ino, needed.start, &gap) && gap.start < needed.end;
    if (call->error)
        return missing ? call->error : 0;
    while (piece < MOST_PIECE && 4 * piece <= ahead)
        piece *= 2;
    uint64_t at = needed.start, horizon = roundup(needed.end + ahead, piece);
    if (entry.flags & ENTRY_WHOLE) {
        at = 0;
        horizon = UINT64_MAX;
    }
    for (; gap_next(stage->cache, entry.ino, at, &gap) && gap.start < horizon && at < horizon;) {
        struct range range = {MAX(gap.start, at), MIN(gap.end, horizon)};
        if (!(entry.flags & ENTRY_WHOLE))
            range.end = MIN(range.end, range.start + MOST_PIECE);
        struct fetch *fetch = covering(node, &range, &count);
        if (!fetch && count >= MOST_PIECES && (awaited || !missing))
            break;
        if (!fetch && !(fetch = start(stage, call, &entry, range)))
            return missing ? -ESTALE : 0;
        awaited = awaited ? awaited : fetch;
        at = fetch->range.end;
    }
    if (stage->incoming > before) {
        /* What this call needs must not be what makes room. */
        node->keepers += needed.end - needed.start > MOST_PIECE;
        space_prepare(stage, 0);
        node->keepers -= needed.end - needed.start > MOST_PIECE;
    }
    return missing ? call_park(stage, call, &awaited->waiters, FOREVER) : 0;
}

static int attempt_whole(struct stage *stage, struct call *call, uint64_t ino)
{
    LOCKED(stage);
    return fetch_range(stage, call, node_find(stage, ino), (struct range){0, INT64_MAX}, 0);
}

int fetch_whole(struct stage *stage, uint64_t ino)
{
    struct entry entry;

    stage_lock(stage);
    struct node *node = entry_load(stage, ino, &entry) ? node_hold(stage, &entry) : NULL;
    if (node)
        node->keepers++;
    stage_unlock(stage);
    if (!node)
        return -ESTALE;
    int rc = call_blocking(stage, attempt_whole, ino);
    LOCKED(stage);
    node->keepers--;
    node_release(stage, node);
    return rc;
}

int stage_prefetch(struct stage *stage, const char *path, uint64_t *bytes, struct why *why)
{
    struct entry entry = {0};

    stage_lock(stage);
    bool known = entry_load(stage, entry_at(stage, path), &entry);
    uint64_t limit = stage->limit;
    stage_unlock(stage);
    if (!known || !S_ISREG(entry.mode) || entry.flags & ENTRY_UNSTATED)
        return why_set(why, -ENOENT, "cannot prefetch %s: it is not a file in the mount", path);
    if (entry.size > limit)
        return why_set(why, -ENOSPC,
                       "cannot prefetch %s: its %s exceed the cache's %s; raise --cache-size", path,
                       units_size(entry.size).text, units_size(limit).text);
    int rc = fetch_whole(stage, entry.ino);
    if (rc)
        return why_set(why, rc, "cannot prefetch %s: %s", path,
                       rc == -ESTALE ? "it has changed at the origin; try again" : strerror(-rc));
    *bytes = entry.size;
    return 0;
}
