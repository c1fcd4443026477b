/* Writes one archive: its members, then its index. One thread at a time uses a writer. */
#pragma once

#include "origin/pack/sorter.h"
#include "util/tar.h"

/* Start with a zeroed one. */
struct writer {
    struct tar *tar;
    int error; /* the first */
    struct sorter records;
    size_t count;
    /* Optional: called whenever more of the archive has been written. */
    int (*drain)(void *context);
    void *context;
};

/* `terse` is as tar_open_indexed() has it. */
int writer_open(struct writer *writer, int fd, bool terse);
/* Adds a record to the index, with its alias. */
void writer_index(struct writer *writer, const struct record *record);
/* Adds the member that plain tar shows for a record. With `link`, it is a hard link to that one;
 * otherwise a file's `bytes` become the record's content. */
int writer_member(struct writer *writer, const char *path, const struct record *record,
                  const void *bytes, const char *link);
/* `footer` has the id and the part. */
int writer_finish(struct writer *writer, struct footer footer, const uint64_t *includes,
                  size_t include_count);
void writer_clear(struct writer *writer);

/* The record that says where a content lies, for the caller to free. */
struct record *content_record(struct pack_ref content, uint64_t offset, uint64_t size,
                              const struct buffer *sums);
uint64_t content_sum(const void *bytes, size_t size);
