#include "util/spool.h"

#include <string.h>

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/pool.h"

struct spool {
    const char *name;
    size_t limit;
    spool_write_fn *write;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t work, progress;
    TAILQ_HEAD(spool_items, spool_item) items;
    size_t bytes;
    uint64_t added, finished; /* items */
    bool has_thread, writing;
    int64_t write_began;
};

struct spool *spool_new(const char *name, size_t limit, spool_write_fn *write)
{
    struct spool *spool = NEW(struct spool);

    *spool = (struct spool){.name = name, .limit = limit, .write = write};
    pthread_mutex_init(&spool->lock, NULL);
    condition_init(&spool->work);
    condition_init(&spool->progress);
    TAILQ_INIT(&spool->items);
    return spool;
}

static bool can_write(const struct spool *spool)
{
    return !spool->writing && !TAILQ_EMPTY(&spool->items);
}

/* Lets go of the lock meanwhile. Returns false if the write was left behind. */
static bool write_next(struct spool *spool)
{
    struct spool_item *item = TAILQ_FIRST(&spool->items);
    uint64_t number = spool->finished;

    TAILQ_REMOVE(&spool->items, item, queue);
    spool->bytes -= sizeof *item + item->size;
    spool->writing = true;
    spool->write_began = clock_now();
    pthread_mutex_unlock(&spool->lock);
    spool->write(item);
    free(item);
    pthread_mutex_lock(&spool->lock);
    if (spool->finished != number)
        return false;
    spool->finished++;
    spool->writing = false;
    pthread_cond_broadcast(&spool->progress);
    pthread_cond_signal(&spool->work);
    return true;
}

static void *write_items(void *argument)
{
    struct spool *spool = argument;

    pthread_mutex_lock(&spool->lock);
    do {
        while (!can_write(spool))
            condition_wait(&spool->work, &spool->lock, FOREVER);
    } while (write_next(spool));
    pthread_mutex_unlock(&spool->lock);
    return NULL;
}

static void wake_writer(struct spool *spool)
{
    pthread_t thread;

    if (!can_write(spool))
        return;
    if (!spool->has_thread && !thread_start(&thread, spool->name, write_items, spool)) {
        pthread_detach(thread);
        spool->has_thread = true;
    }
    pthread_cond_signal(&spool->work);
}

static struct spool_item *append(struct spool *spool, int tag, const char *bytes, size_t size)
{
    struct spool_item *item = must(calloc(1, sizeof *item + size + 1));

    item->time = clock_wall();
    item->tag = tag;
    item->size = size;
    memcpy(item->bytes, bytes, size);
    TAILQ_INSERT_TAIL(&spool->items, item, queue);
    spool->bytes += sizeof *item + size;
    spool->added++;
    return item;
}

void spool_add(struct spool *spool, int tag, const char *bytes, size_t size)
{
    pthread_mutex_lock(&spool->lock);
    struct spool_item *last = TAILQ_LAST(&spool->items, spool_items);
    if (spool->bytes < spool->limit)
        append(spool, tag, bytes, size);
    else if (last->dropped)
        last->dropped++;
    else
        append(spool, 0, "", 0)->dropped = 1;
    wake_writer(spool);
    pthread_mutex_unlock(&spool->lock);
}

bool spool_drain(struct spool *spool, int64_t timeout)
{
    pthread_mutex_lock(&spool->lock);
    uint64_t wanted = spool->added;
    int64_t deadline = clock_after(spool->writing ? spool->write_began : clock_now(), timeout);
    while (spool->finished < wanted && clock_now() < deadline) {
        wake_writer(spool);
        if (!spool->has_thread && can_write(spool))
            write_next(spool);
        else
            condition_wait(&spool->progress, &spool->lock, deadline);
    }
    bool drained = spool->finished >= wanted;
    pthread_mutex_unlock(&spool->lock);
    return drained;
}

void spool_skip_stuck(struct spool *spool, int64_t timeout)
{
    pthread_mutex_lock(&spool->lock);
    uint64_t number = spool->finished;
    int64_t deadline = clock_after(spool->write_began, timeout);
    while (spool->writing && spool->finished == number && clock_now() < deadline)
        condition_wait(&spool->progress, &spool->lock, deadline);
    if (spool->writing && spool->finished == number) {
        spool->finished++;
        spool->writing = spool->has_thread = false;
        pthread_cond_broadcast(&spool->progress);
        wake_writer(spool);
    }
    pthread_mutex_unlock(&spool->lock);
}
