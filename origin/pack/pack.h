/* Packs: plain tar files at the origin, each of which holds many small files and ends with an
 * index. A pack never changes once it has its name, so a directory of packs is a log, and needs no
 * lock. docs/packs.md has the format.
 *
 * A view shows what the packs of one directory, its top, hold together. It knows nothing of the
 * ordinary files beside them. A batch writes one new pack. Paths are relative to the top, which is
 * "". Calls block, return a negative errno as those of origin.h do, and put what more they know in
 * origin_detail(). Arguments stay the caller's. The store's lock guards it and its views, and is
 * never held across a call to the origin or a callback. One thread at a time uses a batch.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "origin/origin.h"

#define PACK_MEMBER_MOST (UINT64_C(64) << 20)

/* Whether a file of that name in a top is a pack. */
bool pack_is_name(const char *name);
/* Whether it is one that a merge is still writing, or has left behind. */
bool pack_is_unfinished(const char *name);
/* A name for a pack that `host` makes at `wall` nanoseconds. The caller frees it. */
char *pack_name(const char *host, int64_t wall);

/* The store: what has been read of the packs of one origin, which it borrows. It uses `stat`,
 * `list` and `read`, and `hold` where there is one. */

struct pack_store;

/* Keeps `budget` bytes. With `versioned`, reads of a held pack name its version too, as a cache
 * below may need; at a directory that costs a request more. */
struct pack_store *pack_store_new(struct origin *origin, uint64_t budget, bool versioned);
void pack_store_limit(struct pack_store *store, uint64_t budget);
/* After all its views. */
void pack_store_free(struct pack_store *store);

/* Views. While a pack is cut, damaged or foreign, lookups and listings give -EIO and name it, since
 * it may have changed any name. Another user's pack that may not be read is left out, with a
 * warning. So is a record that its pack's owner had no right to make. */

struct pack_view;

/* Names one record for ever, whichever pack holds it by now. */
struct pack_ref {
    uint64_t pack;
    uint32_t number;
};

/* A file, symlink or directory. It owns no memory. A rename, link, change of attributes or merge
 * keeps the id and stamp of its version. A file that `stagefs pack` took keeps its id, with no
 * stamp. */
struct pack_entry {
    struct origin_stat st;
    bool conflict; /* it lost its name to another, and is shown as NAME.conflict-packed-HEX */
    bool disputed; /* it kept its name against such a one */
    bool by_clock; /* from a pack of format 1, whose time is its ctime */
    bool implied;  /* a directory that such a pack only mentions: its attributes are made up */

    /* Where its bytes are. */
    struct pack_ref content;
    uint64_t sum;
    uint32_t author;
};

typedef int pack_entry_fn(void *context, const char *name, const struct pack_entry *entry);

struct pack_view_counts {
    uint64_t packs;      /* at the origin */
    uint64_t unreadable; /* of those, other users' that are left out */
    uint64_t generation; /* grows whenever a refresh finds other packs */
};

/* It is empty until the first refresh. `top` is relative to the origin's root. */
struct pack_view *pack_view_new(struct pack_store *store, const char *top);
void pack_view_free(struct pack_view *view);
/* Lists the top, and reads the end of each pack that is new. `other`, which may be NULL, is given
 * the names that are no packs. -ENOENT if there is no top, and the view is then empty. A faulty
 * pack does not fail this call, and is tried again by the next. */
int pack_view_refresh(struct pack_view *view, origin_name_fn *other, void *context);
struct pack_view_counts pack_view_counts(struct pack_view *view);
/* Removes the packs of the last refresh, in an order that brings nothing back if it is interrupted.
 * -ENOTEMPTY if they still hold something, or one may not be read. */
int pack_view_remove_empty(struct pack_view *view);

/* These ask the origin only for parts of packs, and refresh by themselves if one has gone. The top
 * itself can be listed, but not looked up. A listing may repeat names after such a refresh. */
int pack_lookup(struct pack_view *view, const char *path, struct pack_entry *entry);
int pack_list(struct pack_view *view, const char *path, pack_entry_fn *each, void *context);
int pack_readlink(struct pack_view *view, const char *path, char **target);
/* Gives checked bytes only, whatever has become of the entry's name; -ESTALE once a merge has
 * dropped them. Their neighbours are fetched too, and more of them while reads go forward. */
int pack_read(struct pack_view *view, const struct pack_entry *entry, uint64_t offset,
              uint64_t size, origin_sink_fn *sink, void *context);
/* 1 if a merge has dropped them. A name that was given to them too late is then not shown. */
int pack_was_dropped(struct pack_view *view, struct pack_entry entry);
/* -EPERM if the member may not get that mode and owner, since other users' packs would go on
 * showing it, or their records in it would cease to count. Batches refuse the same. */
int pack_may_close(struct pack_view *view, const char *path, const struct version *version);

/* Batches. Each change is checked against the view as it was at the batch's start, with the batch's
 * earlier changes, and gives the errors of the origin's call of that name. One that fails leaves
 * the batch as it was; an error of the archive's own comes again from pack_batch_finish(). A parent
 * must be a directory in the packs, so make one for an ordinary directory too. `entry`, which may
 * be NULL, gets what a lookup will give. Members lie in the order of the calls. */

struct pack_batch;

/* Writes to `fd`, which is empty and stays the caller's. `uid` and `gid` are those that the pack
 * will have at the origin. A member has another owner only in a pack of root's. */
int pack_batch_new(struct pack_view *view, int fd, uint32_t uid, uint32_t gid,
                   struct pack_batch **batch);
int pack_batch_lookup(struct pack_batch *batch, const char *path, struct pack_entry *entry);
/* A file with `size` bytes, or a symlink with that target. Of `attrs`, mode, uid, gid and mtime
 * count, whatever `set` says. -ESTALE if `path` holds anything but `replaces`. */
int pack_batch_put(struct pack_batch *batch, const char *path, const struct origin_attrs *attrs,
                   const void *bytes, size_t size, const struct version *replaces,
                   struct pack_entry *entry);
/* Directories that two nodes make under one name are one directory. */
int pack_batch_mkdir(struct pack_batch *batch, const char *path, const struct origin_attrs *attrs,
                     struct pack_entry *entry);
/* These three copy a file's bytes only if they are in another user's pack, or in one that some of
 * its new readers may not read. Attributes change under all the names of a file. */
int pack_batch_link(struct pack_batch *batch, const char *from, const char *to,
                    const struct version *replaces, struct pack_entry *entry);
int pack_batch_rename(struct pack_batch *batch, const char *from, const char *to,
                      const struct version *replaces, struct pack_entry *entry);
int pack_batch_setattr(struct pack_batch *batch, const char *path, const struct origin_attrs *attrs,
                       struct pack_entry *entry);
int pack_batch_remove(struct pack_batch *batch, const char *path, const struct version *seen);
/* It closes something to others that older packs let them read. The pack says so until a merge has
 * removed those. */
void pack_batch_withdraws(struct pack_batch *batch);
/* Ends the archive, and gives the mode that it must have: others may read it only if they may read
 * all that it holds. So keep private files out of a batch that others should see. The caller then
 * puts it in the top, under a pack_name(). Putting it twice does no harm, even after a merge. */
int pack_batch_finish(struct pack_batch *batch, uint32_t *mode);
void pack_batch_free(struct pack_batch *batch);

/* Rewrites this thread's user's packs without what is dead, as one archive for each set of readers,
 * which it only ever narrows. It is safe beside readers, writers and other merges. */
int pack_merge(struct pack_view *view);
/* The same, but only if one of them needs bytes that another merge is about to remove; and with
 * `withdrawals`, if one that withdraws something still waits for that. 1 if it has merged. */
int pack_settle(struct pack_view *view, bool withdrawals);

/* `stagefs pack`: the same for the origin's root, with its ordinary files. Faults are logged and
 * counted. Root acts as the directory's owner, and threads are left running, so call it once. */

struct pack_tree_options {
    const char *directory; /* its resolved path on this host; NULL for a URL */
    bool remove;           /* the ordinary files, once they are packed and verified */
    int64_t wait; /* how long those must be unchanged; if negative, as their filesystem needs */
    /* `total` is 0 while it is not known. */
    void (*progress)(const char *doing, uint64_t done, uint64_t total);
};

struct pack_tree_counts {
    uint64_t packed, bytes; /* files and symlinks */
    uint64_t present;       /* packed already */
    uint64_t left;          /* stay ordinary */
    uint64_t removed;
    uint64_t merged, packs; /* archives that were replaced, and that are there now */
    uint64_t failed;
};

struct pack_tree_counts pack_tree(struct origin *origin, const struct pack_tree_options *options);

/* Restores the files of packs. Nothing is written outside the target: a member's path is walked one
 * component at a time, and no symlink is followed. Faults are logged and counted, and the other
 * members go on. Root reads, restores and removes each pack as its owner, so the caller has one
 * thread.
 */

struct unpack_options {
    const char *into; /* made if need be; NULL: each pack's own directory */
    bool remove;      /* the packs, once all their files are durable */
};

struct unpack_counts {
    uint64_t packs, restored;
    uint64_t present; /* there already, from an earlier run */
    uint64_t newer;   /* left out, because the file that is there is newer */
    uint64_t failed;
};

/* Each of the NULL-terminated `paths` is a pack, or a directory to search for packs. */
struct unpack_counts unpack(char **paths, const struct unpack_options *options);
