/* Between the input cache's own files: directory.c opens the directory and its copies, blocks.c
 * reads and fills a copy, room.c keeps the limit, and lock.c waits for others.
 *
 *     ledger      the boot and the bytes in use. Whoever holds its lock may make files grow or go.
 *     HASH.copy   the key and a NUL; a byte that is set once it has a block; a checksum for each
 *                 block, 0 if that is missing; the blocks. Its mtime is the time of its last use.
 *
 * Byte 0 of a copy is locked shared while the copy is open, and byte 1 + N while block N is
 * fetched.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "cache/input/input.h"
#include "util/clock.h"
#include "util/units.h"

#define BLOCK (4 * KIB)
#define COPY_SUFFIX ".copy"
/* How long the holder of a lock may show no progress. Batch systems suspend whole jobs. */
#define PATIENCE (10 * SECOND)

struct input_cache {
    char *path;
    int directory;
    uint64_t limit, boot;
    _Atomic uint64_t hits, misses, bytes_served;
    atomic_bool warned;

    pthread_mutex_t lock; /* taken before the ledger's; guards the rest */
    bool ledger_stuck;
    int64_t next_eviction; /* after one that could not make room */
};

struct input_copy {
    struct input_cache *cache;
    int fd;
    uint64_t size, seed;
    uint64_t flag_at, sums_at, blocks_at;
};

/* Logs the first fault of the cache's disk, and returns `error`. */
int input_fault(struct input_cache *cache, int error);

/* lock.c. The locks belong to the open file, and `type` is fcntl's. */

int range_lock(int fd, int type, uint64_t start, uint64_t length);
/* Exclusive. Gives up with -EAGAIN once the file has not grown for PATIENCE. */
int range_await(int fd, uint64_t start, uint64_t length);

/* room.c */

struct ledger {
    struct input_cache *cache;
    int fd;
    uint64_t used;
};

/* Takes the ledger, and evicts until `size` more bytes fit; -ENOSPC if they do not. After a success
 * they count as used, also if the process is killed, until ledger_end(). */
int ledger_begin(struct input_cache *cache, uint64_t size, struct ledger *ledger);
/* Records `used` as the caller has left it, and lets go. */
void ledger_end(struct ledger *ledger);
/* Writes to a copy, and adds to `used` what it has grown by. */
int ledger_write(struct ledger *ledger, int fd, const void *bytes, size_t size, uint64_t offset);
/* Removes a copy, unless it is open. */
bool ledger_evict(struct ledger *ledger, const char *name);
/* Without waiting for the lock. */
uint64_t ledger_peek(const struct input_cache *cache);
