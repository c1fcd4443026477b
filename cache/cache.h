/* The cache: the namespace in LMDB, and the bodies of files. It knows neither FUSE nor origins.
 *
 * The stage owns it, and serialises all calls with its lock, but where a call says otherwise.
 * Changes gather in one transaction until cache_commit(); a killed process keeps exactly what was
 * committed. Changes to the namespace cannot fail, because each commit leaves room for the next
 * ones; see cache_full().
 */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/statvfs.h>

#include "cache/entry.h"
#include "util/log.h"

struct cache;

int cache_open(const char *state, const char *data, bool read_only, struct cache **result,
               struct why *why);
/* Drops what was not committed. */
void cache_close(struct cache *cache);

/* Damage in any namespace ends the process. It is logged, unless `report` ends the process first.
 */
void cache_on_damage(void (*report)(const char *what));
/* Looks for such damage in all of a cache that is open only for reading. */
void cache_audit(struct cache *cache);

/* Call it at least every few hundred changes. */
void cache_commit(struct cache *cache);
/* Removes the bodies whose drop has been committed. Call it without the lock. */
void cache_remove_dropped(struct cache *cache);
/* From now on a test build aborts at the commit of an entry that has an entry_fault(). */
void cache_check_commits(struct cache *cache);
/* A commit for the middle of long work: it does nothing until many changes have gathered. */
void cache_checkpoint(struct cache *cache);

/* What adds to the namespace. Where that cannot grow, the last is refused first. */
enum cache_use {
    USE_LOOKUP, /* without which nothing could be removed */
    USE_CHANGE,
    USE_LISTING
};

bool cache_full_for(struct cache *cache, enum cache_use use);

static inline bool cache_full(struct cache *cache)
{
    return cache_full_for(cache, USE_CHANGE);
}

struct cache_totals {
    uint64_t entries;
    uint64_t stored, dirty; /* bytes in all bodies, and in those that are not flushed */
    uint64_t metadata;
};

const struct cache_totals *cache_totals(const struct cache *cache);
/* A random number, chosen when the state was made. */
uint64_t cache_identity(const struct cache *cache);
/* The format that the state had when it was opened. */
uint64_t cache_found_format(const struct cache *cache);
/* Never given twice in one state. */
uint64_t cache_new_number(struct cache *cache);

/* The journal: a stream of records from which another node can make this cache again. */

struct cache_changes;

struct cache_stream {
    /* Writes, or reads, all of `size` bytes. A read returns 1 at the stream's end. */
    int (*move)(void *context, void *bytes, size_t size);
    void *context;
};

struct cache_privacy {
    /* Whether the entry's bytes must not leave the node. */
    bool (*stays)(void *context, const struct entry *entry);
    void *context;
};

/* Commits, and takes what has changed since the last call; the first time, everything. */
struct cache_changes *cache_take_changes(struct cache *cache, const struct cache_privacy *privacy);
/* About how many bytes their bodies have. */
uint64_t cache_changes_size(const struct cache_changes *changes);
/* Call it without the lock. */
int cache_write_changes(struct cache_changes *changes, const struct cache_stream *stream);
/* Follows that. -EAGAIN if a call has disturbed it: the stream is right only with the next changes.
 */
int cache_check_changes(const struct cache_changes *changes);
void cache_free_changes(struct cache_changes *changes);
void cache_end_journal(struct cache *cache);
/* Grows with each change that is to be taken. */
uint64_t cache_journal_count(const struct cache *cache);
/* Fills a new cache, which must then be closed. */
int cache_restore(struct cache *cache, const struct cache_stream *stream);
/* For one that was restored, and has not changed since: the stream has all that it holds. */
void cache_resume_journal(struct cache *cache);

/* Entries */

bool entry_get(struct cache *cache, uint64_t ino, struct entry *entry);
void entry_put(struct cache *cache, const struct entry *entry);
/* With its body, gaps and blobs. It must have no links. */
void entry_delete(struct cache *cache, uint64_t ino);
/* The entry with the lowest number above `ino`. */
bool entry_next(struct cache *cache, uint64_t ino, struct entry *entry);
/* Steps through the entries with a clean body, least recently used first. Start with a zeroed
 * entry. */
bool entry_next_clean(struct cache *cache, struct entry *entry);
/* Which invariant the entry breaks, or NULL. */
const char *entry_fault(struct cache *cache, const struct entry *entry);
/* The entry of the origin's object `id`, if that is known to have several names; or 0. */
uint64_t entry_with_id(struct cache *cache, uint64_t id);

/* Names. A name has two sides: the entry that has it here, in the mount, and the entry that has it
 * there, at the origin. The flusher's work is to make them agree. */

enum side {
    HERE,
    THERE
};

struct place {
    uint64_t dir;
    char name[NAME_MAX + 1];
};

struct slot {
    uint64_t here, there; /* 0: none */
};

/* One name of an entry. */
struct link {
    struct place place;
    bool here, there;
};

/* Which sides of the name the entry has. */
enum link_kind {
    LINK_ONLY_HERE = 1 << 0,
    LINK_ONLY_THERE = 1 << 1,
    LINK_BOTH = 1 << 2,

    LINKS_HERE = LINK_ONLY_HERE | LINK_BOTH,
    LINKS_THERE = LINK_ONLY_THERE | LINK_BOTH,
    LINKS_PENDING = LINK_ONLY_HERE | LINK_ONLY_THERE,
    LINKS_ALL = LINKS_PENDING | LINK_BOTH
};

struct place place_of(uint64_t dir, const char *name);
struct slot slot_get(struct cache *cache, const struct place *place);
/* Gives one side of a name to `ino`, or to nobody if that is 0. */
void slot_set(struct cache *cache, const struct place *place, enum side side, uint64_t ino);
/* Steps through a directory's names in byte order. Start with an empty name. */
bool slot_next(struct cache *cache, struct place *place, struct slot *slot);
/* The same for those whose sides differ. The others cost nothing, however many there are. */
bool slot_next_pending(struct cache *cache, struct place *place, struct slot *slot);
/* Steps through an entry's names. Start with a zeroed link. */
bool link_next(struct cache *cache, uint64_t ino, struct link *link);
/* The same for those of some `kinds`, and their number. The others cost nothing. */
bool link_next_of(struct cache *cache, uint64_t ino, unsigned kinds, struct link *link);
uint32_t links_count(struct cache *cache, uint64_t ino, unsigned kinds);
/* The first of an entry's names on one side. */
bool link_find(struct cache *cache, uint64_t ino, enum side side, struct place *place);

/* The path on one side, for the caller to free; NULL if the chain of names is broken. */
char *place_path(struct cache *cache, const struct place *place, enum side side);
char *entry_path(struct cache *cache, uint64_t ino, enum side side);
/* For people and rules: prefers `side`, but takes the other where a name is missing. */
char *place_path_any(struct cache *cache, const struct place *place, enum side side);
char *entry_path_any(struct cache *cache, uint64_t ino);

/* Blobs: what few entries have. */

enum blob {
    BLOB_TARGET, /* of a symlink */
    BLOB_XATTRS,
    BLOB_PACK,     /* where in which archive the bytes are */
    BLOB_INTENT,   /* the step that may be under way at the origin */
    BLOB_WITHHELD, /* why a marker must not appear */
    BLOB_CONFLICT, /* not yet reported by a barrier; outlives its entry */
    BLOB_USER,     /* whom a root daemon acts as for its changes */
    BLOB_ACLS,
    BLOB_UNSETTLED,  /* its version came too early to be trusted */
    BLOB_TRUNCATION, /* the size to which a body with gaps is about to be cut */
    BLOB_OLD_NAME,   /* the path that a directory had before its first flush, still to be checked */
    BLOB_PROGRESS,   /* how far a put has got in the origin's own file */
    BLOB_REDO,       /* what a put that may be unfinished leaves to the next */
    BLOB_PREFIX,     /* it was flushed while the kernel could overwrite it: what was sent */
    BLOB_BASE,       /* another version at the origin has its gaps */
    BLOB_SPARSE,     /* how much of the origin's copy takes no space there */
    BLOB_PIECES,     /* how many patches lie beside its spilled copy */
    BLOB_KINDS
};

/* A copy with a NUL added, for the caller to free; or NULL. `size` may be NULL. */
void *blob_get(struct cache *cache, enum blob kind, uint64_t ino, size_t *size);
void blob_put(struct cache *cache, enum blob kind, uint64_t ino, const void *bytes, size_t size);
void blob_delete(struct cache *cache, enum blob kind, uint64_t ino);
/* The lowest number above `ino` that has such a blob, or 0. */
uint64_t blob_next(struct cache *cache, enum blob kind, uint64_t ino);

/* Gaps: the ranges of a body that only the origin has. */

struct range {
    uint64_t start, end;
};

/* The first gap that ends after `offset`. */
bool gap_next(struct cache *cache, uint64_t ino, uint64_t offset, struct range *gap);
void gap_add(struct cache *cache, uint64_t ino, struct range range);
void gap_remove(struct cache *cache, uint64_t ino, struct range range);

/* Whether none of a file's bytes are missing here. */
bool entry_complete(struct cache *cache, const struct entry *entry);

/* Changes: where a file with ENTRY_REWRITTEN has been overwritten. Unless they are listed, that may
 * be anywhere. */

bool changes_listed(struct cache *cache, const struct entry *entry);
/* Before the range changes, and only if no earlier change is unlisted. */
void changes_add(struct cache *cache, const struct entry *entry, struct range range);
void changes_unlist(struct cache *cache, uint64_t ino);
/* A step takes them over, less the gaps. With `all`, unlisted ones count as one range. */
void changes_take(struct cache *cache, const struct entry *entry, bool all);
bool changes_next_taken(struct cache *cache, uint64_t ino, uint64_t offset, struct range *range);
/* Before the entry's flags say that the step has ended. */
void changes_end(struct cache *cache, const struct entry *entry, bool returned);

/* Bodies: one sparse file per entry. These return a descriptor or a negative errno. */

int body_create(struct cache *cache, uint64_t ino);
/* Safe without the lock, for a body that may have gone. */
int body_open(struct cache *cache, uint64_t ino, int flags);
/* A nameless file beside the bodies. Safe without the lock. */
int body_scratch(struct cache *cache);
/* Clears the entry's body and gaps; the caller puts it. The file goes after the next commit. */
void body_drop(struct cache *cache, struct entry *entry);
/* The same for a body that was created, and that no entry has come to claim. */
void body_abandon(struct cache *cache, uint64_t ino);
/* Removes the files that no entry claims. Call it before other threads use the cache, unlocked. */
void body_sweep(struct cache *cache);
/* What the bodies that are about to go occupy counts as free. */
int body_space(struct cache *cache, struct statvfs *st);
