#include "bench/gate.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/trace.h"

#define KIND_NAME(name) #name,
static const char *const kind_names[] = {TRAFFIC_KINDS(KIND_NAME)};

struct gate {
    int64_t latency, interval;
    _Atomic int64_t *next_turn; /* shared; NULL without a cap */
    char *shared_path;
    int shared; /* every gate holds a shared flock on it, and the last removes it */
    _Atomic uint64_t requests[TRAFFIC_KIND_COUNT], bytes[TRAFFIC_KIND_COUNT];
};

static int share_clock(struct gate *gate, int directory)
{
    struct stat st;

    if (fstat(directory, &st) < 0)
        return -errno;
    gate->shared_path = text_format("/dev/shm/stagefs-meter-%u-%jx-%jx", geteuid(),
                                    (uintmax_t)st.st_dev, (uintmax_t)st.st_ino);
    do {
        cleanup_close(&gate->shared);
        gate->shared = open(gate->shared_path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
        if (gate->shared < 0 || fstat(gate->shared, &st) < 0)
            return -errno;
        if (st.st_uid != geteuid())
            return -EACCES;
        if (flock(gate->shared, LOCK_SH) < 0 || fstat(gate->shared, &st) < 0)
            return -errno;
    } while (!st.st_nlink);

    int rc = posix_fallocate(gate->shared, 0, sizeof *gate->next_turn);
    if (rc)
        return -rc;
    void *clock =
        mmap(NULL, sizeof *gate->next_turn, PROT_READ | PROT_WRITE, MAP_SHARED, gate->shared, 0);
    if (clock == MAP_FAILED)
        return -errno;
    gate->next_turn = clock;
    return 0;
}

int gate_open(int directory, int64_t latency, uint64_t max_ops, struct gate **gate, struct why *why)
{
    struct gate *made = NEW(struct gate);

    made->latency = latency;
    made->interval = max_ops ? (int64_t)(SECOND / max_ops) : 0;
    made->shared = -1;
    int rc = max_ops ? share_clock(made, directory) : 0;
    if (rc < 0) {
        why_set(why, rc, "cannot share the rate cap through %s: %s",
                made->shared_path ? made->shared_path : "/dev/shm", strerror(-rc));
        gate_close(made);
        return rc;
    }
    *gate = made;
    return 0;
}

void gate_close(struct gate *gate)
{
    if (!gate)
        return;
    if (gate->next_turn) {
        munmap((void *)gate->next_turn, sizeof *gate->next_turn);
        if (gate->shared_path && !flock(gate->shared, LOCK_EX | LOCK_NB))
            unlink(gate->shared_path);
    }
    cleanup_close(&gate->shared);
    free(gate->shared_path);
    free(gate);
}

const char *gate_kind_name(enum traffic_kind kind)
{
    return kind_names[kind];
}

static int64_t take_turn(struct gate *gate)
{
    int64_t now = clock_now(), next = *gate->next_turn, turn;

    do
        turn = next > now ? next : now;
    while (!atomic_compare_exchange_weak(gate->next_turn, &next, turn + gate->interval));
    return turn;
}

void gate_pass(struct gate *gate, enum traffic_kind kind, const char *path)
{
    int64_t began = trace_begin();

    gate->requests[kind]++;
    if (gate->next_turn || gate->latency) {
        int64_t turn = gate->next_turn ? take_turn(gate) : clock_now();
        struct timespec end = clock_to_timespec(clock_after(turn, gate->latency));

        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR)
            continue;
    }
    trace_span("origin", kind_names[kind], began, 0, path);
}

void gate_add_bytes(struct gate *gate, enum traffic_kind kind, uint64_t size)
{
    gate->bytes[kind] += size;
}

json_t *gate_json(struct gate *gate)
{
    json_t *by_kind = json_object();
    json_int_t total = 0, changes = 0;

    for (int kind = 0; kind < TRAFFIC_KIND_COUNT; kind++) {
        json_int_t count = (json_int_t)gate->requests[kind];

        json_object_set_new(by_kind, kind_names[kind], json_integer(count));
        total += count;
        changes += kind <= TRAFFIC_setattr ? count : 0;
    }
    return must(json_pack("{sIsIsIsIso}", "total", total, "changes", changes, "bytes_read",
                          (json_int_t)gate->bytes[TRAFFIC_read], "bytes_written",
                          (json_int_t)gate->bytes[TRAFFIC_write], "by_kind", by_kind));
}
