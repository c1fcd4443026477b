/* What the namespace holds about one inode, as part of cache.h. This is the stored format: see
 * CACHE_FORMAT. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "util/version.h"

/* Format 2 adds flags and blobs to format 1, and gives `sent` a meaning for directories. So a state
 * of format 1 is one of format 2 as it stands. */
#define CACHE_FORMAT 2
#define OLDEST_CACHE_FORMAT 1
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
    ENTRY_PINNED = 1 << 13,  /* was found open, or unfit for eviction */

    ENTRY_UNSTATED = 1 << 14, /* is known from a listing, by name and type alone */
    ENTRY_DETACHED = 1 << 15, /* lost its names to a change at the origin */
    ENTRY_XATTRS_KNOWN = 1 << 16,
    ENTRY_FIXED = 1 << 17, /* see struct origin_stat */
    ENTRY_WHOLE = 1 << 18,

    ENTRY_SPILLED = 1 << 19,  /* the origin's copy is a hidden one of our own */
    ENTRY_APPENDED = 1 << 20, /* the origin's copy is a log, which others may extend */
    ENTRY_DIVERGED = 1 << 21, /* it has bytes that this node had not seen; no step may destroy it */
    ENTRY_PACKED = 1 << 22,   /* is in an archive as it stands, and so needs no flush */
    ENTRY_FROM_PACK = 1 << 23, /* has BLOB_PACK, the source for its gaps */
    ENTRY_ARCHIVE = 1 << 24,

    /* Directories */
    ENTRY_LISTED = 1 << 25,   /* has all the names that the origin had at the time `used` */
    ENTRY_EVICTED = 1 << 26,  /* some of its entries were evicted */
    ENTRY_LOST = 1 << 27,     /* vanished at the origin, and stays for what is unflushed in it */
    ENTRY_OWN_MODE = 1 << 28, /* its mode was set here, so the flusher may open it for a while */

    ENTRY_SHED = 1 << 29,     /* a diverged log whose gaps can no longer be read */
    ENTRY_OWN_MTIME = 1 << 30 /* a directory whose mtime is this node's to keep at the origin */
};

#define ENTRY_NEW_ACLS (UINT32_C(1) << 31) /* too large for an enum */

#define ENTRY_NEW_ATTRS                                                                            \
    (ENTRY_NEW_MODE | ENTRY_NEW_OWNER | ENTRY_NEW_MTIME | ENTRY_NEW_XATTRS | ENTRY_NEW_ACLS)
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
    /* How many of the body's first bytes that version has. Of a directory: up to which ctime at the
     * origin its changes are this node's own flushes. */
    uint64_t sent;
    uint64_t stored; /* bytes that the body occupies */
    /* By clock_now(), and reset when a state is taken over. */
    int64_t checked; /* when the origin last confirmed `seen` */
    int64_t used;    /* a file's last use; a directory's last listing */
};

/* Transitions. An entry's flags change only through these, and its caller then puts it. */

/* The first state: made by a call; known from the origin by its name; or what the origin still has
 * under the other names of a file that was written anew. */
void entry_born_here(struct entry *entry);
void entry_born_there(struct entry *entry);
void entry_born_as_old_copy(struct entry *entry, const struct entry *of);

/* Calls */

void entry_require_free_name(struct entry *entry);
void entry_accept_any_name(struct entry *entry);
/* In any way: it is no longer as its archive has it, nor withheld. */
void entry_changed(struct entry *entry);
void entry_bytes_changed(struct entry *entry, uint64_t offset);
/* `which` has ENTRY_NEW_* bits. */
void entry_attrs_changed(struct entry *entry, uint32_t which);
void entry_mode_set_here(struct entry *entry, uint32_t mode);
void entry_writing_began(struct entry *entry);
void entry_kernel_writes(struct entry *entry, bool mapped);
void entry_writing_ended(struct entry *entry);

/* The body */

void entry_body_made(struct entry *entry);
void entry_body_pinned(struct entry *entry);
void entry_body_unpinned(struct entry *entry);
/* The origin has lost its copy, or is about to: what is here must stay until it is written. */
void entry_body_is_only_copy(struct entry *entry);

/* Flushes */

/* The step takes over the changes `taken`, and hands back those that it has not made. */
void entry_intent_began(struct entry *entry, uint32_t taken);
void entry_intent_ended(struct entry *entry, uint32_t returned);
void entry_changes_need_no_step(struct entry *entry, uint32_t which);
/* It has a real name at the origin. */
void entry_published(struct entry *entry);
/* The origin has a new copy of all of it, under a hidden name or its own. */
void entry_copy_written(struct entry *entry, bool hidden);
void entry_copy_gone(struct entry *entry);
void entry_withheld(struct entry *entry);
/* With `new_copy`, to another file at the origin than the one that it had. */
void entry_log_appended(struct entry *entry, bool new_copy);
void entry_log_shed(struct entry *entry);
void entry_log_agrees(struct entry *entry);

/* The origin's answers */

void entry_stated(struct entry *entry, bool fixed, bool whole);
void entry_mode_set_there(struct entry *entry, uint32_t mode);
void entry_xattrs_learned(struct entry *entry);
/* Unless they were changed here. */
void entry_xattrs_outdated(struct entry *entry);
void entry_detached(struct entry *entry);
/* The origin's copy has bytes that this node had not seen when it changed or removed the entry. */
void entry_diverged(struct entry *entry);
/* By a new daemon, for which nothing is open or listed. */
void entry_taken_over(struct entry *entry);

/* Directories */

/* Its mtime is to be kept at the origin; or another node has changed it, so that it is not. */
void entry_dir_keeps_mtime(struct entry *dir);
void entry_dir_changed_there(struct entry *dir);
/* A `whole` listing has also brought back what was evicted. */
void entry_dir_listed(struct entry *dir, bool whole);
void entry_dir_unlisted(struct entry *dir);
/* The origin may have names in it that the cache has dropped. */
void entry_dir_lacks_names(struct entry *dir);
/* Made empty by a flush; or found to exist already. */
void entry_dir_made_there(struct entry *dir);
void entry_dir_found_there(struct entry *dir);
/* It `stays` here for what is unflushed in it. */
void entry_dir_gone_there(struct entry *dir, bool stays);
