#include "util/log.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <syslog.h>

#include "util/check.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/pool.h"
#include "util/spool.h"
#include "util/text.h"

#define QUEUE_LIMIT ((size_t)1 << 20)
#define DRAIN_TIMEOUT SECOND
#define FINISH_TIMEOUT (3 * SECOND)

static const struct {
    const char *name;
    int priority;
} levels[] = {
    [LEVEL_ERROR] = {"error", LOG_ERR},
    [LEVEL_WARNING] = {"warning", LOG_WARNING},
    [LEVEL_INFO] = {"info", LOG_INFO},
    [LEVEL_DEBUG] = {"debug", LOG_DEBUG},
};

static _Atomic enum log_level threshold = LEVEL_WARNING;

/* Writers hold a reference and not the lock, so a file that hangs can still be replaced. */
struct sink {
    atomic_uint references;
    int fd; /* -1 for syslog */
    char *name;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct sink *current;        /* NULL for stderr */
static struct spool *_Atomic queue; /* NULL while callers write for themselves */

static struct sink *sink_take(void)
{
    pthread_mutex_lock(&lock);
    struct sink *sink = current;
    if (sink)
        sink->references++;
    pthread_mutex_unlock(&lock);
    return sink;
}

static void *sink_free(void *argument)
{
    struct sink *sink = argument;

    cleanup_close(&sink->fd);
    free(sink->name);
    free(sink);
    return NULL;
}

static void sink_drop(struct sink *sink)
{
    pthread_t thread;

    if (!sink || --sink->references)
        return;
    /* Closing a file waits for its filesystem too. */
    if (queue && sink->fd >= 0 && !thread_start(&thread, "log-close", sink_free, sink))
        pthread_detach(thread);
    else
        sink_free(sink);
}

static void open_syslog(void)
{
    openlog("stagefs", LOG_PID, LOG_DAEMON);
}

bool log_sink_is_file(const char *name)
{
    return strcasecmp(name, "stderr") != 0 && strcasecmp(name, "syslog") != 0;
}

int log_set_sink(const char *name, struct why *why)
{
    struct sink *sink = NULL;
    int fd = -1;

    if (*name == '/') {
        /* Without O_NONBLOCK, a FIFO that nobody reads would stop the daemon. */
        fd = open(name, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0600);
        if (fd < 0)
            return why_set(why, -errno, "cannot log to %s: %m; name a file that you may write",
                           name);
    } else if (!strcasecmp(name, "syslog")) {
        /* A second openlog() would wait for a syslog() that is stuck. */
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        pthread_once(&once, open_syslog);
    } else if (log_sink_is_file(name)) {
        return why_set(why, -EINVAL, "cannot log to '%s': use stderr, syslog or an absolute path",
                       name);
    }
    if (strcasecmp(name, "stderr") != 0) {
        sink = NEW(struct sink);
        *sink = (struct sink){.references = 1, .fd = fd, .name = must(strdup(name))};
    }
    log_drain();
    pthread_mutex_lock(&lock);
    struct sink *old = current;
    current = sink;
    pthread_mutex_unlock(&lock);
    sink_drop(old);
    if (queue)
        spool_skip_stuck(queue, DRAIN_TIMEOUT);
    return 0;
}

char *log_get_sink(void)
{
    struct sink *sink = sink_take();
    char *name = must(strdup(sink ? sink->name : "stderr"));

    sink_drop(sink);
    return name;
}

int log_parse_level(const char *name, enum log_level *level, struct why *why)
{
    for (size_t i = 0; i < COUNT(levels); i++)
        if (!strcasecmp(name, levels[i].name)) {
            *level = i;
            return 0;
        }
    return why_set(why, -EINVAL, "'%s' is not a log level: use error, warning, info or debug",
                   name);
}

const char *log_level_name(enum log_level level)
{
    return levels[level].name;
}

void log_set_level(enum log_level level)
{
    threshold = level;
}

enum log_level log_get_level(void)
{
    return threshold;
}

/* A file has nobody to add the time and the process, as syslog does. */
static char *stamped(enum log_level level, int64_t time, const char *message)
{
    struct timespec now = clock_to_timespec(time);
    char date[32];
    struct tm utc;

    strftime(date, sizeof date, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    return text_format("%s.%03ldZ stagefs[%d]: %s: %s\n", date, now.tv_nsec / MILLISECOND, getpid(),
                       levels[level].name, message);
}

/* One write if it can be, so that the lines of many threads and processes do not mix. Only the
 * queue's thread waits for room in a pipe that does not block. */
static void write_line(int fd, const char *line)
{
    while (*line) {
        ssize_t written = TEMP_FAILURE_RETRY(write(fd, line, strlen(line)));
        if (written > 0)
            line += written;
        else if (written < 0 && errno == EAGAIN && queue)
            poll(&(struct pollfd){fd, POLLOUT}, 1, -1);
        else
            return;
    }
}

static void emit(enum log_level level, int64_t time, const char *message)
{
    CHECK_UNLOCKED("a log write");
    struct sink *sink = sink_take();

    if (sink && sink->fd < 0) {
        syslog(levels[level].priority, "%s", message);
    } else {
        auto_free char *line =
            sink ? stamped(level, time, message) : text_format("stagefs: %s\n", message);
        write_line(sink ? sink->fd : STDERR_FILENO, line);
    }
    sink_drop(sink);
}

static void emit_queued(const struct spool_item *item)
{
    if (!item->dropped) {
        emit(item->tag, item->time, item->bytes);
        return;
    }
    auto_free char *message =
        text_format("the log was not read in time; lines dropped here: %" PRIu64, item->dropped);
    emit(LEVEL_WARNING, item->time, message);
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void after_fork(void)
{
    pthread_mutex_unlock(&lock);
}

static void after_fork_in_child(void)
{
    queue = NULL;
    after_fork();
}

static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

void log_start_queue(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, watch_forks);
    if (!queue)
        queue = spool_new("log", QUEUE_LIMIT, emit_queued);
}

void log_drain(void)
{
    if (queue)
        spool_drain(queue, DRAIN_TIMEOUT);
}

void log_finish(void)
{
    if (queue)
        spool_drain(queue, FINISH_TIMEOUT);
}

PRINTF(2, 0) static void log_list(enum log_level level, const char *format, va_list args)
{
    char message[16384];

    vsnprintf(message, sizeof message, format, args);
    auto_free char *escaped = text_escape(message);
    if (queue)
        spool_add(queue, level, escaped, strlen(escaped));
    else
        emit(level, clock_wall(), escaped);
}

void log_at(enum log_level level, const char *format, ...)
{
    int saved = errno;
    va_list args;

    if (level > threshold)
        return;
    va_start(args, format);
    log_list(level, format, args);
    va_end(args);
    errno = saved;
}

void log_fatal(const char *format, ...)
{
    int saved = errno;
    va_list args;

    check_locks_held = 0;
    log_drain(); /* makes room in the queue */
    errno = saved;
    va_start(args, format);
    log_list(LEVEL_ERROR, format, args);
    va_end(args);
    log_finish();
    _exit(EXIT_FAILURE);
}

int why_set(struct why *why, int error, const char *format, ...)
{
    struct why filled;
    va_list args;

    if (!why)
        return error;
    va_start(args, format);
    vsnprintf(filled.text, sizeof filled.text, format, args);
    va_end(args);
    *why = filled;
    return error;
}
