/* The journal's records. They are part of a rescue archive's stored format, and the rows in them of
 * CACHE_FORMAT's. */
#pragma once

#include "cache/store.h"

enum record_kind {
    RECORD_PUT = 1, /* a row: `a` bytes of key and `b` of value follow */
    RECORD_DELETE,  /* `a` bytes of key follow */
    RECORD_NO_BODY, /* of entry `a` */
    RECORD_BODY,    /* entry `a` has a new body of `b` bytes, which the next records fill */
    RECORD_GAP,     /* from `a` to `b` */
    RECORD_DATA     /* `b` bytes follow, for offset `a` */
};

struct record {
    uint32_t kind, table;
    uint64_t a, b;
};

struct bytes {
    char *start;
    size_t size, room;
};

struct journal {
    struct bytes rows;
    struct map touched; /* entries whose row is among those */
    struct map saved;   /* an entry -> body_mark() of its body in the stream */
    struct map private; /* those of them whose bytes were left out */
    uint64_t count;
};

void bytes_append(struct bytes *bytes, const void *more, size_t size);
