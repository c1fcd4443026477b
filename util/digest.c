#include "util/digest.h"

#include <string.h>
#include <sys/param.h>

#include "util/text.h"

/* Adds the block that holds the latest byte. */
static void end_block(struct digest *digest)
{
    unsigned char *block = digest->block;
    uint64_t number = (digest->next - 1) / DIGEST_BLOCK;

    if (!*block && !memcmp(block, block + 1, DIGEST_BLOCK - 1))
        return;
    digest->sum += text_hash(text_hash(0, &number, sizeof number), block, DIGEST_BLOCK);
    memset(block, 0, DIGEST_BLOCK);
}

int digest_add(void *context, const void *bytes, size_t size, uint64_t offset)
{
    struct digest *digest = context;

    for (uint64_t at = MAX(offset, digest->next); at < offset + size; at = digest->next) {
        size_t part = MIN(offset + size - at, DIGEST_BLOCK - at % DIGEST_BLOCK);

        if (digest->next && at / DIGEST_BLOCK != (digest->next - 1) / DIGEST_BLOCK)
            end_block(digest);
        memcpy(digest->block + at % DIGEST_BLOCK, (const char *)bytes + (at - offset), part);
        digest->next = at + part;
    }
    return 0;
}

uint64_t digest_end(struct digest *digest)
{
    end_block(digest);
    return digest->sum ? digest->sum : 1;
}

/* The odd factor of the four bytes with that index. */
static uint64_t weight(uint64_t index)
{
    uint64_t mixed = (index + 1) * UINT64_C(0x9e3779b97f4a7c15);

    mixed = (mixed ^ mixed >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return (mixed ^ mixed >> 32) | 1;
}

uint64_t digest_sum(const void *bytes, size_t size, uint64_t offset)
{
    const unsigned char *byte = bytes, *end = byte + size;
    uint64_t sum = 0;

    while (byte < end) {
        uint32_t word = (uint32_t)*byte << offset % 4 * 8;
        size_t step = offset % 4 || end - byte < 4 ? 1 : 4;

        if (step == 4)
            word |= byte[1] << 8 | byte[2] << 16 | (uint32_t)byte[3] << 24;
        sum += word * weight(offset / 4);
        byte += step;
        offset += step;
    }
    return sum;
}
