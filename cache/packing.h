/* An entry as it is stored: see CACHE_FORMAT. Most of its words are small, or much like an earlier
 * one, so each is kept as the low bytes of its difference from that.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "cache/entry.h"

#define ENTRY_WORDS (sizeof(struct entry) / sizeof(uint64_t))

struct entry_packed {
    size_t size;
    /* Half a byte for each word's length, then the words. */
    unsigned char bytes[ENTRY_WORDS / 2 + sizeof(struct entry)];
};

void entry_pack(const struct entry *entry, struct entry_packed *packed);
/* Returns false for bytes that entry_pack() cannot have made. */
bool entry_unpack(const void *bytes, size_t size, struct entry *entry);
