/* Sorted sets of names in memory, for names.c. They spare it a walk through the thousands of links
 * of one file, or names of one directory, to find the few of one kind. They repeat what the tables
 * say, so they are made when first needed and never stored. The cache owns them.
 */
#pragma once

#include <stdint.h>

/* One for each value of enum link_kind. */
#define SUBSETS 3

struct subsets {
    void *trees[SUBSETS];
    uint32_t counts[SUBSETS];
};

/* `kinds` has a bit for each subset. The name comes to be in just those. */
void subsets_put(struct subsets *subsets, uint64_t dir, const char *name, unsigned kinds);
/* Replaces the name, which has room for any, with the next one in any of `kinds`. Returns its
 * kind, or 0 if there is none. */
unsigned subsets_next(const struct subsets *subsets, unsigned kinds, uint64_t *dir, char *name);
uint32_t subsets_count(const struct subsets *subsets, unsigned kinds);
void subsets_free(struct subsets *subsets);
