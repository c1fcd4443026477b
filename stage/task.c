/* Tasks: which one a request comes from, and what each has changed. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "stage/flush.h"
#include "util/process.h"

#define LINEAGE_LASTS (250 * MILLISECOND) /* too short for a pid to be used again */
#define MOST_GENERATIONS 256
#define NO_TASK UINT64_MAX

struct task {
    struct stage *stage;
    uint64_t number;
    pid_t pid;
    int64_t began;
    struct map changed;
    size_t pruned;
    LIST_ENTRY(task) all;
};

static struct task *task_numbered(struct stage *stage, uint64_t number)
{
    struct task *task = NULL;

    if (number)
        LIST_FOREACH (task, &stage->tasks, all)
            if (task->number == number)
                break;
    return task;
}

static uint64_t task_of(struct stage *stage, pid_t pid, unsigned generations)
{
    struct process process;
    struct task *task;

    LIST_FOREACH (task, &stage->tasks, all)
        if (task->pid == pid)
            return task->number;
    uint64_t number = pid > 1 ? map_get(&stage->lineage, pid).number : NO_TASK;
    if (number)
        return number;
    if (!generations || process_read(pid, &process) < 0)
        return NO_TASK;
    number = task_of(stage, process.parent, generations - 1);
    map_put(&stage->lineage, pid)->number = number;
    return number;
}

void task_identify(struct stage *stage, struct call *call)
{
    if (TAKE_AS(call->task_known, true) || !stage->task_count)
        return;
    if (call->began - stage->lineage_since > LINEAGE_LASTS) {
        map_clear(&stage->lineage);
        stage->lineage_since = call->began;
    }
    const struct task *task = task_numbered(stage, task_of(stage, call->pid, MOST_GENERATIONS));
    call->task = task ? task->number : 0;
    call->task_began = task ? task->began : 0;
}

/* A long task must not remember what needs nothing more. */
static void prune(struct task *task)
{
    struct stage *stage = task->stage;
    struct map old = TAKE_AS(task->changed, (struct map){0});

    map_each (slot, &old)
        if (pend_find(stage, slot->key) || node_find(stage, slot->key) ||
            blob_next(stage->cache, BLOB_CONFLICT, slot->key - 1) == slot->key)
            map_put(&task->changed, slot->key)->number = 1;
    map_clear(&old);
    task->pruned = task->changed.count;
}

uint64_t task_note(struct stage *stage, struct call *call, uint64_t ino)
{
    task_identify(stage, call);
    struct task *task = task_numbered(stage, call->task);
    if (!task)
        return 0;
    if (task->changed.count > 2 * task->pruned + 4096)
        prune(task);
    map_put(&task->changed, ino)->number = 1;
    return task->number;
}

void tasks_share(struct stage *stage, uint64_t ino, uint64_t heir)
{
    struct task *task;

    LIST_FOREACH (task, &stage->tasks, all)
        if (map_get(&task->changed, ino).key)
            map_put(&task->changed, heir)->number = 1;
}

const struct map *task_changes(struct stage *stage, uint64_t number)
{
    const struct task *task = task_numbered(stage, number);

    return task ? &task->changed : NULL;
}

struct task *stage_task_begin(struct stage *stage, pid_t pid, const uint64_t *inherited,
                              size_t count)
{
    struct task *task = NEW(struct task);

    stage_lock(stage);
    *task = (struct task){stage, ++stage->task_numbers, pid, clock_now()};
    for (size_t i = 0; i < count; i++)
        if (inherited[i])
            map_put(&task->changed, inherited[i])->number = 1;
    LIST_INSERT_HEAD(&stage->tasks, task, all);
    stage->task_count++;
    stage->newest_task = task->began;
    stage_unlock(stage);
    kernel_revoke(stage);
    return task;
}

struct barrier *stage_task_end(struct task *task)
{
    struct stage *stage = task->stage;

    LOCKED(stage);
    struct barrier *barrier = barrier_new(stage, URGENT_TASK);
    map_each (slot, &task->changed)
        barrier_add(barrier, slot->key);
    markers_release(stage, task->number, &task->changed);
    LIST_REMOVE(task, all);
    stage->task_count--;
    map_clear(&task->changed);
    free(task);
    return barrier;
}
