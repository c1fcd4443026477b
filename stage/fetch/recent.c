/* Answers that have only just come. One system call makes several requests, and those that follow
 * its lookup would learn nothing by asking the origin again.
 */
#include "stage/fetch/internal.h"

#define ONE_CALL (100 * MILLISECOND) /* the most between two requests of it, on a busy node */

void recent_note(struct fetcher *fetcher, uint64_t ino, pid_t pid)
{
    fetcher->recent[ino % RECENT_ANSWERS] = (struct recent){ino, pid, clock_now()};
}

static bool is_recent(const struct fetcher *fetcher, const struct call *call, uint64_t ino)
{
    const struct recent *recent = &fetcher->recent[ino % RECENT_ANSWERS];

    return recent->ino == ino && recent->pid == call->pid &&
           clock_now() - recent->arrived < ONE_CALL;
}

/* On a shared mount, a later version's bytes must never stand under this one's permissions. */
bool recent_vouches(const struct fetcher *fetcher, const struct call *call,
                    const struct entry *entry)
{
    return !fetcher->core->config.shared && is_recent(fetcher, call, entry->ino) &&
           entry->ctime < clock_wall() - UNSETTLED_SPAN;
}
