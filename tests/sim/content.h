/* The bytes of a file in the model. A content never changes, and points to its bytes. */
#pragma once

#include "tests/sim/sim.h"

#define MOST_FILE_SIZE (2 * MIB)

struct content {
    uint64_t size;
    const struct content *below; /* what it was made from; NULL: an empty file */
    uint64_t start, end;         /* the range that it has changed */
    const char *bytes;           /* of that range; NULL: zeros */
};

extern const struct content no_content;

/* Call it once, before any seed. */
void content_init(void);
/* Up to MOST_FILE_SIZE random bytes, none of them zero, that last. */
const char *content_noise(void);

const struct content *content_write(const struct content *old, uint64_t offset, uint64_t size,
                                    const char *bytes);
const struct content *content_resize(const struct content *old, uint64_t size);
void content_copy(const struct content *content, char *buffer, uint64_t offset, uint64_t size);
/* Whether the content has these bytes at `offset`. */
bool content_has(const struct content *content, const char *bytes, uint64_t offset, uint64_t size);
bool content_is(const struct content *content, const char *bytes, uint64_t size);
/* Whether the bytes are those of a write that has made `after` only in part. */
bool content_is_partly(const struct content *after, const char *bytes, uint64_t size);
