/* Nodes: what the stage keeps in memory for an entry that is open or in transfer.
 *
 * The stage's lock guards them. Bytes move without it, under the node's `io` lock: shared to read
 * or write, and exclusive to wait for those who do. Nobody who holds `io` takes the stage's lock.
 */
#pragma once

#include "stage/core.h"

#define NO_CURSOR UINT64_MAX

struct node {
    uint64_t ino;
    unsigned users; /* handles, transfers and so on */
    unsigned opens, writers;
    unsigned keepers; /* want all of the body, so none of it is evicted */
    int fd;           /* the body, or -1 */
    pthread_rwlock_t io;

    /* The entry's, for requests that need no transaction. Size and mtime are ahead of the entry's
     * while that has ENTRY_WRITING. */
    uint64_t size, sent;
    int64_t mtime;
    bool dirty;    /* the pending set has seen the latest write */
    bool complete; /* the body has no gaps */
    bool growing;  /* the latest write went on from the end */
    bool ahead;    /* the body may hold space past its end */
    uint64_t stored, unmeasured;

    struct snapshot *snapshot;
    LIST_HEAD(, fetch) fetches;
    uint64_t last_dir; /* of a file without a name: near where it may spill, or 0 */
    uint64_t cursor;   /* of the latest read, or NO_CURSOR */

    /* Passthrough */
    int backing;
    bool passed;          /* opens must use it */
    unsigned silent;      /* handles whose writes the daemon does not see */
    unsigned overwriters; /* those of them that may do more than append */
    bool
        mapped; /* a writable mapping may exist; counts as a user, a writer and one of each above */
    int64_t body_mtime, look_at, look_every;
    LIST_ENTRY(node) watched;
    struct call_list reopeners; /* wait for `passed` to end */
};

struct handle {
    struct node *node;
    bool writer, silent, overwriter;
    bool through;       /* a close flushes it */
    uint64_t next, run; /* where a sequential reader goes on, and how far it has come */
};

static inline struct node *node_find(struct stage *stage, uint64_t ino)
{
    return map_get(&stage->nodes, ino).pointer;
}

struct node *node_hold(struct stage *stage, const struct entry *entry);
void node_release(struct stage *stage, struct node *node);
/* Opens the body, or makes one that is all gap. May change and put the entry. */
int node_body(struct stage *stage, struct node *node, struct entry *entry);
/* Updates what the entry's body occupies; the caller puts it. */
void node_measure(struct stage *stage, struct node *node, struct entry *entry);
/* Returns once reads and writes in progress have ended. */
void node_drain(struct node *node);

/* Both put the entry. */
void node_add_writer(struct stage *stage, struct node *node, struct entry *entry);
void node_drop_writer(struct stage *stage, struct node *node, struct entry *entry);
/* Records, before the fact, that the bytes from `offset` on may change. Puts the entry. */
void node_dirty(struct stage *stage, struct call *call, struct node *node, struct entry *entry,
                uint64_t offset);
/* Clears the body's own mtime, so that any later write shows in it. */
void node_stamp(struct node *node);

/* io.c */

/* Returns 0, PARKED or an error, and puts the entry. The node needs a writer. */
int node_truncate(struct stage *stage, struct call *call, struct node *node, struct entry *entry,
                  uint64_t size);

/* file.c */

int file_open(struct stage *stage, struct call *call, struct entry *entry, const struct rule *rule,
              struct opening *opening);

/* passthrough.c */

/* Returns PARKED while an open should wait for the file to leave passthrough, or 0. */
int passthrough_await(struct stage *stage, struct call *call, struct node *node, int flags);
/* Chooses the I/O path for a new handle. Puts the entry. */
void passthrough_open(struct stage *stage, struct entry *entry, const struct rule *rule,
                      struct opening *opening);
/* Returns an id that is no longer needed, or 0. */
int passthrough_release(struct stage *stage, struct handle *handle);
/* Takes in what the kernel has written to one body, or to all. */
void passthrough_look(struct stage *stage, struct node *node);
void passthrough_look_all(struct stage *stage);
/* Looks at open logs and mappings whose time has come, and returns the next such time. */
int64_t passthrough_tick(struct stage *stage, int64_t now);

/* fetch.c */

/* Where an entry's gaps are read from. */
struct source {
    char *path; /* NULL: nowhere any more */
    struct version version;
    bool any_version, whole;
    uint64_t base;
};

struct source source_of(struct stage *stage, const struct entry *entry);
/* Without the lock. */
int fetch_into(struct origin *origin, const struct source *source, struct range range,
               origin_sink_fn *sink, void *context);

/* Returns 0 if the body has `needed`, and otherwise PARKED or an error. Also starts on the `ahead`
 * bytes after it. */
int fetch_range(struct stage *stage, struct call *call, struct node *node, struct range needed,
                uint64_t ahead);
/* How far a reader may get ahead. */
uint64_t fetch_window(const struct stage *stage);
/* Fetches all of a file. Call it without the lock; it blocks. */
int fetch_whole(struct stage *stage, uint64_t ino);
/* Stops fetches into the range, which is about to change. */
void fetch_cancel(struct node *node, struct range range);

/* snapshot.c: a body as it was when its flush began */

/* With `firm`, bytes are saved before they are overwritten; otherwise that ends the flush. */
int snapshot_take(struct stage *stage, struct node *node, const struct entry *entry, uint64_t size,
                  bool firm, struct snapshot **result);
void snapshot_free(struct snapshot *snapshot);
/* Call before the range changes. */
void snapshot_protect(struct snapshot *snapshot, struct range range);
/* These need no lock. With `patch`, the source's data is only what the origin's copy lacks, given
 * that it has the first `keep` bytes. */
struct origin_source snapshot_source(struct snapshot *snapshot, struct transfer *transfer,
                                     bool patch, uint64_t keep);
/* The error that a read gave, or 0; -ECANCELED if the body was overwritten. */
int snapshot_error(struct snapshot *snapshot);
