/* Records that may be too many for memory. One thread at a time uses each of these. */
#pragma once

#include "origin/pack/format.h"

/* A file without a name, in $TMPDIR. Returns its descriptor. */
int scratch_open(void);

/* Bytes that are added to such a file, which is made on first need. Start with a zeroed one. */
struct scratch {
    bool open;
    int fd;
    uint64_t size;
};

int scratch_add(struct scratch *scratch, const void *bytes, size_t size);
int scratch_read(const struct scratch *scratch, void *buffer, size_t size, uint64_t offset);
void scratch_clear(struct scratch *scratch);

/* Keeps the latest records in memory, and the others as sorted runs. Start with a zeroed one. */
struct sorter {
    struct record **records;
    size_t count;
    struct scratch runs;
    uint64_t *ends;
    size_t run_count;
};

typedef int record_fn(void *context, const struct record *record);

/* Takes a copy. */
int sorter_add(struct sorter *sorter, const struct record *record);
/* In the order of record_compare(). Anything but 0 ends it, and is its result. */
int sorter_each(struct sorter *sorter, record_fn *each, void *context);
void sorter_clear(struct sorter *sorter);
