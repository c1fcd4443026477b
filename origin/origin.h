/* The origin: the one authority, behind one interface for every kind.
 *
 * Whoever opens an origin (origin/kinds/) owns it; the stage borrows it. No lock of the caller's
 * guards it: each kind, and the traffic, has its own where it needs one.
 *
 * Calls block, come from many threads at once with no lock held, and return a negative errno.
 * Paths are relative to the origin's root, which is "". No call follows a symlink: a path through
 * one, or through a file, gives -ENOENT. -ENOENT always means that the origin said so, never that
 * it could not be reached. -ESTALE always means "not the version that you expected".
 * A change that returns 0 is durable. A change that fails with a lasting error (origin_lasting),
 * -ENOENT, -EEXIST, -ENOTEMPTY or -ESTALE did not happen; after any other the caller finds out.
 */
#pragma once

#include <errno.h>
#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/statvfs.h>
#include <sys/types.h>

#include "origin/direct.h"
#include "util/log.h"
#include "util/version.h"

/* From a link, rename or setattr, which did not happen: the file is in a pack, and the change needs
 * an ordinary one. Put it first. */
#define ORIGIN_PUT_FIRST (-EMEDIUMTYPE)

/* What a kind of origin can hold or do. */
enum origin_can {
    ORIGIN_WRITE = 1 << 0,
    ORIGIN_SYMLINKS = 1 << 1,
    ORIGIN_HARD_LINKS = 1 << 2,
    ORIGIN_SPECIAL_FILES = 1 << 3,
    ORIGIN_MODES = 1 << 4,    /* keeps modes */
    ORIGIN_MTIMES = 1 << 5,   /* keeps the mtime that it is given */
    ORIGIN_OWNERS = 1 << 6,   /* keeps owners and groups */
    ORIGIN_XATTRS = 1 << 7,   /* has `xattrs` */
    ORIGIN_APPEND = 1 << 8,   /* has `append` */
    ORIGIN_PATCH = 1 << 9,    /* has `patch` */
    ORIGIN_DISCARD = 1 << 10, /* holds nothing: changes succeed unchecked, and nobody asks it */
    ORIGIN_PARTIAL_LISTS = 1 << 11, /* a name that a listing lacks may still be there */
    ORIGIN_INPUTS = 1 << 12, /* has a manifest's files, so it is asked even with ORIGIN_DISCARD */
    ORIGIN_POSIX_ACLS = 1 << 13,  /* its root can have POSIX ACLs */
    ORIGIN_OPAQUE_ACLS = 1 << 14, /* or ACLs that only it can interpret: NFSv4, GPFS */
    ORIGIN_WEAK_STAMPS = 1 << 15, /* its stamps may follow from size and whole seconds alone */
    ORIGIN_SUBDIRS = 1 << 24,     /* a put's temporary may lie in a subdirectory */
    ORIGIN_TREES = 1 << 25 /* renames a directory cheaply, knows `unseen`, and has `abandon` */
};

struct origin_stat {
    struct version version; /* an origin without owners gives the daemon's own ids */
    int64_t ctime;
    uint64_t rdev;
    uint64_t unallocated; /* how much less than its size it occupies, as with holes */
    bool fixed;     /* an input, or a directory on the way to one: cannot be moved or removed */
    bool whole;     /* read in one call, and good only if that succeeds: a checksum, or no ranges */
    bool contested; /* after a change: another node's has met it, and both versions are kept */
};

/* Extended attributes of the user namespace, packed: for each, the name, a NUL, the value's size
 * as a native uint32_t, and the value. */
struct origin_xattrs {
    char *bytes;
    size_t size;
};

struct xattr {
    const char *name, *value;
    uint32_t size;
};

/* Start with a zeroed `xattr`. A record that is cut short ends the list. */
bool xattr_next(const struct origin_xattrs *all, struct xattr *xattr);
bool xattr_find(const struct origin_xattrs *all, const char *name, struct xattr *xattr);
void xattr_append(struct origin_xattrs *all, const struct xattr *xattr);

/* ACLs are packed in the same way, under these names. The last has no value: it says that the file
 * has an ACL of another kind, which says more than its mode. */
#define ACL_ACCESS "system.posix_acl_access"
#define ACL_DEFAULT "system.posix_acl_default"
#define ACL_OPAQUE "opaque"

/* Whom a root daemon acts as. */
struct origin_user {
    uint32_t uid, gid;
    uint32_t group_count;
    uint32_t groups[];
};

/* This thread's calls are made as that user, so that ACLs, quotas and root squash apply; as the
 * daemon if it is NULL. Callbacks always run as the daemon. */
extern _Thread_local const struct origin_user *origin_user;

/* A version that a stat has just given, and that had not changed for a while; or NULL. If this
 * thread reads all of it, and the origin gives exactly that many bytes in one answer, those may be
 * taken without a second look. At worst they are the whole of a version that came meanwhile. */
extern _Thread_local const struct version *origin_just_seen;

/* This thread's reads go past the input cache. One that it answers is no news from the origin. */
extern _Thread_local bool origin_uncached;

/* Lets many changes share the sync of their directory. While a thread has set origin_sync_later, a
 * mkdir, put, edit, append or removal of `path` may return before its name is durable. It then
 * fills in the rest, and one origin_sync_now() does for all that have returned in that directory.
 */
struct origin_sync {
    const char *path;
    struct origin *origin;
    int (*sync)(struct origin *, const char *path);
};

extern _Thread_local struct origin_sync *origin_sync_later;

static inline int origin_sync_now(const struct origin_sync *sync)
{
    return sync->origin ? sync->sync(sync->origin, sync->path) : 0;
}

/* While a thread has set one, `stat` and `list` may answer from what was true at `since` or later,
 * by clock_now(). They lower `as_of` to the time of what they have used. */
struct origin_freshness {
    int64_t since, as_of;
    bool flushing; /* the question is a step's, and not a program's */
    /* A stat of this path, if set, may rely on a look at its directory from `directory_since` on.
     */
    const char *path;
    int64_t directory_since;
};

extern _Thread_local struct origin_freshness *origin_freshness;

/* The time of what the origin gives none for: 1 January 2000. Zip files can hold none before 1980.
 */
#define ORIGIN_NO_TIME INT64_C(946684800000000000)

enum origin_set {
    ORIGIN_SET_MODE = 1 << 0,
    ORIGIN_SET_OWNER = 1 << 1,
    ORIGIN_SET_MTIME = 1 << 2,
    ORIGIN_SET_XATTRS = 1 << 3, /* replaces all of them */
    ORIGIN_SET_ACLS = 1 << 4    /* the POSIX ones, also those that a new name would inherit */
};

/* An owner that cannot be kept (no privilege, a squashed root) is no error, but drops the set-id
 * bits of a file. */
struct origin_attrs {
    unsigned set;
    uint32_t mode; /* always holds the type */
    uint32_t uid, gid;
    int64_t mtime;
    uint64_t rdev;
    struct origin_xattrs xattrs, acls;
    /* For a new name, if not 0: its type, and the permissions that the umask has taken from `mode`.
     * It is then made as the program asked, and an ACL that it inherits decides its mode. */
    uint32_t umasked;
};

/* Bytes on their way to the origin. Both calls may be repeated, in any order, and from several
 * threads. `read` may itself read from this origin, and its error ends the transfer unchanged. */
struct origin_source {
    uint64_t size;
    int (*read)(void *context, void *buffer, size_t size, uint64_t offset);
    /* The first stretch of data that ends after `offset`; false if there is none. */
    bool (*data)(void *context, uint64_t offset, uint64_t *start, uint64_t *end);
    void *context;
    bool remote; /* a read may cost a request: ask for large pieces, and for each once */
};

/* Makes a file, symlink, special file or hard link appear at `path`, whole or not at all. */
struct origin_put {
    const char *path;
    const char *temporary; /* a free hidden path beside it, for origins that need one */
    struct origin_attrs attrs;
    struct origin_source source; /* of a regular file; holes stay holes where they can */
    const char *target;          /* of a symlink */
    const char *link;            /* if set: make a hard link to this path instead; no attrs */

    /* What may be replaced; NULL: nothing. If `path` holds anything else the result is -ESTALE; if
     * it holds nothing, the put goes ahead. With nothing to replace, what has no content (all but a
     * non-empty file) is made in place, exclusively. */
    const struct version *replaces;
    bool unseen;      /* nobody looks into its directory: it is made in place, with no temporary */
    bool keep_xattrs; /* copy those of the replaced file */
    bool keep_owner;  /* -EPERM if it would lose the owner or group that it and `attrs` have */
    /* The origin's older copy of this very file, whose ACLs it takes unless `attrs` sets them; or
     * NULL. It may be `path` itself. */
    const char *earlier;

    /* If not 0: where a directory and a file can have one name, what the origin has learned of the
     * directories at and above `path` since then will do. By clock_now(). */
    int64_t since;

    /* Called once, just before the call that makes `path` appear, with the id, size and mtime that
     * a stat of it will then give; with NULL where those cannot be known yet. An error ends it. */
    int (*publishing)(void *context, const struct version *version);
    void *context;

    bool litter; /* out: it failed, and `temporary` may still be there */
};

/* Appends source bytes [from, source.size) under a lock that all nodes respect, creating the file
 * with `attrs` if need be. */
struct origin_append {
    const char *path;
    struct origin_attrs attrs;
    struct origin_source source;
    uint64_t from;
    /* Called under the lock before the first byte, with the file as it is. An error ends it. After
     * this call any failure, lasting or not, may have left part of the batch. */
    int (*starting)(void *context, const struct version *before);
    void *context;
    bool alone; /* no other node appends to a file that this call makes, so that needs no lock */
};

enum origin_change_kind {
    BATCH_MKDIR,
    BATCH_PUT,
    BATCH_LINK,
    BATCH_RENAME,
    BATCH_REMOVE,
    BATCH_SETATTR
};

/* One change of a batch, with the arguments of the call of its name. */
struct origin_change {
    enum origin_change_kind kind;
    uint32_t type;
    const char *from, *to; /* the name that exists, and the one that it makes */
    struct origin_attrs attrs;
    struct origin_source source;
    const char *target;
    const struct version *seen, *replaces; /* at those names */
    bool ordered;                          /* it is made only if all before it are */
    int64_t parent_times[2];               /* for the directories of those names, or 0 */

    /* Out. -EAGAIN: it is for a later batch, which is never so for the first. -EEXIST for a mkdir:
     * `st` is the directory that is there. After any other error, make it with its own call. */
    int result;
    struct origin_stat st;
};

struct origin_batch {
    struct origin_change *changes;
    size_t count;
    /* Called once the results are known, just before the changes appear. An error ends it. */
    int (*publishing)(void *context);
    void *context;
};

/* `st` is NULL where a listing gives less than `stat` would; `type` is S_IFREG and so on, or 0
 * where that is not known either. */
typedef int origin_name_fn(void *context, const char *name, uint32_t type,
                           const struct origin_stat *st);
/* Takes fetched bytes. May be given a range again after a retry. */
typedef int origin_sink_fn(void *context, const void *bytes, size_t size, uint64_t offset);

/* A sink whose context is a window: a buffer for the bytes from `start` on. */
struct origin_window {
    void *bytes;
    uint64_t start;
};
origin_sink_fn origin_fill;

#define EDIT_PAGE UINT64_C(4096)

/* Writes the source's stretches of data into the file at `path` itself, and gives it the source's
 * size and `attrs`. An existing file is changed under a lock that all nodes respect. The source is
 * read once and in order, each piece just before it is written; a piece that ends inside a stretch
 * ends at a multiple of EDIT_PAGE. */
struct origin_edit {
    const char *path;
    const struct version *version; /* that it must have, or -ESTALE; NULL: the name must be free */
    struct origin_attrs attrs;
    struct origin_source source;
    uint64_t keep;  /* a longer file is first cut to this size */
    bool sync_name; /* as if it were new */
    /* Is first given the bytes that will be overwritten, if they may be read. */
    origin_sink_fn *old_bytes;
    /* Called before the first change to the file, which by then exists. An error ends it. After
     * this call any failure, lasting or not, may have left part of the bytes. */
    int (*starting)(void *context, const struct version *before);
    void *context;
};

/* Whether a new file gets all its bytes in one request. Nobody then sees a part of them, so it
 * needs no lock; in return, no node edits a file that may have just been created and is still
 * empty. */
static inline bool origin_edit_is_brief(const struct origin_edit *edit)
{
    uint64_t start, end, size = edit->source.size;

    return size <= 8 * EDIT_PAGE && edit->source.data(edit->source.context, 0, &start, &end) &&
           !start && end >= size;
}

struct origin;
struct origin_file;

/* A change fills `st` with what `stat` would give afterwards. */
struct origin_ops {
    /* Fresh, past any cache of the origin's client. */
    int (*stat)(struct origin *, const char *path, struct origin_stat *st);
    int (*readlink)(struct origin *, const char *path, char **target);
    /* -EOPNOTSUPP where names can be opened but not listed. */
    int (*list)(struct origin *, const char *path, origin_name_fn *each, void *context);
    /* Returns 0 only if all `size` bytes were given and belong to `version` (version_same). With
     * no version, any file that is long enough will do. Holes may be given as zeros. */
    int (*read)(struct origin *, const char *path, const struct version *version, uint64_t offset,
                uint64_t size, origin_sink_fn *sink, void *context);
    int (*xattrs)(struct origin *, const char *path, struct origin_xattrs *xattrs);
    /* Optional. Empty where the file, or its filesystem, has none. Needs no access to the file. */
    int (*acls)(struct origin *, const char *path, struct origin_xattrs *acls);
    /* Optional. 0 or -EACCES, for a mask of R_OK, W_OK and X_OK. */
    int (*access)(struct origin *, const char *path, int mask);
    /* Optional, all four or none. Holds a regular file, whatever then happens to its name, for any
     * number of threads at once. `read_held` is as `read`, but allows for the new ctime of a
     * rename. Where the origin has lost the file after all, both give -ESTALE. `hold` gives
     * -EOPNOTSUPP for a file that can only be read by its name. */
    int (*hold)(struct origin *, const char *path, const struct version *version,
                struct origin_file **file);
    int (*read_held)(struct origin_file *, const struct version *version, uint64_t offset,
                     uint64_t size, origin_sink_fn *sink, void *context);
    int (*stat_held)(struct origin_file *, struct origin_stat *st);
    void (*let_go)(struct origin_file *);
    /* -EOPNOTSUPP where there is no such figure. */
    int (*statfs)(struct origin *, struct statvfs *st);

    /* -EEXIST if the name is taken; -ENOENT, as for every change, if the parent is missing. */
    int (*mkdir)(struct origin *, const char *path, const struct origin_attrs *attrs,
                 struct origin_stat *st);
    int (*put)(struct origin *, struct origin_put *put, struct origin_stat *st);
    int (*append)(struct origin *, struct origin_append *append, struct origin_stat *st);
    /* Writes the source's stretches of data into an existing hidden file, sets its size to the
     * source's, and applies `attrs`. It first cuts the file to `keep` bytes if it is longer. */
    int (*patch)(struct origin *, const char *path, uint64_t keep,
                 const struct origin_source *source, const struct origin_attrs *attrs,
                 struct origin_stat *st);
    /* Optional. Like `patch`, but of the visible file `put->replaces`, for where a put is not
     * permitted. `publishing` comes before the first change; any later failure may leave part. */
    int (*rewrite)(struct origin *, const struct origin_put *put, uint64_t keep,
                   struct origin_stat *st);
    /* Optional. -EOPNOTSUPP, before any change, where a put has to do instead. */
    int (*edit)(struct origin *, struct origin_edit *edit, struct origin_stat *st);
    /* -EEXIST if `to` holds anything but the file `replaces` (NULL: nothing). A rename to the same
     * name only makes that durable. A file may have both names when the call is interrupted. Where
     * moving a directory takes many steps, the caller checks `to`, and a repeated call finishes
     * what an interrupted one began. */
    int (*rename)(struct origin *, const char *from, const char *to, uint32_t type,
                  const struct version *replaces, struct origin_stat *st);
    /* Optional, both or neither, for a rename or link that gave -EXDEV. `copy` copies a file or a
     * tree with all its attributes, and notes the origin's time before it. After a failure, call
     * `abandon`. `remove_copied` leaves what differs from the copy at `to`, or may not be removed.
     */
    int (*copy)(struct origin *, const char *from, const char *temporary, int64_t *began,
                struct origin_stat *st);
    int (*remove_copied)(struct origin *, const char *from, const char *to, int64_t began);
    /* Never removes a directory that holds something: -ENOTEMPTY. With `seen`, removes no other
     * version of a file: -ESTALE. If that call is interrupted, repeat it. */
    int (*remove)(struct origin *, const char *path, uint32_t type, const struct version *seen);
    /* Where only the mtime of a directory is set, it need not be durable. Whoever may write a file
     * but not choose its mtime gives it the present time. */
    int (*setattr)(struct origin *, const char *path, const struct origin_attrs *attrs,
                   struct origin_stat *st);
    /* Optional. Removes what an interrupted put or copy to `path` left, and `remove` cannot: the
     * parts of an upload, or a whole tree at `temporary`. */
    int (*abandon)(struct origin *, const char *path, const char *temporary);
    /* Optional. Makes all the changes whose result is 0 at one instant, for the cost of one. */
    int (*batch)(struct origin *, struct origin_batch *batch);
    /* Optional. Does what an interrupted change of `path` has still to do though it shows as made.
     * Call it before finding out how far such a change got. `replaces` is that of the change. */
    int (*finish)(struct origin *, const char *path, const struct version *replaces);
    /* Optional. Opens the regular file with that id, for O_RDONLY, O_WRONLY or O_RDWR. */
    int (*open_direct)(struct origin *, const char *path, uint64_t id, int access,
                       struct origin_direct **file);
    void (*close)(struct origin *);
};

/* Each kind embeds this first, and sets `ops`, `can` and `name`. Its `close` frees all but `name`
 * and `traffic`, which origin_close() frees. */
struct origin {
    const struct origin_ops *ops;
    unsigned can;
    char *name; /* canonical, and free of credentials: it is shown and stored */
    struct traffic *traffic;
};

struct origin_options {
    const char *inputs; /* a manifest */
    const char *ca_file, *token_file;
    const char *inputs_base;         /* where the manifest's relative sources are */
    uint64_t max_ops, max_bandwidth; /* per second; 0 is unlimited */
    const char *mountpoint;          /* if known: inputs are not read through it */
    struct input_cache *input_cache; /* borrowed; may be NULL */
    bool other_user; /* the environment is that of root, who has since become this user */
};

void origin_close(struct origin *origin);

/* Adds a directory's names to a list without values. The caller frees it, also after a failure. */
int origin_names(struct origin *origin, const char *path, struct origin_xattrs *names);
/* A version of a regular file as a source, which borrows the reader. */
struct origin_reader {
    struct origin *origin;
    const char *path;
    const struct version *version;
};

struct origin_source origin_source_of(struct origin_reader *reader);
/* 0 if that version of a regular file has the same bytes as the other; -ESTALE if not. */
int origin_compare(struct origin *origin, const char *path, const struct version *version,
                   struct origin_source source);
int origin_compare_files(struct origin *origin, const char *path, const struct version *version,
                         const char *other, const struct version *other_version);

/* Whether an error will come again until a person acts: quota, permission, read-only and so on. */
bool origin_lasting(int error);

/* What the origin said about this thread's last failed call beyond its errno ("HTTP 403:
 * AccessDenied"), or "". Kinds set it with why_set(origin_detail(), ...); callers clear it. */
struct why *origin_detail(void);

/* Traffic: counts, paces and traces the requests that reach an origin. The origin owns it; it has a
 * lock of its own. Every kind reports each real request (a system call, an HTTP request) here. */

/* clang-format off */
#define TRAFFIC_KINDS(X) \
    X(mkdir) X(rmdir) X(create) X(symlink) X(link) X(rename) X(unlink) X(setattr) \
    X(write) X(fsync) X(getattr) X(readlink) X(open) X(readdir) X(read) X(statfs)
/* clang-format on */

#define TRAFFIC_ENUM(name) TRAFFIC_##name,
enum traffic_kind {
    TRAFFIC_KINDS(TRAFFIC_ENUM) TRAFFIC_KIND_COUNT
};

struct traffic;

struct traffic *traffic_new(void);
void traffic_free(struct traffic *traffic);

/* Per second; 0 is unlimited. Takes effect at once, also for those who wait. */
void traffic_limit(struct traffic *traffic, uint64_t max_ops, uint64_t max_bandwidth);

/* Waits for the request's turn under --max-ops. Pass the result to traffic_end(), which keeps
 * errno. While both wait, fetches and flushes each get half of a limit. */
int64_t traffic_begin(struct traffic *traffic, enum traffic_kind kind);
void traffic_end(struct traffic *traffic, enum traffic_kind kind, int64_t began, const char *path);

/* Waits for the turn of `size` bytes under --max-bandwidth; `kind` is read or write. */
void traffic_bytes(struct traffic *traffic, enum traffic_kind kind, uint64_t size);

/* The most that one request should carry now, so that --max-bandwidth holds over short spans. */
#define TRAFFIC_PIECE_MAX (1U << 20)
size_t traffic_piece(struct traffic *traffic);

/* How many flushes the origin should get at once, from 1 to `most`: fewer while it answers more
 * slowly than it used to. */
unsigned traffic_width(struct traffic *traffic, unsigned most);

uint64_t traffic_total(struct traffic *traffic);
/* {"total", "changes", "bytes_read", "bytes_written", "by_kind": {"mkdir": N, ...},
 *  "max_ops", "max_bandwidth"} */
json_t *traffic_json(struct traffic *traffic);
