/* Opening, closing and syncing files. */
#include <fcntl.h>
#include <sys/param.h>
#include <unistd.h>

#include "stage/ops/internal.h"

#define FIRST_FETCH (128 * KIB)
#define JUST_NOW (20 * MILLISECOND)
/* Short, since an open waits all of it where the file stays open. */
#define REOPEN_GRACE (50 * MILLISECOND)
#define OPEN_TO_EXECUTE 040 /* the kernel's FMODE_EXEC */

static int fetch_first(struct stage *stage, struct call *call, const struct entry *entry,
                       struct range first)
{
    struct open_file *file = open_file_hold(stage->inodes, entry);
    int rc = fetch_range(stage->fetcher, call, entry->ino, first, 0);

    open_file_release(file);
    call->opening_awaited = call->resume;
    return rc;
}

/* An open is the last moment at which a new version can be chosen, whereas a read can only fail.
 * So a file with gaps is tried at the origin: by its first fetch, where one is sure to come, or
 * where that makes the origin hold the file. */
static int try_version(struct stage *stage, struct call *call, struct entry *entry,
                       const struct rule *rule, int flags)
{
    struct range first = {0, entry->size <= SMALL_FILE ? entry->size : FIRST_FETCH};

    if (flags & O_TRUNC || (flags & O_APPEND && rule->kind == RULE_LOG) ||
        call->opening == entry->ino || entry_complete(stage->cache, entry))
        return 0;
    bool has_body = entry->flags & ENTRY_BODY;
    bool coming = entry->size <= SMALL_FILE && open_info(stage->inodes, entry->ino).filling;
    if ((flags & O_ACCMODE) != O_RDONLY || !source_is_plain(entry) ||
        (has_body && !coming && (rule->ttl == FOREVER || !fetch_would_hold(stage->fetcher, entry))))
        return rule->ttl == FOREVER
                   ? 0
                   : fetch_entry(stage->fetcher, call, entry, rule, call->began - JUST_NOW);
    if (has_body && gap_next(stage->cache, entry->ino, 0, &first))
        first.end = first.start + 1;
    call->opening = entry->ino;
    fetch_count_openers(stage->fetcher, entry->ino, 1);
    call->opening_at = first.start;
    call->ino = has_body ? 0 : entry->ino;
    return fetch_first(stage, call, entry, first);
}

/* The rest of an open that has begun with a fetch. That may have failed before the call could wait
 * for it. */
static int await_version(struct stage *stage, struct call *call, const struct entry *entry)
{
    if (call->error)
        return call->error;
    if (call->opening_awaited && !open_info(stage->inodes, entry->ino).filling)
        return 0;
    return fetch_first(stage, call, entry, (struct range){call->opening_at, call->opening_at + 1});
}

static int begin_writing(struct stage *stage, struct call *call, struct open_file *file,
                         struct entry *entry, const struct rule *rule, int flags)
{
    bool fresh = flags & O_CREAT && !entry->size;
    open_file_add_writer(file, entry);
    flush_opened(stage->flusher, call, entry);
    int rc = fresh && rule->kind != RULE_MARKER ? open_file_body(file, entry) : 0;
    if (!rc && flags & O_TRUNC) {
        drop_set_id(stage, call, entry);
        rc = truncate_entry(stage, call, file, entry, 0);
    } else if (fresh && entry->flags & ENTRY_DIRTY) {
        open_file_created(file, entry);
    }
    if (rc)
        open_file_drop_writer(file, entry);
    return rc;
}

static bool kernel_may_write(struct stage *stage, const struct entry *entry,
                             const struct rule *rule, const struct opening *opening)
{
    /* What the kernel has overwritten is not known, so all of the file would have to be sent. */
    bool overwriter =
        (rule->kind == RULE_LOG || rule->inplace || entry->sent) && !(opening->flags & O_APPEND);

    /* Only the daemon can make a writer wait for room, or for the origin. */
    return opening->back && !(opening->flags & O_DSYNC) && opening->pass_writes && !overwriter &&
           rule->kind != RULE_MARKER && !flush_reads_body(stage->flusher, entry->ino) &&
           space_ample(stage->space);
}

static void choose_path(struct stage *stage, struct entry *entry, const struct rule *rule,
                        struct opening *opening)
{
    struct handle *handle = opening->handle;
    struct passthrough_offer offer = {
        opening->flags, opening->back, opening->context, handle->writer,
        handle->writer && kernel_may_write(stage, entry, rule, opening)};

    opening->backing = passthrough_open(handle->file, entry, rule, &offer, &handle->passthrough);
    handle->direct = opening->direct =
        opening->backing && handle->writer && !handle->passthrough.silent;
}

int open_entry(struct stage *stage, struct call *call, struct entry *entry, const struct rule *rule,
               struct opening *opening)
{
    bool writer = (opening->flags & O_ACCMODE) != O_RDONLY || opening->flags & O_TRUNC;
    struct open_file *file = open_file_hold(stage->inodes, entry);

    opening->keep_cache = entry->flags & ENTRY_BODY;
    int rc = writer ? begin_writing(stage, call, file, entry, rule, opening->flags) : 0;
    if (rc) {
        open_file_release(file);
        return rc;
    }
    /* The order of use costs a transaction, and need be exact only when eviction is near. */
    int64_t leeway = space_used(stage->space) > space_limit(stage->space) / 2 ? 0 : SECOND / 10;
    if (!writer && entry->flags & ENTRY_BODY && entry->used < call->began - leeway) {
        entry->used = call->began;
        entry_put(stage->cache, entry);
    }
    opening->handle = NEW(struct handle);
    *opening->handle = (struct handle){file, entry->ino, call->user, writer,
                                       writer && !(opening->flags & O_APPEND)};
    opening->flush = rule->kind == RULE_THROUGH && (writer || opening->flags & O_CREAT);
    opening->handle->through = opening->flush;
    if (!direct_prepare(stage, entry, rule, opening))
        choose_path(stage, entry, rule, opening);
    open_file_count_opens(file, 1);
    open_file_count_rewriters(file, opening->handle->rewriter);
    return 0;
}

static int check_open(struct stage *stage, struct call *call, const struct entry *entry, int flags,
                      bool writer)
{
    int reading = flags & OPEN_TO_EXECUTE ? X_OK : (flags & O_ACCMODE) != O_WRONLY ? R_OK : 0;
    int rc = access_check(stage, call, entry, reading | (writer ? W_OK : 0));

    /* Whoever is sending its bytes can send the next writer's too. */
    if (rc || !writer || entry->flags & (ENTRY_DIRTY | ENTRY_WRITING))
        return rc;
    return flush_others_first(stage->flusher, call, entry->ino, false);
}

/* An msync through passthrough never reaches the daemon. So a handle that may be mapped for writing
 * never follows one that is closed already, and gives one that is about to be a moment. */
static int before_mapping(struct stage *stage, struct call *call, uint64_t ino)
{
    if (clock_now() < call->began + REOPEN_GRACE)
        return call_park(stage->core, call, &stage->reopeners, call->began + REOPEN_GRACE);
    return closes_await(stage->inodes, call)
               ?: flush_before_overwrite(stage->flusher, call, ino, (struct range){0, UINT64_MAX});
}

int op_open(struct stage *stage, struct call *call, uint64_t ino, struct opening *opening)
{
    bool writer = (opening->flags & O_ACCMODE) != O_RDONLY || opening->flags & O_TRUNC;
    struct entry entry;
    struct rule rule;

    SERVING(stage, call);
    if (passthrough_would_map(stage->inodes, ino, opening->flags) &&
        before_mapping(stage, call, ino))
        return PARKED;
    passthrough_look(stage->inodes, ino);
    if (!entry_load(stage->inodes, ino, &entry))
        return -ESTALE;
    if (direct_just_removed(stage, &entry))
        return check_open(stage, call, &entry, opening->flags, writer)
                   ?: direct_open_removed(stage, call, ino, opening);
    if (entry.flags & ENTRY_DETACHED || (!entry.names && !open_info(stage->inodes, ino).opens))
        return -ESTALE;
    rule = entry_rule(stage->core, &entry);
    int rc = writer ? entry_for_change(stage, call, ino, &entry, &rule) : 0;
    if (!rc && call->opening)
        rc = await_version(stage, call, &entry);
    rc = rc ? rc : fetch_entry(stage->fetcher, call, &entry, &rule, fresh_for_task(call, &rule));
    rc = rc ? rc : check_open(stage, call, &entry, opening->flags, writer);
    rc = rc ? rc : direct_for_open(stage, call, &entry, &rule, opening->flags);
    if (rc > 0)
        return direct_open(stage, call, ino, &rule, opening);
    rc = rc ? rc : try_version(stage, call, &entry, &rule, opening->flags);
    if (!writer)
        fetch_ahead(stage->fetcher, call, ino, &rule, true, rc == PARKED);
    if (rc)
        return rc;
    opening->flags &= ~O_CREAT;
    rc = open_entry(stage, call, &entry, &rule, opening);
    opening->keep_cache &= !call->ino;
    return rc;
}

int op_release(struct stage *stage, struct handle *handle)
{
    struct entry entry;

    LOCKED(stage->core);
    locks_release(stage, handle);
    direct_release(stage, handle);
    open_file_count_opens(handle->file, -1);
    open_file_count_rewriters(handle->file, -handle->rewriter);
    fetch_closed(stage->fetcher, handle->ino);
    if (handle->streams)
        space_streams_end(stage->space, handle);
    int backing = passthrough_release(handle->file, &handle->passthrough);
    if (handle->writer && entry_load(stage->inodes, handle->ino, &entry))
        open_file_drop_writer(handle->file, &entry);
    else if (flush_is_pending(stage->flusher, handle->ino) &&
             !open_info(stage->inodes, handle->ino).opens)
        flush_review(stage->flusher, handle->ino);
    open_file_release(handle->file);
    direct_review(stage, handle->ino);
    flush_released(stage->flusher, handle->ino);
    free(handle);
    if (backing)
        calls_wake(stage->core, &stage->reopeners, 0);
    space_freed(stage->space);
    return backing;
}

int op_flush(struct stage *stage, struct call *call, struct handle *handle)
{
    SERVING(stage, call);
    if (!handle->through)
        return 0;
    return call->barrier ? flush_call_resume(call)
                         : direct_sync(stage, call, handle->ino) ?: flush_call(stage->flusher, call, handle->ino, 0, 0);
}

int op_fsync(struct stage *stage, struct call *call, uint64_t ino)
{
    struct entry entry;

    SERVING(stage, call);
    if (call->barrier)
        return flush_call_resume(call);
    if (stage->core->config.fsync_local || !entry_get(stage->cache, ino, &entry) || !entry.names)
        return 0;
    enum rule_kind kind = entry_rule(stage->core, &entry).kind;
    if (kind == RULE_HOLD || kind == RULE_LOCAL)
        return 0;
    return S_ISDIR(entry.mode) ? flush_call_directory(stage->flusher, call, ino)
                               : direct_sync(stage, call, ino) ?: flush_call(stage->flusher, call, ino, 0, 0);
}
