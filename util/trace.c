/* The file is a JSON array with one event a line, so that the trace of a killed daemon can still be
 * read. Times are the wall clock's, so that the traces of several nodes line up.
 *
 * Viewers need the spans of one track to nest. Each category therefore has lanes, and a span goes
 * to the first lane that was free when it began. Spans are written when they end.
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

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

enum {
    MOST_CATEGORIES = 8,
    LANES_PER_CATEGORY = 1000000, /* only spaces the tracks' numbers */
    BUFFER_SIZE = 1 << 18
};

struct category {
    char *name;
    int64_t *free_since; /* for each lane */
    size_t lanes;
};

_Thread_local uint64_t trace_cause;

static atomic_bool tracing;

/* `lock` guards the rest. */
static struct {
    pthread_mutex_t lock;
    FILE *file;
    char *path, *buffer;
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
            putc_unlocked('\\', trace.file);
        putc_unlocked(*s, trace.file);
    }
}

static void put_time(const char *key, int64_t ns)
{
    fprintf(trace.file, ",\"%s\":%" PRId64 ".%03d", key, ns / MICROSECOND, (int)(ns % MICROSECOND));
}

static void put_head(char phase, const char *name)
{
    fprintf(trace.file, ",\n{\"ph\":\"%c\",\"name\":\"%s\",\"pid\":%d", phase, name, trace.pid);
}

/* There is no timer: what is buffered goes out with the first event that comes a second later. */
static void end_event(int64_t now)
{
    fputs("}}", trace.file);
    if (now - trace.flushed > SECOND) {
        trace.flushed = now;
        fflush(trace.file);
    }
    if (ferror(trace.file) && atomic_exchange(&tracing, false))
        log_warning("cannot write the trace %s: %m; it ends here", trace.path);
}

int trace_open(const char *path, struct why *why)
{
    char host[HOST_NAME_MAX + 1] = "";
    FILE *file = fopen(path, "we");

    if (!file)
        return why_set(why, -errno, "cannot write the trace %s: %m", path);
    gethostname(host, sizeof host - 1);

    pthread_mutex_lock(&trace.lock);
    trace.file = file;
    trace.path = must(strdup(path));
    trace.buffer = must(malloc(BUFFER_SIZE));
    trace.pid = getpid();
    trace.to_wall = clock_wall() - clock_now();
    setvbuf(file, trace.buffer, _IOFBF, BUFFER_SIZE);
    fprintf(file, "[\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"args\":{\"name\":\"",
            trace.pid);
    put_text(host);
    fputs("\"}}", file);
    fflush(file); /* a fork may follow */
    tracing = true;
    pthread_mutex_unlock(&trace.lock);
    return 0;
}

void trace_close(void)
{
    pthread_mutex_lock(&trace.lock);
    if (trace.file) {
        bool complete = atomic_exchange(&tracing, false);

        if (complete)
            fputs("\n]\n", trace.file);
        if (fclose(TAKE(trace.file)) && complete)
            log_warning("cannot write the end of the trace %s: %m", trace.path);
        free(trace.buffer);
        free(trace.path);
        for (struct category *c = trace.categories; c < trace.categories + MOST_CATEGORIES; c++) {
            free(c->name);
            free(c->free_since);
            *c = (struct category){0};
        }
    }
    pthread_mutex_unlock(&trace.lock);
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
        fprintf(trace.file, ",\"tid\":%zu,\"args\":{\"name\":\"%s\"}}", track, c->name);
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
        fprintf(trace.file, ",\"tid\":%zu,\"cat\":\"%s\"", track, category);
        put_time("ts", began + trace.to_wall);
        put_time("dur", ended - began);
        fprintf(trace.file, ",\"args\":{\"id\":%" PRIu64, id);
        if (path) {
            fputs(",\"path\":\"", trace.file);
            put_text(path);
            fputc('"', trace.file);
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
        fprintf(trace.file, ",\"args\":{\"length\":%" PRId64, value);
        end_event(now);
    }
    pthread_mutex_unlock(&trace.lock);
    errno = saved;
}
