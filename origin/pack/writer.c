#include "origin/pack/writer.h"

#include <sys/param.h>

#include "util/cleanup.h"
#include "util/clock.h"

struct record *content_record(struct pack_ref content, uint64_t offset, uint64_t size,
                              const struct buffer *sums)
{
    struct content_key key = content_key(content);

    return record_copy(&(struct record){content.pack, key.name, sums->bytes,
                                        size > CHUNK ? sums->size : 0, RECORD_CONTENT, .size = size,
                                        .offset = offset});
}

uint64_t content_sum(const void *bytes, size_t size)
{
    struct buffer sums = {0};

    sums_add(&sums, bytes, size);
    auto_free void *all = sums.bytes;
    return sums_total(all, sums.size);
}

int writer_open(struct writer *writer, int fd, bool terse)
{
    return writer->error = tar_open_indexed(fd, terse, &writer->tar);
}

static void index_own(struct writer *writer, struct record *record)
{
    PUSH(writer->own, writer->own_count) = record;
    PUSH(writer->records, writer->count) = record;
}

void writer_index(struct writer *writer, const struct record *record)
{
    struct record alias;

    PUSH(writer->records, writer->count) = record;
    if (record_alias(record, &alias))
        index_own(writer, record_copy(&alias));
}

int writer_member(struct writer *writer, const char *path, const struct record *record,
                  const void *bytes, const char *link)
{
    const struct stat st = {.st_mode = record->mode,
                            .st_uid = record->uid,
                            .st_gid = record->gid,
                            .st_size = S_ISREG(record->mode) && !link ? record->size : 0,
                            .st_mtim = clock_to_timespec(record->mtime)};
    struct buffer sums = {0};

    if (!writer->error)
        writer->error = tar_add(writer->tar, path, &st,
                                S_ISLNK(record->mode) ? (const char *)record->extra : link);
    if (writer->error || !st.st_size)
        return writer->error;
    sums_add(&sums, bytes, record->size);
    index_own(writer,
              content_record(record->content, tar_offset(writer->tar), record->size, &sums));
    free(sums.bytes);
    return writer->error = tar_write(writer->tar, bytes, record->size);
}

int writer_finish(struct writer *writer, struct footer footer, const uint64_t *includes,
                  size_t include_count)
{
    struct buffer index = {0};

    if (writer->error)
        return writer->error;
    index_build(&index, writer->records, writer->count, includes, include_count, &footer);
    footer.format = PACK_FORMAT;
    footer.size = roundup(index.size + FOOTER_SIZE, TAR_BLOCK);
    const struct stat st = {.st_mode = S_IFREG | 0600,
                            .st_uid = geteuid(),
                            .st_size = footer.size,
                            .st_mtim = clock_to_timespec(clock_wall())};
    int rc = tar_add(writer->tar, INDEX_NAME, &st, NULL);

    footer.start = tar_offset(writer->tar);
    buffer_add(&index, NULL, footer.size - FOOTER_SIZE - index.size);
    footer_encode(&index, &footer);
    rc = rc ?: tar_write(writer->tar, index.bytes, index.size);
    free(index.bytes);
    int closed = tar_close(TAKE(writer->tar));
    return writer->error = rc ?: closed;
}

void writer_clear(struct writer *writer)
{
    tar_close(writer->tar);
    while (writer->own_count)
        free(writer->own[--writer->own_count]);
    free(writer->own);
    free(writer->records);
    *writer = (struct writer){0};
}
