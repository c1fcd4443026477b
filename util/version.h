/* Which version of a file the origin holds. The origin fills it in, and entries store it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct version {
    uint64_t id; /* the object, whatever its name (an inode number); 0 if the origin has none */
    uint64_t size;
    int64_t mtime;
    uint64_t stamp; /* changes with the content: the ctime, or a hash of the ETag; 0 if unknown */
    uint32_t nlink;
    uint32_t mode; /* with the type */
    uint32_t uid, gid;
};

/* As an mtime: the version stands for a log, and matches it however much it has grown. */
#define VERSION_GROWING (INT64_MIN + 1)

/* As an id: the entry's names lead to copies of one file, as the origin could not link them. */
#define VERSION_ANY_ID UINT64_MAX

static inline bool version_same_id(const struct version *a, const struct version *b)
{
    return a->id == b->id || a->id == VERSION_ANY_ID || b->id == VERSION_ANY_ID;
}

/* What to remember of `now`, found under one of `names` names that may lead to copies. */
static inline struct version version_renewed(const struct version *seen, struct version now,
                                             unsigned names)
{
    if (seen->id == VERSION_ANY_ID && names > 1) {
        now.id = VERSION_ANY_ID;
        now.stamp = 0;
    }
    return now;
}

/* Whether both are one object, before and after a rename, a link or a change of mode. */
static inline bool version_same_object(const struct version *a, const struct version *b)
{
    if (a->mtime == VERSION_GROWING || b->mtime == VERSION_GROWING)
        return version_same_id(a, b) &&
               (a->mtime == VERSION_GROWING ? a->size <= b->size : b->size <= a->size);
    return version_same_id(a, b) && a->size == b->size && a->mtime == b->mtime;
}

/* Whether both have the same bytes. A ctime also moves with links, mode and owner, so a new stamp
 * counts only where none of those explains it. */
static inline bool version_same(const struct version *a, const struct version *b)
{
    bool explained = a->id && (a->nlink != b->nlink || a->mode != b->mode || a->uid != b->uid ||
                               a->gid != b->gid);

    return version_same_object(a, b) &&
           (a->stamp == b->stamp || !a->stamp || !b->stamp || explained);
}

/* Whether `copy` can be one of `of`, on a filesystem that may keep whole seconds only. */
static inline bool version_copy_of(const struct version *of, const struct version *copy)
{
    return of->size == copy->size &&
           (of->mtime == copy->mtime || of->mtime - of->mtime % 1000000000 == copy->mtime);
}

static inline struct version version_growing(struct version version)
{
    version.mtime = VERSION_GROWING;
    version.stamp = 0;
    return version;
}
