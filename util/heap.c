#include "util/heap.h"

#include <stdbool.h>

#include "util/cleanup.h"

static bool before(const struct heap_item *a, const struct heap_item *b)
{
    return a->due != b->due ? a->due < b->due : a->order < b->order;
}

static void place(struct heap *heap, struct heap_item *item, size_t index)
{
    heap->items[index] = item;
    item->index = index;
}

/* Fills the hole at `at` with `item`, moved up or down to where it belongs. */
static void sift(struct heap *heap, struct heap_item *item, size_t at)
{
    for (; at && before(item, heap->items[(at - 1) / 2]); at = (at - 1) / 2)
        place(heap, heap->items[(at - 1) / 2], at);
    for (size_t child; (child = 2 * at + 1) < heap->count; at = child) {
        if (child + 1 < heap->count && before(heap->items[child + 1], heap->items[child]))
            child++;
        if (!before(heap->items[child], item))
            break;
        place(heap, heap->items[child], at);
    }
    place(heap, item, at);
}

void heap_add(struct heap *heap, struct heap_item *item)
{
    if (heap->count == heap->capacity) {
        heap->capacity = heap->capacity ? 2 * heap->capacity : 64;
        heap->items = must(reallocarray(heap->items, heap->capacity, sizeof(void *)));
    }
    sift(heap, item, heap->count++);
}

void heap_remove(struct heap *heap, struct heap_item *item)
{
    struct heap_item *last = heap->items[--heap->count];

    if (last != item)
        sift(heap, last, item->index);
}
