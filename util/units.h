/* Sizes ("64M", "1.5GiB") and durations ("200ms", "5s", "1h") as people write them. */
#pragma once

#include <stdint.h>

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
#define LEAST_CACHE (4 * KIB) /* a page: a smaller one can hold no file */
#define GIB (1024 * MIB)

/* Both return -EINVAL for anything else and -ERANGE for a value past 2^62. A bare number is bytes
 * or seconds. */
int units_parse_size(const char *text, uint64_t *bytes);
int units_parse_duration(const char *text, int64_t *ns);

struct units_text {
    char text[24];
};

/* For messages: units_size(n).text is "41 MiB", units_duration(n).text is "3.2s". */
struct units_text units_size(uint64_t bytes);
struct units_text units_duration(int64_t ns);
