/* A direct file's life, and its work at the origin. */
#include "stage/ops/direct.h"

#include <fcntl.h>
#include <string.h>

#include "util/text.h"

struct direct_file *direct_find(const struct stage *stage, uint64_t ino)
{
    return map_get(&stage->direct_files, ino).pointer;
}

struct channel *channel_new(int access, int fallback)
{
    struct channel *channel = NEW(struct channel);

    *channel = (struct channel){{0}, 1, 0, access, fallback, PTHREAD_MUTEX_INITIALIZER};
    return channel;
}

static void close_channel(struct job *job)
{
    auto_free struct channel *channel = CONTAINER(job, struct channel, closing);
    struct origin_direct *file = channel->file;

    if (file)
        file->ops->close(file);
}

static struct channel *channel_share(struct channel *channel)
{
    if (channel)
        channel->users++;
    return channel;
}

void channel_release(struct stage *stage, struct channel *channel)
{
    if (!channel || --channel->users)
        return;
    channel->closing.run = close_channel;
    core_after_commit(stage->core, LANE_DIRECT, &channel->closing);
}

int direct_begin(struct stage *stage, struct call *call, uint64_t ino, const char *path)
{
    struct entry entry;

    if (direct_find(stage, ino))
        return 0;
    if (!stage->core->config.origin->ops->open_direct)
        return -EOPNOTSUPP;
    if (flush_first(stage->flusher, call, ino))
        return PARKED;
    if (!entry_load(stage->inodes, ino, &entry) || entry.flags & ENTRY_FIXED)
        return -EOPNOTSUPP;
    struct open_file *open = open_file_hold(stage->inodes, &entry);
    const struct open_info was = open_info(stage->inodes, ino);
    int rc = open_file_begin_direct(open, &entry);
    if (rc) {
        open_file_release(open);
        return rc == -EAGAIN
                   ? call_park(stage->core, call, &stage->reopeners, clock_now() + DIRECT_POLL)
                   : rc;
    }
    struct direct_file *file = NEW(struct direct_file);
    *file = (struct direct_file){stage,
                                 ino,
                                 entry.seen.id,
                                 open,
                                 must(strdup(path)),
                                 .writers = was.writers,
                                 .rewriters = was.rewriters};
    map_put(&stage->direct_files, ino)->pointer = file;
    flush_review(stage->flusher, ino);
    return 0;
}

int direct_begin_locked(struct stage *stage, struct call *call, uint64_t ino, const char *path)
{
    int rc = direct_begin(stage, call, ino, path);

    if (!rc)
        direct_find(stage, ino)->locked = true;
    return rc;
}

void direct_end(struct direct_file *file, bool outdated)
{
    map_remove(&file->stage->direct_files, file->ino);
    channel_release(file->stage, file->first);
    open_file_end_direct(file->open, file->writers, file->rewriters, outdated);
    open_file_release(file->open);
    free(file->path);
    free(file);
}

static int open_as(struct work *work, int access, struct origin_direct **file)
{
    struct origin *origin = work->file->stage->core->config.origin;
    struct origin_direct *source = work->source ? work->source->file : NULL;
    int rc = source ? source->ops->reopen(source, access, file)
                    : origin->ops->open_direct(origin, work->path, work->file->id, access, file);

    return rc == -ENOENT ? -ESTALE : rc;
}

static int open_channel(struct work *work)
{
    struct channel *channel = work->channel;
    struct origin_direct *file;

    pthread_mutex_lock(&channel->opening);
    int rc = (file = channel->file) ? 0 : open_as(work, channel->access, &file);
    if (rc && rc != -ESTALE && channel->fallback != channel->access)
        rc = open_as(work, channel->fallback, &file);
    if (!rc)
        channel->file = file;
    pthread_mutex_unlock(&channel->opening);
    return rc;
}

int work_sync(struct work *work, struct origin_direct *file)
{
    uint64_t changes = work->file->changes;
    int rc = changes > work->file->synced ? file->ops->sync(file) : 0;

    if (rc)
        work->file->sync_error = rc;
    else
        work->file->synced = changes;
    return rc;
}

/* The origin no longer has the file under the name that it has here. */
static void lose_name(struct work *work)
{
    struct stage *stage = work->file->stage;
    auto_free char *now = entry_path(stage->cache, work->file->ino, THERE);

    if (now && !strcmp(now, work->path) && !flush_is_pending(stage->flusher, work->file->ino))
        learn_all_gone(stage->inodes, work->file->ino);
}

static void work_free(struct work *work)
{
    struct direct_file *file = work->file;

    channel_release(file->stage, work->channel);
    channel_release(file->stage, work->source);
    free(work->bytes);
    free(work->path);
    free(work);
    file->users--;
    direct_review(file->stage, file->ino);
}

static void run(struct job *job)
{
    struct work *work = CONTAINER(job, struct work, transfer.job);
    struct direct_file *file = work->file;
    struct stage *stage = file->stage;
    struct origin_stat st;

    transfer_enter(&work->transfer);
    int rc = open_channel(work);
    struct origin_direct *opened = rc ? NULL : work->channel->file;
    rc = opened ? work->perform(work, opened) : rc;
    work->detail = *origin_detail();
    file->changes += opened && work->changes;
    int64_t checked = clock_now();
    bool stated =
        opened && (work->changes || (work->stats && rc >= 0)) && !opened->ops->stat(opened, &st);

    LOCKED(stage->core);
    if (!work->waits)
        transfer_end(stage->core, &work->transfer);
    if (opened && !file->first)
        file->first = channel_share(work->channel);
    if (stated)
        learn_direct(file->open, &st, checked);
    if (stated ? !st.version.nlink : !opened && rc == -ESTALE)
        lose_name(work);
    work->rc = rc == -EREMOTEIO ? -ESTALE : rc == PARKED ? -EIO : rc;
    work->done = true;
    if (work->finish)
        work->finish(work);
    calls_wake(stage->core, &work->waiters, 0);
    if (work->abandoned)
        work_free(work);
}

static struct work *work_start(const struct call *call, const struct work *model, const void *bytes)
{
    struct work *work = memcpy(NEW(struct work), model, sizeof *model);
    struct direct_file *file = work->file;
    struct core *core = file->stage->core;

    file->users++;
    channel_share(work->channel)->id = file->id;
    work->source = channel_share(file->first);
    work->path = entry_path(core->cache, file->ino, THERE) ?: must(strdup(file->path));
    if (bytes)
        work->bytes = memcpy(must(malloc(work->size + 1)), bytes, work->size);
    transfer_begin(core, &work->transfer, work->operation, work->path, call->id, call->user);
    if (work->waits)
        transfer_end(core, &work->transfer);
    work->transfer.job.run = run;
    core_after_commit(core, LANE_DIRECT, &work->transfer.job);
    return work;
}

int work_call(struct call *call, const struct work *work, const void *bytes)
{
    if (!call->resume)
        return PARKED;
    if (call->work && call->work->perform != work->perform)
        work_abandon(call);
    if (!call->work)
        call->work = work_start(call, work, bytes);
    return call->work->done
               ? call->work->rc
               : call_park(work->file->stage->core, call, &call->work->waiters, FOREVER);
}

void work_abandon(struct call *call)
{
    struct work *work = TAKE(call->work);

    if (work && work->done)
        work_free(work);
    else if (work)
        work->abandoned = true;
}

static void tell_barrier(struct work *work)
{
    if (flush_barrier_release(work->hold, work->rc ?: work->file->sync_error))
        work->file->sync_error = 0;
}

static bool unsynced(const struct direct_file *file)
{
    return file->first && file->changes > file->synced;
}

/* No call waits for it. */
static void sync_apart(struct direct_file *file, struct barrier_hold *hold)
{
    const struct work work = {
        "fsync",          file, file->first, work_sync, hold ? tell_barrier : NULL, .hold = hold,
        .abandoned = true};

    work_start(&(struct call){0}, &work, NULL);
}

void direct_sync_for(struct stage *stage, struct barrier *barrier, uint64_t ino)
{
    struct direct_file *file = direct_find(stage, ino);

    if (unsynced(file) || file->sync_error)
        sync_apart(file, flush_barrier_hold(barrier, ino));
}

void direct_review(struct stage *stage, uint64_t ino)
{
    struct direct_file *file = direct_find(stage, ino);

    if (!file || file->users || open_info(stage->inodes, ino).opens)
        return;
    /* A mapping is written back after its file's close. */
    if (unsynced(file) && !TAKE_AS(file->ending, true)) {
        sync_apart(file, NULL);
        return;
    }
    if (file->sync_error) {
        auto_free char *text =
            text_format("the origin could not sync it: %s; check what was written under its lock",
                        strerror(-file->sync_error));
        flush_conflict(stage->flusher, ino, file->path, text);
    }
    direct_end(file, false);
}
