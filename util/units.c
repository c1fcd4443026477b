#include "util/units.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "util/cleanup.h"
#include "util/clock.h"

struct unit {
    const char *name;
    uint64_t scale;
};

static int parse(const char *text, const struct unit *units, uint64_t *value)
{
    char *suffix;
    long double number = strtold(text, &suffix);

    if (suffix == text || suffix != text + strspn(text, "0123456789."))
        return -EINVAL;
    suffix += *suffix == ' ' && suffix[1];
    for (; units->name; units++)
        if (!strcasecmp(suffix, units->name)) {
            number *= units->scale;
            if (number > 0x1p62L)
                return -ERANGE;
            *value = (uint64_t)(number + 0.5L);
            return 0;
        }
    return -EINVAL;
}

int units_parse_size(const char *text, uint64_t *bytes)
{
    static const struct unit units[] = {
        {"", 1},      {"B", 1},         {"K", KIB},        {"KB", KIB},        {"KiB", KIB},
        {"M", MIB},   {"MB", MIB},      {"MiB", MIB},      {"G", GIB},         {"GB", GIB},
        {"GiB", GIB}, {"T", GIB << 10}, {"TB", GIB << 10}, {"TiB", GIB << 10}, {NULL}};

    return parse(text, units, bytes);
}

int units_parse_duration(const char *text, int64_t *ns)
{
    static const struct unit units[] = {
        {"", SECOND},         {"us", MICROSECOND},   {"ms", MILLISECOND},
        {"s", SECOND},        {"m", 60 * SECOND},    {"min", 60 * SECOND},
        {"h", 3600 * SECOND}, {"d", 86400 * SECOND}, {NULL}};

    return parse(text, units, (uint64_t *)ns);
}

struct units_text units_size(uint64_t bytes)
{
    static const char *const names[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    struct units_text out;
    double value = (double)bytes;
    size_t unit = 0;

    for (; value >= 1023.5; unit++)
        value /= 1024;
    snprintf(out.text, sizeof out.text, "%.*f %s", unit && value < 9.95, value, names[unit]);
    return out;
}

struct units_text units_duration(int64_t ns)
{
    struct units_text out;
    double seconds = (double)ns / SECOND;

    if (seconds < 0.9995)
        snprintf(out.text, sizeof out.text, "%.0fms", seconds * 1000);
    else if (seconds < 120)
        snprintf(out.text, sizeof out.text, "%.*fs", seconds < 9.95, seconds);
    else if (seconds < 7200)
        snprintf(out.text, sizeof out.text, "%.0fm", seconds / 60);
    else
        snprintf(out.text, sizeof out.text, "%.1fh", seconds / 3600);
    return out;
}
