/* A user's directory of the input cache, and finding a key's copy in it. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "cache/input/internal.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"

/* A change to what a copy holds needs a new number. Copies of another format then merely age. */
#define FORMAT 1
/* A smaller copy packs its blocks behind the checksums, so that a small file takes one page. */
#define ALIGNED_FROM MIB

int input_fault(struct input_cache *cache, int error)
{
    if (!atomic_exchange(&cache->warned, true))
        log_warning("cannot write to the input cache %s: %s; reads go to the origin", cache->path,
                    strerror(-error));
    return error;
}

/* One that others could enter may hold what they put there, so it is not mended. All later calls go
 * through the descriptor, whatever the owner of `top` does to the name. */
static int open_private(const char *top, const char *path, struct why *why)
{
    struct stat st;

    if (mkdir(top, 0700) < 0 && errno != EEXIST)
        return why_set(why, -errno, "cannot make the input cache %s: %m", top);
    if (mkdir(path, 0700) < 0 && errno != EEXIST)
        return why_set(why, -errno, "cannot make the input cache %s: %m", path);
    auto_close int fd = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &st) < 0)
        return why_set(why, -EACCES, "cannot open the input cache %s: %m", path);
    if (!S_ISDIR(st.st_mode) || st.st_uid != geteuid() || st.st_mode & 077)
        return why_set(why, -EACCES, "the input cache %s is not a private directory of your own",
                       path);
    return TAKE_FD(fd);
}

int input_cache_open(const char *top, uint64_t limit, struct input_cache **opened, struct why *why)
{
    auto_free char *path = text_format("%s/stagefs-inputs-%u", top, geteuid()), *boot = NULL;
    int directory = open_private(top, path, why);
    struct ledger ledger;
    size_t size = 0;

    if (directory < 0)
        return directory;
    file_load("/proc/sys/kernel/random/boot_id", KIB, &boot, &size);
    struct input_cache *cache = *opened = NEW(struct input_cache);
    *cache = (struct input_cache){TAKE(path),
                                  directory,
                                  limit,
                                  text_hash(0, boot, size),
                                  .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .ledger_stuck = true};
    /* The limit may be lower than the last mount's. That is not worth a wait. */
    if (!ledger_begin(cache, 0, &ledger))
        ledger_end(&ledger);
    cache->ledger_stuck = false;
    return 0;
}

void input_cache_close(struct input_cache *cache)
{
    if (!cache)
        return;
    close(cache->directory);
    free(cache->path);
    free(cache);
}

json_t *input_cache_json(struct input_cache *cache)
{
    return must(json_pack("{so sI sI sI sI sI}", "path", text_json(cache->path), "used",
                          (json_int_t)ledger_peek(cache), "limit", (json_int_t)cache->limit, "hits",
                          (json_int_t)cache->hits, "misses", (json_int_t)cache->misses,
                          "bytes_served", (json_int_t)cache->bytes_served));
}

/* The name is only a hash, so the key itself decides. */
static int find(const struct input_cache *cache, const char *name, const char *key)
{
    size_t size = strlen(key) + 1;
    auto_close int fd = openat(cache->directory, name, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
    auto_free char *stored = must(malloc(size));

    if (fd < 0 || range_lock(fd, F_RDLCK, 0, 1) < 0 ||
        file_read_at(fd, stored, size, 0) != (ssize_t)size || memcmp(stored, key, size))
        return -ENOENT;
    futimens(fd, NULL);
    return TAKE_FD(fd);
}

static int create(struct ledger *ledger, const char *name, const char *key)
{
    ledger_evict(ledger, name); /* one that is damaged, or another key's */
    auto_close int fd =
        openat(ledger->cache->directory, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

    if (fd < 0)
        return errno == EEXIST ? -EEXIST : input_fault(ledger->cache, -errno);
    return range_lock(fd, F_RDLCK, 0, 1)
               ?: ledger_write(ledger, fd, key, strlen(key) + 1, 0) ?: TAKE_FD(fd);
}

static int find_or_create(struct input_cache *cache, const char *name, const char *key)
{
    struct ledger ledger;
    int fd = ledger_begin(cache, strlen(key) + BLOCK, &ledger);

    if (fd < 0)
        return fd;
    fd = find(cache, name, key);
    if (fd < 0)
        fd = create(&ledger, name, key);
    ledger_end(&ledger);
    return fd;
}

struct input_copy *input_copy_open(struct input_cache *cache, const char *key, uint64_t size,
                                   bool make)
{
    auto_free char *full = text_format("%d %" PRIu64 " %s", FORMAT, size, key);
    uint64_t flag_at = strlen(full) + 1, seed = text_hash(0, full, flag_at);
    auto_free char *name = text_format("%016" PRIx64 COPY_SUFFIX, seed);
    int fd = find(cache, name, full);

    if (fd < 0 && make && (fd = find_or_create(cache, name, full)) < 0)
        cache->misses++;
    if (fd < 0)
        return NULL;
    uint64_t end = flag_at + 1 + howmany(size, BLOCK) * sizeof(uint64_t);
    struct input_copy *copy = NEW(struct input_copy);
    *copy = (struct input_copy){cache,
                                fd,
                                size,
                                seed,
                                flag_at,
                                flag_at + 1,
                                size < ALIGNED_FROM ? end : roundup(end, BLOCK)};
    return copy;
}

void input_copy_close(struct input_copy *copy)
{
    if (!copy)
        return;
    close(copy->fd);
    free(copy);
}
