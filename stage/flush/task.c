/* What each task has changed. */
#include "stage/flush/internal.h"

/* A long task must not remember what needs nothing more. */
static void prune(struct task *task)
{
    struct flusher *flusher = task->flusher;
    struct map old = TAKE_AS(task->changed, (struct map){0});

    map_each (slot, &old)
        if (dirty_find(flusher, slot->key) || open_file_find(flusher->inodes, slot->key) ||
            blob_next(flusher->cache, BLOB_CONFLICT, slot->key - 1) == slot->key)
            map_put(&task->changed, slot->key)->number = 1;
    map_clear(&old);
    task->pruned = task->changed.count;
}

uint64_t task_note(struct flusher *flusher, const struct call *call, uint64_t ino)
{
    struct task *task = map_get(&flusher->tasks, call->task).pointer;

    if (!task)
        return 0;
    if (task->changed.count > 2 * task->pruned + 4096)
        prune(task);
    map_put(&task->changed, ino)->number = 1;
    return task->number;
}

void tasks_bequeath(struct flusher *flusher, uint64_t ino, uint64_t heir)
{
    map_each (slot, &flusher->tasks) {
        struct task *task = slot->pointer;
        if (map_get(&task->changed, ino).key)
            map_put(&task->changed, heir)->number = 1;
    }
}

const struct map *task_changes(const struct flusher *flusher, uint64_t number)
{
    const struct task *task = map_get(&flusher->tasks, number).pointer;

    return task ? &task->changed : NULL;
}

static bool opened_by(struct flusher *flusher, uint64_t ino, uid_t user)
{
    const struct origin_user *stored = user_stored(flusher, ino);
    const struct dirty_entry *dirty = dirty_find(flusher, ino);

    return (stored && stored->uid == user) || (dirty && dirty->mixed);
}

struct task *flush_task_begin(struct flusher *flusher, uid_t user, pid_t pid,
                              const uint64_t *inherited, size_t count)
{
    struct task *task = NEW(struct task);

    LOCKED(flusher->core);
    *task = (struct task){flusher, task_register(flusher->core, pid), user};
    for (size_t i = 0; i < count; i++)
        if (inherited[i] && (user == ALL_USERS || opened_by(flusher, inherited[i], user)))
            map_put(&task->changed, inherited[i])->number = 1;
    map_put(&flusher->tasks, task->number)->pointer = task;
    return task;
}

void task_free(struct task *task)
{
    task_unregister(task->flusher->core, task->number);
    map_remove(&task->flusher->tasks, task->number);
    map_clear(&task->changed);
    free(task);
}
