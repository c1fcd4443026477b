/* Calls about the mount as a whole, and about other calls. */
#include <sys/param.h>

#include "stage/ops/internal.h"

void stage_attach(struct stage *stage, const struct kernel *kernel)
{
    LOCKED(stage->core);
    kernel_connect(stage->inodes, kernel);
}

const struct stage_config *stage_config(const struct stage *stage)
{
    return &stage->core->config;
}

bool stage_shows_acls(const struct stage *stage)
{
    return stage->core->acls;
}

bool stage_applies_umask(const struct stage *stage)
{
    return stage->core->acls || origin_can(stage->core, ORIGIN_OPAQUE_ACLS);
}

void call_hurry(struct stage *stage, struct call *call)
{
    LOCKED(stage->core);
    call_poll(stage->core, call);
}

void call_finish(struct stage *stage, struct call *call)
{
    if (!call->barrier && !call->first && !call->opening && !call->work)
        return;
    LOCKED(stage->core);
    if (call->opening)
        fetch_count_openers(stage->fetcher, TAKE_AS(call->opening, 0), -1);
    locks_call_ended(call);
    work_abandon(call);
    flush_call_abandon(call);
}

/* What can be written is what the origin can take, since the cache passes all on to it. The cache's
 * own figures stand in where the origin has none, or does not answer. */
int op_statfs(struct stage *stage, struct call *call, struct statvfs *st)
{
    SERVING(stage, call);
    if (fetch_statfs(stage->fetcher, call, st))
        return PARKED;
    passthrough_look_all(stage->inodes);
    if (!st->f_blocks || !st->f_frsize) {
        space_describe(stage->space, st);
        return 0;
    }
    uint64_t bytes = space_unflushed(stage->space), unflushed = howmany(bytes, st->f_frsize);
    st->f_bfree -= MIN(unflushed, st->f_bfree);
    st->f_bavail -= MIN(unflushed, st->f_bavail);
    st->f_namemax = NAME_MAX;
    return 0;
}
