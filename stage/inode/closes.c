/* Knowing that a file is still open. The kernel reports a close only after it has returned, and
 * later requests can overtake that report. But the report is read first, so once all that has been
 * read is served, a file that still seems open really was.
 */
#include "stage/inode/internal.h"

static void start_round(struct inodes *inodes);

static void run_round(struct job *job)
{
    struct closes *closes = CONTAINER(job, struct closes, job);
    struct inodes *inodes = CONTAINER(closes, struct inodes, closes);

    inodes->kernel.drain(inodes->kernel.context);
    LOCKED(inodes->core);
    closes->done = closes->begun;
    if (closes->wanted > closes->done)
        start_round(inodes);
    calls_wake(inodes->core, &closes->waiters, 0);
    inodes->events.closes_known(inodes->events.context);
}

static void start_round(struct inodes *inodes)
{
    inodes->closes.begun++;
    inodes->closes.job.run = run_round;
    core_after_commit(inodes->core, LANE_COPY, &inodes->closes.job);
}

uint64_t closes_mark(const struct inodes *inodes)
{
    return inodes->closes.begun + 1;
}

bool closes_known(struct inodes *inodes, uint64_t mark)
{
    struct closes *closes = &inodes->closes;

    if (!inodes->kernel.drain || mark <= closes->done)
        return true;
    closes->wanted = mark > closes->wanted ? mark : closes->wanted;
    if (closes->begun == closes->done)
        start_round(inodes);
    return false;
}

int closes_await(struct inodes *inodes, struct call *call)
{
    if (!call->closes_mark)
        call->closes_mark = closes_mark(inodes);
    return closes_known(inodes, call->closes_mark)
               ? 0
               : call_park(inodes->core, call, &inodes->closes.waiters, FOREVER);
}
