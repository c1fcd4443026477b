/* The module's state as a whole. */
#include "stage/inode/internal.h"

struct inodes *inodes_new(struct core *core, const struct inode_events *events)
{
    struct inodes *inodes = NEW(struct inodes);

    *inodes = (struct inodes){core, core->cache, *events};
    timer_init(core, &inodes->watch_timer, passthrough_tick);
    return inodes;
}

struct inode_usage inodes_usage(const struct inodes *inodes)
{
    return inodes->usage;
}
