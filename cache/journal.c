/* A cache as a stream of records, from which another node can make it again: first all of it, and
 * then what has changed since. Of the bodies it has only those that the origin cannot give.
 */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "cache/records.h"
#include "util/cleanup.h"
#include "util/file.h"

#define PIECE MIB
#define LARGEST_VALUE GIB

struct body {
    uint64_t ino;
    int fd; /* -1: not opened yet */
    struct bytes gaps;
};

struct cache_changes {
    struct cache *cache;
    struct bytes rows, bodies;
};

/* 0 for a body that need not be saved. Without calls, one changes only as its gaps are filled; and
 * until the last is, the origin keeps its copy. */
static uint64_t body_mark(struct cache *cache, const struct entry *entry)
{
    if (!(entry->flags & ENTRY_BODY) || !(entry->flags & (ENTRY_DIRTY | ENTRY_INTENT)))
        return 0;
    return (entry->size << 1 | entry_complete(cache, entry)) + 1;
}

void cache_resume_journal(struct cache *cache)
{
    cache->journal = NEW(struct journal);
    for (struct entry entry = {0}; entry_next(cache, entry.ino, &entry);)
        if (body_mark(cache, &entry))
            map_put(&cache->journal->saved, entry.ino)->number = body_mark(cache, &entry);
}

uint64_t cache_journal_count(const struct cache *cache)
{
    return cache->journal ? cache->journal->count : 0;
}

static void note_all(struct cache *cache)
{
    MDB_cursor *cursor;
    MDB_val key, value;
    int rc;

    cache->journal = NEW(struct journal);
    for (enum table table = 0; table < TABLE_COUNT; table++) {
        store_check(mdb_cursor_open(cache->txn, cache->tables[table], &cursor));
        while (!(rc = mdb_cursor_get(cursor, &key, &value, MDB_NEXT)))
            journal_note(cache, table, &key, &value);
        store_check(rc == MDB_NOTFOUND ? 0 : rc);
        mdb_cursor_close(cursor);
    }
}

/* The first changes may have more bodies than a process can hold open. */
static void take_body(struct cache_changes *changes, uint64_t ino, bool first)
{
    struct cache *cache = changes->cache;
    struct map *saved = &cache->journal->saved;
    struct entry entry;
    uint64_t mark = entry_get(cache, ino, &entry) ? body_mark(cache, &entry) : 0;

    if (mark == map_get(saved, ino).number)
        return;
    if (!mark) {
        map_remove(saved, ino);
        bytes_append(&changes->rows, &(struct record){RECORD_NO_BODY, 0, ino},
                     sizeof(struct record));
        return;
    }
    map_put(saved, ino)->number = mark;
    struct body body = {ino, first ? -1 : body_open(cache, ino, O_RDONLY)};
    for (struct range gap = {0}; gap_next(cache, ino, gap.end, &gap);)
        bytes_append(&body.gaps, &(struct record){RECORD_GAP, 0, gap.start, gap.end},
                     sizeof(struct record));
    bytes_append(&changes->bodies, &body, sizeof body);
}

struct cache_changes *cache_take_changes(struct cache *cache)
{
    struct cache_changes *changes = NEW(struct cache_changes);
    const bool first = !cache->journal;

    cache_commit(cache);
    if (first)
        note_all(cache);
    changes->cache = cache;
    changes->rows = TAKE_AS(cache->journal->rows, (struct bytes){0});
    map_each (slot, &cache->journal->touched)
        take_body(changes, slot->key, first);
    map_clear(&cache->journal->touched);
    return changes;
}

static int write_data(int fd, struct range data, char *buffer, const struct cache_stream *stream)
{
    int rc = 0;

    for (uint64_t size; !rc && data.start < data.end; data.start += size) {
        size = MIN(data.end - data.start, PIECE);
        ssize_t got = file_read_at(fd, buffer, size, data.start);
        if (got != (ssize_t)size)
            return got < 0 ? (int)got : -EIO;
        struct record record = {RECORD_DATA, 0, data.start, size};
        rc = stream->move(stream->context, &record, sizeof record)
                 ?: stream->move(stream->context, buffer, size);
    }
    return rc;
}

static int write_body(struct cache *cache, struct body *body, char *buffer,
                      const struct cache_stream *stream)
{
    auto_close int fd = body->fd >= 0 ? TAKE_FD(body->fd) : body_open(cache, body->ino, O_RDONLY);
    struct stat st;

    if (fd < 0 || fstat(fd, &st) < 0)
        return fd < 0 ? fd : -errno;
    struct record record = {RECORD_BODY, 0, body->ino, st.st_size};
    int rc = stream->move(stream->context, &record, sizeof record)
                 ?: stream->move(stream->context, body->gaps.start, body->gaps.size);
    for (off_t start, end = 0; !rc && end < st.st_size;) {
        if ((start = lseek(fd, end, SEEK_DATA)) < 0)
            return errno == ENXIO ? 0 : -errno;
        if ((end = lseek(fd, start, SEEK_HOLE)) < 0)
            return -errno;
        rc = write_data(fd, (struct range){start, end}, buffer, stream);
    }
    return rc;
}

int cache_write_changes(struct cache_changes *changes, const struct cache_stream *stream)
{
    auto_free struct body *bodies = (struct body *)changes->bodies.start;
    auto_free char *rows = changes->rows.start, *buffer = bodies ? must(malloc(PIECE)) : NULL;
    int rc = stream->move(stream->context, rows, changes->rows.size);

    for (size_t i = 0; bodies && i < changes->bodies.size / sizeof *bodies; i++) {
        rc = rc ?: write_body(changes->cache, &bodies[i], buffer, stream);
        cleanup_close(&bodies[i].fd);
        free(bodies[i].gaps.start);
    }
    free(changes);
    return rc;
}

struct restoration {
    struct cache *cache;
    const struct cache_stream *stream;
    uint64_t ino; /* whose body `fd` is */
    int fd;
};

static int read_more(const struct restoration *to, void *bytes, size_t size)
{
    int rc = to->stream->move(to->stream->context, bytes, size);

    return rc > 0 ? -EBADMSG : rc;
}

static int restore_row(const struct restoration *to, const struct record *record)
{
    struct key key = {record->a};

    if (record->table >= TABLE_COUNT || !key.size || key.size > sizeof key.bytes ||
        record->b > LARGEST_VALUE)
        return -EBADMSG;
    auto_free char *value = must(malloc(record->b + 1));
    int rc = read_more(to, key.bytes, key.size) ?: read_more(to, value, record->b);
    if (!rc && record->kind == RECORD_PUT)
        store_put(to->cache, record->table, &key, value, record->b);
    else if (!rc)
        store_delete(to->cache, record->table, &key);
    return rc;
}

static int restore_body(struct restoration *to, const struct record *record)
{
    cleanup_close(&to->fd);
    to->fd = -1;
    to->ino = record->a;
    gap_remove(to->cache, to->ino, (struct range){0, UINT64_MAX});
    if (record->kind == RECORD_NO_BODY)
        return unlinkat(to->cache->bodies, body_name(to->ino).text, 0) < 0 ? -errno : 0;
    to->fd = body_open(to->cache, to->ino, O_WRONLY | O_CREAT | O_TRUNC);
    return to->fd < 0 ? to->fd : ftruncate(to->fd, (off_t)record->b) < 0 ? -errno : 0;
}

static int restore_record(struct restoration *to, const struct record *record)
{
    if (record->kind == RECORD_PUT || record->kind == RECORD_DELETE)
        return restore_row(to, record);
    if (record->kind == RECORD_BODY || record->kind == RECORD_NO_BODY)
        return restore_body(to, record);
    if (record->kind == RECORD_GAP && to->fd >= 0) {
        gap_add(to->cache, to->ino, (struct range){record->a, record->b});
        return 0;
    }
    if (record->kind != RECORD_DATA || to->fd < 0 || record->b > PIECE)
        return -EBADMSG;
    auto_free char *data = must(malloc(record->b + 1));
    return read_more(to, data, record->b) ?: file_write_at(to->fd, data, record->b, record->a);
}

int cache_restore(struct cache *cache, const struct cache_stream *stream)
{
    struct restoration to = {cache, stream, .fd = -1};
    struct record record;
    int rc;

    while (!(rc = stream->move(stream->context, &record, sizeof record)) &&
           !(rc = cache_full(cache) ? -ENOSPC : restore_record(&to, &record)))
        cache_checkpoint(cache);
    cleanup_close(&to.fd);
    cache_commit(cache);
    return rc > 0 ? 0 : rc;
}
