/* Between the directory origin's own files: dir.c reads, lookup.c finds names, attrs.c sets
 * attributes, change.c makes, moves and removes names, and write.c writes files.
 */
#pragma once

#include <errno.h>
#include <stdatomic.h>

#include "origin/origin.h"

struct dir {
    struct origin origin;
    int root;
    /* An NFS client trusts a name, or its absence, until it sees the directory change; and its
     * server makes every change but a write durable before it answers. */
    bool nfs;
    atomic_flag warned_of_xattrs;
};

/* A name in a directory that is held open. The root is "." in itself. */
struct dir_name {
    struct dir *dir;
    int parent;
    const char *name, *path; /* the caller's */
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

/* Counts and paces the look-up that the kernel sends on its own, ahead of a call. */
void dir_name_count_lookup(const struct dir_name *at);

static inline bool dir_makes_name(enum traffic_kind kind)
{
    return kind == TRAFFIC_mkdir || kind == TRAFFIC_create || kind == TRAFFIC_symlink ||
           kind == TRAFFIC_link || kind == TRAFFIC_rename;
}

/* Makes a system call as one request to the origin. Gives its result, or a negative errno. */
#define REQUEST(at, kind, call)                                                                    \
    ({                                                                                             \
        if (dir_makes_name(kind))                                                                  \
            dir_name_count_lookup(at);                                                             \
        struct traffic *traffic_ = (at)->dir->origin.traffic;                                      \
        int64_t began_ = traffic_begin(traffic_, kind);                                            \
        long result_ = TEMP_FAILURE_RETRY(call);                                                   \
        traffic_end(traffic_, kind, began_, (at)->path);                                           \
        result_ < 0 ? dir_error(errno) : (int)result_;                                             \
    })

int dir_name_find(struct origin *origin, const char *path, struct dir_name *at);
/* Another name in the same directory. Shares the descriptor, so it is not to be closed. */
struct dir_name dir_name_beside(const struct dir_name *at, const char *path);
/* Makes the next look-up in the directory ask the server. dir_name_find() has just done so. */
int dir_name_refresh(const struct dir_name *at);

enum freshness {
    FRESH,
    CACHED /* enough right after a call of our own, whose answer carried the attributes */
};

int dir_name_stat(const struct dir_name *at, enum freshness freshness, struct origin_stat *st);
int dir_name_fstat(const struct dir_name *at, int fd, enum freshness freshness,
                   struct origin_stat *st);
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
/* Gives `fd` the ACL, and perhaps the extended attributes, of the file at `at`. */
int dir_inherit(const struct dir_name *at, int fd, bool xattrs, struct version *now);
int dir_get_xattrs(const struct dir_name *at, int fd, struct origin_xattrs *xattrs);

/* Renames the object `moved`, and fills `st`. */
int dir_move(const struct dir_name *from, const struct dir_name *to,
             const struct origin_stat *moved, struct origin_stat *st);
/* Gives what was just made at `at` its attributes, and fills `st`. */
int dir_apply_attrs(const struct dir_name *at, const struct origin_attrs *attrs,
                    struct origin_stat *st);
/* Takes back a name that was made before `error` came, and returns the error to report. */
int dir_undo(const struct dir_name *at, uint32_t type, int error);

int dir_mkdir(struct origin *origin, const char *path, const struct origin_attrs *attrs,
              struct origin_stat *st);
int dir_put(struct origin *origin, struct origin_put *put, struct origin_stat *st);
int dir_append(struct origin *origin, struct origin_append *append, struct origin_stat *st);
int dir_patch(struct origin *origin, const char *path, uint64_t keep,
              const struct origin_source *source, const struct origin_attrs *attrs,
              struct origin_stat *st);
int dir_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
               struct origin_stat *st);
int dir_remove(struct origin *origin, const char *path, uint32_t type);
int dir_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                struct origin_stat *st);
