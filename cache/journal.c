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
#include "util/text.h"

#define PIECE MIB
#define LARGEST_VALUE GIB

/* No body_mark() is even. */
#define MARK_UNKNOWN 2

struct body {
    uint64_t ino, mark, size;
    bool open;    /* for writing, so that its size is the file's own */
    bool private; /* it goes as a hole */
    int fd;       /* -1: not opened yet */
    int error;    /* in reading it */
    struct bytes gaps;
};

struct cache_changes {
    struct cache *cache;
    struct bytes rows, bodies;
    uint64_t size;
};

#define bodies_each(body, changes)                                                                 \
    for (struct body * (body) = (struct body *)(changes)->bodies.start;                            \
         (body) && (char *)(body) < (changes)->bodies.start + (changes)->bodies.size; (body)++)

/* 0 for a body that need not be saved; otherwise it changes when the body must be saved again. Its
 * gaps may be filled meanwhile, since the origin keeps its copy until the last is. A file that is
 * being written may lag, as if it had been cut off sooner, until a flush depends on it. */
static uint64_t body_mark(struct cache *cache, const struct entry *entry)
{
    const uint32_t use = entry->flags & (ENTRY_WRITING | ENTRY_INTENT);

    if (!(entry->flags & ENTRY_BODY) || !(entry->flags & (ENTRY_DIRTY | ENTRY_INTENT)))
        return 0;
    const uint64_t exact[] = {entry_complete(cache, entry), use & ENTRY_WRITING, entry->size,
                              entry->mtime, entry->ctime};
    const uint64_t rough[] = {entry->sent, entry->used, __builtin_clzll(entry->size | 1)};
    return (use == ENTRY_WRITING ? text_hash(0, rough, sizeof rough)
                                 : text_hash(0, exact, sizeof exact)) |
           1;
}

void cache_end_journal(struct cache *cache)
{
    journal_free(TAKE(cache->journal));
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
static void take_body(struct cache_changes *changes, uint64_t ino, bool first,
                      const struct cache_privacy *privacy)
{
    struct cache *cache = changes->cache;
    struct journal *journal = cache->journal;
    struct entry entry;
    uint64_t mark = entry_get(cache, ino, &entry) ? body_mark(cache, &entry) : 0;
    const bool private = mark && privacy->stays(privacy->context, &entry);

    if (mark == map_get(&journal->saved, ino).number &&
        private == !!map_get(&journal->private, ino).key)
        return;
    if (private)
        map_put(&journal->private, ino)->number = 1;
    else
        map_remove(&journal->private, ino);
    if (!mark) {
        map_remove(&journal->saved, ino);
        bytes_append(&changes->rows, &(struct record){RECORD_NO_BODY, 0, ino},
                     sizeof(struct record));
        return;
    }
    map_put(&journal->saved, ino)->number = mark;
    struct body body = {ino,        mark,
                        entry.size, entry.flags & ENTRY_WRITING,
                        private,    first || private ? -1 : body_open(cache, ino, O_RDONLY)};
    for (struct range gap = {0}; gap_next(cache, ino, gap.end, &gap);)
        bytes_append(&body.gaps, &(struct record){RECORD_GAP, 0, gap.start, gap.end},
                     sizeof(struct record));
    bytes_append(&changes->bodies, &body, sizeof body);
    changes->size += private ? 0 : entry.stored;
}

struct cache_changes *cache_take_changes(struct cache *cache, const struct cache_privacy *privacy)
{
    struct cache_changes *changes = NEW(struct cache_changes);
    const bool first = !cache->journal;

    cache_commit(cache);
    if (first)
        note_all(cache);
    changes->cache = cache;
    changes->rows = TAKE_AS(cache->journal->rows, (struct bytes){0});
    /* A directory's rename changes their rules, and not their rows. */
    map_each (slot, &cache->journal->private)
        map_put(&cache->journal->touched, slot->key)->number = 1;
    map_each (slot, &cache->journal->touched)
        take_body(changes, slot->key, first, privacy);
    map_clear(&cache->journal->touched);
    return changes;
}

uint64_t cache_changes_size(const struct cache_changes *changes)
{
    return changes->size;
}

static int write_data(struct body *body, struct range data, char *buffer,
                      const struct cache_stream *stream)
{
    int rc = 0;

    for (uint64_t size; !rc && data.start < data.end; data.start += size) {
        size = MIN(data.end - data.start, PIECE);
        ssize_t got = file_read_at(body->fd, buffer, size, data.start);
        if (got != (ssize_t)size) {
            body->error = got < 0 ? (int)got : -EIO;
            break;
        }
        struct record record = {RECORD_DATA, 0, data.start, size};
        rc = stream->move(stream->context, &record, sizeof record)
                 ?: stream->move(stream->context, buffer, size);
    }
    return rc;
}

static void open_body(struct cache *cache, struct body *body)
{
    struct stat st;

    if (body->fd < 0)
        body->fd = body_open(cache, body->ino, O_RDONLY);
    if (body->fd < 0 || fstat(body->fd, &st) < 0)
        body->error = body->fd < 0 ? body->fd : -errno;
    else if (body->open)
        body->size = st.st_size;
}

/* Returns an error of the stream's. One of the body's leaves the stream sound. */
static int write_body(struct cache *cache, struct body *body, char *buffer,
                      const struct cache_stream *stream)
{
    if (!body->private)
        open_body(cache, body);
    struct record record = {RECORD_BODY, 0, body->ino, body->size};
    int rc = stream->move(stream->context, &record, sizeof record)
                 ?: stream->move(stream->context, body->gaps.start, body->gaps.size);
    for (off_t start, end = 0;
         !rc && !body->private && !body->error && (uint64_t)end < body->size;) {
        if ((start = lseek(body->fd, end, SEEK_DATA)) < 0 ||
            (end = lseek(body->fd, start, SEEK_HOLE)) < 0) {
            body->error = errno == ENXIO ? 0 : -errno;
            break;
        }
        rc =
            write_data(body, (struct range){start, MIN((uint64_t)end, body->size)}, buffer, stream);
    }
    return rc;
}

int cache_write_changes(struct cache_changes *changes, const struct cache_stream *stream)
{
    auto_free char *buffer = changes->bodies.size ? must(malloc(PIECE)) : NULL;
    int rc = stream->move(stream->context, changes->rows.start, changes->rows.size);

    bodies_each (body, changes) {
        rc = rc ?: write_body(changes->cache, body, buffer, stream);
        cleanup_close(&body->fd);
        body->fd = -1;
    }
    return rc;
}

int cache_check_changes(const struct cache_changes *changes)
{
    struct cache *cache = changes->cache;
    struct entry entry;
    int rc = 0;

    bodies_each (body, changes) {
        const bool named = entry_get(cache, body->ino, &entry) && entry.names;
        const bool moved = !named || body_mark(cache, &entry) != body->mark;
        if (body->error && !moved && !body->open)
            return body->error;
        if (!body->error && (body->open || body->private || !named || !moved))
            continue;
        map_put(&cache->journal->saved, body->ino)->number = MARK_UNKNOWN;
        map_put(&cache->journal->touched, body->ino)->number = 1;
        rc = -EAGAIN;
    }
    return rc;
}

void cache_free_changes(struct cache_changes *changes)
{
    bodies_each (body, changes) {
        cleanup_close(&body->fd);
        free(body->gaps.start);
    }
    free(changes->bodies.start);
    free(changes->rows.start);
    free(changes);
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
    /* The last body may lack its end. */
    if (rc < 0 && to.fd >= 0)
        unlinkat(cache->bodies, body_name(to.ino).text, 0);
    cleanup_close(&to.fd);
    cache_commit(cache);
    return rc > 0 ? 0 : rc;
}
