#include "origin/pack/writer.h"

#include <sys/param.h>

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/units.h"

#define INDEX_PIECE MIB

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

static void index_one(struct writer *writer, const struct record *record)
{
    writer->count++;
    writer->error = writer->error ?: sorter_add(&writer->records, record);
}

void writer_index(struct writer *writer, const struct record *record)
{
    struct record alias;

    index_one(writer, record);
    if (record_alias(record, &alias))
        index_one(writer, &alias);
}

static int add_bytes(struct writer *writer, const void *bytes, size_t size)
{
    int rc = size ? tar_write(writer->tar, bytes, size) : 0;

    return rc || !writer->drain ? rc : writer->drain(writer->context);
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
    if (!writer->error && st.st_size) {
        sums_add(&sums, bytes, record->size);
        auto_free struct record *content =
            content_record(record->content, tar_offset(writer->tar), record->size, &sums);
        free(sums.bytes);
        index_one(writer, content);
    }
    return writer->error = writer->error ?: add_bytes(writer, bytes, st.st_size);
}

/* The header of the index has its size, so all of it is built before any is written. */
struct building {
    struct index index;
    struct scratch start;
};

static int build(void *context, const struct record *record)
{
    struct building *building = context;
    struct buffer *bytes = &building->index.bytes;

    index_add(&building->index, record);
    if (bytes->size < 4 * INDEX_PIECE)
        return 0;
    building->index.taken += bytes->size;
    return scratch_add(&building->start, bytes->bytes, TAKE_AS(bytes->size, 0));
}

static int copy_start(struct writer *writer, const struct scratch *start)
{
    auto_free void *piece = must(malloc(MIN(INDEX_PIECE, start->size) + 1));
    int rc = 0;

    for (uint64_t at = 0; at < start->size && !rc; at += INDEX_PIECE) {
        const size_t size = MIN(INDEX_PIECE, start->size - at);

        rc = scratch_read(start, piece, size, at) ?: add_bytes(writer, piece, size);
    }
    return rc;
}

static int write_index(struct writer *writer, struct building *building, struct footer *footer)
{
    struct buffer *rest = &building->index.bytes;
    const uint64_t size = building->start.size + rest->size;

    footer->format = PACK_FORMAT;
    footer->size = roundup(size + FOOTER_SIZE, TAR_BLOCK);
    const struct stat st = {.st_mode = S_IFREG | 0600,
                            .st_uid = geteuid(),
                            .st_size = footer->size,
                            .st_mtim = clock_to_timespec(clock_wall())};
    int rc = tar_add(writer->tar, INDEX_NAME, &st, NULL);

    footer->start = tar_offset(writer->tar);
    buffer_add(rest, NULL, footer->size - FOOTER_SIZE - size);
    footer_encode(rest, footer);
    return rc ?: copy_start(writer, &building->start)
                     ?: tar_write(writer->tar, rest->bytes, rest->size);
}

int writer_finish(struct writer *writer, struct footer footer, const uint64_t *includes,
                  size_t include_count)
{
    struct building building = {0};
    int rc = writer->error ?: sorter_each(&writer->records, build, &building);

    sorter_clear(&writer->records);
    if (rc == 0) {
        index_end(&building.index, includes, include_count, &footer);
        rc = write_index(writer, &building, &footer);
    }
    index_clear(&building.index);
    scratch_clear(&building.start);
    int closed = tar_close(TAKE(writer->tar));
    return writer->error = rc ?: closed;
}

void writer_clear(struct writer *writer)
{
    tar_close(writer->tar);
    sorter_clear(&writer->records);
    *writer = (struct writer){0};
}
