/* A file that is open at the origin itself, as part of origin.h. It is read, changed and locked in
 * place, with no check of its version, as a program would without stagefs. Whoever opens one owns
 * it, and any number of threads may use it at once.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define LOCK_TO_END ((uint64_t)INT64_MAX)
#define DIRECT_APPEND UINT64_MAX

/* An fcntl lock on the bytes from `start` to `last`, or a flock on all of them. */
struct file_lock {
    int type; /* F_RDLCK, F_WRLCK or F_UNLCK */
    bool flock;
    uint64_t start, last;
};

struct origin_stat;

/* Each kind embeds this first. */
struct origin_direct {
    const struct origin_direct_ops *ops;
};

struct origin_direct_ops {
    /* The same file, whatever has happened to its name, with locks of its own. */
    int (*reopen)(struct origin_direct *, int access, struct origin_direct **other);
    /* Returns the bytes read, which are fewer than `size` only at the end of the file. */
    int (*read)(struct origin_direct *, void *buffer, size_t size, uint64_t offset);
    /* Returns the bytes written. The offset may be DIRECT_APPEND. */
    int (*write)(struct origin_direct *, const void *bytes, size_t size, uint64_t offset);
    int (*resize)(struct origin_direct *, uint64_t size);
    int (*allocate)(struct origin_direct *, int mode, uint64_t offset, uint64_t size);
    /* Only this makes the changes durable. */
    int (*sync)(struct origin_direct *);
    int (*stat)(struct origin_direct *, struct origin_stat *st);
    /* -EAGAIN if another has it; -ENOLCK where locks would not reach other hosts. With `wait`, a
     * signal that this thread handles gives -EINTR. */
    int (*lock)(struct origin_direct *, const struct file_lock *lock, bool wait);
    /* Replaces the lock by one that is in its way, or sets its type to F_UNLCK. */
    int (*test)(struct origin_direct *, struct file_lock *lock);
    /* Releases its locks. */
    void (*close)(struct origin_direct *);
};
