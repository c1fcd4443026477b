/* The file is a JSON array with one event a line, so that the trace of a killed daemon can still be
 * read. Times are the wall clock's, so that the traces of several nodes line up.
 *
 * Viewers need the spans of one track to nest. Each category therefore has lanes, and a span goes
 * to the first lane that was free when it began. Spans are written when they end.
 *
 * Events gather in a batch, and whole batches go to a spool, so one that is dropped leaves the file
 * valid.
 */
#include "util/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "util/check.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/spool.h"
#include "util/text.h"

#define CLOSE_TIMEOUT (5 * SECOND)

enum {
    MOST_CATEGORIES = 8,
    LANES_PER_CATEGORY = 1000000, /* only spaces the tracks' numbers */
    BATCH_SIZE = 1 << 18,
    QUEUE_LIMIT = 1 << 24
};

enum batch_kind {
    BATCH_EVENTS,
    BATCH_LAST
};

struct category {
    char *name;
    int64_t *free_since; /* for each lane */
    size_t lanes;
};

_Thread_local uint64_t trace_cause;

static atomic_bool tracing;

/* Once the trace is open, only the spool's thread uses this. */
static struct {
    int fd; /* -1 after a failure */
    char *path;
} output;

/* `lock` guards the rest. */
static struct {
    pthread_mutex_t lock;
    struct spool *spool;
    FILE *batch; /* in memory: closing it sets `bytes` and `size` */
    char *bytes;
    size_t size;
    int pid;
    int64_t to_wall, flushed;
    struct category categories[MOST_CATEGORIES];
} trace = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* Text as it stands between the quotes of a JSON string. */
static void put_text(const char *raw)
{
    auto_free char *escaped = text_escape(raw);

    for (const char *s = escaped; *s; s++) {
        if (*s == '"' || *s == '\\')
            putc_unlocked('\\', trace.batch);
        putc_unlocked(*s, trace.batch);
    }
}

static void put_time(const char *key, int64_t ns)
{
    fprintf(trace.batch, ",\"%s\":%" PRId64 ".%03d", key, ns / MICROSECOND,
            (int)(ns % MICROSECOND));
}

static void put_head(char phase, const char *name)
{
    fprintf(trace.batch, ",\n{\"ph\":\"%c\",\"name\":\"%s\",\"pid\":%d", phase, name, trace.pid);
}

static int write_all(const char *bytes, size_t size)
{
    CHECK_UNLOCKED("a trace write");
    while (size) {
        ssize_t written = TEMP_FAILURE_RETRY(write(output.fd, bytes, size));
        if (written < 0)
            return -errno;
        bytes += written;
        size -= written;
    }
    return 0;
}

static void write_batch(const struct spool_item *item)
{
    if (output.fd < 0)
        return;
    if (item->dropped) {
        log_warning("the trace %s is written too slowly, so it has a gap", output.path);
    } else if (write_all(item->bytes, item->size) < 0) {
        tracing = false;
        log_warning("cannot write the trace %s: %m; it ends here", output.path);
        close(TAKE_FD(output.fd));
    } else if (item->tag == BATCH_LAST && close(TAKE_FD(output.fd)) < 0) {
        log_warning("cannot write the end of the trace %s: %m", output.path);
    }
}

static void begin_batch(void)
{
    trace.batch = must(open_memstream(&trace.bytes, &trace.size));
}

/* Returns `trace.size` bytes, for the caller to free. */
static char *end_batch(void)
{
    fclose(TAKE(trace.batch));
    return must(TAKE(trace.bytes));
}

/* There is no timer: a batch goes out when it is full, or with an event that comes a second later.
 */
static void end_event(int64_t now)
{
    fputs("}}", trace.batch);
    if (now - trace.flushed > SECOND || ftell(trace.batch) >= BATCH_SIZE) {
        auto_free char *bytes = end_batch();

        trace.flushed = now;
        spool_add(trace.spool, BATCH_EVENTS, bytes, trace.size);
        begin_batch();
    }
}

int trace_open(const char *path, struct why *why)
{
    char host[HOST_NAME_MAX + 1] = "";

    output.fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (output.fd < 0)
        return why_set(why, -errno, "cannot write the trace %s: %m", path);
    output.path = must(strdup(path));
    gethostname(host, sizeof host - 1);

    pthread_mutex_lock(&trace.lock);
    trace.spool = spool_new("trace", QUEUE_LIMIT, write_batch);
    trace.pid = getpid();
    trace.to_wall = clock_wall() - clock_now();
    begin_batch();
    fprintf(trace.batch,
            "[\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"args\":{\"name\":\"",
            trace.pid);
    put_text(host);
    fputs("\"}}", trace.batch);
    auto_free char *head = end_batch();
    /* Not through the spool, since a fork may follow. */
    tracing = !write_all(head, trace.size);
    if (tracing)
        begin_batch();
    else
        log_warning("cannot write the trace %s: %m; it ends here", path);
    pthread_mutex_unlock(&trace.lock);
    return 0;
}

void trace_close(void)
{
    pthread_mutex_lock(&trace.lock);
    tracing = false;
    if (!trace.batch) {
        pthread_mutex_unlock(&trace.lock);
        return;
    }
    fputs("\n]\n", trace.batch);
    auto_free char *last = end_batch();
    size_t size = trace.size;
    struct spool *spool = trace.spool;
    for (struct category *c = trace.categories; c < trace.categories + MOST_CATEGORIES; c++) {
        free(c->name);
        free(c->free_since);
        *c = (struct category){0};
    }
    pthread_mutex_unlock(&trace.lock);

    /* The first wait makes room for the last batch. */
    bool drained = spool_drain(spool, CLOSE_TIMEOUT);
    spool_add(spool, BATCH_LAST, last, size);
    if (!drained || !spool_drain(spool, CLOSE_TIMEOUT))
        log_warning("cannot write the end of the trace %s: the file does not answer", output.path);
}

int64_t trace_begin(void)
{
    return atomic_load_explicit(&tracing, memory_order_relaxed) ? clock_now() : 0;
}

static struct category *find_category(const char *name)
{
    struct category *c = trace.categories;

    while (c->name && strcmp(c->name, name) != 0 && c < trace.categories + MOST_CATEGORIES - 1)
        c++;
    if (!c->name)
        c->name = must(strdup(name));
    return c;
}

static size_t take_track(const char *category, int64_t began, int64_t ended)
{
    struct category *c = find_category(category);
    size_t lane = 0;

    /* Viewers keep times as doubles, which blur them by a quarter of a microsecond. */
    while (lane < c->lanes && c->free_since[lane] + MICROSECOND > began)
        lane++;
    size_t track = (c - trace.categories + 1) * LANES_PER_CATEGORY + lane;
    if (lane == c->lanes) {
        c->free_since = must(reallocarray(c->free_since, ++c->lanes, sizeof *c->free_since));
        put_head('M', "thread_name");
        fprintf(trace.batch, ",\"tid\":%zu,\"args\":{\"name\":\"%s\"}}", track, c->name);
    }
    c->free_since[lane] = ended;
    return track;
}

void trace_span(const char *category, const char *name, int64_t began, uint64_t id,
                const char *path)
{
    if (!began)
        return;

    int64_t ended = clock_now();
    int saved = errno;

    pthread_mutex_lock(&trace.lock);
    if (tracing) {
        size_t track = take_track(category, began, ended);

        put_head('X', name);
        fprintf(trace.batch, ",\"tid\":%zu,\"cat\":\"%s\"", track, category);
        put_time("ts", began + trace.to_wall);
        put_time("dur", ended - began);
        fprintf(trace.batch, ",\"args\":{\"id\":%" PRIu64, id);
        if (path) {
            fputs(",\"path\":\"", trace.batch);
            put_text(path);
            fputc('"', trace.batch);
        }
        end_event(ended);
    }
    pthread_mutex_unlock(&trace.lock);
    errno = saved;
}

void trace_count(const char *name, int64_t value)
{
    int64_t now = trace_begin();

    if (!now)
        return;

    int saved = errno;

    pthread_mutex_lock(&trace.lock);
    if (tracing) {
        put_head('C', name);
        put_time("ts", now + trace.to_wall);
        fprintf(trace.batch, ",\"args\":{\"length\":%" PRId64, value);
        end_event(now);
    }
    pthread_mutex_unlock(&trace.lock);
    errno = saved;
}
