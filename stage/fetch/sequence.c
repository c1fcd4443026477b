/* The orders in which programs go through a directory. */
#include <ctype.h>
#include <string.h>

#include "stage/fetch/internal.h"

#define MOST_PASSED 64 /* names of other kinds, between two of a sequence */

static const char *suffix_of(const char *name)
{
    return strrchr(name, '.') ?: "";
}

static bool next_listed(struct cache *cache, struct place *place, bool files, const char *suffix)
{
    struct entry entry;
    struct slot slot;

    for (unsigned i = 0; i < MOST_PASSED && slot_next(cache, place, &slot); i++)
        if (slot.here && (!suffix || !strcmp(suffix, suffix_of(place->name))) &&
            (!files || (entry_get(cache, slot.here, &entry) && S_ISREG(entry.mode))))
            return true;
    return false;
}

/* Adds one to the last number before the suffix, as in "part-099.h5". */
static bool count_up(char *name)
{
    const char *suffix = suffix_of(name);
    bool numbered = *suffix && suffix[1] && !suffix[1 + strspn(suffix + 1, "0123456789")];
    size_t length = strlen(name), at = numbered ? length : length - strlen(suffix);

    while (at && !isdigit((unsigned char)name[at - 1]))
        at--;
    if (!at || length == NAME_MAX)
        return false;
    for (; at && name[at - 1] == '9'; at--)
        name[at - 1] = '0';
    if (at && isdigit((unsigned char)name[at - 1])) {
        name[at - 1]++;
    } else {
        memmove(name + at + 1, name + at, length - at + 1);
        name[at] = '1';
    }
    return true;
}

bool sequence_next(struct cache *cache, enum sequence sequence, bool files, struct place *place)
{
    struct place next = *place;
    bool found = sequence == SEQUENCE_COUNTING
                     ? count_up(next.name)
                     : next_listed(cache, &next, files,
                                   sequence == SEQUENCE_SUFFIX ? suffix_of(place->name) : NULL);

    if (found)
        *place = next;
    return found;
}

bool sequence_begins(struct cache *cache, enum sequence sequence, bool files,
                     const struct place *place)
{
    struct place first = {place->dir};

    return sequence != SEQUENCE_COUNTING &&
           next_listed(cache, &first, files,
                       sequence == SEQUENCE_SUFFIX ? suffix_of(place->name) : NULL) &&
           !strcmp(first.name, place->name);
}
