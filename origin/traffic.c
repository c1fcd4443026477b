#include "origin/origin.h"

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/param.h>
#include <sys/queue.h>

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/peak.h"
#include "util/trace.h"
#include "util/units.h"

/* Unused time that a pacer may still spend. It makes up for late wake-ups, and adds 2% to a window
 * of five seconds at most. */
#define CREDIT (100 * MILLISECOND)

/* The origin is judged once per round. A request is slow when it takes SLOW_FACTOR times the usual
 * time for its kind plus SLOW_MARGIN, which a busy node's own scheduling does not explain. */
#define ROUND (250 * MILLISECOND)
#define SLOW_FACTOR 3
#define SLOW_MARGIN (10 * MILLISECOND)
#define FORGET_AFTER (30 * SECOND)
#define FULL_SHARE 64U

enum side {
    SIDE_FETCH,
    SIDE_FLUSH,
    SIDE_COUNT
};

struct waiter {
    pthread_cond_t wake;
    TAILQ_ENTRY(waiter) link;
};

/* Hands out `rate` units a second. The sides take turns by the units that they have had, so each
 * gets half while both wait, however many threads it has, and all while the other is idle. */
struct pacer {
    uint64_t rate;
    int64_t next;               /* when the last grant is paid for */
    uint64_t given[SIDE_COUNT]; /* where each side's next grant starts, in units */
    uint64_t position;          /* where the last grant started */
    TAILQ_HEAD(, waiter) waiting[SIDE_COUNT];
};

struct traffic {
    pthread_mutex_t lock;
    struct pacer ops, bytes;
    uint64_t counts[TRAFFIC_KIND_COUNT], moved[SIDE_COUNT];

    struct peak peak;

    int64_t usual[TRAFFIC_KIND_COUNT];
    int64_t round_began;
    unsigned answers, slow_answers;
    unsigned share; /* of the flush width, out of FULL_SHARE */
};

#define TRAFFIC_NAME(name) #name,
static const char *const kind_names[] = {TRAFFIC_KINDS(TRAFFIC_NAME)};

static enum side side_of(enum traffic_kind kind)
{
    return kind <= TRAFFIC_fsync ? SIDE_FLUSH : SIDE_FETCH;
}

static struct waiter *pacer_first(struct pacer *pacer)
{
    struct waiter *fetch = TAILQ_FIRST(&pacer->waiting[SIDE_FETCH]);
    struct waiter *flush = TAILQ_FIRST(&pacer->waiting[SIDE_FLUSH]);

    if (fetch && flush)
        return pacer->given[SIDE_FETCH] <= pacer->given[SIDE_FLUSH] ? fetch : flush;
    return fetch ? fetch : flush;
}

static void pacer_wake(struct pacer *pacer)
{
    struct waiter *first = pacer_first(pacer);

    if (first)
        pthread_cond_signal(&first->wake);
}

static void pacer_set(struct pacer *pacer, uint64_t rate)
{
    if (rate == pacer->rate)
        return;
    pacer->rate = rate;
    pacer->next = clock_now();
    pacer_wake(pacer);
}

static void pacer_take(struct pacer *pacer, pthread_mutex_t *lock, enum side side, uint64_t units)
{
    struct waiter self;
    pthread_condattr_t monotonic;

    if (!pacer->rate)
        return;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&self.wake, &monotonic);
    pthread_condattr_destroy(&monotonic);

    pacer->given[side] = MAX(pacer->given[side], pacer->position); /* idling earns nothing */
    TAILQ_INSERT_TAIL(&pacer->waiting[side], &self, link);
    for (;;) {
        struct timespec until = clock_to_timespec(pacer->next);

        if (pacer_first(pacer) != &self)
            pthread_cond_wait(&self.wake, lock);
        else if (pacer->rate && clock_now() < pacer->next)
            pthread_cond_timedwait(&self.wake, lock, &until);
        else
            break;
    }
    TAILQ_REMOVE(&pacer->waiting[side], &self, link);
    pthread_cond_destroy(&self.wake);

    pacer->position = pacer->given[side];
    pacer->given[side] += units;
    if (pacer->rate) {
        int64_t earliest = clock_now() - CREDIT;

        pacer->next = MAX(pacer->next, earliest) + (int64_t)(units * SECOND / pacer->rate);
    }
    pacer_wake(pacer);
}

struct traffic *traffic_new(void)
{
    struct traffic *traffic = NEW(struct traffic);

    pthread_mutex_init(&traffic->lock, NULL);
    for (int side = 0; side < SIDE_COUNT; side++) {
        TAILQ_INIT(&traffic->ops.waiting[side]);
        TAILQ_INIT(&traffic->bytes.waiting[side]);
    }
    traffic->share = FULL_SHARE;
    return traffic;
}

void traffic_free(struct traffic *traffic)
{
    if (!traffic)
        return;
    pthread_mutex_destroy(&traffic->lock);
    free(traffic);
}

void traffic_limit(struct traffic *traffic, uint64_t max_ops, uint64_t max_bandwidth)
{
    pthread_mutex_lock(&traffic->lock);
    pacer_set(&traffic->ops, max_ops);
    pacer_set(&traffic->bytes, max_bandwidth);
    pthread_mutex_unlock(&traffic->lock);
}

int64_t traffic_begin(struct traffic *traffic, enum traffic_kind kind)
{
    pthread_mutex_lock(&traffic->lock);
    pacer_take(&traffic->ops, &traffic->lock, side_of(kind), 1);
    traffic->counts[kind]++;
    int64_t now = clock_now();
    peak_count(&traffic->peak, now);
    pthread_mutex_unlock(&traffic->lock);
    return now;
}

/* Halves the share after a round of mostly slow answers, and gives it back step by step. The usual
 * time falls quickly and rises slowly, so an origin that stays slow comes to count as normal.
 * Returns whether it has just left the full share. */
static bool judge(struct traffic *traffic, enum traffic_kind kind, int64_t took, int64_t now)
{
    int64_t *usual = &traffic->usual[kind];

    if (!*usual)
        *usual = took;
    traffic->answers++;
    traffic->slow_answers += took > *usual * SLOW_FACTOR + SLOW_MARGIN;
    *usual += (took - *usual) / (took < *usual ? 8 : 2048);

    if (now - traffic->round_began < ROUND || traffic->answers < 4)
        return false;
    bool was_full = traffic->share == FULL_SHARE;
    if (2 * traffic->slow_answers > traffic->answers)
        traffic->share = MAX(traffic->share / 2, 1);
    else
        traffic->share = MIN(traffic->share + FULL_SHARE / 8, FULL_SHARE);
    traffic->round_began = now;
    traffic->answers = traffic->slow_answers = 0;
    return was_full && traffic->share < FULL_SHARE;
}

void traffic_end(struct traffic *traffic, enum traffic_kind kind, int64_t began, const char *path)
{
    int error = errno;

    /* Only changes tell how busy the origin is: the time of a transfer depends on its size, and a
     * look-up may be answered from the client's cache. */
    if (kind <= TRAFFIC_setattr) {
        int64_t now = clock_now();

        pthread_mutex_lock(&traffic->lock);
        bool slowed = judge(traffic, kind, now - began, now);
        pthread_mutex_unlock(&traffic->lock);
        if (slowed)
            log_info("the origin has slowed down; fewer files are flushed at once");
    }
    if (log_get_level() >= LEVEL_DEBUG)
        log_debug("origin: %s %s took %s", kind_names[kind], path ? path : "",
                  units_duration(clock_now() - began).text);
    if (trace_begin())
        trace_span("origin", kind_names[kind], began, trace_cause, path);
    errno = error;
}

/* A sixteenth of a second's worth, in whole pages where the limit allows. */
static size_t piece_for(uint64_t rate)
{
    uint64_t piece = rate / 16;

    if (!rate || piece >= TRAFFIC_PIECE_MAX)
        return TRAFFIC_PIECE_MAX;
    return piece >= 4096 ? piece & ~UINT64_C(4095) : MAX(piece, 1);
}

size_t traffic_piece(struct traffic *traffic)
{
    pthread_mutex_lock(&traffic->lock);
    size_t piece = piece_for(traffic->bytes.rate);
    pthread_mutex_unlock(&traffic->lock);
    return piece;
}

void traffic_bytes(struct traffic *traffic, enum traffic_kind kind, uint64_t size)
{
    pthread_mutex_lock(&traffic->lock);
    while (size) {
        uint64_t most = piece_for(traffic->bytes.rate), piece = MIN(size, most);

        pacer_take(&traffic->bytes, &traffic->lock, side_of(kind), piece);
        traffic->moved[side_of(kind)] += piece;
        size -= piece;
    }
    pthread_mutex_unlock(&traffic->lock);
}

unsigned traffic_width(struct traffic *traffic, unsigned most)
{
    pthread_mutex_lock(&traffic->lock);
    if (clock_now() - traffic->round_began > FORGET_AFTER)
        traffic->share = FULL_SHARE;
    unsigned width = most * traffic->share / FULL_SHARE;
    pthread_mutex_unlock(&traffic->lock);
    return MAX(width, 1);
}

static uint64_t sum(const struct traffic *traffic, int kinds)
{
    uint64_t total = 0;

    for (int kind = 0; kind < kinds; kind++)
        total += traffic->counts[kind];
    return total;
}

uint64_t traffic_total(struct traffic *traffic)
{
    pthread_mutex_lock(&traffic->lock);
    uint64_t total = sum(traffic, TRAFFIC_KIND_COUNT);
    pthread_mutex_unlock(&traffic->lock);
    return total;
}

static void set_number(json_t *object, const char *key, uint64_t number)
{
    json_object_set_new(object, key, json_integer((json_int_t)number));
}

json_t *traffic_json(struct traffic *traffic)
{
    json_t *json = must(json_object()), *by_kind = must(json_object());

    pthread_mutex_lock(&traffic->lock);
    set_number(json, "total", sum(traffic, TRAFFIC_KIND_COUNT));
    set_number(json, "changes", sum(traffic, TRAFFIC_setattr + 1));
    set_number(json, "bytes_read", traffic->moved[SIDE_FETCH]);
    set_number(json, "bytes_written", traffic->moved[SIDE_FLUSH]);
    set_number(json, "peak_rate", traffic->peak.most);
    set_number(json, "max_ops", traffic->ops.rate);
    set_number(json, "max_bandwidth", traffic->bytes.rate);
    for (int kind = 0; kind < TRAFFIC_KIND_COUNT; kind++)
        set_number(by_kind, kind_names[kind], traffic->counts[kind]);
    pthread_mutex_unlock(&traffic->lock);
    json_object_set_new(json, "by_kind", by_kind);
    return json;
}
