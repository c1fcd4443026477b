/* Calls that wait: each is on the list of what it waits for, and is resumed on another thread. */
#include <semaphore.h>
#include <sys/param.h>

#include "stage/core/internal.h"
#include "util/cleanup.h"
#include "util/trace.h"

#define POLL_EVERY (100 * MILLISECOND)

static void resume(struct job *job)
{
    struct call *call = CONTAINER(job, struct call, job);

    call->resume(call);
}

static void wake(struct core *core, struct call *call)
{
    LIST_REMOVE(call, waiting);
    if (call->deadline != FOREVER)
        LIST_REMOVE(call, timed);
    call->parked = false;
    call->job.run = resume;
    core_after_commit(core, LANE_RESUME, &call->job);
}

int call_park(struct core *core, struct call *call, struct call_list *list, int64_t deadline)
{
    if (!call->resume)
        return PARKED;
    call->parked = true;
    int64_t latest = call->impatient ? clock_now() + POLL_EVERY : FOREVER;
    call->deadline = MIN(deadline, latest);
    LIST_INSERT_HEAD(list, call, waiting);
    if (call->deadline != FOREVER) {
        LIST_INSERT_HEAD(&core->state->timed_calls, call, timed);
        timer_arm(core, &core->state->call_timer, call->deadline);
    }
    return PARKED;
}

int call_restart(struct core *core, struct call *call)
{
    call->job.run = resume;
    if (call->resume)
        core_after_commit(core, LANE_RESUME, &call->job);
    return PARKED;
}

void calls_move(struct call_list *from, struct call_list *to)
{
    for (struct call *call; (call = LIST_FIRST(from));) {
        LIST_REMOVE(call, waiting);
        LIST_INSERT_HEAD(to, call, waiting);
    }
}

void calls_wake(struct core *core, struct call_list *list, int error)
{
    struct call_list oldest_first = {0};

    calls_move(list, &oldest_first);
    for (struct call *call; (call = LIST_FIRST(&oldest_first));) {
        call->error = error ? error : call->error;
        wake(core, call);
    }
}

int64_t calls_expire(struct timer *timer, int64_t now)
{
    struct core *core = &CONTAINER(timer, struct core_state, call_timer)->core;
    int64_t soonest = FOREVER;

    for (struct call *call = LIST_FIRST(&core->state->timed_calls), *next; call; call = next) {
        next = LIST_NEXT(call, timed);
        if (call->deadline <= now)
            wake(core, call);
        else
            soonest = MIN(soonest, call->deadline);
    }
    return soonest;
}

void call_poll(struct core *core, struct call *call)
{
    call->impatient = true;
    if (call->parked)
        wake(core, call);
}

struct blocking {
    struct call call;
    sem_t resumed;
};

static void unblock(struct call *call)
{
    sem_post(&CONTAINER(call, struct blocking, call)->resumed);
}

int call_blocking(int (*attempt)(void *context, struct call *call), void *context)
{
    struct blocking blocking = {{.resume = unblock,
                                 .id = trace_cause,
                                 .began = clock_now(),
                                 .task_known = true,
                                 .user = origin_user}};
    int rc;

    sem_init(&blocking.resumed, 0, 0);
    while ((rc = attempt(context, &blocking.call)) == PARKED)
        TEMP_FAILURE_RETRY(sem_wait(&blocking.resumed));
    sem_destroy(&blocking.resumed);
    return rc;
}
