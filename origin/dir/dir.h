/* The directory origin, between its own files: dir.c reads, dir_place.c finds names, dir_attrs.c
 * sets attributes, dir_change.c makes, moves and removes names, and dir_write.c writes files.
 *
 * It holds one descriptor, of the root, and no lock. Every call walks from there a name at a time
 * and follows no symlink. It uses only what NFS and Lustre have: no rename flag and no O_TMPFILE.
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
struct place {
    struct dir *dir;
    int parent;
    const char *name, *path; /* the caller's */
};

void place_close(struct place *place);
#define auto_place __attribute__((cleanup(place_close))) struct place
#define NO_PLACE ((struct place){.parent = -1})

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
void place_count_lookup(const struct place *place);

static inline bool dir_makes_name(enum traffic_kind kind)
{
    return kind == TRAFFIC_mkdir || kind == TRAFFIC_create || kind == TRAFFIC_symlink ||
           kind == TRAFFIC_link || kind == TRAFFIC_rename;
}

/* Makes a system call as one request to the origin. Gives its result, or a negative errno. */
#define REQUEST(place, kind, call)                                                                 \
    ({                                                                                             \
        if (dir_makes_name(kind))                                                                  \
            place_count_lookup(place);                                                             \
        struct traffic *traffic_ = (place)->dir->origin.traffic;                                   \
        int64_t began_ = traffic_begin(traffic_, kind);                                            \
        long result_ = TEMP_FAILURE_RETRY(call);                                                   \
        traffic_end(traffic_, kind, began_, (place)->path);                                        \
        result_ < 0 ? dir_error(errno) : (int)result_;                                             \
    })

int place_find(struct origin *origin, const char *path, struct place *place);
/* Another name in the same directory. Shares the descriptor, so it is not to be closed. */
struct place place_beside(const struct place *place, const char *path);
/* Makes the next look-up in the directory ask the server. place_find() has just done so. */
int place_refresh(const struct place *place);

enum freshness {
    FRESH,
    CACHED /* enough right after a call of our own, whose answer carried the attributes */
};

int place_stat(const struct place *place, enum freshness freshness, struct origin_stat *st);
int place_fstat(const struct place *place, int fd, enum freshness freshness,
                struct origin_stat *st);
/* Returns a descriptor of whatever has the name, good for attributes only. */
int place_hold(const struct place *place);
/* Returns a descriptor; -ESTALE for what cannot be opened because it is no regular file. */
int place_open(const struct place *place, int flags, mode_t mode);

/* Make durable what was done to the directory's names, or to the attributes of a held file. */
int place_sync_names(const struct place *place);
int place_sync_attrs(const struct place *place, int held, uint32_t type);

/* For a failure that comes after a change was made: an error that does not claim otherwise. */
int dir_unsure(int error);

/* A path to an open file, for the calls that take no O_PATH descriptor. */
struct fd_path {
    char text[32];
};
struct fd_path dir_fd_path(int fd);

/* Each of these changes only what differs from `now`, and keeps the mode and owner in it true. */
int dir_set_owner(const struct place *place, int fd, const struct origin_attrs *attrs,
                  struct version *now);
int dir_set_mode(const struct place *place, int fd, uint32_t mode, struct version *now);
/* All but the owner, which comes first. */
int dir_set_rest(const struct place *place, int fd, const struct origin_attrs *attrs,
                 struct version *now);
/* Gives `fd` the ACL, and perhaps the extended attributes, of the file at `place`. */
int dir_inherit(const struct place *place, int fd, bool xattrs, struct version *now);
int dir_get_xattrs(const struct place *place, int fd, struct origin_xattrs *xattrs);

/* Renames the object `moved`, and fills `st`. */
int dir_move(const struct place *from, const struct place *to, const struct origin_stat *moved,
             struct origin_stat *st);
/* Gives what was just made at `place` its attributes, and fills `st`. */
int dir_dress(const struct place *place, const struct origin_attrs *attrs, struct origin_stat *st);
/* Takes back a name that was made before `error` came, and returns the error to report. */
int dir_undo(const struct place *place, uint32_t type, int error);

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
