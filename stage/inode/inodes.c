/* The module's state as a whole. */
#include "stage/inode/internal.h"

struct inodes *inodes_new(struct core *core, const struct inode_events *events)
{
    struct inodes *inodes = NEW(struct inodes);

    *inodes = (struct inodes){core, core->cache, *events};
    TAILQ_INIT(&inodes->evictable[false]);
    TAILQ_INIT(&inodes->evictable[true]);
    timer_init(core, &inodes->watch_timer, passthrough_tick);
    return inodes;
}

struct inode_usage inodes_usage(const struct inodes *inodes)
{
    return (struct inode_usage){inodes->usage.unmeasured, inodes->usage.incoming};
}
