/* Fills the gaps of bodies from the origin. Each range is fetched once, however many
 * calls wait for it, and its gap is removed only when the origin has vouched for all of it.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "stage/fetch/internal.h"
#include "util/digest.h"
#include "util/file.h"

#define LEAST_PIECE (128 * KIB)
#define MOST_PIECE (4 * MIB)
#define MOST_PIECES 8 /* at once for one file, beyond those that a call waits for */

struct fetch {
    struct transfer transfer;
    struct fetcher *fetcher;
    uint64_t ino;
    struct fill fill;
    struct source source;
    struct held *held;
    bool hold;      /* the origin's file, for the fetches that follow */
    bool just_seen; /* its version */
    int64_t wall;   /* when it began */
};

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
    const struct pieces pieces = {source->pieces.table, source->path, source->pieces.count};

    if (!source->path)
        return -ESTALE;
    if (source->whole)
        range = (struct range){0, source->version.size};
    int rc = pieces.count
                 ? pieces_read(origin, &pieces, range.start, range.end - range.start, sink, context)
                 : origin->ops->read(
                       origin, source->path, source->any_version ? NULL : &source->version,
                       source->base + range.start, range.end - range.start, shift, &shifted);
    return rc == -ENOENT ? -ESTALE : rc;
}

static int take_bytes(void *context, const void *bytes, size_t size, uint64_t offset)
{
    struct fetch *fetch = context;

    fetch->transfer.progressed = clock_now();
    return fill_store(&fetch->fill, bytes, size, offset);
}

/* Returns the error for the waiting calls; 0 has them try again. */
static int explain_failure(struct fetcher *fetcher, struct fetch *fetch, struct entry *entry,
                           int rc)
{
    struct source now = source_of(fetcher->core, entry);
    auto_free char *path = now.path;

    if (rc == -ENOSPC)
        space_probe(fetcher->space);
    if (rc != -ESTALE) {
        log_warning("cannot fetch %s: %s", fetch->source.path,
                    *origin_detail()->text ? origin_detail()->text : strerror(-rc));
        return rc == -ENOSPC || rc == -EACCES || rc == -EKEYEXPIRED ? rc : -EIO;
    }
    /* A step on another of its links moves the stamp too. */
    if (entry->flags & ENTRY_INTENT || path_claimed(fetcher, fetch->source.path)) {
        calls_move(&fetch->fill.waiters, &fetcher->displaced);
        return 0;
    }
    if (path && ((!fetch->held && strcmp(path, fetch->source.path)) ||
                 now.any_version != fetch->source.any_version))
        return 0;
    if ((path || fetch->held) && memcmp(&now.version, &fetch->source.version, sizeof now.version))
        return 0;
    if (verify_possible(fetcher, entry) &&
        verify_for_readers(fetcher, &fetch->transfer, entry, fetch->fill.range,
                           &fetch->fill.waiters))
        return 0;
    if (entry_follows_origin(fetcher->inodes, entry))
        learn_all_gone(fetcher->inodes, entry->ino);
    return rc;
}

static int read_range(struct fetch *fetch)
{
    struct origin *origin = fetch->fetcher->core->config.origin;
    struct range range = fetch->fill.range;
    int rc = fetch->hold ? held_open(origin, &fetch->source, &fetch->held) : 0;

    if (rc || !fetch->held)
        return rc ? rc : fetch_into(origin, &fetch->source, range, take_bytes, fetch);
    return origin->ops->read_held(fetch->held->file, &fetch->source.version, range.start,
                                  range.end - range.start, take_bytes, fetch);
}

static uint64_t body_digest(struct cache *cache, const struct entry *entry)
{
    auto_close int fd = body_open(cache, entry->ino, O_RDONLY);
    auto_free char *bytes = must(malloc(LEAST_PIECE));
    struct digest digest = {0};

    for (uint64_t at = 0; at < entry->size; at += LEAST_PIECE) {
        ssize_t n = fd < 0 ? fd : file_read_at(fd, bytes, LEAST_PIECE, at);
        if (n <= 0)
            return 0;
        digest_add(&digest, bytes, n, at);
    }
    return digest_end(&digest);
}

/* A version that came too early is remembered, and with all of its bytes their digest too. That is
 * worked out without the lock, before a writer that waits for the fetch goes on. */
static void note_if_unsettled(struct fetcher *fetcher, const struct fetch *fetch,
                              struct entry *entry)
{
    const struct entry before = *entry;
    uint64_t digest = 0;

    if (!source_is_plain(entry) ||
        entry->flags & (ENTRY_DIRTY | ENTRY_INTENT | ENTRY_SPILLED | ENTRY_APPENDED) ||
        !(unsettled_find(fetcher->cache, entry, &digest) ||
          version_unsettled(fetcher->core, &entry->seen, fetch->wall, false)) ||
        digest)
        return;
    unsettled_note(fetcher->cache, entry, 0);
    if (!entry_complete(fetcher->cache, entry))
        return;
    open_file_count_keepers(fetch->fill.file, 1);
    core_unlock(fetcher->core);
    digest = body_digest(fetcher->cache, &before);
    core_lock(fetcher->core);
    open_file_count_keepers(fetch->fill.file, -1);
    if (entry_load(fetcher->inodes, before.ino, entry) &&
        !(entry->flags & (ENTRY_DIRTY | ENTRY_INTENT)) &&
        !memcmp(&before.seen, &entry->seen, sizeof before.seen))
        unsettled_note(fetcher->cache, entry, digest);
}

static void take_range(struct fetcher *fetcher, struct fetch *fetch, struct entry *entry)
{
    held_review(fetcher, entry, fetch->hold ? fetch->held : NULL);
    note_if_unsettled(fetcher, fetch, entry);
}

/* The origin may refuse one user what it grants another, who then tries for themselves. */
static void wake_waiters(struct fetcher *fetcher, struct fetch *fetch, int rc)
{
    struct call_list others = {0};

    for (struct call *call = LIST_FIRST(&fetch->fill.waiters), *next; call; call = next) {
        next = LIST_NEXT(call, waiting);
        if (rc != -EACCES || call->user == fetch->transfer.user)
            continue;
        LIST_REMOVE(call, waiting);
        LIST_INSERT_HEAD(&others, call, waiting);
    }
    calls_wake(fetcher->core, &fetch->fill.waiters, rc);
    calls_wake(fetcher->core, &others, 0);
}

static void run(struct job *job)
{
    auto_free struct fetch *fetch = CONTAINER(job, struct fetch, transfer.job);
    struct fetcher *fetcher = fetch->fetcher;
    struct fill *fill = &fetch->fill;
    int64_t span = trace_begin();
    struct entry entry;

    transfer_enter(&fetch->transfer);
    origin_just_seen = fetch->just_seen ? &fetch->source.version : NULL;
    int rc = read_range(fetch);
    origin_just_seen = NULL;
    trace_span("fetch", "fetch", span, trace_cause, fetch->source.path);
    LOCKED(fetcher->core);
    transfer_end(fetcher->core, &fetch->transfer);
    trace_count("fetch queue", --fetcher->fetches);
    fill_end(fill, !rc);
    if (fill->cancelled || !entry_load(fetcher->inodes, fetch->ino, &entry))
        rc = 0;
    else if (rc)
        rc = explain_failure(fetcher, fetch, &entry, rc);
    else
        take_range(fetcher, fetch, &entry);
    held_release(fetcher, fetch->held);
    wake_waiters(fetcher, fetch, rc);
    open_file_release(fill->file);
    free(fetch->source.path);
    space_freed(fetcher->space);
}

static struct fill *start(struct fetcher *fetcher, const struct call *call,
                          const struct entry *entry, struct range range)
{
    struct source source = source_of(fetcher->core, entry);
    struct held *held = held_share(fetcher, entry);

    if (!source.path && !held)
        return NULL;
    source.path = source.path ? source.path : must(strdup(held->path));
    struct fetch *fetch = NEW(struct fetch);
    fetch->transfer.job.run = run;
    fetch->fetcher = fetcher;
    fetch->ino = entry->ino;
    fetch->source = source;
    fetch->held = held;
    fetch->hold = held_wanted(fetcher, entry->ino) && range.end - range.start < entry->size &&
                  fetch_would_hold(fetcher, entry);
    fetch->just_seen = recent_vouches(fetcher, call, entry);
    fetch->wall = clock_wall();
    fill_begin(fetcher->inodes, &fetch->fill, entry, range);
    transfer_begin(fetcher->core, &fetch->transfer, "fetch", source.path, call->id, call->user);
    trace_count("fetch queue", ++fetcher->fetches);
    core_after_commit(fetcher->core, LANE_FETCH, &fetch->transfer.job);
    return &fetch->fill;
}

int fetch_range(struct fetcher *fetcher, struct call *call, uint64_t ino, struct range needed,
                uint64_t ahead)
{
    struct open_file *file = open_file_find(fetcher->inodes, ino);
    struct fill *awaited = NULL;
    uint64_t piece = LEAST_PIECE;
    unsigned before = fetcher->fetches;
    struct entry entry;
    struct range gap;
    unsigned count;

    if (!entry_load(fetcher->inodes, ino, &entry))
        return -ESTALE;
    int rc = entry.size || entry.flags & ENTRY_BODY ? open_file_body(file, &entry) : 0;
    if (rc)
        return rc;
    bool missing =
        gap_next(fetcher->cache, entry.ino, needed.start, &gap) && gap.start < needed.end;
    if (call->error)
        return missing ? call->error : 0;
    if (map_get(&fetcher->verifying, ino).key)
        return missing ? fetch_await_comparison(fetcher, call, ino) : 0;
    while (piece < MOST_PIECE && 4 * piece <= ahead)
        piece *= 2;
    /* Until the file is held each piece would open it, and an open may drop the client's pages. */
    unsigned most =
        held_wanted(fetcher, ino) && fetch_would_hold(fetcher, &entry) ? 1 : MOST_PIECES;
    uint64_t at = needed.start, horizon = roundup(needed.end + ahead, piece);
    if (entry.flags & ENTRY_WHOLE) {
        at = 0;
        horizon = UINT64_MAX;
    }
    for (; gap_next(fetcher->cache, entry.ino, at, &gap) && gap.start < horizon && at < horizon;) {
        struct range range = {MAX(gap.start, at), MIN(gap.end, horizon)};
        if (!(entry.flags & ENTRY_WHOLE))
            range.end = MIN(range.end, range.start + MOST_PIECE);
        struct fill *fill = fill_covering(file, &range, &count);
        if (!fill && count >= most && (awaited || !missing))
            break;
        if (!fill && !(fill = start(fetcher, call, &entry, range)))
            return missing ? -ESTALE : 0;
        awaited = awaited ? awaited : fill;
        at = fill->range.end;
    }
    if (fetcher->fetches > before) {
        /* What this call needs must not be what makes room. */
        int large = needed.end - needed.start > MOST_PIECE;
        open_file_count_keepers(file, large);
        space_make_room(fetcher->space);
        open_file_count_keepers(file, -large);
    }
    return missing ? call_park(fetcher->core, call, &awaited->waiters, FOREVER) : 0;
}

struct whole_file {
    struct fetcher *fetcher;
    uint64_t ino;
};

static int attempt_whole(void *context, struct call *call)
{
    const struct whole_file *whole = context;

    LOCKED(whole->fetcher->core);
    return fetch_range(whole->fetcher, call, whole->ino, (struct range){0, INT64_MAX}, 0);
}

int fetch_whole(struct fetcher *fetcher, uint64_t ino)
{
    struct entry entry;

    core_lock(fetcher->core);
    struct open_file *file =
        entry_load(fetcher->inodes, ino, &entry) ? open_file_hold(fetcher->inodes, &entry) : NULL;
    if (file) {
        open_file_count_keepers(file, 1);
        fetch_count_openers(fetcher, ino, 1);
    }
    core_unlock(fetcher->core);
    if (!file)
        return -ESTALE;
    int rc = call_blocking(attempt_whole, &(struct whole_file){fetcher, ino});
    LOCKED(fetcher->core);
    fetch_count_openers(fetcher, ino, -1);
    open_file_count_keepers(file, -1);
    open_file_release(file);
    return rc;
}
