#include "cache/packing.h"

#include <endian.h>
#include <string.h>

#define WORD(field) (offsetof(struct entry, field) / sizeof(uint64_t))

_Static_assert(sizeof(struct entry) % (2 * sizeof(uint64_t)) == 0, "lengths come in pairs");

/* The earlier word that each is compared with, if any. */
static const unsigned char likeness[ENTRY_WORDS] = {
    [WORD(mtime)] = WORD(atime),      [WORD(ctime)] = WORD(mtime),
    [WORD(seen.size)] = WORD(size),   [WORD(seen.mtime)] = WORD(mtime),
    [WORD(seen.stamp)] = WORD(ctime), [WORD(seen.uid)] = WORD(uid),
    [WORD(sent)] = WORD(size),        [WORD(used)] = WORD(checked),
};

/* Lengths go up to 8; this one stands for a zero, whatever its likeness holds. */
enum {
    ZERO = 15
};

void entry_pack(const struct entry *entry, struct entry_packed *packed)
{
    uint64_t words[ENTRY_WORDS];
    size_t size = ENTRY_WORDS / 2;

    memcpy(words, entry, sizeof words);
    memset(packed->bytes, 0, size);
    for (size_t i = 0; i < ENTRY_WORDS; i++) {
        uint64_t word = words[i] && likeness[i] ? words[i] ^ words[likeness[i]] : words[i];
        unsigned length = word ? 8 - __builtin_clzll(word) / 8 : 0;

        packed->bytes[i / 2] |= (words[i] ? length : ZERO) << (i % 2 * 4);
        word = htole64(word);
        memcpy(packed->bytes + size, &word, sizeof word);
        size += length;
    }
    packed->size = size;
}

bool entry_unpack(const void *bytes, size_t size, struct entry *entry)
{
    uint64_t words[ENTRY_WORDS], word;
    struct entry_packed packed = {0};
    size_t at = ENTRY_WORDS / 2;

    if (size > sizeof packed.bytes)
        return false;
    memcpy(packed.bytes, bytes, size);
    for (size_t i = 0; i < ENTRY_WORDS; i++) {
        unsigned length = packed.bytes[i / 2] >> (i % 2 * 4) & 15;

        words[i] = 0;
        if (length == ZERO)
            continue;
        if (length > sizeof word)
            return false;
        memcpy(&word, packed.bytes + at, sizeof word);
        word = length ? le64toh(word) & UINT64_MAX >> (64 - 8 * length) : 0;
        words[i] = likeness[i] ? word ^ words[likeness[i]] : word;
        at += length;
    }
    memcpy(entry, words, sizeof words);
    return at == size;
}
