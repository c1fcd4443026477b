#include "util/log.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <syslog.h>

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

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
static struct sink *current; /* NULL for stderr */

static struct sink *sink_take(void)
{
    pthread_mutex_lock(&lock);
    struct sink *sink = current;
    if (sink)
        sink->references++;
    pthread_mutex_unlock(&lock);
    return sink;
}

static void sink_drop(struct sink *sink)
{
    if (!sink || --sink->references)
        return;
    cleanup_close(&sink->fd);
    free(sink->name);
    free(sink);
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
        openlog("stagefs", LOG_PID, LOG_DAEMON);
    } else if (log_sink_is_file(name)) {
        return why_set(why, -EINVAL, "cannot log to '%s': use stderr, syslog or an absolute path",
                       name);
    }
    if (strcasecmp(name, "stderr") != 0) {
        sink = NEW(struct sink);
        *sink = (struct sink){.references = 1, .fd = fd, .name = must(strdup(name))};
    }
    pthread_mutex_lock(&lock);
    struct sink *old = current;
    current = sink;
    pthread_mutex_unlock(&lock);
    sink_drop(old);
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
static char *stamped(enum log_level level, const char *message)
{
    struct timespec now = clock_to_timespec(clock_wall());
    char date[32];
    struct tm utc;

    strftime(date, sizeof date, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    return text_format("%s.%03ldZ stagefs[%d]: %s: %s\n", date, now.tv_nsec / MILLISECOND, getpid(),
                       levels[level].name, message);
}

static void emit(enum log_level level, const char *message)
{
    struct sink *sink = sink_take();

    if (sink && sink->fd < 0) {
        syslog(levels[level].priority, "%s", message);
    } else {
        auto_free char *line =
            sink ? stamped(level, message) : text_format("stagefs: %s\n", message);
        /* One write, so that the lines of many threads and processes do not mix. */
        ssize_t written =
            TEMP_FAILURE_RETRY(write(sink ? sink->fd : STDERR_FILENO, line, strlen(line)));
        (void)written;
    }
    sink_drop(sink);
}

void log_at(enum log_level level, const char *format, ...)
{
    char message[16384];
    int saved = errno;
    va_list args;

    if (level > threshold)
        return;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    char *escaped = text_escape(message);
    emit(level, escaped);
    free(escaped);
    errno = saved;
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
