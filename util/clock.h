/* Time, always as signed nanoseconds. */
#pragma once

#include <stdint.h>
#include <time.h>

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)
#define FOREVER INT64_MAX

/* Times outside the years 1678 to 2261 are clamped. */
static inline int64_t clock_from_timespec(struct timespec t)
{
    const int64_t most = INT64_MAX / SECOND - 1;
    int64_t seconds = t.tv_sec > most ? most : t.tv_sec < -most ? -most : t.tv_sec;

    return seconds * SECOND + t.tv_nsec;
}

static inline struct timespec clock_to_timespec(int64_t ns)
{
    int64_t rest = (ns % SECOND + SECOND) % SECOND;

    return (struct timespec){.tv_sec = (ns - rest) / SECOND, .tv_nsec = rest};
}

static inline int64_t clock_read(clockid_t clock)
{
    struct timespec t;

    clock_gettime(clock, &t);
    return clock_from_timespec(t);
}

/* For ages and deadlines. */
static inline int64_t clock_now(void)
{
    return clock_read(CLOCK_MONOTONIC);
}

/* For file times. */
static inline int64_t clock_wall(void)
{
    return clock_read(CLOCK_REALTIME);
}

/* time + span, where a span of FOREVER stays FOREVER. */
static inline int64_t clock_after(int64_t time, int64_t span)
{
    return span > FOREVER - time ? FOREVER : time + span;
}
