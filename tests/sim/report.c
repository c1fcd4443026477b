/* The seed's random numbers, the trace of events, and the report of a broken promise. */
#include <stdarg.h>
#include <stdio.h>

#include "tests/sim/sim.h"

#define LINES_KEPT 40

static uint64_t state;
static char lines[LINES_KEPT][320];
static unsigned line_count;

void random_seed(uint64_t seed)
{
    state = text_hash(0, &seed, sizeof seed);
}

uint64_t random_below(uint64_t bound)
{
    uint64_t x = state += UINT64_C(0x9e3779b97f4a7c15);

    x = (x ^ x >> 32) * UINT64_C(0xd6e8feb86659fd93);
    x = (x ^ x >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return bound ? (x ^ x >> 32) % bound : 0;
}

void event_mix(uint64_t number)
{
    tally->hash = (tally->hash ^ tally->hash >> 29 ^ number) * UINT64_C(0x100000001b3);
}

void event(const char *format, ...)
{
    char *line = lines[line_count++ % LINES_KEPT];
    const struct host *host = thread_host();
    va_list arguments;

    int used =
        snprintf(line, sizeof lines[0], "%5d.%06d %-2s %-8s ", (int)(sim_now / SECOND),
                 (int)(sim_now % SECOND / MICROSECOND), host ? host->name : "", thread_name());
    va_start(arguments, format);
    vsnprintf(line + used, sizeof lines[0] - used, format, arguments);
    va_end(arguments);
    event_mix(text_hash(0, line, strlen(line)));
    if (sim_options.verbose)
        fprintf(stderr, "%s\n", line);
}

void events_print(void)
{
    unsigned first = line_count > LINES_KEPT ? line_count - LINES_KEPT : 0;

    for (unsigned i = first; !sim_options.verbose && i < line_count; i++)
        fprintf(stderr, "%s\n", lines[i % LINES_KEPT]);
}

void trace_pending(const struct host *host)
{
    json_t *pending = stage_pending(host->stage);

    for (size_t i = 0; i < json_array_size(pending); i++) {
        auto_free char *text = json_dumps(json_array_get(pending, i), 0);
        event("pending: %s", text);
    }
    json_decref(pending);
}

void broken(const char *promise, const char *format, ...)
{
    va_list arguments;

    events_print();
    fprintf(stderr, "BROKEN %s: ", promise);
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _exit(1);
}
