/* A bounded queue of output, and the thread that writes it, so that whoever adds to it never waits
 * for a file. The thread starts on first need, and sleeps without a timer. Items are written in the
 * order given. A spool lasts as long as its process, and a forked child must not use it. It has a
 * lock of its own, which is not held during a write.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

struct spool_item {
    TAILQ_ENTRY(spool_item) queue;
    uint64_t dropped; /* if not 0, this has no bytes: it stands for so many that found no room */
    int64_t time;     /* when it was added, by the wall clock */
    int tag;
    size_t size;
    char bytes[]; /* and a NUL */
};

typedef void spool_write_fn(const struct spool_item *item);

/* `name` is the thread's. Items are dropped while `limit` bytes wait. */
struct spool *spool_new(const char *name, size_t limit, spool_write_fn *write);

void spool_add(struct spool *spool, int tag, const char *bytes, size_t size);

/* Waits at most `timeout` for all that was added before the call, and returns whether it has been
 * written. The time that the current write has already taken counts, so a spool that is stuck costs
 * no wait. If no thread can be started, the caller does the writing. */
bool spool_drain(struct spool *spool, int64_t timeout);

/* If the current write takes longer than `timeout`, leaves it behind, and goes on with the next
 * item on a new thread. */
void spool_skip_stuck(struct spool *spool, int64_t timeout);
