/* Scope cleanup, so that functions can return early, and allocation that cannot fail. */
#pragma once

#include <stdlib.h>
#include <unistd.h>

static inline void cleanup_free(void *pointer)
{
    free(*(void **)pointer);
}

static inline void cleanup_close(const int *fd)
{
    if (*fd >= 0)
        close(*fd);
}

#define auto_free __attribute__((cleanup(cleanup_free)))
#define auto_close __attribute__((cleanup(cleanup_close)))

/* Hand a value out of the scope that would clean it up. */
#define TAKE_AS(variable, empty)                                                                   \
    ({                                                                                             \
        __typeof__(variable) taken_ = (variable);                                                  \
        (variable) = (empty);                                                                      \
        taken_;                                                                                    \
    })
#define TAKE(pointer) TAKE_AS(pointer, NULL)
#define TAKE_FD(fd) TAKE_AS(fd, -1)

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Wraps an allocation. Without memory the process ends; its state is recovered like any crash's. */
static inline void *must(void *allocated)
{
    if (!allocated)
        abort();
    return allocated;
}

#define NEW(type) ((type *)must(calloc(1, sizeof(type))))
