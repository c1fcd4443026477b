/* A digest that tells whether a file's bytes have changed by accident. It is the sum of a hash for
 * each block that is not all zeros, so holes cost nothing. It is never 0. Stored states hold it.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define DIGEST_BLOCK 4096

/* Start with a zeroed one. */
struct digest {
    uint64_t sum;
    uint64_t next; /* the offset after the latest byte */
    unsigned char block[DIGEST_BLOCK];
};

/* Takes bytes in order of offset. Those that are skipped count as zeros, and those that it has had
 * already are ignored. It always returns 0, so that it can serve as a sink. */
int digest_add(void *context, const void *bytes, size_t size, uint64_t offset);
uint64_t digest_end(struct digest *digest);

/* A sum over bytes at `offset`, for the same purpose. Zeros add nothing, and the sums of a range's
 * parts add up to its own, however it is cut. */
uint64_t digest_sum(const void *bytes, size_t size, uint64_t offset);
