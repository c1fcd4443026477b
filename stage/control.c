/* What the daemon asks of a running stage. */
#include <string.h>

#include "stage/flush/flush.h"
#include "stage/ops/ops.h"
#include "stage/stage.h"
#include "util/units.h"

bool stage_outlived(struct stage *stage)
{
    LOCKED(stage->core);
    return passthrough_has_writers(stage->inodes);
}

struct stage_amount stage_unflushed(struct stage *stage)
{
    LOCKED(stage->core);
    passthrough_look_all(stage->inodes);
    return flush_amount(stage->flusher, false);
}

json_t *stage_status(struct stage *stage)
{
    return stage_status_for(stage, ALL_USERS);
}

json_t *stage_status_for(struct stage *stage, uid_t user)
{
    const struct stage_config *config = &stage->core->config;
    json_t *sent = traffic_json(config->origin->traffic);

    LOCKED(stage->core);
    passthrough_look_all(stage->inodes);
    const struct cache_totals *totals = cache_totals(stage->cache);
    json_t *status =
        json_pack("{s{sI sI sI sI sI} si si so}", "cache", "used",
                  (json_int_t)space_used(stage->space), "limit", (json_int_t)config->cache_size,
                  "unflushed", (json_int_t)space_unflushed(stage->space), "entries",
                  (json_int_t)totals->entries, "metadata", (json_int_t)totals->metadata, "fetching",
                  fetcher_running(stage->fetcher), "tasks", task_count(stage->core), "sent", sent);
    struct lock_use lock = core_lock_use(stage->core);
    json_object_set_new(status, "lock",
                        json_pack("{sI sf}", "taken", (json_int_t)lock.taken, "seconds",
                                  (double)lock.held / SECOND));
    json_auto_t *flusher = flush_status(stage->flusher, user);
    json_object_update(status, flusher);
    return status;
}

json_t *stage_pending(struct stage *stage)
{
    return stage_pending_for(stage, ALL_USERS);
}

json_t *stage_pending_for(struct stage *stage, uid_t user)
{
    LOCKED(stage->core);
    passthrough_look_all(stage->inodes);
    return flush_listing(stage->flusher, user);
}

struct barrier *stage_sync(struct stage *stage, const char *path, enum barrier_scope scope)
{
    return flush_sync(stage->flusher, ALL_USERS, path, scope);
}

struct barrier *stage_sync_for(struct stage *stage, uid_t user, const char *path)
{
    return flush_sync(stage->flusher, user, path, BARRIER_ALL);
}

bool barrier_wait(struct barrier *barrier, int64_t timeout, struct stage_amount *left,
                  struct stage_amount *total)
{
    return flush_barrier_wait(barrier, timeout, left, total);
}

json_t *barrier_finish(struct barrier *barrier)
{
    return flush_barrier_finish(barrier);
}

struct task *stage_task_begin(struct stage *stage, pid_t pid, const uint64_t *inherited,
                              size_t count)
{
    return stage_task_begin_for(stage, ALL_USERS, pid, inherited, count);
}

struct task *stage_task_begin_for(struct stage *stage, uid_t user, pid_t pid,
                                  const uint64_t *inherited, size_t count)
{
    struct task *task = flush_task_begin(stage->flusher, user, pid, inherited, count);

    kernel_revoke(stage->inodes);
    return task;
}

void stage_task_renew(struct stage *stage, pid_t pid)
{
    struct call call = {.pid = pid, .began = clock_now()};

    task_identify(stage->core, &call);
    core_lock(stage->core);
    task_renew(stage->core, call.task);
    core_unlock(stage->core);
    kernel_revoke(stage->inodes);
}

struct barrier *stage_task_end(struct task *task)
{
    return flush_task_end(task);
}

int stage_prefetch(struct stage *stage, const char *path, uint64_t *bytes, struct why *why)
{
    struct entry entry = {0};

    core_lock(stage->core);
    bool known = entry_load(stage->inodes, entry_at(stage->cache, path), &entry);
    uint64_t limit = space_limit(stage->space);
    core_unlock(stage->core);
    if (!known || !S_ISREG(entry.mode) || entry.flags & ENTRY_UNSTATED)
        return why_set(why, -ENOENT, "cannot prefetch %s: it is not a file in the mount", path);
    if (entry.size > limit)
        return why_set(why, -ENOSPC,
                       "cannot prefetch %s: its %s exceed the cache's %s; raise --cache-size", path,
                       units_size(entry.size).text, units_size(limit).text);
    int rc = fetch_whole(stage->fetcher, entry.ino);
    if (rc)
        return why_set(why, rc, "cannot prefetch %s: %s", path,
                       rc == -ESTALE ? "it has changed at the origin; try again" : strerror(-rc));
    *bytes = entry.size;
    return 0;
}

int stage_evict(struct stage *stage, const char *path, struct stage_amount *dropped)
{
    LOCKED(stage->core);
    *dropped = space_evict_path(stage->space, path);
    return 0;
}

void stage_shrink(struct stage *stage, uint64_t bytes)
{
    LOCKED(stage->core);
    space_shrink(stage->space, bytes);
}
