/* What the files of inode/ share. */
#pragma once

#include "stage/inode/inode.h"
#include "util/cleanup.h"
#include "util/map.h"
#include "util/units.h"

/* Fetched zeros become a hole from this many on. */
#define LEAST_HOLE (64 * KIB)
#define MEASURE_EVERY (8 * MIB) /* that a body grows by */

/* Rounds of waiting for the kernel's reports. */
struct closes {
    uint64_t begun, done, wanted;
    struct job job;
    struct call_list waiters;
};

#define LONGEST_LEASE (86400 * SECOND)

struct misses {
    struct map kept;     /* place_hash() -> struct miss */
    struct map seen;     /* place_hash() of those that have come once */
    struct map revoking; /* dir -> how many notices about its misses are on their way */
    int64_t pruned_at;
};

struct inodes {
    struct core *core;
    struct cache *cache;
    struct inode_events events;

    struct map asked; /* place_hash() -> when the origin last answered about that name */

    struct kernel kernel;
    struct map references; /* ino -> how many the kernel has */
    struct map leases;     /* ino -> until when the kernel trusts its attributes */
    struct map own_leases; /* those set aside, since the origin does not have the entry */
    size_t leases_pruned;
    unsigned notices;
    struct misses misses;
    struct map listings; /* dir -> a hash of the listing that the kernel may have */
    struct map read;     /* those of the references whose bytes it has had */
    struct closes closes;

    struct map files; /* ino -> struct open_file */
    struct {
        _Atomic uint64_t unmeasured;
        uint64_t incoming;
    } usage;
    _Atomic uint64_t spare; /* what is left of `spare_given` by permit_growth() */
    uint64_t spare_given;
    atomic_bool allocates_ahead;
    LIST_HEAD(, open_file) grown;                        /* those that may have unmeasured bytes */
    TAILQ_HEAD(evictable_files, open_file) evictable[2]; /* without writers, and with them */
    LIST_HEAD(, open_file) watched; /* those that the kernel writes to itself */
    struct timer watch_timer;
};

/* Only passthrough.c changes it. */
struct passthrough {
    int backing;
    bool on;              /* opens must use it */
    unsigned silent;      /* handles whose writes the daemon does not see */
    unsigned overwriters; /* those of them that may do more than append */
    /* A writable mapping may exist. It counts as a holder, a writer and one of each above. */
    bool mapped;
    int64_t look_at, look_every;
    LIST_ENTRY(open_file) watched;
};

/* A permit is given under the stage's lock, once all that its calls depend on is committed. It is
 * used with a share in the file's `io`, and open_file_drain() ends both kinds.
 *
 * A write by permit takes `turn`, after `io`, to read the file's fields and to change `size`,
 * `mtime`, `growing`, `ahead` and `unmeasured`. Whoever has the stage's lock ends that permit
 * before using those five, or changing any other that a write depends on. Finding or holding the
 * file, and loading its entry, all do so. */
struct permits {
    atomic_bool read, write;
    pthread_mutex_t turn;
};

struct open_file {
    struct inodes *inodes;
    uint64_t ino;
    unsigned holders, opens, writers, rewriters, keepers;
    int fd; /* the body, or -1 */
    /* Shared to read or write the body, and exclusive to wait for those who do. */
    pthread_rwlock_t io;
    struct permits permits;

    /* The entry's, for requests that need no transaction. Size and mtime are ahead of the entry's
     * while that has ENTRY_WRITING. */
    uint64_t size, sent;
    int64_t mtime;
    int64_t body_mtime; /* the body's own, as last seen */
    bool dirty;         /* the flusher has heard of the latest write */
    bool complete;      /* the body has no gaps */
    bool growing;       /* the latest write went on from the end */
    bool ahead;         /* the body may hold space past its end */
    bool noted_read;    /* it is in `read` */
    bool direct;        /* see direct.c */
    bool outdated;      /* the origin's file changed after its writers had opened it */
    bool evicted;       /* bytes that may have been read are gone */
    uint64_t stored, unmeasured;
    int64_t stated; /* when the origin gave the attributes of a direct file */

    LIST_HEAD(, fill) fills;
    LIST_ENTRY(open_file) grown;
    TAILQ_ENTRY(open_file) evictable;
    struct evictable_files *evictable_in; /* or NULL */
    uint64_t last_dir;
    _Atomic uint64_t cursor;
    struct passthrough passthrough;
};

static inline bool entry_unflushed(const struct inodes *inodes, uint64_t ino)
{
    return ino && inodes->events.unflushed(inodes->events.context, ino);
}

static inline void open_file_note_read(struct open_file *file)
{
    if (!TAKE_AS(file->noted_read, true))
        map_put(&file->inodes->read, file->ino)->number = 1;
}

/* files.c */

/* Unlike a drain, it does not wait for bytes that are on their way to the body. */
void permit_end_writes(struct open_file *file);
/* Counts bytes that the body may have grown by. Before that, open_files_measure() must expect it.
 */
void open_file_grow(struct open_file *file, uint64_t bytes);
void open_file_expect_growth(struct open_file *file);
/* Takes the next of those that were expected to grow, or returns NULL. */
struct open_file *open_files_next_grown(struct inodes *inodes);
void open_file_unlist(struct open_file *file);

/* open_file.c */

/* Returns once reads and writes in progress have ended. The next ones need the lock. */
void open_file_drain(struct open_file *file);
/* Updates what the entry's body occupies; the caller puts it. */
void open_file_measure(struct open_file *file, struct entry *entry);
/* Records, before the fact, that the range may change. Puts the entry. */
void open_file_dirty(struct open_file *file, struct call *call, struct entry *entry,
                     struct range range);
/* Clears the body's own mtime, so that any later write shows in it. */
void open_file_stamp(struct open_file *file);
/* Takes in what the kernel has written to the body. */
void open_file_look(struct open_file *file);
/* Adds a gap from the end up to `size`, if the body is still a copy of the origin's. */
bool open_file_extend(struct open_file *file, struct entry *entry, uint64_t size);

/* contents.c: the two halves of a write. The second needs a share in `io`, and gives it up. */
void contents_note_write(struct open_file *file, struct range range);
ssize_t contents_store(struct open_file *file, const void *bytes, size_t size, uint64_t offset);

/* entries.c: asks through a read-only descriptor. */
bool body_has_writer(int probe);

/* fill.c: stops the fetches into a range that is about to change. */
void fills_cancel(struct open_file *file, struct range range);

/* passthrough.c: looks at open logs and mappings whose time has come. */
int64_t passthrough_tick(struct timer *timer, int64_t now);

/* kernel.c */
void kernel_drop_miss(struct inodes *inodes, const struct place *place);

/* misses.c: the name may be about to appear, by no call of the kernel's. */
void miss_revoke(struct inodes *inodes, const struct place *place);

/* direct.c: what the origin had under a direct file's name. Returns whether it is that file. */
bool learn_direct_name(struct inodes *inodes, struct entry *entry, const struct origin_stat *st,
                       int64_t time);

/* fresh.c */
void place_note_answer(struct inodes *inodes, const struct place *place, int64_t time);

/* reap.c: starts a log afresh that nobody has open. */
void entry_renew_log(struct inodes *inodes, struct entry *entry);

/* packed.c */

/* Whether the entry is as an archive has it; and whether that archive is at the origin too. */
static inline bool packed_now(const struct entry *entry)
{
    return entry->flags & ENTRY_PACKED;
}
bool packed_durably(struct inodes *inodes, const struct entry *entry);
/* Whether the origin's file is what `unpack` would make of the entry, or would keep. */
bool packed_yields_to(const struct entry *entry, const struct origin_stat *st);
/* Points the source at the entry's place in its archive. Returns the entry that has the bytes. */
uint64_t packed_source(struct cache *cache, const struct entry *entry, struct source *source);
