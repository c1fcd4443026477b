/* A queue by time, and by `order` within one time. Items belong to the caller, who locks it. A
 * zeroed heap is empty.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct heap_item {
    int64_t due;
    uint64_t order;
    size_t index;
};

struct heap {
    struct heap_item **items;
    size_t count, capacity;
};

void heap_add(struct heap *heap, struct heap_item *item);
void heap_remove(struct heap *heap, struct heap_item *item);

static inline struct heap_item *heap_first(const struct heap *heap)
{
    return heap->count ? heap->items[0] : NULL;
}
