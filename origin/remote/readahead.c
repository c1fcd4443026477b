#include "origin/remote/readahead.h"

#include <string.h>
#include <sys/param.h>

#include "util/cleanup.h"

static int refill(struct readahead *ahead, uint64_t offset)
{
    const uint64_t size = MIN(ahead->room, ahead->end - offset);

    ahead->bytes = must(realloc(ahead->bytes, size));
    int rc = ahead->from->read(ahead->from->context, ahead->bytes, size, offset);
    ahead->start = offset;
    ahead->size = rc ? 0 : size;
    return rc;
}

static int read_kept(void *context, void *buffer, size_t size, uint64_t offset)
{
    struct readahead *ahead = context;

    for (uint64_t at = offset, end = offset + size, stop; at < end; at = stop) {
        int rc = at >= ahead->start && at < ahead->start + ahead->size ? 0 : refill(ahead, at);
        if (rc)
            return rc;
        stop = MIN(end, ahead->start + ahead->size);
        memcpy((char *)buffer + (at - offset), ahead->bytes + (at - ahead->start), stop - at);
    }
    return 0;
}

void readahead_init(struct readahead *ahead, const struct origin_source *from, uint64_t end,
                    uint64_t room)
{
    *ahead = (struct readahead){*from, from, end, room};
    if (from->remote)
        ahead->source = (struct origin_source){from->size, read_kept, .context = ahead};
}

void readahead_clear(struct readahead *ahead)
{
    free(ahead->bytes);
}
