/* Reading a copy's blocks, and filling them. A block is written as it arrives, but its checksum
 * only once the source has vouched for the whole fetch. So no reader needs a lock.
 */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

#include "cache/input/internal.h"
#include "util/cleanup.h"
#include "util/file.h"

#define BATCH 64       /* blocks that are read or written at once */
#define SUMS_BATCH 512 /* checksums that are searched at once */
#define LANES 4

struct reading {
    struct input_copy *copy;
    const struct input_source *source;
    input_sink_fn *sink;
    void *context;
    uint64_t start, end; /* the bytes that are wanted */
    uint64_t next, stop; /* the blocks that are still to be given */
    char *buffer;        /* for a batch */
    bool admitted;
};

struct filling {
    struct reading *reading;
    uint64_t *sums; /* of the blocks from `reading->next` on; NULL if none is to be kept */
    uint64_t written;
    size_t buffered;
    uint64_t end;
    bool stopped;
};

static uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    return (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
}

/* A block of zeros is not written. Only such a one has an even checksum. */
static uint64_t zeros_sum(const struct input_copy *copy, uint64_t block)
{
    return mix(copy->seed, block) << 2 | 2;
}

/* text_hash takes a byte at a time, which is slower than many origins. */
static uint64_t block_sum(const struct input_copy *copy, uint64_t block, const char *bytes,
                          size_t size)
{
    uint64_t lanes[LANES] = {1, 2, 3, 4}, sum = mix(copy->seed, block);
    size_t at = 0;

    for (uint64_t words[LANES]; at + sizeof words <= size; at += sizeof words) {
        memcpy(words, bytes + at, sizeof words);
        for (int i = 0; i < LANES; i++)
            lanes[i] = mix(lanes[i], words[i]);
    }
    for (; at < size; at++)
        sum = mix(sum, (unsigned char)bytes[at]);
    for (int i = 0; i < LANES; i++)
        sum = mix(sum, lanes[i]);
    return sum << 1 | 1;
}

/* The bytes in `count` blocks; the file's last one may be short. */
static uint64_t extent(const struct input_copy *copy, uint64_t block, uint64_t count)
{
    return MIN(count * BLOCK, copy->size - block * BLOCK);
}

/* What cannot be read counts as zeros. */
static void load(const struct input_copy *copy, void *buffer, size_t size, uint64_t offset)
{
    ssize_t got = file_read_at(copy->fd, buffer, size, offset);

    got = MAX(got, 0);
    memset((char *)buffer + got, 0, size - got);
}

static void load_sums(const struct input_copy *copy, uint64_t *sums, uint64_t block, uint64_t count)
{
    load(copy, sums, count * sizeof *sums, copy->sums_at + block * sizeof *sums);
}

/* The block after the last one of [first, stop) that is missing; `first` if none is. */
static uint64_t missing_until(const struct input_copy *copy, uint64_t first, uint64_t stop)
{
    uint64_t sums[SUMS_BATCH];

    while (stop > first) {
        uint64_t count = MIN(stop - first, SUMS_BATCH);

        load_sums(copy, sums, stop - count, count);
        for (; count; count--, stop--)
            if (!sums[count - 1])
                return stop;
    }
    return first;
}

bool input_copy_complete(const struct input_copy *copy)
{
    return !missing_until(copy, 0, howmany(copy->size, BLOCK));
}

bool input_copy_empty(const struct input_copy *copy)
{
    char flag;

    load(copy, &flag, 1, copy->flag_at);
    return flag != 1;
}

/* Passes on the part that was asked for, and returns its size. */
static int64_t give(const struct reading *reading, const char *bytes, size_t size, uint64_t offset)
{
    uint64_t start = MAX(offset, reading->start), end = MIN(offset + size, reading->end);

    if (start >= end)
        return 0;
    int rc = reading->sink(reading->context, bytes + (start - offset), end - start, start);
    return rc < 0 ? rc : (int64_t)(end - start);
}

/* Loads the next blocks into the buffer, and returns how many of them in a row are sound. */
static uint64_t load_batch(const struct reading *reading, uint64_t most)
{
    const struct input_copy *copy = reading->copy;
    uint64_t sums[BATCH], first = reading->next, count = 0;

    load_sums(copy, sums, first, most);
    while (count < most && sums[count])
        count++;
    load(copy, reading->buffer, extent(copy, first, count), copy->blocks_at + first * BLOCK);
    for (uint64_t i = 0; i < count; i++) {
        char *bytes = reading->buffer + i * BLOCK;
        size_t size = extent(copy, first + i, 1);

        if (sums[i] == zeros_sum(copy, first + i))
            memset(bytes, 0, size);
        else if (sums[i] != block_sum(copy, first + i, bytes, size))
            return i;
    }
    return count;
}

/* Gives cached blocks, up to the first that is missing or damaged. */
static int serve(struct reading *reading)
{
    while (reading->next < reading->stop) {
        uint64_t most = MIN(reading->stop - reading->next, BATCH);
        uint64_t count = load_batch(reading, most);

        if (!count)
            return 0;
        int rc =
            TAKE_AS(reading->admitted, true) ? 0 : reading->source->admit(reading->source->context);
        int64_t given =
            rc
                ?: give(reading, reading->buffer, extent(reading->copy, reading->next, count),
                        reading->next * BLOCK);
        if (given < 0)
            return (int)given;
        reading->copy->cache->bytes_served += given;
        reading->next += count;
    }
    return 0;
}

static int store(const struct input_copy *copy, const void *bytes, size_t size, uint64_t offset)
{
    struct ledger ledger;
    int rc = ledger_begin(copy->cache, size + BLOCK, &ledger);

    if (rc < 0)
        return rc;
    rc = ledger_write(&ledger, copy->fd, bytes, size, offset);
    ledger_end(&ledger);
    return rc;
}

static int write_batch(struct filling *filling)
{
    const struct input_copy *copy = filling->reading->copy;
    const char *buffer = filling->reading->buffer;
    uint64_t first = filling->reading->next + filling->written;
    uint64_t count = howmany(filling->buffered, BLOCK), *sums = filling->sums + filling->written;

    for (uint64_t i = 0; i < count; i++) {
        const char *bytes = buffer + i * BLOCK;
        size_t size = extent(copy, first + i, 1);
        bool zeros = !*bytes && !memcmp(bytes, bytes + 1, size - 1);

        sums[i] = zeros ? zeros_sum(copy, first + i) : block_sum(copy, first + i, bytes, size);
    }
    for (uint64_t from = 0, to = 0; from < count; from = ++to) {
        while (to < count && sums[to] & 1)
            to++;
        if (to > from && store(copy, buffer + from * BLOCK, extent(copy, first + from, to - from),
                               copy->blocks_at + (first + from) * BLOCK) < 0)
            return -EIO;
    }
    filling->written += count;
    filling->buffered = 0;
    return 0;
}

static void release_blocks(const struct input_copy *copy)
{
    range_lock(copy->fd, F_UNLCK, 1, 0);
}

/* Whoever waits for these blocks would wait in vain. */
static void stop_filling(struct filling *filling)
{
    filling->stopped = true;
    release_blocks(filling->reading->copy);
}

static void keep(struct filling *filling, const char *bytes, size_t size, uint64_t offset)
{
    const struct reading *reading = filling->reading;
    uint64_t expected = (reading->next + filling->written) * BLOCK + filling->buffered;

    /* After a retry, the source vouches only for what it gave last. */
    if (offset != expected || offset + size > filling->end) {
        filling->written = 0;
        stop_filling(filling);
    }
    for (size_t done = 0, part; done < size && !filling->stopped; done += part) {
        part = MIN(size - done, BATCH * BLOCK - filling->buffered);
        memcpy(reading->buffer + filling->buffered, bytes + done, part);
        filling->buffered += part;
        if ((filling->buffered == BATCH * BLOCK || offset + done + part == filling->end) &&
            write_batch(filling) < 0)
            stop_filling(filling);
    }
}

static int take_bytes(void *context, const void *bytes, size_t size, uint64_t offset)
{
    struct filling *filling = context;
    int64_t given = give(filling->reading, bytes, size, offset);

    if (given < 0)
        return (int)given;
    if (!filling->stopped)
        keep(filling, bytes, size, offset);
    else if (offset < (filling->reading->next + filling->written) * BLOCK)
        filling->written = 0;
    return 0;
}

static void publish(const struct filling *filling)
{
    const struct input_copy *copy = filling->reading->copy;
    size_t size = filling->written * sizeof *filling->sums;
    struct ledger ledger;

    if (!size || ledger_begin(copy->cache, size + BLOCK, &ledger) < 0)
        return;
    if (!ledger_write(&ledger, copy->fd, filling->sums, size,
                      copy->sums_at + filling->reading->next * sizeof *filling->sums))
        file_write_at(copy->fd, "\1", 1, copy->flag_at);
    ledger_end(&ledger);
}

static int fill(struct reading *reading, uint64_t stop)
{
    const struct input_copy *copy = reading->copy;
    uint64_t count = stop - reading->next, offset = reading->next * BLOCK;
    uint64_t size = extent(copy, reading->next, count);
    auto_free uint64_t *sums =
        size <= copy->cache->limit ? must(calloc(count, sizeof *sums)) : NULL;
    struct filling filling = {reading, sums, .end = offset + size};

    if (!sums)
        stop_filling(&filling);
    int rc = reading->source->fetch(reading->source->context, offset, size, take_bytes, &filling);
    if (!rc)
        publish(&filling);
    reading->next = stop;
    return rc;
}

/* A damaged block looks present, so where none is missing all the rest is fetched. */
static uint64_t fetch_until(const struct reading *reading)
{
    uint64_t stop = missing_until(reading->copy, reading->next, reading->stop);

    return stop > reading->next ? stop : reading->stop;
}

int input_copy_read(struct input_copy *copy, uint64_t offset, uint64_t size,
                    const struct input_source *source, input_sink_fn *sink, void *context)
{
    uint64_t first = offset / BLOCK, stop = howmany(offset + size, BLOCK);
    auto_free char *buffer = must(malloc(MIN(stop - first, BATCH) * BLOCK));
    struct reading reading = {copy,          source, sink, context, offset,
                              offset + size, first,  stop, buffer};
    bool fetched = false;
    int rc = serve(&reading);

    if (!rc && reading.next < stop) {
        range_await(copy->fd, 1 + reading.next, fetch_until(&reading) - reading.next);
        for (rc = serve(&reading); !rc && reading.next < stop; fetched = true)
            rc = fill(&reading, fetch_until(&reading)) ?: serve(&reading);
        release_blocks(copy);
    }
    copy->cache->misses += fetched;
    copy->cache->hits += !fetched && !rc;
    return rc;
}
