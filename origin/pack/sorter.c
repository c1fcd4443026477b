#include "origin/pack/sorter.h"

#include <fcntl.h>
#include <string.h>

#include "util/cleanup.h"
#include "util/file.h"

#define RUN_RECORDS 32768 /* more than a mount's batch has */
#define RUN_BLOCK 8192

static int scratch_failed(int error)
{
    return why_set(origin_detail(), error, "%s, in %s, where archives are built; set TMPDIR",
                   strerror(-error), getenv("TMPDIR") ?: "/tmp");
}

int scratch_open(void)
{
    int fd = open(getenv("TMPDIR") ?: "/tmp", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);

    return fd < 0 ? scratch_failed(-errno) : fd;
}

int scratch_add(struct scratch *scratch, const void *bytes, size_t size)
{
    if (!scratch->open && (scratch->fd = scratch_open()) < 0)
        return scratch->fd;
    scratch->open = true;
    int rc = file_write_at(scratch->fd, bytes, size, scratch->size);
    if (rc < 0)
        return scratch_failed(rc);
    scratch->size += size;
    return 0;
}

int scratch_read(const struct scratch *scratch, void *buffer, size_t size, uint64_t offset)
{
    ssize_t n = file_read_at(scratch->fd, buffer, size, offset);

    return n == (ssize_t)size ? 0 : scratch_failed(n < 0 ? (int)n : -EIO);
}

void scratch_clear(struct scratch *scratch)
{
    if (scratch->open)
        close(scratch->fd);
    *scratch = (struct scratch){0};
}

static void drop_records(struct sorter *sorter)
{
    while (sorter->count)
        free(sorter->records[--sorter->count]);
    free(TAKE(sorter->records));
}

/* A run is a row of blocks, each after its size. */
static int write_run(struct sorter *sorter)
{
    struct buffer run = {0}, block = {0};

    records_sort((const struct record **)sorter->records, sorter->count);
    for (size_t i = 0; i < sorter->count; block.size = 0) {
        for (const struct record *base = sorter->records[i];
             i < sorter->count && block.size < RUN_BLOCK; i++)
            record_encode(&block, sorter->records[i], block.size ? base : NULL);
        buffer_add_word(&run, block.size);
        buffer_add(&run, block.bytes, block.size);
    }
    int rc = scratch_add(&sorter->runs, run.bytes, run.size);
    free(run.bytes);
    free(block.bytes);
    if (rc < 0)
        return rc;
    PUSH(sorter->ends, sorter->run_count) = sorter->runs.size;
    drop_records(sorter);
    return 0;
}

int sorter_add(struct sorter *sorter, const struct record *record)
{
    PUSH(sorter->records, sorter->count) = record_copy(record);
    return sorter->count < RUN_RECORDS ? 0 : write_run(sorter);
}

struct run {
    uint64_t offset, end;
    struct block *block;
    size_t next;
    struct record record;
};

/* 1 at a record, or 0 at the end. */
static int advance(const struct scratch *runs, struct run *run)
{
    if (!run->block || run->next == run->block->count) {
        uint64_t word;

        if (run->offset == run->end)
            return 0;
        int rc = scratch_read(runs, &word, sizeof word, run->offset);
        if (rc < 0)
            return rc;
        const size_t size = word_at(&word, 0);
        auto_free void *bytes = must(malloc(size));
        rc = scratch_read(runs, bytes, size, run->offset + sizeof word);
        free(run->block);
        run->block = rc ? NULL : block_parse(bytes, size, true);
        if (!run->block)
            return rc ?: scratch_failed(-EIO);
        run->offset += sizeof word + size;
        run->next = 0;
    }
    block_get(run->block, run->next++, &run->record);
    return 1;
}

/* The queue has the least record last. */
static int enqueue(const struct scratch *runs, struct run *run, struct run **queue, size_t *count)
{
    size_t low = 0, high = *count;
    int rc = advance(runs, run);

    if (rc <= 0)
        return rc;
    while (low < high) {
        size_t middle = (low + high) / 2;

        if (record_compare(&queue[middle]->record, &run->record) > 0)
            low = middle + 1;
        else
            high = middle;
    }
    memmove(queue + low + 1, queue + low, ((*count)++ - low) * sizeof(void *));
    queue[low] = run;
    return 0;
}

static int merge_runs(const struct sorter *sorter, record_fn *each, void *context)
{
    auto_free struct run *runs = must(calloc(sorter->run_count, sizeof *runs));
    auto_free struct run **queue = must(calloc(sorter->run_count, sizeof(void *)));
    size_t count = 0;
    int rc = 0;

    for (size_t i = 0; i < sorter->run_count && !rc; i++) {
        runs[i] = (struct run){i ? sorter->ends[i - 1] : 0, sorter->ends[i]};
        rc = enqueue(&sorter->runs, &runs[i], queue, &count);
    }
    while (count && !rc) {
        struct run *least = queue[--count];

        rc = each(context, &least->record) ?: enqueue(&sorter->runs, least, queue, &count);
    }
    for (size_t i = 0; i < sorter->run_count; i++)
        free(runs[i].block);
    return rc;
}

int sorter_each(struct sorter *sorter, record_fn *each, void *context)
{
    int rc = 0;

    if (sorter->run_count)
        return (sorter->count ? write_run(sorter) : 0) ?: merge_runs(sorter, each, context);
    records_sort((const struct record **)sorter->records, sorter->count);
    for (size_t i = 0; i < sorter->count && !rc; i++)
        rc = each(context, sorter->records[i]);
    return rc;
}

void sorter_clear(struct sorter *sorter)
{
    drop_records(sorter);
    scratch_clear(&sorter->runs);
    free(sorter->ends);
    *sorter = (struct sorter){0};
}
