/* Streams: the places at which files with gaps are being read. Processes and threads may go through
 * one file at many, with one handle or with several. All streams share the read-ahead, and what has
 * been fetched for one is not evicted for the next.
 */
#include <string.h>
#include <sys/param.h>

#include "stage/space/internal.h"

#define MOST_READ_AHEAD (32 * MIB)
#define NEARBY (2 * MIB) /* the kernel's read-ahead arrives out of order */
#define LEAST_FETCH (128 * KIB)
#define MOST_SINGLE_READS 256 /* so that random readers leave room for the others */
#define ACTIVE SECOND

uint64_t space_read_ahead(const struct space *space)
{
    return MIN(MOST_READ_AHEAD, space->limit / 8);
}

static bool goes_on(const struct stream *stream, struct range range, uint64_t leeway)
{
    return range.start <= stream->next + leeway && stream->next <= range.start + leeway;
}

/* The stream that the read belongs to, or a new one. Only the handle's latest is given much leeway,
 * or random reads would pass for sequential ones. */
static struct stream *find(struct space *space, const struct stream *read, struct range range)
{
    struct stream *stream = space->streams, *end = stream + space->stream_count, *single = NULL;
    unsigned singles = 0;

    for (bool latest = true; stream < end; stream++) {
        uint64_t leeway = 3 * (range.end - range.start);
        if (stream->handle == read->handle && TAKE_AS(latest, false))
            leeway = MAX(leeway, NEARBY);
        if (stream->ino == read->ino && goes_on(stream, range, leeway))
            return stream;
        singles += !stream->run;
        single = stream->run ? single : stream;
    }
    if (singles >= MOST_SINGLE_READS)
        stream = single;
    else if (space->stream_count < MOST_STREAMS)
        space->stream_count++;
    else
        stream--;
    *stream = *read;
    return stream;
}

/* How many others have read on since this one did, or a moment ago. */
static unsigned rivals(const struct space *space, const struct stream *own, int64_t now)
{
    const struct stream *stream = space->streams, *end = stream + space->stream_count;
    unsigned count = 0;

    for (; stream < end && (stream <= own || stream->used > now - ACTIVE); stream++)
        count += stream != own && stream->run;
    return count;
}

uint64_t space_stream_read(struct space *space, const void *handle, uint64_t ino,
                           struct range range, int64_t now)
{
    const uint64_t size = range.end - range.start;
    struct stream *found = find(space, &(struct stream){ino, handle, range.end}, range);
    struct stream stream = *found;

    if (range.end > stream.next) {
        stream.run += MIN(range.end - stream.next, size);
        stream.next = range.end;
    }
    uint64_t window = stream.run ? space->limit / 8 / (1 + rivals(space, found, now)) : 0;
    uint64_t ahead = MIN(2 * stream.run, MIN(window, MOST_READ_AHEAD));
    /* The read before this one may still wait, and a fetch is rounded up. */
    uint64_t horizon = range.end + ahead + MAX(ahead / 2, LEAST_FETCH);
    stream.kept =
        (struct range){range.start - MIN(range.start, size), MAX(stream.kept.end, horizon)};
    stream.handle = handle;
    stream.used = now;
    memmove(space->streams + 1, space->streams, (found - space->streams) * sizeof stream);
    *space->streams = stream;
    return ahead;
}

void space_streams_end(struct space *space, const void *handle)
{
    size_t left = 0;

    for (size_t i = 0; i < space->stream_count; i++)
        if (space->streams[i].handle != handle)
            space->streams[left++] = space->streams[i];
    space->stream_count = left;
}

size_t streams_kept(const struct space *space, uint64_t ino, struct range *kept)
{
    size_t count = 0;
    uint64_t total = 0;

    for (size_t i = 0; i < space->stream_count; i++) {
        const struct stream *stream = &space->streams[i];
        total += stream->kept.end - stream->kept.start;
        if (total > space->limit / 2)
            break;
        if (stream->ino == ino)
            kept[count++] = stream->kept;
    }
    return count;
}
