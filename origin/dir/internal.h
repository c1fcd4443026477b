/* Between the directory origin's own files: dir.c opens and lists, read.c reads files, lookup.c
 * finds names, user.c acts as a user, attrs.c and acl.c set attributes, change.c makes directories,
 * move.c moves and removes names, write.c writes files, sync.c syncs, and copy.c copies trees.
 */
#pragma once

#include <errno.h>
#include <stdatomic.h>

#include "origin/origin.h"

enum support {
    SUPPORT_UNKNOWN,
    SUPPORT_PRESENT,
    SUPPORT_LACKING
};

struct dir {
    struct origin origin;
    int root;
    /* An NFS client trusts a name, or its absence, until it sees the directory change; and its
     * server makes every change but a write durable before it answers. */
    bool nfs;
    bool fuse;
    /* Every rename may take one lock for the whole filesystem, and only the sync of a file is sure
     * to make its creation durable. */
    bool lustre;
    atomic_bool tmpfile; /* new files are made with O_TMPFILE */
    /* The most that its client reads with one request; 0 where a stat after a read is free. */
    size_t one_read;
    _Atomic enum support birth_times;
    const char *opaque_acl; /* the attribute that holds ACLs of another kind, or NULL */
    _Atomic enum support noreplace, exchange, links;
    atomic_flag warned_of_xattrs;
    atomic_bool locks_reach[2]; /* other hosts: those of fcntl, and of flock */
};

/* Starts to act as origin_user. Returns 1, or 0 if there is none or the thread does so already. */
int dir_user_begin(void);
/* Returns whether the thread was acting as a user; pass that to dir_user_resume(). */
bool dir_user_end(void);
void dir_user_resume(bool acted);
uid_t dir_user_uid(void);
gid_t dir_user_gid(void);

/* Every callback is made through this. */
#define AS_DAEMON(call)                                                                            \
    ({                                                                                             \
        bool acted_ = dir_user_end();                                                              \
        __typeof__(call) value_ = (call);                                                          \
        dir_user_resume(acted_);                                                                   \
        value_;                                                                                    \
    })

/* A name in a directory that is held open. The root is "." in itself. From the first that is found
 * until that one is closed, the thread acts as origin_user. */
struct dir_name {
    struct dir *dir;
    int parent;
    const char *name, *path; /* the caller's */
    bool began_user;
};

void dir_name_close(struct dir_name *at);
#define auto_dir_name __attribute__((cleanup(dir_name_close))) struct dir_name
#define NO_DIR_NAME ((struct dir_name){.parent = -1})

/* The system's ESTALE, which says that a handle has gone bad and nothing about versions. */
#define DIR_BAD_HANDLE (-EREMOTEIO)

static inline int dir_error(int error)
{
    if (error != ESTALE)
        return error > 0 ? -error : -EIO;
    why_set(origin_detail(), 0, "the origin's client holds a stale file handle");
    return DIR_BAD_HANDLE;
}

static inline bool dir_unsupported(int rc)
{
    return rc == -EOPNOTSUPP || rc == -ENOSYS;
}

/* Counts and paces the look-up that the kernel sends on its own, ahead of a call. */
void dir_name_count_lookup(const struct dir_name *at);

/* The same for all that a call of that kind implies. It comes first, or the threads together would
 * be ahead of --max-ops. */
void dir_count_implied(const struct dir_name *at, enum traffic_kind kind);

/* Makes a system call as one request to the origin. Gives its result, or a negative errno. */
#define REQUEST(at, kind, call)                                                                    \
    ({                                                                                             \
        dir_count_implied(at, kind);                                                               \
        struct traffic *traffic_ = (at)->dir->origin.traffic;                                      \
        int64_t began_ = traffic_begin(traffic_, kind);                                            \
        long result_ = TEMP_FAILURE_RETRY(call);                                                   \
        traffic_end(traffic_, kind, began_, (at)->path);                                           \
        result_ < 0 ? dir_error(errno) : (int)result_;                                             \
    })

int dir_name_find(struct origin *origin, const char *path, struct dir_name *at);
/* The same, but what an NFS client remembers of the directory's names may be used. */
int dir_name_reach(struct origin *origin, const char *path, struct dir_name *at);
/* Another name in the same directory. Shares the descriptor, so it is not to be closed. */
struct dir_name dir_name_beside(const struct dir_name *at, const char *path);
/* Makes the next look-up in the directory ask the server. dir_name_find() has just done so. */
int dir_name_refresh(const struct dir_name *at);

enum freshness {
    FRESH,
    CACHED,    /* enough right after a call of our own, whose answer carried the attributes */
    REMEMBERED /* what the client has, without a request */
};

int dir_name_stat(const struct dir_name *at, enum freshness freshness, struct origin_stat *st);
int dir_name_fstat(const struct dir_name *at, int fd, enum freshness freshness,
                   struct origin_stat *st);
/* Finds the name, and asks the origin about it with as few requests as will do. */
int dir_path_stat(struct origin *origin, const char *path, struct origin_stat *st);
/* Returns a descriptor of whatever has the name, good for attributes only. */
int dir_name_hold(const struct dir_name *at);
/* Returns a descriptor; -ESTALE for what cannot be opened because it is no regular file. */
int dir_name_open(const struct dir_name *at, int flags, mode_t mode);

/* Make durable what was done to the directory's names, or to the attributes of a held file. */
int dir_sync_names(const struct dir_name *at);
int dir_sync_attrs(const struct dir_name *at, int held, uint32_t type);

/* For a failure that comes after a change was made: an error that does not claim otherwise. */
int dir_unsure(int error);

/* A path to an open file, for the calls that take no O_PATH descriptor. */
struct fd_path {
    char text[32];
};
struct fd_path dir_fd_path(int fd);

/* Each of these changes only what differs from `now`, and keeps the mode and owner in it true. */
int dir_set_owner(const struct dir_name *at, int fd, const struct origin_attrs *attrs,
                  struct version *now);
int dir_set_mode(const struct dir_name *at, int fd, uint32_t mode, struct version *now);
/* All but the owner, which comes first. */
int dir_set_rest(const struct dir_name *at, int fd, const struct origin_attrs *attrs,
                 struct version *now);
/* Returns the size of the names, each ended by a NUL. */
int dir_list_xattrs(const struct dir_name *at, int fd, char **names);
/* `value` has room for XATTR_SIZE_MAX bytes. */
int dir_get_xattr(const struct dir_name *at, int fd, const char *name, char *value);
int dir_get_xattrs(const struct dir_name *at, int fd, struct origin_xattrs *xattrs);

void dir_probe_acls(struct dir *dir);
bool dir_has_acls(const struct dir_name *at);
/* Whether the name, if it were made now, might inherit an ACL. */
bool dir_may_inherit(const struct dir_name *at);
int dir_get_acls(const struct dir_name *at, int fd, uint32_t type, struct origin_xattrs *acls);
/* At no moment do they allow more than the final `mode`, which the caller then sets. */
int dir_set_acls(const struct dir_name *at, int fd, const struct origin_xattrs *acls, uint32_t mode,
                 struct version *now);
/* These go around the call that makes a name. The first returns the permissions to make it with,
 * which let in nobody whom `attrs` shut out, and clears `umasked` where it cannot be followed. */
mode_t dir_creation_begin(const struct dir_name *at, struct origin_attrs *attrs);
void dir_creation_end(const struct origin_attrs *attrs);

/* Whether the name leads to that object, past any cache. */
bool dir_name_holds(const struct dir_name *at, const struct version *object);
/* 0 if the name holds `replaces`, -ESTALE if anything else. */
int dir_check_target(const struct dir_name *at, const struct version *replaces);
/* Gives the temporary `made` its name, as origin_put says, and fills `st`. */
int dir_publish(const struct dir_name *temporary, const struct dir_name *to,
                const struct origin_stat *made, const struct version *replaces,
                struct origin_stat *st);
/* Fills `st` for what has just been given the name, and was as `moved` before. */
void dir_describe_moved(const struct dir_name *to, enum freshness freshness,
                        const struct origin_stat *moved, struct origin_stat *st);
int dir_unlink(const struct dir_name *at, uint32_t type);
/* A put straight to a free name that nobody looks at. */
int dir_create(struct origin *origin, struct origin_put *put, struct origin_stat *st);
/* Gives what was just made at `at` its attributes, and fills `st`. */
int dir_apply_attrs(const struct dir_name *at, const struct origin_attrs *attrs,
                    struct origin_stat *st);
/* Takes back a name that was made before `error` came, and returns the error to report. */
int dir_undo(const struct dir_name *at, uint32_t type, int error);

int dir_read(struct origin *origin, const char *path, const struct version *version,
             uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context);
int dir_hold(struct origin *origin, const char *path, const struct version *version,
             struct origin_file **file);
int dir_read_held(struct origin_file *file, const struct version *version, uint64_t offset,
                  uint64_t size, origin_sink_fn *sink, void *context);
int dir_stat_held(struct origin_file *file, struct origin_stat *st);
void dir_let_go(struct origin_file *file);
int dir_open_direct(struct origin *origin, const char *path, uint64_t id, int access,
                    struct origin_direct **file);
int dir_acls(struct origin *origin, const char *path, struct origin_xattrs *acls);
int dir_access(struct origin *origin, const char *path, int mask);
int dir_mkdir(struct origin *origin, const char *path, const struct origin_attrs *attrs,
              struct origin_stat *st);
int dir_put(struct origin *origin, struct origin_put *put, struct origin_stat *st);
int dir_append(struct origin *origin, struct origin_append *append, struct origin_stat *st);
int dir_patch(struct origin *origin, const char *path, uint64_t keep,
              const struct origin_source *source, const struct origin_attrs *attrs,
              struct origin_stat *st);
int dir_rewrite(struct origin *origin, const struct origin_put *put, uint64_t keep,
                struct origin_stat *st);
int dir_edit(struct origin *origin, struct origin_edit *edit, struct origin_stat *st);
int dir_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
               const struct version *replaces, struct origin_stat *st);
int dir_copy(struct origin *origin, const char *from, const char *temporary, int64_t *began,
             struct origin_stat *st);
int dir_remove_copied(struct origin *origin, const char *from, const char *to, int64_t began);
int dir_abandon(struct origin *origin, const char *path, const char *temporary);
int dir_remove(struct origin *origin, const char *path, uint32_t type, const struct version *seen);
int dir_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                struct origin_stat *st);
