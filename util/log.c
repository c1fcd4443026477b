#include "util/log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "util/cleanup.h"
#include "util/text.h"

static _Atomic enum log_level threshold = LEVEL_WARNING;

void log_set_level(enum log_level level)
{
    threshold = level;
}

void log_at(enum log_level level, const char *format, ...)
{
    char message[8192];
    va_list args;

    if (level > threshold)
        return;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    auto_free char *line = text_escape(message);
    fprintf(stderr, "stagefs: %s\n", line);
}

int why_set(struct why *why, int error, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    if (why)
        vsnprintf(why->text, sizeof why->text, format, args);
    va_end(args);
    return error;
}
