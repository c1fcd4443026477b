/* One pack at the origin, and the store's cache of its pages and index blocks. The store's lock
 * guards what is marked; the rest of an archive does not change once it is open.
 */
#pragma once

#include <errno.h>
#include <pthread.h>
#include <sys/queue.h>

#include "origin/pack/sorter.h"
#include "util/map.h"

/* The pack is no longer at the origin: refresh, and try again. */
#define PACK_GONE (-EREMCHG)

struct cached;

struct pack_store {
    struct origin *origin;
    bool versioned;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint64_t budget, used;
    TAILQ_HEAD(, cached) unused;   /* the oldest first */
    TAILQ_HEAD(, archive) holding; /* likewise */
    size_t holding_count;

    /* The indexes of packs of format 1 take a part of the budget, and the rest go to a file. */
    uint64_t scanned_size;
    pthread_mutex_t overflow_lock;
    struct scratch overflow;
};

/* Where reads have been going, and how many pages the last one fetched. */
struct stream {
    uint64_t next, window;
};

struct archive {
    struct pack_store *store;
    char *path;
    struct origin_stat st;
    bool unreadable;
    char *fault; /* what is wrong with it, in a sentence that names it */

    struct footer footer;
    uint64_t *includes;
    unsigned char *scanned; /* the index of a pack of format 1, unless it is at `overflow` */
    uint64_t overflow;
    unsigned char *filter; /* of a small index: a bit for each key that may be there */
    size_t filter_bits;

    /* Under the lock. */
    unsigned refs;
    bool suspect; /* a read failed, so the next refresh opens it again */
    bool warned;
    struct map cached;
    struct stream data, index;
    struct origin_file *held;
    unsigned held_users;
    TAILQ_ENTRY(archive) holding;
};

/* store.c */

struct archive *archive_new(struct pack_store *store, const char *path,
                            const struct origin_stat *st);
struct archive *archive_ref(struct archive *archive);
void archive_unref(struct archive *archive);
bool archive_is_suspect(struct archive *archive);
/* True only the first time. */
bool archive_should_warn(struct archive *archive);
/* Says in origin_detail() what is wrong with it, and gives -EBADMSG. */
int archive_fault(struct archive *archive, const char *what);

int archive_read(struct archive *archive, void *buffer, uint64_t size, uint64_t offset);
/* Fetches its last pages in one read. */
int archive_fetch_end(struct archive *archive);
/* The block that a branch leads to. It stays until archive_release(). */
int archive_block(struct archive *archive, const struct record *branch, bool leaf,
                  struct cached **cached, const struct block **block);
void archive_release(struct cached *cached);
/* Takes a copy of the index that was made for a pack of format 1. */
void archive_keep_index(struct archive *archive, const void *bytes);

/* scanned.c: reads all of a pack of format 1, and makes an index for it. */
int archive_scan(struct archive *archive);

/* archive.c */

/* Reads its footer. A fault of the archive's own gives -EBADMSG. */
int archive_open(struct archive *archive);
bool archive_includes(const struct archive *archive, uint64_t id);
/* With no name: whether it may have any key in that directory. */
uint64_t archive_key_hash(uint64_t parent, const char *name);
bool archive_may_have(const struct archive *archive, uint64_t key_hash);

/* Goes through an index in order. Start with a zeroed one. */
struct cursor {
    struct archive *archive;
    struct record record; /* valid until it moves */
    struct {
        struct cached *cached;
        const struct block *block;
        uint64_t offset;
        size_t at;
    } levels[HEIGHT_MOST];
};

/* Both give 1 at a record, or 0 at the end. */
int cursor_seek(struct cursor *cursor, struct archive *archive, uint64_t parent, const char *name);
int cursor_next(struct cursor *cursor);
void cursor_close(struct cursor *cursor);
