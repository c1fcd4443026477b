/* The filesystem's calls, by inode number. They return a negative errno, take the lock themselves,
 * and are safe from any thread. None waits for the origin: one that needs it returns PARKED (see
 * struct call). A handle and a reader belong to whoever opened them; the lock guards those of their
 * fields that change after the open. Most reads and writes need no lock (see stage/inode/inode.h).
 *
 * -ESTALE from a call on a name or a closed file means that the kernel's view is out of date; the
 * kernel then looks the path up again.
 */
#pragma once

#include <sys/statvfs.h>

#include "stage/core/core.h"
#include "util/map.h"

/* A stage is its modules. Each calls only those before it. */
struct stage {
    struct core *core;
    struct cache *cache;
    struct inodes *inodes;
    struct space *space;
    struct fetcher *fetcher;
    struct flusher *flusher;
    struct locks *locks;        /* NULL where the kernel keeps them */
    struct map direct_files;    /* ino -> struct direct_file */
    struct map just_found;      /* ino -> the path of an empty `through` file that was looked up */
    struct call_list reopeners; /* wait for a file to leave passthrough, or for its fetches */
    unsigned warned;            /* of what the origin cannot hold */
};

/* From now on the call is resumed several times a second, so that its owner can give it up. */
void call_hurry(struct stage *stage, struct call *call);
void call_finish(struct stage *stage, struct call *call);

void stage_attach(struct stage *stage, const struct kernel *kernel);
const struct stage_config *stage_config(const struct stage *stage);

/* Each `found` from op_lookup, op_make and op_link is a reference, which op_forget returns.
 * With -ENOENT, op_lookup sets only the `name_lease`, which is that of the miss. */
int op_lookup(struct stage *stage, struct call *call, uint64_t dir, const char *name,
              struct found *found);
void op_forget(struct stage *stage, uint64_t ino, uint64_t references);
int op_getattr(struct stage *stage, struct call *call, uint64_t ino, struct found *found);
int op_readlink(struct stage *stage, struct call *call, uint64_t ino, char **target);
/* For a mask of R_OK, W_OK and X_OK, where the stage checks access. */
int op_access(struct stage *stage, struct call *call, uint64_t ino, int mask);
int op_statfs(struct stage *stage, struct call *call, struct statvfs *st);

enum change_set {
    CHANGE_MODE = 1 << 0,
    CHANGE_UID = 1 << 1,
    CHANGE_GID = 1 << 2,
    CHANGE_SIZE = 1 << 3,
    CHANGE_ATIME = 1 << 4,
    CHANGE_MTIME = 1 << 5,
    CHANGE_TO_NOW = 1 << 6,     /* the times are those of a plain touch */
    CHANGE_BY_HANDLE = 1 << 7,  /* of a file that is open for it */
    CHANGE_DROP_SET_ID = 1 << 8 /* as a write or a chown does */
};

struct change {
    unsigned set;
    uint32_t mode, uid, gid;
    uint64_t size;
    int64_t atime, mtime;
};

int op_setattr(struct stage *stage, struct call *call, uint64_t ino, const struct change *change,
               struct found *found);

/* Whether the origin's POSIX ACLs are shown, as extended attributes; and whether a new entry's mode
 * may depend on more than the umask, so that the kernel must leave that to the stage. */
bool stage_shows_acls(const struct stage *stage);
bool stage_applies_umask(const struct stage *stage);

/* With no name, the list of names. Returns the size; *value is the caller's to free. */
int op_getxattr(struct stage *stage, struct call *call, uint64_t ino, const char *name,
                char **value);
/* With no value, removes it. */
int op_setxattr(struct stage *stage, struct call *call, uint64_t ino, const char *name,
                const char *value, size_t size, int flags);

struct handle;

struct opening {
    int flags;
    /* Offers passthrough, if set: registers a body with the kernel and returns its positive id. */
    int (*back)(void *context, int fd);
    void *context;
    bool pass_writes;

    struct handle *handle;
    int backing;     /* the id for passthrough, or 0 */
    bool direct;     /* even so, reads and writes must come to the daemon */
    bool keep_cache; /* the kernel's pages are still right */
    bool flush;      /* op_flush has work to do at a close */
};

struct making {
    uint32_t mode;
    uint64_t rdev;
    const char *target;      /* of a symlink */
    struct opening *opening; /* to open the new file too */
    uint32_t umask;
};

int op_make(struct stage *stage, struct call *call, uint64_t dir, const char *name,
            const struct making *making, struct found *found);
/* The same for an open file without a name, which op_link may give one. */
int op_make_unnamed(struct stage *stage, struct call *call, uint64_t dir,
                    const struct making *making, struct found *found);
int op_link(struct stage *stage, struct call *call, uint64_t ino, uint64_t dir, const char *name,
            struct found *found);
int op_remove(struct stage *stage, struct call *call, uint64_t dir, const char *name,
              bool directory);
/* `flags` are renameat2's. */
int op_rename(struct stage *stage, struct call *call, uint64_t dir, const char *name,
              uint64_t new_dir, const char *new_name, unsigned flags);

int op_open(struct stage *stage, struct call *call, uint64_t ino, struct opening *opening);
/* Frees the handle. Returns a passthrough id that is no longer needed, or 0. */
int op_release(struct stage *stage, struct handle *handle);
ssize_t op_read(struct stage *stage, struct call *call, struct handle *handle, void *buffer,
                size_t size, uint64_t offset);
/* An offset of AT_END appends. */
#define AT_END UINT64_MAX
ssize_t op_write(struct stage *stage, struct call *call, struct handle *handle, const void *bytes,
                 size_t size, uint64_t offset);
/* Whether the kernel leaves O_SYNC on this handle to the daemon. */
bool handle_is_direct(const struct handle *handle);
/* Has that write answered, and then makes ready for the next. `answer` must not call the stage. */
void op_written(struct handle *handle, size_t size, void (*answer)(void *context), void *context);
int op_fallocate(struct stage *stage, struct call *call, struct handle *handle, int mode,
                 uint64_t offset, uint64_t size);
/* SEEK_DATA and SEEK_HOLE. */
int op_seek(struct stage *stage, struct call *call, struct handle *handle, uint64_t offset,
            int whence, uint64_t *found);
int op_flush(struct stage *stage, struct call *call, struct handle *handle);
/* For a directory: the changes to its names. */
int op_fsync(struct stage *stage, struct call *call, uint64_t ino);

struct locking {
    struct file_lock lock;
    uint64_t owner; /* of an fcntl lock */
    pid_t pid;
    bool wait;
    bool test;        /* only replace `lock` and `pid` by what is in the way */
    bool interrupted; /* give the wait up, with -EINTR */
};

/* Only a stage with a `through` rule keeps locks. It must then be told of every close. */
struct locks *locks_new(struct stage *stage);
bool stage_keeps_locks(const struct stage *stage);
int op_lock(struct stage *stage, struct call *call, const struct handle *handle,
            struct locking *locking);
/* Releases the fcntl locks that `owner` has on the file. Comes before op_flush. */
int op_close_locks(struct stage *stage, struct call *call, const struct handle *handle,
                   uint64_t owner);

struct barrier;
/* Has the barrier wait until a direct file's changes are durable. Needs the lock. */
void direct_sync_for(struct stage *stage, struct barrier *barrier, uint64_t ino);

struct reader;
/* Returns false if the name does not fit. `next` is the offset after it. */
typedef bool reader_fn(void *context, const char *name, uint64_t ino, uint32_t type, off_t next);

/* Checks what the kernel does not, before op_opendir. */
int op_may_list(struct stage *stage, struct call *call, uint64_t ino);
struct reader *op_opendir(struct stage *stage, uint64_t ino);
/* Whether the kernel may serve the reader from a listing of its own, and must `keep` what it has.
 */
bool reader_is_cached(const struct reader *reader, bool *keep);
int op_readdir(struct stage *stage, struct call *call, struct reader *reader, off_t offset,
               reader_fn *each, void *context);
void op_closedir(struct stage *stage, struct reader *reader);
