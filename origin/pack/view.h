/* What a set of packs means: which records are in force, and what each name shows. The store's lock
 * guards a view. A snapshot does not change, so its users need no lock.
 */
#pragma once

#include <limits.h>

#include "origin/pack/archive.h"
#include "util/cleanup.h"

#define CONFLICT_SUFFIX ".conflict-packed-"

/* Who may change the names of a directory. */
struct rights {
    uint32_t mode, uid, gid;
};

struct snapshot {
    struct pack_store *store;
    char *top;
    struct archive **all;    /* by name */
    struct archive **active; /* those that count: whole, readable, and not merged into another */
    struct archive **merged; /* of those, the last parts of merges */
    size_t count, active_count, merged_count;
    char *fault;
    uint64_t depth;
    bool moved;
    struct rights top_rights;
    bool guests; /* a pack's owner is neither root nor the top's */

    /* Under the lock. */
    unsigned refs;
    struct map ordinary; /* with guests: the rights of the ordinary directories, by id */
    struct map steps;    /* see steps.c */
};

struct pack_view {
    struct pack_store *store;
    struct snapshot *snapshot;
    uint64_t generation;
    bool refreshing;
    struct snapshot *partial; /* of the thread that refreshes */
};

/* Records that are not in a pack yet. */
struct overlay {
    struct archive archive; /* only its owner and id */
    struct map directories; /* of struct shelf, by parent */
    struct map steps;       /* in place of the snapshot's */
};

struct shelf {
    struct record **records; /* by name */
    size_t count;
};

/* A record, and the archive that it was found in. */
struct row {
    struct record *record;
    struct archive *archive;
    bool live;   /* in force: nothing has replaced it */
    int showing; /* which of its key's items stands for it, or -1 */
};

/* A name that is shown. */
struct item {
    struct record record; /* with the attributes that count; it points into its row's */
    struct archive *archive;
    bool conflict, disputed;
    char name[NAME_MAX + 1];
};

/* All that the packs have under one key. */
struct group {
    struct row *rows;
    struct item *items;
    size_t count, item_count;
};

/* A directory on the way. */
struct step {
    struct record *record; /* NULL for the top */
    char *path;
    uint64_t id;
    uint32_t author;
    struct rights rights;
    bool ordinary; /* those are the rights of an ordinary directory of that path */
    bool anchored; /* by the overlay */
};

/* A place in the tree. Set the first two, and begin with walk_to(). */
struct walk {
    struct snapshot *snapshot;
    struct overlay *overlay; /* may be NULL */
    struct step *steps;
    size_t depth;
    unsigned searched; /* directories that were looked into to see whether they are empty */
};

#define auto_group __attribute__((cleanup(group_clear))) struct group
#define auto_walk __attribute__((cleanup(walk_clear))) struct walk

static inline uint32_t author_of(const struct archive *archive)
{
    return archive->st.version.uid;
}

/* scan.c */

void group_clear(struct group *group);
/* Takes a copy, and adds its alias. */
struct record *overlay_add(struct overlay *overlay, const struct record *record);
void overlay_clear(struct overlay *overlay);

struct range {
    uint64_t parent;
    const char *name;
    enum {
        RANGE_KEY,
        RANGE_PREFIX,
        RANGE_ALL
    } kind;
};

/* May take the group's rows. Anything but 0 ends the scan, and is its result. */
typedef int group_fn(void *context, struct group *group);

int scan(const struct snapshot *snapshot, struct overlay *overlay, struct range range,
         group_fn *each, void *context);
/* `group` is empty, and stays so if there is no such key. */
int scan_key(const struct snapshot *snapshot, struct overlay *overlay, uint64_t parent,
             const char *name, struct group *group);
/* Sets `live`. With `sticky`, the directory's rights, nobody replaces what is another's. */
void group_settle(const struct snapshot *snapshot, struct group *group,
                  const struct rights *sticky);
/* The record's owner, as far as its archive can vouch for that. */
uint32_t owner_of(const struct record *record, const struct archive *archive);

/* aliases.c */

/* The live records of an object that have an alias. */
int aliases_find(const struct walk *walk, uint64_t object, struct group *found);

struct placement {
    bool contested; /* records give the directory several places */
    bool elsewhere; /* and this is not the one where it is shown */
    bool named;     /* it has not been removed, though an anchor may be what shows it */
    uint32_t moves; /* the most that any of its records has */
};

int aliases_place(const struct walk *walk, const struct row *row, struct placement *placement);

/* steps.c: the directories that walks have been through. Each pack that puts something in a
 * directory has a record of it, so finding one again would take a look at them all. */

/* Takes the step to that name if it is known. */
bool steps_recall(struct walk *walk, const char *name);
/* The walk's last. */
void steps_remember(const struct walk *walk);
void steps_forget(struct map *steps);

/* resolve.c */

/* Whether the archive's owner has a permission, given by its bit for others. */
bool rights_grant(const struct rights *rights, const struct archive *archive, uint32_t others_bit);
bool walk_allows(const struct walk *walk, const struct archive *archive);
/* Goes to the directory that the first `length` bytes of `path` name. */
int walk_to(struct walk *walk, const char *path, size_t length);
int walk_enter(struct walk *walk, const struct group *group, const struct item *item);
void walk_leave(struct walk *walk);
void walk_clear(struct walk *walk);
/* Finds a name of the walk's directory. Without one, `item` is NULL and `group` has its key. */
int walk_find(struct walk *walk, const char *name, struct group *group, const struct item **item);
/* Both of those. */
int walk_path(struct walk *walk, const char *path, struct group *group, const struct item **item);
typedef int item_fn(void *context, struct walk *walk, const struct group *group,
                    const struct item *item);
int walk_list(struct walk *walk, item_fn *each, void *context);
/* 1 or 0, for a directory of the walk's. */
int walk_holds_something(struct walk *walk, const struct group *group, const struct item *item);
int walk_entry(const struct walk *walk, const struct item *item, struct pack_entry *entry);

/* snapshot.c */

/* Opens the packs among the sorted `names` that `old` lacks. PACK_GONE if one is not there. After a
 * failure `partial` keeps those that were opened, for the next call. */
int snapshot_load(const struct snapshot *old, struct snapshot **partial, char **names, size_t count,
                  struct snapshot **made);
struct snapshot *snapshot_empty(struct pack_store *store, const char *top);
/* A snapshot of those packs of `whole` that are one user's. */
struct snapshot *snapshot_of_author(const struct snapshot *whole, uint32_t author);
/* The user whose packs this thread makes. */
uint32_t own_author(const struct origin *origin);
bool snapshot_has_others(const struct snapshot *snapshot, uint32_t author);
void snapshot_unref(struct snapshot *snapshot);
/* Whether a merge that is in the snapshot replaces that pack. */
bool snapshot_covers(const struct snapshot *snapshot, const struct archive *archive);
/* Whether it is a part of a merge whose last part is not there. */
bool snapshot_is_stray(const struct snapshot *snapshot, const struct archive *archive);
void snapshot_mention_strays(const struct snapshot *snapshot);
/* The packs in the order in which to remove them all, for the caller to free. */
struct archive **snapshot_removal_order(const struct snapshot *snapshot);

/* content.c */

/* The RECORD_CONTENT of one user's packs, for the caller to free; -ESTALE if they have none. */
int content_find(const struct snapshot *snapshot, uint32_t author, struct pack_ref content,
                 struct row *found);
/* Whether it is of a file whose bytes are in another archive. */
bool record_borrows(const struct record *record, const struct archive *archive);
/* 1 if a merge has left it out, and the packs that had it are gone. */
int content_was_dropped(const struct snapshot *snapshot, uint32_t author, struct pack_ref content);
int content_read(const struct snapshot *snapshot, const struct pack_entry *entry, uint64_t offset,
                 uint64_t size, origin_sink_fn *sink, void *context);
/* All of a file, for the caller to free. */
int content_load(const struct snapshot *snapshot, const struct record *record, uint32_t author,
                 void **bytes);

/* view.c */

struct snapshot *view_snapshot(struct pack_view *view);
/* Calls `run` until no pack has gone under it, and turns the faults of packs into -EIO. */
int view_run(struct pack_view *view, int (*run)(void *context, struct snapshot *snapshot),
             void *context);
