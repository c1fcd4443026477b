#include "origin/dir/nfs4_acl.h"

#include <endian.h>
#include <string.h>
#include <sys/stat.h>

enum {
    ALLOW,
    DENY
};
enum {
    READ_DATA = 0x1,
    WRITE_DATA = 0x2,
    APPEND_DATA = 0x4,
    EXECUTE = 0x20
};
enum {
    OWNER = 1,
    GROUP = 2,
    EVERYONE = 4,
    NAMED = 8
};

#define DATA_RIGHTS (READ_DATA | WRITE_DATA | APPEND_DATA | EXECUTE)
#define INHERITANCE 0xf
#define INHERIT_ONLY 0x8
#define WORD sizeof(uint32_t)

struct ace {
    size_t start, end;
    uint32_t type, flags, mask;
    unsigned who;
};

static uint32_t word_at(const char *acl, size_t offset)
{
    uint32_t word;

    memcpy(&word, acl + offset, WORD);
    return be32toh(word);
}

static unsigned principal(const char *who, size_t length)
{
    static const char *const special[] = {"OWNER@", "GROUP@", "EVERYONE@"};

    for (unsigned i = 0; 1U << i < NAMED; i++)
        if (length == strlen(special[i]) && !memcmp(who, special[i], length))
            return 1U << i;
    return NAMED;
}

/* Start with a zeroed `ace`. After the last of a sound ACL, its `end` is `size`. */
static bool next_ace(const char *acl, size_t size, struct ace *ace)
{
    size_t start = ace->end ?: WORD, who = start + 4 * WORD;

    if (who > size)
        return false;
    size_t length = word_at(acl, who - WORD), padded = (length + WORD - 1) / WORD * WORD;
    if (padded > size - who)
        return false;
    *ace = (struct ace){start,
                        who + padded,
                        word_at(acl, start),
                        word_at(acl, start + WORD),
                        word_at(acl, start + 2 * WORD),
                        principal(acl + who, length)};
    return true;
}

static uint32_t rights_of(uint32_t bits)
{
    return (bits & S_IROTH ? READ_DATA : 0) | (bits & S_IWOTH ? WRITE_DATA | APPEND_DATA : 0) |
           (bits & S_IXOTH ? EXECUTE : 0);
}

/* The first entry that speaks of a right decides it. */
static uint32_t granted(const char *acl, size_t size, unsigned who)
{
    uint32_t allowed = 0, decided = 0;

    for (struct ace ace = {0}; next_ace(acl, size, &ace);)
        if (ace.who & (who | EVERYONE) && ace.type <= DENY && !(ace.flags & INHERIT_ONLY)) {
            allowed |= ace.type == ALLOW ? ace.mask & ~decided : 0;
            decided |= ace.mask;
        }
    return allowed & DATA_RIGHTS;
}

bool nfs4_acl_is_mode(const char *acl, size_t size, uint32_t mode)
{
    struct ace ace = {0};

    while (next_ace(acl, size, &ace))
        if (ace.who == NAMED || ace.type > DENY || ace.flags & INHERITANCE)
            return false;
    return ace.end == size && granted(acl, size, OWNER) == rights_of(mode >> 6) &&
           granted(acl, size, OWNER | GROUP) == rights_of(mode >> 6) &&
           granted(acl, size, GROUP) == rights_of(mode >> 3) &&
           granted(acl, size, EVERYONE) == rights_of(mode);
}

void nfs4_acl_limit(char *acl, size_t size, uint32_t mode)
{
    const bool closed = !(mode & (S_IRWXG | S_IRWXO)) && granted(acl, size, GROUP);

    for (struct ace ace = {0}; next_ace(acl, size, &ace);) {
        if (ace.type != ALLOW || ace.flags & INHERITANCE || ace.who == OWNER ||
            (ace.who == NAMED && !closed))
            continue;
        uint32_t denied = DATA_RIGHTS & ~rights_of(ace.who == EVERYONE ? mode : mode >> 3);
        uint32_t mask = htobe32(ace.mask & ~denied);

        memcpy(acl + ace.start + 2 * WORD, &mask, WORD);
    }
}
