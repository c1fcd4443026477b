/* The locks that one holder has on one file: ranges in order, as POSIX merges and splits them. The
 * holder owns the table, which starts zeroed.
 */
#pragma once

#include "origin/origin.h"

struct lock_table {
    struct file_lock *locks;
    size_t count;
};

/* Takes, changes or releases a range. */
void lock_table_set(struct lock_table *table, const struct file_lock *lock);
/* The first of its locks that another holder's `lock` would have to wait for, or NULL. */
const struct file_lock *lock_table_blocker(const struct lock_table *table,
                                           const struct file_lock *lock);
/* Whether it has any lock in that range; whether it has one for writing. */
bool lock_table_holds(const struct lock_table *table, const struct file_lock *range);
bool lock_table_writes(const struct lock_table *table, const struct file_lock *range);
