/* What the namespace holds about one inode. This is the stored format: see CACHE_FORMAT. */
#pragma once

#include <stdint.h>

#include "util/version.h"

#define CACHE_FORMAT 1
#define ROOT 1

enum entry_flag {
    /* Changes that the origin lacks. The first four equal enum origin_set's. */
    ENTRY_NEW_MODE = 1 << 0,
    ENTRY_NEW_OWNER = 1 << 1,
    ENTRY_NEW_MTIME = 1 << 2,
    ENTRY_NEW_XATTRS = 1 << 3,
    ENTRY_DIRTY = 1 << 4,     /* the bytes */
    ENTRY_REWRITTEN = 1 << 5, /* and not only by appending */

    ENTRY_INTENT = 1 << 6,    /* has BLOB_INTENT */
    ENTRY_EXCLUSIVE = 1 << 7, /* exists only if the origin agrees that the name was free */
    ENTRY_WITHHELD = 1 << 8,  /* has BLOB_WITHHELD */

    ENTRY_BODY = 1 << 9,
    ENTRY_WRITING = 1 << 10, /* is open for writing: size and mtime are the body's */
    ENTRY_PASSED = 1 << 11,  /* and the kernel writes to the body itself */
    ENTRY_MAPPED = 1 << 12,  /* even through a mapping, which leaves no trace */
    ENTRY_PINNED = 1 << 13,  /* was found unfit for eviction */

    ENTRY_UNSTATED = 1 << 14, /* is known from a listing, by name and type alone */
    ENTRY_DETACHED = 1 << 15, /* lost its names to a change at the origin */
    ENTRY_XATTRS_KNOWN = 1 << 16,
    ENTRY_FIXED = 1 << 17, /* see struct origin_stat */
    ENTRY_WHOLE = 1 << 18,

    ENTRY_SPILLED = 1 << 19,   /* the origin's copy is a hidden one of our own */
    ENTRY_APPENDED = 1 << 20,  /* the origin's copy is a log, which others may extend */
    ENTRY_DIVERGED = 1 << 21,  /* and they have: the body is no longer a copy of it */
    ENTRY_PACKED = 1 << 22,    /* is in an archive as it stands, and so needs no flush */
    ENTRY_FROM_PACK = 1 << 23, /* has BLOB_PACK, the source for its gaps */
    ENTRY_ARCHIVE = 1 << 24,

    /* Directories */
    ENTRY_LISTED = 1 << 25,   /* has all the names that the origin had at the time `used` */
    ENTRY_EVICTED = 1 << 26,  /* some of its entries were evicted */
    ENTRY_LOST = 1 << 27,     /* vanished at the origin, and stays for what is unflushed in it */
    ENTRY_OWN_MODE = 1 << 28, /* its mode was set here, so the flusher may open it for a while */

    ENTRY_SHED = 1 << 29 /* a diverged log whose gaps can no longer be read */
};

#define ENTRY_NEW_ATTRS (ENTRY_NEW_MODE | ENTRY_NEW_OWNER | ENTRY_NEW_MTIME | ENTRY_NEW_XATTRS)
#define ENTRY_CHANGES (ENTRY_NEW_ATTRS | ENTRY_DIRTY | ENTRY_REWRITTEN)

struct entry {
    uint64_t ino;
    uint32_t flags;
    uint32_t mode, uid, gid;
    uint32_t names;   /* how many it has here */
    uint32_t subdirs; /* how many of a directory's names here are directories */
    uint64_t size;    /* of a device: its number */
    int64_t atime, mtime, ctime;
    struct version seen; /* what the origin last had under this entry's names there */
    uint64_t sent;       /* how many of the body's first bytes that version has */
    uint64_t stored;     /* bytes that the body occupies */
    /* By clock_now(), and reset when a state is taken over. */
    int64_t checked; /* when the origin last confirmed `seen` */
    int64_t used;    /* a file's last use; a directory's last listing */
};
