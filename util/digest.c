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
