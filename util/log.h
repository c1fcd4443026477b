/* Messages for people. Safe from any thread. Each message becomes exactly one line: control
 * characters and invalid UTF-8 in it are escaped, so callers pass file names as they are.
 */
#pragma once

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

/* The cause of a failure and its remedy, for the caller to show. */
struct why {
    char text[1024];
};

/* Fills `why` (which may be NULL) and returns `error`. */
int why_set(struct why *why, int error, const char *format, ...) PRINTF(3, 4);
