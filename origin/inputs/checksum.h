/* Checksums as lists give them: in hexadecimal or base64, with or without a label. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "origin/remote/remote.h"

#define CHECKSUM_NAMES "MD5, SHA-1, SHA-224, SHA-256, SHA-384 or SHA-512"

/* Of two, the one with the larger size is the stronger. */
struct algorithm {
    const char *key;  /* "sha256", which libcrypto knows too */
    const char *name; /* "SHA-256" */
    size_t size;
    const char *of_nothing; /* the checksum of an empty file */
};

struct checksum {
    const struct algorithm *algorithm; /* NULL if there is none */
    char text[2 * HASH_MOST_SIZE + 1]; /* in lower-case hexadecimal */
};

enum checksum_is {
    CHECKSUM_NONE,
    CHECKSUM_FOREIGN, /* of an algorithm that is not checked */
    CHECKSUM_DAMAGED,
    CHECKSUM_GOOD
};

/* The algorithm with this name, whatever its case and punctuation, or NULL. */
const struct algorithm *checksum_algorithm(const char *name, size_t length);
/* Whether the name begins like that of an algorithm that is not checked. */
bool checksum_is_foreign(const char *name);

/* Without a label or `expected`, the length tells the algorithm. A good one replaces a weaker one
 * in `best`, which may be NULL. */
enum checksum_is checksum_read(const char *text, const struct algorithm *expected,
                               struct checksum *best);
void checksum_set(struct checksum *sum, const struct algorithm *algorithm,
                  const unsigned char *bytes);
