/* The cache's limit. The ledger may say too much, after a kill or a cleaner of old files, but never
 * too little. It is counted afresh whenever it says that the cache is full, and after a reboot.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "cache/input/internal.h"
#include "util/cleanup.h"
#include "util/file.h"

#define LEDGER "ledger"
#define NAME_SIZE (16 + sizeof COPY_SUFFIX)
/* Eviction frees this share of the limit, and the cache leaves this share of its filesystem free:
 * the mount's own bodies may lie there too. */
#define SHARE 8
#define MOST_LEFT_FREE GIB

struct record {
    uint64_t boot, used;
};

struct candidate {
    int64_t used_at;
    char name[NAME_SIZE];
};

static uint64_t footprint(const struct stat *st)
{
    return st->st_size ? MAX((uint64_t)st->st_blocks * 512, BLOCK) : 0;
}

static bool load(const struct input_cache *cache, int fd, uint64_t *used)
{
    struct record record;

    if (file_read_at(fd, &record, sizeof record, 0) != sizeof record || record.boot != cache->boot)
        return false;
    *used = record.used;
    return true;
}

static int save(const struct ledger *ledger, uint64_t used)
{
    return file_write_at(ledger->fd, &(struct record){ledger->cache->boot, used},
                         sizeof(struct record), 0);
}

uint64_t ledger_peek(const struct input_cache *cache)
{
    auto_close int fd = openat(cache->directory, LEDGER, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    uint64_t used = 0;

    return fd >= 0 && load(cache, fd, &used) ? used : 0;
}

bool ledger_evict(struct ledger *ledger, const char *name)
{
    int directory = ledger->cache->directory;
    auto_close int fd = openat(directory, name, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
    struct stat st;

    if (fd < 0 || range_lock(fd, F_WRLCK, 0, 1) < 0 || fstat(fd, &st) < 0 ||
        unlinkat(directory, name, 0) < 0)
        return false;
    uint64_t freed = footprint(&st);
    ledger->used -= MIN(freed, ledger->used);
    return true;
}

static bool is_copy(const char *name)
{
    return strspn(name, "0123456789abcdef") == 16 && !strcmp(name + 16, COPY_SUFFIX);
}

/* Sets `used`, and lists the copies. */
static int recount(struct ledger *ledger, struct candidate **all, size_t *count)
{
    auto_close int fd = openat(ledger->cache->directory, ".", O_RDONLY | O_CLOEXEC);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    struct stat st;

    if (!listing)
        return -errno;
    fd = -1;
    ledger->used = 0;
    for (const struct dirent *each; (each = readdir(listing));) {
        if (!is_copy(each->d_name) ||
            fstatat(dirfd(listing), each->d_name, &st, AT_SYMLINK_NOFOLLOW) < 0)
            continue;
        if (powerof2(*count))
            *all = must(reallocarray(*all, 2 * *count + 1, sizeof **all));
        struct candidate *candidate = &(*all)[(*count)++];
        candidate->used_at = clock_from_timespec(st.st_mtim);
        memcpy(candidate->name, each->d_name, NAME_SIZE);
        ledger->used += footprint(&st);
    }
    closedir(listing);
    return 0;
}

static int by_last_use(const void *a, const void *b)
{
    const struct candidate *first = a, *second = b;

    return (first->used_at > second->used_at) - (first->used_at < second->used_at);
}

/* The limit, or less where the filesystem is short of space. */
static uint64_t allowance(const struct ledger *ledger)
{
    struct statvfs fs;

    if (fstatvfs(ledger->fd, &fs) < 0 || !fs.f_blocks)
        return ledger->cache->limit;
    uint64_t spared = MIN(fs.f_blocks * fs.f_frsize / SHARE, MOST_LEFT_FREE);
    uint64_t within_reach = ledger->used + fs.f_bavail * fs.f_frsize;
    return within_reach < spared ? 0 : MIN(within_reach - spared, ledger->cache->limit);
}

static void evict_down_to(struct ledger *ledger, struct candidate *all, size_t count, uint64_t goal)
{
    if (count)
        qsort(all, count, sizeof *all, by_last_use);
    for (size_t i = 0; i < count && ledger->used > goal; i++)
        ledger_evict(ledger, all[i].name);
}

static int make_room(struct ledger *ledger, uint64_t size)
{
    struct input_cache *cache = ledger->cache;
    bool known = load(cache, ledger->fd, &ledger->used);
    auto_free struct candidate *all = NULL;
    size_t count = 0;

    if (known && ledger->used <= cache->limit && ledger->used + size <= allowance(ledger))
        return 0;
    if (clock_now() < cache->next_eviction)
        return -ENOSPC;
    int rc = recount(ledger, &all, &count);
    if (rc < 0)
        return rc;
    uint64_t most = allowance(ledger);
    uint64_t goal = most - most / SHARE;
    if (ledger->used + size > most)
        evict_down_to(ledger, all, count, goal - MIN(size, goal));
    if (ledger->used + size <= most)
        return 0;
    cache->next_eviction = clock_now() + SECOND;
    return save(ledger, ledger->used) ?: -ENOSPC;
}

static int take(struct ledger *ledger)
{
    struct input_cache *cache = ledger->cache;

    ledger->fd = openat(cache->directory, LEDGER, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (ledger->fd < 0)
        return -errno;
    int rc =
        cache->ledger_stuck ? range_lock(ledger->fd, F_WRLCK, 0, 1) : range_await(ledger->fd, 0, 1);
    cache->ledger_stuck = rc == -EAGAIN;
    return rc;
}

static void let_go(struct ledger *ledger)
{
    cleanup_close(&ledger->fd);
    pthread_mutex_unlock(&ledger->cache->lock);
}

int ledger_begin(struct input_cache *cache, uint64_t size, struct ledger *ledger)
{
    *ledger = (struct ledger){cache, -1};
    pthread_mutex_lock(&cache->lock);
    int rc = take(ledger) ?: make_room(ledger, size) ?: save(ledger, ledger->used + size);
    if (!rc)
        return 0;
    let_go(ledger);
    return rc == -ENOSPC || rc == -EAGAIN ? rc : input_fault(cache, rc);
}

void ledger_end(struct ledger *ledger)
{
    save(ledger, ledger->used);
    let_go(ledger);
}

void input_cache_shrink(struct input_cache *cache, uint64_t bytes)
{
    struct ledger ledger = {cache, -1};
    auto_free struct candidate *all = NULL;
    size_t count = 0;

    pthread_mutex_lock(&cache->lock);
    if (take(&ledger) || recount(&ledger, &all, &count)) {
        let_go(&ledger);
        return;
    }
    evict_down_to(&ledger, all, count, ledger.used - MIN(bytes, ledger.used));
    ledger_end(&ledger);
}

int ledger_write(struct ledger *ledger, int fd, const void *bytes, size_t size, uint64_t offset)
{
    struct stat before, after;

    if (fstat(fd, &before) < 0)
        return input_fault(ledger->cache, -errno);
    int rc = file_write_at(fd, bytes, size, offset);
    uint64_t old = footprint(&before), now = fstat(fd, &after) < 0 ? old : footprint(&after);
    /* Some filesystems report new blocks only seconds later. */
    uint64_t least = size > BLOCK ? size - BLOCK : 0;
    ledger->used += now > old + least ? now - old : least;
    return rc < 0 ? input_fault(ledger->cache, rc) : 0;
}
