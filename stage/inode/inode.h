/* Inodes: entries as the stage sees them. That is their names here, their rules, how fresh they
 * are, what the origin's answers mean for them, what the kernel has cached, and open files.
 *
 * The stage owns `struct inodes`. An open file belongs to those who hold it, and ends with the last
 * of them. The lock guards both. Bytes move without it, under the open file's own lock, and nobody
 * who holds that one takes the stage's. With a permit, a read or a write does not take the stage's
 * at all. Nothing here waits for the origin.
 */
#pragma once

#include "cache/cache.h"
#include "stage/core/core.h"

struct inodes;
struct open_file;

/* What the modules above are told, and asked. All run under the lock. */
struct inode_events {
    /* Its bytes are about to change: put the entry. `call` may be NULL. */
    void (*written)(void *context, struct call *call, struct entry *entry);
    /* By a writer. It has ENTRY_WRITING while others are left. */
    void (*closed)(void *context, const struct entry *entry);
    /* More marks have passed for closes_known(). */
    void (*closes_known)(void *context);
    /* News from the origin has changed it. This may free it. */
    void (*learned)(void *context, uint64_t ino);
    void (*conflict)(void *context, uint64_t ino, const char *path, const char *text);
    bool (*unflushed)(void *context, uint64_t ino);
    /* The kernel has added to a body by itself. */
    void (*grew)(void *context);
    void (*entry_added)(void *context);
    void *context;
};

struct inodes *inodes_new(struct core *core, const struct inode_events *events);

/* Bytes that the cache's totals lack. */
struct inode_usage {
    uint64_t unmeasured; /* that open bodies may have grown by */
    uint64_t incoming;   /* of fetches in progress */
};

struct inode_usage inodes_usage(const struct inodes *inodes);

/* Entries */

/* With the size and mtime of an open body. */
bool entry_load(struct inodes *inodes, uint64_t ino, struct entry *entry);
/* A new entry of the caller's, without a name. */
struct entry entry_new(struct inodes *inodes, uint32_t mode, uid_t uid, gid_t gid);
/* Frees as much of the entry as nothing needs any more. */
void entry_reap(struct inodes *inodes, uint64_t ino);
/* Closes what a dead daemon had open, and trusts nothing that it knew of the origin. Puts it. */
void entry_take_over(struct inodes *inodes, struct entry *entry);
void entry_stat(struct inodes *inodes, const struct entry *entry, struct stat *st);

/* Gives a name here to the entry, or takes one from it; the caller puts the entry. */
void entry_name(struct cache *cache, struct entry *entry, const struct place *place);
void entry_unname(struct cache *cache, struct entry *entry, const struct place *place);
/* Gives it that name at the origin. From then on a task revokes the lease on its attributes. */
void entry_name_there(struct inodes *inodes, uint64_t ino, const struct place *place);
bool entry_is_there(struct cache *cache, uint64_t ino);
bool entry_has_children(struct cache *cache, uint64_t dir, enum side side);
/* The entry at a path here, as far as the cache knows; or 0. */
uint64_t entry_at(struct cache *cache, const char *path);

/* Rules, and the names that stagefs makes itself */

#define HIDDEN_PREFIX ".stagefs-"
#define CONFLICT_MARK ".conflict-"

struct rule place_rule(const struct core *core, const struct place *place, bool dir);
/* The rule of one name of the entry. */
/* Whether a file of that name would be taken for a pack. */
bool place_is_for_pack(const struct core *core, const struct place *place);
struct rule link_rule(const struct core *core, const struct entry *entry,
                      const struct place *place);
/* The rule of the name that leaves soonest; for a removed entry, that of its name there. */
struct rule entry_rule(const struct core *core, const struct entry *entry);
/* Whether locks are taken at the origin. They belong to its inode, which a flush must then keep. */
static inline bool rule_locks_at_origin(const struct core *core, const struct rule *rule)
{
    return rule->kind == RULE_THROUGH && core->config.origin &&
           core->config.origin->ops->open_direct;
}

/* Whether an existing file is overwritten in place. */
static inline bool rule_overwrites(const struct core *core, const struct rule *rule)
{
    return rule->inplace || rule_locks_at_origin(core, rule);
}

/* Whether this is a temporary of any stagefs mount: .stagefs-IDENTITY-NUMBER.tmp */
bool name_hidden(const char *name);

/* Sources: where an entry's gaps are read from */

struct source {
    char *path; /* the caller's to free; NULL: nowhere any more */
    struct version version;
    bool any_version;
    bool whole;  /* it can be read only in one piece */
    bool member; /* it is part of another file, from `base` on */
    uint64_t base;
    struct pieces pieces; /* that patch it, but for their path */
};

/* What a spilled copy has been patched with, at an origin that cannot change a file. This is the
 * stored format of BLOB_PIECES. */
struct patches {
    uint64_t count;
    uint64_t bytes; /* that they and the copy take at the origin */
};

struct patches patches_of(struct cache *cache, uint64_t ino);
void patches_set(struct cache *cache, uint64_t ino, struct patches patches);

struct source source_of(const struct core *core, const struct entry *entry);
/* The gaps are in that version at `path` from now on, until the entry has a copy of its own. */
void source_set_base(struct cache *cache, uint64_t ino, const char *path,
                     const struct version *version);
bool source_has_base(struct cache *cache, uint64_t ino);
void source_forget_base(struct cache *cache, uint64_t ino);
/* Whether any part may be read from the origin's copy of this very file, at any time. */
bool source_is_plain(const struct entry *entry);

/* Roughly how many of the bytes that are not fetched are holes. */
uint64_t sparse_bytes(struct cache *cache, const struct entry *entry);
void sparse_learn(struct cache *cache, const struct entry *entry, const struct origin_stat *st);

/* Entries that release 200f509 has packed. They need no flush, and are fetched from their archive.
 */

/* The archive that the entry was last put in, or 0. */
uint64_t packed_archive(struct cache *cache, uint64_t ino);
/* A directory that exists only in archives cannot be renamed. */
bool packed_in_place(const struct entry *entry);
/* Members refer to an archive's entry, so it is never evicted. */
bool packed_into(const struct entry *entry);

/* Freshness: since when the origin must have been asked, and when it was */

int64_t rule_ttl(const struct core *core, const struct rule *rule);
/* What the call's task demands, what the TTL does, and both. */
int64_t fresh_for_task(const struct call *call, const struct rule *rule);
int64_t fresh_for_ttl(const struct core *core, const struct call *call, const struct rule *rule);
int64_t fresh_since(const struct core *core, const struct call *call, const struct rule *rule);
/* Whether a task needs news of this entry from after its own start. */
bool entry_concerns_tasks(const struct entry *entry, const struct rule *rule);
/* Whether an entry is one that the origin decides. */
bool entry_follows_origin(struct inodes *inodes, const struct entry *entry);
/* Whether the origin may come to have a directory without this node making it. */
bool entry_may_reappear(const struct entry *entry);
uint64_t place_hash(const struct place *place);
/* When the origin last answered about that name, or LONG_AGO. */
int64_t place_asked(struct inodes *inodes, const struct place *place);
void place_forget_answer(struct inodes *inodes, const struct place *place);
/* Since when the origin is known to lack a name that the cache lacks. */
int64_t known_absent(struct inodes *inodes, const struct entry *dir, const struct place *place);

/* What the origin's answers mean for the cache */

/* The origin had `st` under that name at `time`; NULL: nothing. Returns 0, or the entry whose bytes
 * must be compared with the origin's before that can be taken in. */
uint64_t learn_stat(struct inodes *inodes, const struct place *place, const struct origin_stat *st,
                    const char *target, int64_t time);
/* The origin has something of that type (0: any) under that name. */
void learn_name(struct inodes *inodes, const struct place *place, uint32_t type);
void learn_attributes(struct entry *entry, const struct origin_stat *st);
/* Whether the entry could go on as another version of the origin's file. */
bool entry_may_follow(const struct inodes *inodes, const struct entry *entry);
/* It does so: all that is cached outside `gap` is the same in `st`. Puts it, and returns true. */
bool learn_followed(struct open_file *file, struct entry *entry, const struct origin_stat *st,
                    struct range gap, int64_t checked);
/* What has changed in the directory at the origin up to that ctime is this node's own doing. */
void learn_own_change(struct inodes *inodes, uint64_t ino, int64_t ctime);
/* The origin no longer has what the cache has seen under that name. */
void learn_gone(struct inodes *inodes, const struct place *place);
/* The same for all names of an entry. */
void learn_all_gone(struct inodes *inodes, uint64_t ino);
/* The origin may have something under that name that the cache does not know. */
void learn_unknown(struct inodes *inodes, const struct place *place);

/* Versions that cannot be trusted alone */

#define UNSETTLED_SPAN (2 * SECOND)

/* Whether the file could still change unseen at that time by the wall clock. */
bool version_unsettled(const struct core *core, const struct version *version, int64_t time,
                       bool ours);
/* The entry's version is such a one. `digest` is that of its bytes, or 0. */
void unsettled_note(struct cache *cache, const struct entry *entry, uint64_t digest);
void unsettled_clear(struct cache *cache, uint64_t ino);
/* `digest` may be NULL. */
bool unsettled_find(struct cache *cache, const struct entry *entry, uint64_t *digest);

/* ACLs */

struct acls {
    struct origin_xattrs posix; /* the caller's to free */
    bool stored;                /* they have been known at some time */
    bool inherited;             /* there is a default ACL */
    bool opaque;                /* there is one that only the origin can interpret */
    uint32_t umasked;           /* see struct origin_attrs */
};

/* Whether they belong to the entry's version, or are no older than `since`. */
bool acls_known(const struct core *core, const struct entry *entry, int64_t since);
struct acls acls_of(struct cache *cache, const struct entry *entry);
/* The origin's, asked for at `time`, when the entry's version had that stamp. */
void acls_learn(struct cache *cache, const struct entry *entry, const struct origin_xattrs *all,
                uint64_t stamp, int64_t time);
/* Gives a new entry its mode and ACLs, by the parent's default ACL or else by the umask. */
void acls_inherit(const struct core *core, const struct entry *parent, struct entry *entry,
                  uint32_t umask);
/* Sets a POSIX ACL, or with no value removes it. May change the mode; the caller puts the entry.
 * Returns whether more than that has changed, or -EINVAL. */
int acls_set(struct cache *cache, struct entry *entry, const struct xattr *xattr);
/* A chmod outranks what a new entry would inherit. */
void acls_mode_chosen(struct cache *cache, uint64_t ino);
/* The origin has made the entry with `mode`, which an inherited ACL may have decided. */
void acls_mode_inherited(struct inodes *inodes, struct entry *entry, uint32_t mode);

/* Which files are really open. A mark stands for all closes up to now. */

uint64_t closes_mark(const struct inodes *inodes);
/* Whether those have all been reported. If not, the event follows. */
bool closes_known(struct inodes *inodes, uint64_t mark);
/* Returns PARKED until the closes before the call have been, and then 0. */
int closes_await(struct inodes *inodes, struct call *call);

/* What the kernel has cached */

void kernel_connect(struct inodes *inodes, const struct kernel *kernel);
/* Describes an entry, with the lease that its rule allows. */
void kernel_describe(struct inodes *inodes, const struct entry *entry, const struct rule *rule,
                     struct found *found);
void kernel_refer(struct inodes *inodes, uint64_t ino);
void kernel_forget(struct inodes *inodes, uint64_t ino, uint64_t references);
bool kernel_knows(const struct inodes *inodes, uint64_t ino);
/* Whether programs may have seen any of its bytes. */
bool kernel_has_read(const struct inodes *inodes, uint64_t ino);
void kernel_drop_name(struct inodes *inodes, const struct place *place);
void kernel_drop_attributes(struct inodes *inodes, uint64_t ino);
/* How many of those are still on their way. Progress is signalled after the last. */
unsigned kernel_notices(const struct inodes *inodes);
/* Ends the leases on all that the origin may have changed. Call it without the lock. */
void kernel_revoke(struct inodes *inodes);

/* How long the kernel may keep a miss, which may be 0. It must then be told so. */
int64_t miss_grant(struct inodes *inodes, const struct place *place, const struct rule *rule);
/* The kernel looks the name up, so it keeps no miss for it. */
void miss_asked_again(struct inodes *inodes, const struct place *place);
/* A directory has moved, and the misses in it may be under other rules now. */
void misses_review(struct inodes *inodes);
/* Whether the kernel may still deny a name that the directory has. */
bool misses_in_doubt(const struct inodes *inodes, uint64_t dir);

/* What a new handle of a directory does with the kernel's copy of its listing. */
enum listing_use {
    LISTING_UNUSED,
    LISTING_FILLED, /* afresh */
    LISTING_USED,
    LISTING_LEFT /* to older handles */
};

/* For a listing with that hash; 0 for one that cannot be kept. */
enum listing_use kernel_use_listing(struct inodes *inodes, uint64_t dir, uint64_t hash);
bool kernel_listing_given_up(const struct inodes *inodes, uint64_t dir);

/* Open files: what is kept in memory for an entry that is open or in transfer */

#define NO_CURSOR UINT64_MAX

/* All zero for an entry that nobody holds. */
struct open_info {
    bool held;
    unsigned opens, writers;
    unsigned rewriters; /* writers that may do more than append */
    bool kept;          /* somebody wants all of the body, so none of it is evicted */
    bool filling;       /* some gap is being filled */
    bool passthrough;   /* the kernel uses the body itself */
    bool overwritten;   /* and may change any part of it, unannounced */
    bool mapped;        /* even after the last close */
    bool direct;        /* its bytes are only at the origin */
    uint64_t size;
    uint64_t cursor;   /* of the latest read, or NO_CURSOR */
    uint64_t last_dir; /* of a file without a name: near where it may spill, or 0 */
};

struct open_info open_info(const struct inodes *inodes, uint64_t ino);
/* Ends its permit to write, so that it stands still for as long as the caller has the lock. */
struct open_file *open_file_find(const struct inodes *inodes, uint64_t ino);
/* Calls `each`, which must not release any, until it returns false. */
void open_files_each(struct inodes *inodes, bool (*each)(void *context, uint64_t ino),
                     void *context);
/* Takes the next file, with `writers` or without, that may have more to evict than when it was last
 * taken: it has since been read, fetched, flushed or closed. Returns 0 after the last. */
uint64_t open_files_next_evictable(struct inodes *inodes, bool writers);
void open_file_may_evict(struct open_file *file);

struct open_file *open_file_hold(struct inodes *inodes, const struct entry *entry);
void open_file_release(struct open_file *file);
/* Each counts up by `step`, which may be negative: handles, those of them that may do more than
 * append, and those who want all of the body. */
void open_file_count_opens(struct open_file *file, int step);
void open_file_count_rewriters(struct open_file *file, int step);
void open_file_count_keepers(struct open_file *file, int step);
void open_file_set_last_dir(struct inodes *inodes, uint64_t ino, uint64_t dir);
/* An mtime that a call has set, or that the origin has chosen. */
void open_file_set_mtime(struct inodes *inodes, uint64_t ino, int64_t mtime);
void open_file_adopt_mtime(struct inodes *inodes, uint64_t ino, int64_t mtime);

/* Opens the body, or makes one that is all gap. May change and put the entry. */
int open_file_body(struct open_file *file, struct entry *entry);
/* Both put the entry. */
void open_file_add_writer(struct open_file *file, struct entry *entry);
void open_file_drop_writer(struct open_file *file, struct entry *entry);
/* The flusher knows already that this new file is dirty, so writes need not tell it. */
void open_file_created(struct open_file *file, const struct entry *entry);
/* Waits for the writes in progress, and loads the entry with them. The next counts as a change. */
void open_file_begin_flush(struct open_file *file, struct entry *entry);
/* Brings what the open bodies occupy into the cache's totals. */
void open_files_measure(struct inodes *inodes);

/* Direct files have no body and no writer, and follow the origin's file however it changes. */

/* Puts the entry. -EBUSY if it is unflushed, -EAGAIN while it is being fetched, or -EOPNOTSUPP. */
int open_file_begin_direct(struct open_file *file, struct entry *entry);
/* It has so many writers from now on. If they are `outdated`, their first change is a conflict. */
void open_file_end_direct(struct open_file *file, unsigned writers, unsigned rewriters,
                          bool outdated);
/* It had those attributes at `time`. */
void learn_direct(struct open_file *file, const struct origin_stat *st, int64_t time);
/* Waits for the kernel, which may first send writes: call it without the lock. */
void kernel_drop_pages(struct inodes *inodes, uint64_t ino);
void kernel_store_byte(struct inodes *inodes, uint64_t ino, uint64_t offset, char byte);

/* The bytes of an open file. Those that say so release the lock. */

/* A file up to this size is fetched even before a change that will be sent alone. That costs
 * little, and keeps this node's version whole whatever happens to the origin's. */
#define FETCHED_BEFORE_CHANGE (UINT64_C(128) << 10)
#define MOST_SIZE ((uint64_t)INT64_MAX)

/* Notes where a reader is, and returns whether the body is open and has no gaps. */
bool contents_seek_reader(struct open_file *file, uint64_t offset);
/* Releases the lock. */
ssize_t contents_read(struct open_file *file, void *buffer, size_t size, uint64_t offset);
/* Whether the range may change with nothing to fetch and nothing to record. */
bool contents_ready(const struct open_file *file, struct range range);
/* How much room a write there may take. */
uint64_t contents_growth(const struct open_file *file, struct range range);
/* Records that the range is about to change, and that `room` bytes may be new. */
int contents_prepare(struct open_file *file, struct range range, uint64_t room);
/* Both follow that. The first releases the lock, and gives a `permit` if the file can have one. */
ssize_t contents_write(struct open_file *file, const void *bytes, size_t size, uint64_t offset,
                       bool permit);
int contents_zero(struct open_file *file, struct range range);
/* Puts the entry. The file needs a writer. */
int contents_truncate(struct open_file *file, struct call *call, struct entry *entry,
                      uint64_t size);
/* SEEK_DATA and SEEK_HOLE. A gap counts as data. */
off_t contents_seek(struct open_file *file, uint64_t offset, int whence);
/* The end of the range's last whole line; a line too long to wait for counts as whole. */
uint64_t contents_last_line_end(struct open_file *file, struct range range);
/* Takes back what a fill has put past the end. */
void contents_trim(struct open_file *file, const struct entry *entry);
/* Makes holes of all the gaps, and puts the entry. */
int contents_give_up_gaps(struct inodes *inodes, struct entry *entry);
/* Makes gaps of the first `end` bytes, which the origin has, but for the ranges that are `kept`.
 * Those are sorted by their starts. Puts the entry. */
void contents_evict(struct open_file *file, struct entry *entry, uint64_t end,
                    const struct range *kept, size_t count);

/* Permits. A read or a write of a body without gaps gives the next ones a permit, which lasts until
 * the file is needed under the lock. Call all but the last of these without the lock. */

/* Each returns false, and has done nothing, unless the permit covers it. */
bool permit_read(struct open_file *file, void *buffer, size_t size, uint64_t offset,
                 ssize_t *result);
/* With `append`, it sets the offset. */
bool permit_write(struct open_file *file, const void *bytes, size_t size, bool append,
                  uint64_t *offset, ssize_t *result);
/* Calls `answer`, which must not take the lock. Then, if the file is large and growing, allocates
 * `size` bytes past its end. */
void permit_allocate_ahead(struct open_file *file, size_t size, void (*answer)(void *context),
                           void *context);
/* From now on all writes by permit together may take so many bytes, and allocate `ahead` or not.
 * Returns how many they have taken since the last call. */
uint64_t permit_growth(struct inodes *inodes, uint64_t bytes, bool ahead);

/* Fills: ranges with gaps whose bytes are on their way, from the origin or from a writer */

/* The filler owns it; inode/ sets its fields. */
struct fill {
    struct open_file *file;
    struct range range;
    atomic_bool cancelled; /* the range has changed, and gets no more of these bytes */
    atomic_bool written;   /* of a writer's: only the gap is still to be removed */
    struct call_list waiters;
    LIST_ENTRY(fill) of_file;
};

/* Holds the file, whose body must be open. */
void fill_begin(struct inodes *inodes, struct fill *fill, const struct entry *entry,
                struct range range);
/* Without the lock. */
int fill_store(struct fill *fill, const void *bytes, size_t size, uint64_t offset);
/* With `filled`, removes the gap. The caller then wakes the waiters, and releases the file. */
void fill_end(struct fill *fill, bool filled);
struct fill *fill_oldest(struct open_file *file);
/* Cancels all fetches, and returns once the gaps no longer change. */
void fills_stop(struct open_file *file);
/* The fill that has the start of `range`; or NULL, with the range cut short of the next one.
 * `count` is how many the file has. */
struct fill *fill_covering(struct open_file *file, struct range *range, unsigned *count);

/* Passthrough: bodies that the kernel reads and writes itself */

struct passthrough_offer {
    int flags; /* of the open */
    /* Registers a body with the kernel, and returns its positive id. May be NULL. */
    int (*back)(void *context, int fd);
    void *context;
    bool writer;
    bool kernel_may_write;
};

/* What one handle does behind the daemon's back. */
struct passthrough_use {
    bool silent;     /* it writes */
    bool overwriter; /* and may do more than append */
};

/* Whether this open would let a mapping write to the body from now on. */
bool passthrough_would_map(const struct inodes *inodes, uint64_t ino, int flags);

/* Chooses the I/O path for a new handle, and returns its id, or 0. Puts the entry. */
int passthrough_open(struct open_file *file, struct entry *entry, const struct rule *rule,
                     const struct passthrough_offer *offer, struct passthrough_use *use);
/* Returns an id that is no longer needed, or 0. */
int passthrough_release(struct open_file *file, const struct passthrough_use *use);
/* Takes in what the kernel has written to one body, or to all. */
void passthrough_look(struct inodes *inodes, uint64_t ino);
void passthrough_look_all(struct inodes *inodes);
/* Watches the body if a process still writes to it past a dead daemon, and returns whether so. */
bool passthrough_take_over(struct inodes *inodes, struct entry *entry);
/* The same question, where nothing may change. */
bool passthrough_outlives(struct cache *cache, const struct entry *entry);
bool passthrough_has_writers(const struct inodes *inodes);
