/* Calls that wait: each is on the list of what it waits for, and is resumed on another thread. */
#include <semaphore.h>
#include <sys/param.h>

#include "stage/flush.h"

#define HURRY (100 * MILLISECOND)

static void resume(struct job *job)
{
    struct call *call = CONTAINER(job, struct call, job);

    call->resume(call);
}

static void wake(struct stage *stage, struct call *call)
{
    LIST_REMOVE(call, waiting);
    if (call->deadline != FOREVER)
        LIST_REMOVE(call, timed);
    call->parked = false;
    call->job.run = resume;
    stage_send(stage, LANE_RESUME, &call->job);
}

int call_park(struct stage *stage, struct call *call, struct call_list *list, int64_t deadline)
{
    if (!call->resume)
        return PARKED;
    call->parked = true;
    int64_t latest = call->impatient ? clock_now() + HURRY : FOREVER;
    call->deadline = MIN(deadline, latest);
    LIST_INSERT_HEAD(list, call, waiting);
    if (call->deadline != FOREVER) {
        LIST_INSERT_HEAD(&stage->timed, call, timed);
        stage_alarm(stage, call->deadline);
    }
    return PARKED;
}

void calls_move(struct call_list *from, struct call_list *to)
{
    for (struct call *call; (call = LIST_FIRST(from));) {
        LIST_REMOVE(call, waiting);
        LIST_INSERT_HEAD(to, call, waiting);
    }
}

void calls_wake(struct stage *stage, struct call_list *list, int error)
{
    struct call_list oldest_first = {0};

    calls_move(list, &oldest_first);
    for (struct call *call; (call = LIST_FIRST(&oldest_first));) {
        call->error = error ? error : call->error;
        wake(stage, call);
    }
}

int64_t calls_expire(struct stage *stage, int64_t now)
{
    int64_t soonest = FOREVER;

    for (struct call *call = LIST_FIRST(&stage->timed), *next; call; call = next) {
        next = LIST_NEXT(call, timed);
        if (call->deadline <= now)
            wake(stage, call);
        else
            soonest = MIN(soonest, call->deadline);
    }
    return soonest;
}

void call_hurry(struct stage *stage, struct call *call)
{
    LOCKED(stage);
    call->impatient = true;
    if (call->parked)
        wake(stage, call);
}

void call_finish(struct stage *stage, struct call *call)
{
    if (!call->barrier)
        return;
    LOCKED(stage);
    barrier_free(TAKE(call->barrier));
}

struct blocking {
    struct call call;
    sem_t resumed;
};

static void unblock(struct call *call)
{
    sem_post(&CONTAINER(call, struct blocking, call)->resumed);
}

int call_blocking(struct stage *stage, int (*attempt)(struct stage *, struct call *, uint64_t),
                  uint64_t ino)
{
    struct blocking blocking = {
        {.resume = unblock, .id = trace_cause, .began = clock_now(), .task_known = true}};
    int rc;

    sem_init(&blocking.resumed, 0, 0);
    while ((rc = attempt(stage, &blocking.call, ino)) == PARKED)
        TEMP_FAILURE_RETRY(sem_wait(&blocking.resumed));
    sem_destroy(&blocking.resumed);
    return rc;
}
