/* Messages for people. Safe from any thread. Each message becomes exactly one line: control
 * characters and invalid UTF-8 in it are escaped, so callers pass file names as they are. The level
 * and the sink may change at any time; a lock of the module's own guards the sink.
 *
 * A command writes its lines itself. A daemon only queues them: see log_start_queue().
 */
#pragma once

#include <stdbool.h>

#define PRINTF(string, first) __attribute__((format(printf, string, first)))

enum log_level {
    LEVEL_ERROR,
    LEVEL_WARNING,
    LEVEL_INFO,
    LEVEL_DEBUG
};

void log_set_level(enum log_level level);
void log_at(enum log_level level, const char *format, ...) PRINTF(2, 3);

#define log_error(...) log_at(LEVEL_ERROR, __VA_ARGS__)
#define log_warning(...) log_at(LEVEL_WARNING, __VA_ARGS__)
#define log_info(...) log_at(LEVEL_INFO, __VA_ARGS__)
#define log_debug(...) log_at(LEVEL_DEBUG, __VA_ARGS__)

/* Logs an error, waits as log_finish() does, and exits with 1. Any lock may be held. */
_Noreturn void log_fatal(const char *format, ...) PRINTF(1, 2);

/* From now on a thread writes the lines, in order, and log_at() never waits for the sink. Lines
 * that find the queue full are dropped, and their number is logged. The thread starts on first
 * need, so give up privileges before this call. A forked child writes its own lines again. */
void log_start_queue(void);
/* Waits briefly for the lines queued so far, so that what follows does not overtake them. A log
 * that is stuck already costs no wait. */
void log_drain(void);
/* The same with a longer limit, before the process exits. */
void log_finish(void);

/* The cause of a failure and its remedy, for the caller to show. */
struct why {
    char text[1024];
};

/* Fills `why` (which may be NULL) and returns `error`. Its old text may be an argument. */
int why_set(struct why *why, int error, const char *format, ...) PRINTF(3, 4);

int log_parse_level(const char *name, enum log_level *level, struct why *why);
const char *log_level_name(enum log_level level);
enum log_level log_get_level(void);

/* `name` is "stderr" (the first one), "syslog", or the absolute path of a file to append to, which
 * must not lie in this process's own mount. Setting a file again reopens it. On failure the old
 * sink stays. If the old sink is stuck, the lines that wait for it go to the new one. */
int log_set_sink(const char *name, struct why *why);
/* Whether `name` is neither of those two words, in any case. */
bool log_sink_is_file(const char *name);
/* The sink's name, for the caller to free. */
char *log_get_sink(void);
