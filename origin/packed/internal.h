/* Between the files of the origin that shows packs. */
#pragma once

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/stat.h>

#include "origin/pack/pack.h"
#include "origin/packed/packed.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/map.h"
#include "util/text.h"

#define ANY_AGE INT64_MIN
#define MANY_PACKS 100 /* in one directory: they should be merged */

struct packed {
    struct origin origin;
    struct origin_ops ops;
    struct origin *inner;
    const struct rules *rules;
    struct pack_store *store;
    char host[HOST_NAME_MAX + 1];
    char temporary[48]; /* the name under which this mount writes a pack */
    int64_t opened;     /* by the wall clock */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct map folders;           /* the hash of a path -> the first of its folders */
    TAILQ_HEAD(, folder) by_use;  /* the least recent first */
    uint64_t weight, most_weight; /* of the folders, in bytes */
};

static inline struct packed *packed_of(struct origin *origin)
{
    return (struct packed *)origin;
}

static inline uint64_t key_of(const char *text, size_t size)
{
    return text_hash(0, text, size) | 1;
}

/* An error after the change itself leaves its outcome open. */
static inline int unsure(int rc)
{
    if (rc && !*origin_detail()->text)
        why_set(origin_detail(), rc, "%s", strerror(-rc));
    return rc ? -EIO : 0;
}

/* Whom this thread acts as. */
static inline uint32_t own_uid(void)
{
    return origin_user ? origin_user->uid : geteuid();
}

static inline bool user_has_group(gid_t gid)
{
    if (!origin_user)
        return gid == getegid() || group_member(gid);
    for (uint32_t i = 0; i < origin_user->group_count; i++)
        if (origin_user->groups[i] == gid)
            return true;
    return gid == origin_user->gid;
}

/* folder.c: the ordinary directories of trees, as they were last listed */

enum presence {
    ABSENT = 1,
    UNKNOWN, /* the inner origin must be asked */
    DIRECTORY,
    OTHER
};

static inline enum presence presence_of(uint32_t type)
{
    return !type ? UNKNOWN : S_ISDIR(type) ? DIRECTORY : OTHER;
}

struct listing {
    int64_t began, ended;
    int64_t lost_packs; /* the end of the last one that found some gone */
    uint64_t packs;
    size_t names;
    int refusal; /* why it could not be listed, or 0 */
};

struct folder {
    /* These never change. */
    struct packed *packed;
    char *path;
    struct pack_view *view;
    bool top; /* of a rule */

    /* The rest is folder.c's. */
    struct folder *next;
    TAILQ_ENTRY(folder) by_use;
    unsigned users;
    struct listing listing;
    struct map names;     /* the hash of an ordinary name -> enum presence */
    struct map meanwhile; /* what this node has changed during the listing that is under way */
    bool listed, lists, outdated, writes, has_litter;
    uint64_t writings;
    /* Another user may see more than the one who listed it. */
    bool partial;
    const struct origin_user *user;
};

struct folder *folder_get(struct packed *packed, const char *path, size_t length);
void folder_put(struct folder *folder);
void folders_free(struct packed *packed);
/* Lists it, unless a listing that began at `since` or later has. -ENOENT if it is no directory. */
int folder_refresh(struct folder *folder, int64_t since, struct listing *listing);
/* The same, and `each` gets the ordinary names. */
int folder_list(struct folder *folder, int64_t since, origin_name_fn *each, void *context,
                struct listing *listing);
struct listing folder_listing(struct folder *folder);
enum presence folder_has(struct folder *folder, const char *name, size_t length);
/* This node has changed the ordinary name `path`, or with UNKNOWN may have. */
void folders_note(struct packed *packed, const char *path, enum presence presence);
/* Whatever is at `path` or below it must be listed again. */
void folders_outdate(struct packed *packed, const char *path);
/* One thread at a time writes a pack in it. */
void folder_begin_writing(struct folder *folder);
void folder_end_writing(struct folder *folder);
/* Removes what an interrupted writing of this mount has left. */
int folder_tidy(struct folder *folder);

/* `path` from the folder on. */
static inline const char *folder_relative(const struct folder *folder, const char *path)
{
    path += strlen(folder->path);
    return path + (*path == '/');
}

/* way.c: where a path lies */

/* How recent the listings must be: of the folders that hold packs or are to, and of the others. */
struct ages {
    int64_t packs, others;
};

#define AS_KNOWN ((struct ages){ANY_AGE, ANY_AGE})

static inline struct ages ages_since(int64_t time)
{
    return (struct ages){time, time};
}

struct way {
    struct packed *packed;
    const char *path;
    bool in_tree;
    struct folder **folders; /* those that exist above it, from the tree's top down */
    size_t count;
    bool direct;            /* the last of them is its parent */
    enum presence ordinary; /* of the path itself */
    bool overtaken;         /* a name that a listing had shown is gone */
    int64_t as_of;
};

struct member {
    struct folder *folder; /* whose packs have it; it lasts as long as the way */
    struct pack_entry entry;
};

void way_close(struct way *way);
#define auto_way __attribute__((cleanup(way_close))) struct way

/* Start with a zeroed way, or one that is to be found again. `path` must outlive it. */
int way_find(struct packed *packed, const char *path, struct ages ages, struct way *way);
int way_tidy(const struct way *way);
/* `stagefs pack` publishes before it removes. So to rely on what a folder lacks, the packs above it
 * must be listed after it. `below` is the end of a further folder's listing, or ANY_AGE. */
int way_confirm(struct way *way, int64_t below);
/* -ENOENT if no pack has the path. It may be hidden. */
int way_member(const struct way *way, struct member *member);
/* The same for one of the directories on the way, by the length of its path. */
int way_directory(const struct way *way, size_t length, struct member *member);
/* The same, but `member->folder` is NULL if there is none, and *hidden says whether an ordinary
 * name hides it. */
int way_occupant(const struct way *way, struct member *member, bool *hidden);
/* The folder whose packs get a new name. */
struct folder *way_home(const struct way *way);
/* A directory in a tree may be ordinary, packed or both in turn, so it has no id of its own. */
void way_describe(const struct way *way, struct origin_stat *st);

/* read.c */

int packed_stat(struct origin *origin, const char *path, struct origin_stat *st);
int packed_readlink(struct origin *origin, const char *path, char **target);
int packed_list(struct origin *origin, const char *path, origin_name_fn *each, void *context);
int packed_read(struct origin *origin, const char *path, const struct version *version,
                uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context);
int packed_xattrs(struct origin *origin, const char *path, struct origin_xattrs *xattrs);
int packed_acls(struct origin *origin, const char *path, struct origin_xattrs *acls);
int packed_access(struct origin *origin, const char *path, int mask);
int packed_hold(struct origin *origin, const char *path, const struct version *version,
                struct origin_file **result);
int packed_read_held(struct origin_file *file, const struct version *version, uint64_t offset,
                     uint64_t size, origin_sink_fn *sink, void *context);
int packed_stat_held(struct origin_file *file, struct origin_stat *st);
void packed_let_go(struct origin_file *file);

/* readers.c */

/* Who may read something, beside its owner: with S_IROTH all, with S_IRGRP alone its group. */
struct readers {
    uint32_t bits, gid;
};

#define EVERYONE ((struct readers){S_IRGRP | S_IROTH})

/* Which of those may read a file with that mode, or what is in such a directory. */
struct readers readers_within(struct readers above, uint32_t mode, uint32_t gid);
struct readers readers_common(struct readers a, struct readers b);
bool readers_include(struct readers all, struct readers some);
bool version_closes(const struct version *was, const struct version *now);
/* Without the rights to read and search that the ACLs deny to some of the group or the others. */
uint32_t mode_under_acls(uint32_t mode, const struct origin_xattrs *acls);
/* The caller frees them. */
int ordinary_acls(struct origin *inner, const char *path, struct origin_xattrs *acls);
/* A stat with such a mode. `has_acls` may be NULL. */
int ordinary_rights(struct origin *inner, const char *path, struct origin_stat *st, bool *has_acls);

/* closing.c: call these before the way's path gets new attributes as an ordinary name, is written
 * as an ordinary file, or its members go because it has moved to the ordinary name `to`. */

int closing_set(const struct way *way, const struct origin_attrs *attrs);
int closing_write(const struct way *way, const struct origin_attrs *attrs);
int closing_move(const struct way *way, uint32_t type, const char *to);
/* Only says whether other users' packs allow that. */
int closing_may_move(const struct way *way, uint32_t type, const char *to);

/* draft.c: one new pack */

/* Its user fills in the first field, and zeroes the rest. */
struct draft {
    struct packed *packed;
    struct folder *folder; /* once it is open */
    struct pack_batch *batch;
    int fd;
    size_t count; /* of the changes in it */
    struct readers readers;
    bool withdraws; /* one of them takes something from those who could read it */
    bool removes;
    struct map parents; /* the hash of a path -> see draft.c */
};

/* It then has the folder to itself. */
int draft_open(struct draft *draft, struct folder *folder);
/* Both ways, of which one may be NULL, lead through the draft's folder. -EAGAIN if the change
 * belongs in another pack, which is never so for the first. */
int draft_add(struct draft *draft, struct origin_change *change, const struct way *from,
              const struct way *to, struct pack_entry *entry);
/* Afterwards the folder's view has the pack, and older ones no longer show what it closes. */
int draft_publish(struct draft *draft);
void draft_close(struct draft *draft);
/* Does the latter for packs that an earlier draft has left. */
int draft_finish(struct folder *folder);

/* batch.c */

int packed_batch(struct origin *origin, struct origin_batch *batch);
/* Makes one change with a pack of its own, and returns its result. With a folder, it is made in
 * that one's packs, whatever hides it. `put`, which may be NULL, is told before that is published.
 */
int batch_of_one(struct packed *packed, struct origin_change *change, struct folder *folder,
                 struct origin_put *put);
/* The same for a record alone: an ordinary directory of its name does not follow it. */
int batch_for_hidden(struct packed *packed, struct origin_change *change, struct folder *folder);
/* An ordinary file has come to hide a member that its writer had not seen. Unless their bytes are
 * equal, the member gets a name beside it, and *contested is set. */
int batch_uncover(const struct way *way, const struct member *member, bool *contested);

/* ordinary.c: making ordinary names in a tree */

/* Makes the directories above the path that only packs have. */
int ordinary_parents(const struct way *way);
/* And the path itself. */
int ordinary_directory(const struct way *way);
/* Gives its attributes to the last of them, if its making was interrupted. */
int ordinary_finish(const struct way *way);
/* Writes what the origin shows at `from` as the ordinary name `to`; a directory comes empty, and
 * open to its owner. */
int ordinary_copy(struct packed *packed, const char *from, const struct origin_stat *source,
                  const char *to, struct origin_stat *st);
/* The path that such a copy is written under first. The caller frees it. */
char *ordinary_temporary(const struct packed *packed, const char *to);
/* All that a copy takes from its source's stat. */
struct origin_attrs attrs_of(const struct origin_stat *st);

/* change.c */

int packed_open_direct(struct origin *origin, const char *path, uint64_t id, int access,
                       struct origin_direct **file);
int packed_mkdir(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                 struct origin_stat *st);
int packed_put(struct origin *origin, struct origin_put *put, struct origin_stat *st);
int packed_append(struct origin *origin, struct origin_append *append, struct origin_stat *st);
int packed_edit(struct origin *origin, struct origin_edit *edit, struct origin_stat *st);
int packed_rewrite(struct origin *origin, const struct origin_put *put, uint64_t keep,
                   struct origin_stat *st);
int packed_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
                  const struct version *replaces, struct origin_stat *st);
int packed_remove(struct origin *origin, const char *path, uint32_t type,
                  const struct version *seen);
int packed_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                   struct origin_stat *st);
int packed_finish(struct origin *origin, const char *path, const struct version *replaces);

/* copy.c: members leave their packs' directory as copies */

/* 1 if there is a pack in the ordinary directory, or in one below it. */
int copy_finds_packs(struct packed *packed, const char *directory);
int packed_copy(struct origin *origin, const char *from, const char *temporary, int64_t *began,
                struct origin_stat *st);
int packed_remove_copied(struct origin *origin, const char *from, const char *to, int64_t began);
int packed_abandon(struct origin *origin, const char *path, const char *temporary);
