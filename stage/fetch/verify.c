/* Comparing a body with the origin's file, where its version cannot decide. If all that is cached
 * is unchanged, the entry goes on as the new version, with its handles and its locks. Nothing else
 * is fetched or evicted meanwhile.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "stage/fetch/internal.h"
#include "util/file.h"

struct verify {
    struct transfer transfer;
    struct fetcher *fetcher;
    struct entry entry; /* as it was at the start */
    char *path;
    struct held *held;
    bool hold; /* the origin's file, as the fetch that found it changed could not */
    int body;
    struct range *cached;
    size_t cached_count;
    bool unread;      /* nobody has seen the cached bytes, so they may be dropped instead */
    bool passthrough; /* the body may have no gap */
    /* What a reader needs. It comes along, or a file that keeps growing could never be read. */
    struct fill fill;
    struct origin_stat st;
    int64_t checked, wall; /* when a stat of its name gave `st`, or LONG_AGO; and the start */
    bool differs;
    struct call_list readers, askers;
};

bool verify_possible(struct fetcher *fetcher, const struct entry *entry)
{
    return entry_may_follow(fetcher->inodes, entry) &&
           (entry_is_there(fetcher->cache, entry->ino) || map_get(&fetcher->held, entry->ino).key);
}

static struct version version_to_read(const struct verify *verify)
{
    const struct version *now = &verify->st.version;

    return now->id && now->size > verify->entry.seen.size ? version_growing(*now) : *now;
}

static int read_range(struct verify *verify, struct range range, origin_sink_fn *sink)
{
    struct origin *origin = verify->fetcher->core->config.origin;
    struct version version = version_to_read(verify);
    uint64_t end = MIN(range.end, verify->st.version.size);

    if (range.start >= end)
        return 0;
    if (verify->held)
        return origin->ops->read_held(verify->held->file, &version, range.start, end - range.start,
                                      sink, verify);
    return origin->ops->read(origin, verify->path, &version, range.start, end - range.start, sink,
                             verify);
}

static int take_bytes(void *context, const void *bytes, size_t size, uint64_t offset)
{
    struct verify *verify = context;

    verify->transfer.progressed = clock_now();
    return fill_store(&verify->fill, bytes, size, offset);
}

static int compare(void *context, const void *bytes, size_t size, uint64_t offset)
{
    struct verify *verify = context;
    auto_free char *ours = must(malloc(size + 1));
    ssize_t n = file_read_at(verify->body, ours, size, offset);

    verify->transfer.progressed = clock_now();
    verify->differs = n != (ssize_t)size || memcmp(ours, bytes, size);
    return verify->differs ? -ESTALE : 0;
}

static int examine(struct verify *verify)
{
    struct origin *origin = verify->fetcher->core->config.origin;
    const struct version *seen = &verify->entry.seen, *now = &verify->st.version;
    int rc = 0;

    if (verify->checked == LONG_AGO)
        rc = verify->held ? origin->ops->stat_held(verify->held->file, &verify->st)
                          : origin->ops->stat(origin, verify->path, &verify->st);
    if (!rc && (!S_ISREG(now->mode) || !version_same_id(now, seen) || verify->st.whole ||
                (now->size < seen->size && !verify->unread)))
        rc = -ESTALE;
    if (!rc && verify->hold && now->size > verify->fill.range.end - verify->fill.range.start)
        rc = held_open(origin,
                       &(struct source){.path = verify->path, .version = version_to_read(verify)},
                       &verify->held);
    rc = rc ? rc : read_range(verify, verify->fill.range, take_bytes);
    for (size_t i = 0; !rc && i < verify->cached_count; i++)
        rc = read_range(verify, verify->cached[i], compare);
    if (verify->unread && (verify->differs || (!rc && now->size < seen->size))) {
        verify->differs = true;
        return 0;
    }
    if (!rc && verify->passthrough)
        rc = read_range(verify, (struct range){seen->size, now->size}, take_bytes);
    return rc == -ENOENT ? -ESTALE : rc;
}

/* Returns whether the entry has taken the new version. */
static bool adopt(struct verify *verify, struct entry *entry)
{
    struct fetcher *fetcher = verify->fetcher;
    uint64_t size = verify->st.version.size, old = entry->size;
    struct range gap = {verify->differs ? 0 : verify->passthrough ? size : old, size};

    if ((verify->differs && kernel_has_read(fetcher->inodes, entry->ino)) ||
        (gap.start < gap.end && open_info(fetcher->inodes, entry->ino).passthrough) ||
        !learn_followed(verify->fill.file, entry, &verify->st, gap, verify->checked))
        return false;
    if (!version_unsettled(fetcher->core, &entry->seen, verify->wall, false))
        unsettled_clear(fetcher->cache, entry->ino);
    else if (verify->differs || !version_same_object(&verify->entry.seen, &entry->seen))
        unsettled_note(fetcher->cache, entry, 0);
    return true;
}

static void finish(struct verify *verify, int rc)
{
    struct fetcher *fetcher = verify->fetcher;
    struct open_file *file = verify->fill.file;
    uint64_t ino = verify->entry.ino;
    struct entry entry;

    map_remove(&fetcher->verifying, ino);
    entry_load(fetcher->inodes, ino, &entry);
    /* If this node has changed it meanwhile, the calls must start again. */
    bool outdated = !entry_may_follow(fetcher->inodes, &entry) ||
                    memcmp(&entry.seen, &verify->entry.seen, sizeof entry.seen);
    bool adopted = !rc && !outdated && adopt(verify, &entry);
    if (!adopted && verify->passthrough)
        contents_trim(file, &entry);
    fill_end(&verify->fill, adopted);
    if (adopted)
        held_review(fetcher, &entry, verify->hold ? verify->held : NULL);
    if (rc == -ESTALE && !outdated) {
        held_drop(fetcher, ino);
        if (entry_follows_origin(fetcher->inodes, &entry))
            learn_all_gone(fetcher->inodes, ino);
    }
    rc = outdated ? 0 : rc && rc != -ESTALE && rc != -EACCES && rc != -ENOSPC ? -EIO : rc;
    calls_wake(fetcher->core, &verify->readers, rc);
    calls_wake(fetcher->core, &verify->fill.waiters, 0);
    calls_wake(fetcher->core, &verify->askers, rc == -ESTALE ? 0 : rc);
    held_release(fetcher, verify->held);
    open_file_count_keepers(file, -1);
    open_file_release(file);
}

static void run(struct job *job)
{
    auto_free struct verify *verify = CONTAINER(job, struct verify, transfer.job);
    struct fetcher *fetcher = verify->fetcher;
    int64_t span = trace_begin();

    transfer_enter(&verify->transfer);
    verify->body = body_open(fetcher->cache, verify->entry.ino, O_RDONLY);
    int rc = examine(verify);
    cleanup_close(&verify->body);
    trace_span("fetch", "compare", span, trace_cause, verify->path);
    LOCKED(fetcher->core);
    transfer_end(fetcher->core, &verify->transfer);
    finish(verify, rc);
    free(verify->cached);
    free(verify->path);
}

static void list_cached(struct verify *verify)
{
    const struct entry *entry = &verify->entry;
    struct range gap;

    for (uint64_t at = 0; at < entry->size; at = gap.end) {
        if (!gap_next(verify->fetcher->cache, entry->ino, at, &gap))
            gap = (struct range){entry->size, entry->size};
        if (gap.start <= at)
            continue;
        verify->cached = must(reallocarray(verify->cached, verify->cached_count + 1, sizeof gap));
        verify->cached[verify->cached_count++] = (struct range){at, gap.start};
    }
}

static struct verify *start(struct fetcher *fetcher, const struct transfer *cause,
                            struct entry *entry, struct range needed)
{
    struct open_file *file = open_file_hold(fetcher->inodes, entry);
    struct verify *verify = NULL;

    if (!open_file_body(file, entry)) {
        verify = map_put(&fetcher->verifying, entry->ino)->pointer = NEW(struct verify);
        *verify = (struct verify){{{run}},
                                  fetcher,
                                  *entry,
                                  entry_path(fetcher->cache, entry->ino, THERE),
                                  held_share(fetcher, entry),
                                  .checked = LONG_AGO,
                                  .wall = clock_wall()};
        if (!verify->path)
            verify->path = must(strdup(verify->held ? verify->held->path : ""));
        verify->unread = entry->seen.id && !kernel_has_read(fetcher->inodes, entry->ino);
        verify->hold = held_wanted(fetcher, entry->ino) && fetch_would_hold(fetcher, entry);
        verify->passthrough = open_info(fetcher->inodes, entry->ino).passthrough;
        fills_stop(file);
        list_cached(verify);
        fill_begin(fetcher->inodes, &verify->fill, entry, needed);
        open_file_count_keepers(file, 1);
        transfer_begin(fetcher->core, &verify->transfer, "compare", verify->path, cause->cause,
                       cause->user);
        core_after_commit(fetcher->core, LANE_FETCH, &verify->transfer.job);
    }
    open_file_release(file);
    return verify;
}

bool verify_for_readers(struct fetcher *fetcher, const struct transfer *fetch, struct entry *entry,
                        struct range needed, struct call_list *readers)
{
    struct verify *verify = map_get(&fetcher->verifying, entry->ino).pointer;

    verify = verify ? verify : start(fetcher, fetch, entry, needed);
    if (verify)
        calls_move(readers, &verify->readers);
    return verify;
}

void verify_for_query(struct fetcher *fetcher, const struct transfer *query, uint64_t ino,
                      const struct origin_stat *st, struct call_list *askers)
{
    struct verify *verify = map_get(&fetcher->verifying, ino).pointer;
    struct entry entry;

    if (!verify && entry_load(fetcher->inodes, ino, &entry) &&
        (verify = start(fetcher, query, &entry, (struct range){0}))) {
        verify->st = *st;
        verify->checked = query->began;
    }
    if (verify)
        calls_move(askers, &verify->askers);
    else
        learn_all_gone(fetcher->inodes, ino);
}

int fetch_await_comparison(struct fetcher *fetcher, struct call *call, uint64_t ino)
{
    struct verify *verify = map_get(&fetcher->verifying, ino).pointer;

    return verify ? call_park(fetcher->core, call, &verify->fill.waiters, FOREVER) : 0;
}
