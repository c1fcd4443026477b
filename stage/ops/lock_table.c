#include "stage/ops/lock_table.h"

#include <fcntl.h>
#include <sys/param.h>

#include "util/cleanup.h"

static void append(struct lock_table *table, struct file_lock lock, uint64_t start, uint64_t last)
{
    struct file_lock *previous = table->count ? &table->locks[table->count - 1] : NULL;

    if (lock.type == F_UNLCK)
        return;
    if (previous && previous->type == lock.type && previous->last + 1 == start)
        previous->last = last;
    else
        table->locks[table->count++] = (struct file_lock){lock.type, lock.flock, start, last};
}

void lock_table_set(struct lock_table *table, const struct file_lock *lock)
{
    auto_free struct file_lock *old = table->locks;
    size_t count = table->count;

    *table = (struct lock_table){must(calloc(count + 2, sizeof *old))};
    for (size_t i = 0; i < count && old[i].start < lock->start; i++)
        append(table, old[i], old[i].start, MIN(old[i].last, lock->start - 1));
    append(table, *lock, lock->start, lock->last);
    for (size_t i = 0; i < count; i++)
        if (old[i].last > lock->last)
            append(table, old[i], MAX(old[i].start, lock->last + 1), old[i].last);
}

const struct file_lock *lock_table_blocker(const struct lock_table *table,
                                           const struct file_lock *lock)
{
    for (size_t i = 0; lock->type != F_UNLCK && i < table->count; i++) {
        const struct file_lock *held = &table->locks[i];
        if (held->flock == lock->flock && held->start <= lock->last && lock->start <= held->last &&
            (held->type == F_WRLCK || lock->type == F_WRLCK))
            return held;
    }
    return NULL;
}

bool lock_table_holds(const struct lock_table *table, const struct file_lock *range)
{
    return lock_table_blocker(
        table, &(struct file_lock){F_WRLCK, range->flock, range->start, range->last});
}

bool lock_table_writes(const struct lock_table *table, const struct file_lock *range)
{
    return lock_table_blocker(
        table, &(struct file_lock){F_RDLCK, range->flock, range->start, range->last});
}
