/* The module's state as a whole. */
#include "stage/fetch/internal.h"

struct fetcher *fetcher_new(struct core *core, struct inodes *inodes, struct space *space)
{
    struct fetcher *fetcher = NEW(struct fetcher);

    *fetcher = (struct fetcher){core, core->cache, inodes, space, .origin_space_at = ANY_TIME};
    fetcher->scans = scans_new();
    TAILQ_INIT(&fetcher->queries);
    TAILQ_INIT(&fetcher->claims);
    return fetcher;
}

unsigned fetcher_running(const struct fetcher *fetcher)
{
    return fetcher->fetches + scans_looking(fetcher->scans);
}
