#include "cache/subsets.h"

#include <search.h>
#include <string.h>

#include "util/cleanup.h"

struct item {
    uint64_t dir;
    char name[];
};

/* In the order of the tables' keys. */
static int compare(const void *a, const void *b)
{
    const struct item *one = a, *other = b;

    return one->dir != other->dir ? (one->dir > other->dir) - (one->dir < other->dir)
                                  : strcmp(one->name, other->name);
}

static struct item *item_new(uint64_t dir, const char *name)
{
    size_t size = strlen(name) + 1;
    struct item *item = must(malloc(sizeof *item + size));

    item->dir = dir;
    memcpy(item->name, name, size);
    return item;
}

void subsets_put(struct subsets *subsets, uint64_t dir, const char *name, unsigned kinds)
{
    auto_free struct item *key = item_new(dir, name);

    for (unsigned i = 0; i < SUBSETS; i++) {
        struct item **found = tfind(key, &subsets->trees[i], compare);

        if (!found && kinds & 1U << i) {
            must(tsearch(item_new(dir, name), &subsets->trees[i], compare));
            subsets->counts[i]++;
        } else if (found && !(kinds & 1U << i)) {
            auto_free struct item *item = *found;
            tdelete(item, &subsets->trees[i], compare);
            subsets->counts[i]--;
        }
    }
}

struct search {
    const struct item *after, **next;
};

/* Never matches, so the search goes down to a leaf, and passes the next item on its way. */
static int approach(const void *key, const void *item)
{
    const struct search *search = key;

    if (compare(search->after, item) >= 0)
        return 1;
    if (!*search->next || compare(item, *search->next) < 0)
        *search->next = item;
    return -1;
}

unsigned subsets_next(const struct subsets *subsets, unsigned kinds, uint64_t *dir, char *name)
{
    auto_free struct item *after = item_new(*dir, name);
    const struct item *next = NULL;
    unsigned kind = 0;

    for (unsigned i = 0; i < SUBSETS; i++) {
        const struct item *before = next;

        if (kinds & 1U << i)
            tfind(&(struct search){after, &next}, &subsets->trees[i], approach);
        kind = next == before ? kind : 1U << i;
    }
    if (next) {
        *dir = next->dir;
        memcpy(name, next->name, strlen(next->name) + 1);
    }
    return kind;
}

uint32_t subsets_count(const struct subsets *subsets, unsigned kinds)
{
    uint32_t count = 0;

    for (unsigned i = 0; i < SUBSETS; i++)
        count += kinds & 1U << i ? subsets->counts[i] : 0;
    return count;
}

void subsets_free(struct subsets *subsets)
{
    for (unsigned i = 0; subsets && i < SUBSETS; i++)
        tdestroy(subsets->trees[i], free);
    free(subsets);
}
