/* One thread sleeps until the next timer is due. An idle stage has none armed. */
#include <string.h>
#include <sys/param.h>

#include "stage/core/internal.h"

void timer_init(struct core *core, struct timer *timer, int64_t (*fire)(struct timer *, int64_t))
{
    *timer = (struct timer){fire, FOREVER};
    SLIST_INSERT_HEAD(&core->state->timers, timer, all);
}

void timer_arm(struct core *core, struct timer *timer, int64_t time)
{
    struct core_state *state = core->state;

    timer->at = MIN(timer->at, time);
    if (time >= state->alarm_at)
        return;
    state->alarm_at = time;
    pthread_cond_signal(&state->alarm);
}

static void *keep_time(void *argument)
{
    struct core *core = argument;
    struct core_state *state = core->state;

    for (;;) {
        LOCKED(core);
        struct timer *timer;
        int64_t now;
        while ((now = clock_now()) < state->alarm_at)
            core_wait(core, &state->alarm, state->alarm_at);
        state->alarm_at = FOREVER;
        SLIST_FOREACH (timer, &state->timers, all) {
            int64_t next = timer->at;
            if (next <= now) {
                timer->at = FOREVER;
                next = timer->fire(timer, now);
            }
            timer_arm(core, timer, next);
        }
    }
    return NULL;
}

int core_start(struct core *core, struct why *why)
{
    pthread_t thread;
    int rc = thread_start(&thread, "clock", keep_time, core);

    return rc ? why_set(why, rc, "cannot start a thread: %s; raise 'ulimit -u'", strerror(-rc)) : 0;
}
