/* Reads a source that is `remote` in large pieces, and keeps the last. It serves one request, on
 * one thread. */
#pragma once

#include "origin/origin.h"

struct readahead {
    struct origin_source source; /* to be used in place of `from` */
    const struct origin_source *from;
    uint64_t end, room;
    char *bytes; /* hold `size` bytes from `start` on */
    uint64_t start, size;
};

/* It keeps `room` bytes at most, and reads nothing from `end` on. */
void readahead_init(struct readahead *ahead, const struct origin_source *from, uint64_t end,
                    uint64_t room);
void readahead_clear(struct readahead *ahead);
#define auto_readahead __attribute__((cleanup(readahead_clear)))
