/* A cache of its own for each test. */
#pragma once

#include "cache/cache.h"
#include "tests/unit/unit.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"

struct scratch {
    char path[32];
    struct cache *cache;
};

static inline int scratch_open(void **state)
{
    struct scratch *scratch = *state = NEW(struct scratch);

    *scratch = (struct scratch){"/tmp/stagefs-cache-XXXXXX"};
    return mkdtemp(scratch->path)
               ? cache_open(scratch->path, scratch->path, false, &scratch->cache, NULL)
               : -1;
}

static inline int scratch_close(void **state)
{
    auto_free struct scratch *scratch = *state;

    cache_close(scratch->cache);
    return file_remove_tree(scratch->path);
}

#define SCRATCH_TEST(test) cmocka_unit_test_setup_teardown(test, scratch_open, scratch_close)
