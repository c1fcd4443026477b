#include "bench/throttle.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/peak.h"
#include "util/text.h"
#include "util/trace.h"

#define KIND_NAME(name) #name,
static const char *const kind_names[] = {TRAFFIC_KINDS(KIND_NAME)};

struct throttle {
    int64_t latency, interval;
    _Atomic int64_t *next_turn; /* shared; NULL without a cap */
    char *shared_path;
    int shared; /* every throttle holds a shared flock on it, and the last removes it */
    _Atomic uint64_t requests[TRAFFIC_KIND_COUNT], bytes[TRAFFIC_KIND_COUNT];
    pthread_mutex_t lock; /* guards the peak */
    struct peak peak;
};

static int share_clock(struct throttle *throttle, int directory)
{
    struct stat st;

    if (fstat(directory, &st) < 0)
        return -errno;
    throttle->shared_path = text_format("/dev/shm/stagefs-meter-%u-%jx-%jx", geteuid(),
                                        (uintmax_t)st.st_dev, (uintmax_t)st.st_ino);
    do {
        cleanup_close(&throttle->shared);
        throttle->shared =
            open(throttle->shared_path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
        if (throttle->shared < 0 || fstat(throttle->shared, &st) < 0)
            return -errno;
        if (st.st_uid != geteuid())
            return -EACCES;
        if (flock(throttle->shared, LOCK_SH) < 0 || fstat(throttle->shared, &st) < 0)
            return -errno;
    } while (!st.st_nlink);

    int rc = posix_fallocate(throttle->shared, 0, sizeof *throttle->next_turn);
    if (rc)
        return -rc;
    void *clock = mmap(NULL, sizeof *throttle->next_turn, PROT_READ | PROT_WRITE, MAP_SHARED,
                       throttle->shared, 0);
    if (clock == MAP_FAILED)
        return -errno;
    throttle->next_turn = clock;
    return 0;
}

int throttle_open(int directory, int64_t latency, uint64_t max_ops, struct throttle **throttle,
                  struct why *why)
{
    struct throttle *made = NEW(struct throttle);

    pthread_mutex_init(&made->lock, NULL);
    made->latency = latency;
    made->interval = max_ops ? (int64_t)(SECOND / max_ops) : 0;
    made->shared = -1;
    int rc = max_ops ? share_clock(made, directory) : 0;
    if (rc < 0) {
        why_set(why, rc, "cannot share the rate cap through %s: %s",
                made->shared_path ? made->shared_path : "/dev/shm", strerror(-rc));
        throttle_close(made);
        return rc;
    }
    *throttle = made;
    return 0;
}

void throttle_close(struct throttle *throttle)
{
    if (!throttle)
        return;
    if (throttle->next_turn) {
        munmap((void *)throttle->next_turn, sizeof *throttle->next_turn);
        if (throttle->shared_path && !flock(throttle->shared, LOCK_EX | LOCK_NB))
            unlink(throttle->shared_path);
    }
    cleanup_close(&throttle->shared);
    pthread_mutex_destroy(&throttle->lock);
    free(throttle->shared_path);
    free(throttle);
}

const char *throttle_kind_name(enum traffic_kind kind)
{
    return kind_names[kind];
}

static int64_t take_turn(struct throttle *throttle)
{
    int64_t now = clock_now(), next = *throttle->next_turn, turn;

    do
        turn = next > now ? next : now;
    while (!atomic_compare_exchange_weak(throttle->next_turn, &next, turn + throttle->interval));
    return turn;
}

void throttle_pass(struct throttle *throttle, enum traffic_kind kind, const char *path)
{
    int64_t began = trace_begin();

    throttle->requests[kind]++;
    if (throttle->next_turn || throttle->latency) {
        int64_t turn = throttle->next_turn ? take_turn(throttle) : clock_now();
        struct timespec end = clock_to_timespec(clock_after(turn, throttle->latency));

        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR)
            continue;
    }
    pthread_mutex_lock(&throttle->lock);
    peak_count(&throttle->peak, clock_now());
    pthread_mutex_unlock(&throttle->lock);
    trace_span("origin", kind_names[kind], began, 0, path);
}

void throttle_add_bytes(struct throttle *throttle, enum traffic_kind kind, uint64_t size)
{
    throttle->bytes[kind] += size;
}

json_t *throttle_json(struct throttle *throttle)
{
    json_t *by_kind = json_object();
    json_int_t total = 0, changes = 0;

    for (int kind = 0; kind < TRAFFIC_KIND_COUNT; kind++) {
        json_int_t count = (json_int_t)throttle->requests[kind];

        json_object_set_new(by_kind, kind_names[kind], json_integer(count));
        total += count;
        changes += kind <= TRAFFIC_setattr ? count : 0;
    }
    pthread_mutex_lock(&throttle->lock);
    json_int_t peak = (json_int_t)throttle->peak.most;
    pthread_mutex_unlock(&throttle->lock);
    return must(json_pack("{sIsIsIsIsIso}", "total", total, "changes", changes, "peak_rate", peak,
                          "bytes_read", (json_int_t)throttle->bytes[TRAFFIC_read], "bytes_written",
                          (json_int_t)throttle->bytes[TRAFFIC_write], "by_kind", by_kind));
}
