/* Which task a request comes from: the nearest of its process's ancestors that has registered. */
#include <sys/param.h>

#include "stage/core/internal.h"
#include "util/cleanup.h"
#include "util/process.h"

#define LINEAGE_LASTS (250 * MILLISECOND) /* too short for a pid to be used again */
#define MOST_GENERATIONS 256
#define NO_TASK UINT64_MAX

struct task_root {
    uint64_t number;
    pid_t pid;
    int64_t began;
    struct task_root *older; /* of the same process */
};

/* A process in another pid namespace shows as 0, which a map cannot hold. */
static uint64_t key_of(pid_t pid)
{
    return (uint64_t)pid + 1;
}

uint64_t task_register(struct core *core, pid_t pid)
{
    struct tasks *tasks = &core->state->tasks;
    struct task_root *root = NEW(struct task_root);

    pthread_mutex_lock(&tasks->lock);
    struct map_slot *slot = map_put(&tasks->by_pid, key_of(pid));
    *root = (struct task_root){++tasks->numbers, pid, clock_now(), slot->pointer};
    slot->pointer = root;
    map_put(&tasks->by_number, root->number)->pointer = root;
    tasks->count++;
    tasks->latest_start = root->began;
    pthread_mutex_unlock(&tasks->lock);
    return root->number;
}

void task_unregister(struct core *core, uint64_t number)
{
    struct tasks *tasks = &core->state->tasks;

    pthread_mutex_lock(&tasks->lock);
    auto_free struct task_root *root = map_get(&tasks->by_number, number).pointer;
    struct map_slot *slot = map_put(&tasks->by_pid, key_of(root->pid));
    struct task_root *first = slot->pointer, **at = &first;
    while (*at != root)
        at = &(*at)->older;
    *at = root->older;
    slot->pointer = first;
    if (!first)
        map_remove(&tasks->by_pid, key_of(root->pid));
    map_remove(&tasks->by_number, number);
    tasks->count--;
    pthread_mutex_unlock(&tasks->lock);
}

void task_renew(struct core *core, uint64_t number)
{
    struct tasks *tasks = &core->state->tasks;

    pthread_mutex_lock(&tasks->lock);
    struct task_root *root = number ? map_get(&tasks->by_number, number).pointer : NULL;
    if (root)
        tasks->latest_start = root->began = clock_now();
    pthread_mutex_unlock(&tasks->lock);
}

unsigned task_count(const struct core *core)
{
    return core->state->tasks.count;
}

void task_count_lockers(struct core *core, int step)
{
    core->state->tasks.lockers += step;
}

void task_lock_taken(struct core *core)
{
    struct tasks *tasks = &core->state->tasks;

    pthread_mutex_lock(&tasks->lock);
    tasks->lock_taken = clock_now();
    pthread_mutex_unlock(&tasks->lock);
}

/* Or 0. */
static int64_t latest_lock(const struct tasks *tasks)
{
    return tasks->lockers ? tasks->lock_taken : 0;
}

int64_t task_latest_start(const struct core *core)
{
    const struct tasks *tasks = &core->state->tasks;
    int64_t task = task_count(core) ? tasks->latest_start : 0, lock = latest_lock(tasks);

    return MAX(task, lock) ?: ANY_TIME;
}

/* Releases `tasks->lock` while it reads /proc. */
static uint64_t task_of(struct tasks *tasks, pid_t pid, unsigned generations)
{
    const struct task_root *root = map_get(&tasks->by_pid, key_of(pid)).pointer;
    struct process process;

    if (root)
        return root->number;
    uint64_t number = pid > 1 ? map_get(&tasks->lineage, pid).number : NO_TASK;
    if (number || !generations)
        return number ? number : NO_TASK;
    pthread_mutex_unlock(&tasks->lock);
    int rc = process_read(pid, &process);
    pthread_mutex_lock(&tasks->lock);
    if (rc < 0)
        return NO_TASK;
    number = task_of(tasks, process.parent, generations - 1);
    map_put(&tasks->lineage, pid)->number = number;
    return number;
}

void task_identify(struct core *core, struct call *call)
{
    struct tasks *tasks = &core->state->tasks;

    if (TAKE_AS(call->task_known, true))
        return;
    call->task_began = latest_lock(tasks);
    if (!tasks->count)
        return;
    pthread_mutex_lock(&tasks->lock);
    if (call->began - tasks->lineage_since > LINEAGE_LASTS) {
        map_clear(&tasks->lineage);
        tasks->lineage_since = call->began;
    }
    uint64_t number = task_of(tasks, call->pid, MOST_GENERATIONS);
    const struct task_root *root = map_get(&tasks->by_number, number).pointer;
    call->task = root ? root->number : 0;
    call->task_began = MAX(call->task_began, root ? root->began : 0);
    pthread_mutex_unlock(&tasks->lock);
}
