/* What the libFuzzer targets share; fuzz/run builds and runs them. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "util/cleanup.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

/* A copy with a NUL after it, for the caller to free. */
static inline char *fuzz_text(const uint8_t *bytes, size_t size)
{
    return memcpy(must(calloc(1, size + 1)), bytes, size);
}
