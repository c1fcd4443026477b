/* Puts that send only what has changed: of a file that has only grown, or is under `inplace`.
 * in_place.c decides on them and takes in their outcome, under the lock. step_in_place.c does them,
 * and base.c deals with an origin's copy that has changed under a file with gaps; both without it.
 * The op owns all that is here.
 */
#pragma once

#include "stage/flush/op.h"

enum edit_kind {
    EDIT_NONE, /* a whole new copy */
    EDIT_CREATE,
    EDIT_UPDATE
};

/* What a put that may be unfinished leaves to the next. The stored format of BLOB_REDO. */
enum redo {
    REDO_WHOLE = 1,
    REDO_NAME /* the file may be changed in place, but its name is not yet durable */
};

#define MOST_SUMS (TRAFFIC_PIECE_MAX / EDIT_PAGE + 2)

/* What an edit may have made of the file so far. It writes in order, so the bytes in its ranges are
 * new up to some page, and old from there on. The stored format of BLOB_PROGRESS, up to `count`. */
struct progress_record {
    uint32_t kind; /* enum edit_kind */
    uint32_t count;
    uint64_t keep;
    int64_t mtime;       /* that it gives the file in the end */
    uint64_t start, end; /* of the piece that is being written */
    uint64_t pieces;     /* so far, with that one */
    /* Of the ranges (digest_sum): before that piece, and after each of its pages. */
    uint64_t sums[MOST_SUMS];
};

/* What has become of the origin's copy that has the file's gaps. */
enum base {
    BASE_AS_SEEN,
    BASE_CHANGED, /* in place, and not in what is cached */
    BASE_LOST
};

struct in_place {
    enum edit_kind kind;
    bool same_inode; /* even a whole copy goes into the origin's own file */
    bool listed;     /* `ranges` is all that has changed */
    bool sync_name;  /* see REDO_NAME */
    bool tallied;    /* the kernel may overwrite the body unseen: see BLOB_PREFIX */
    bool unproven;   /* it may have done so, and the edit depends on the sum of the first bytes */
    uint64_t prefix;
    /* In order. The last is all that follows what the origin's copy shares with the body. */
    struct range *ranges;
    size_t range_count;
    struct progress_record record;

    /* The outcome */
    enum base base;
    char *base_path;
    struct version base_version;
    uint64_t digest; /* of an unfinished file whose version is unsettled, or 0 */
};

/* in_place.c */

/* Before the intent of a step that sends bytes is committed. */
void in_place_prepare(struct flush_op *op, const struct entry *entry);
/* For another attempt. */
int in_place_restore(struct flush_op *op, const struct entry *entry);
/* Whether that would accept the entry's record. */
bool in_place_record_sound(struct cache *cache, uint64_t ino);
/* After the outcome has been taken in. It may change that to what the scheduler is to act on. */
void in_place_complete(struct flush_op *op, struct entry *entry);
void in_place_free(struct in_place *in_place);

/* step_in_place.c */

/* Returns true if `outcome` is the step's. Otherwise nothing has changed, and `op->error` is 0 if a
 * whole put is to be made, or else as that would have given it. */
bool in_place_edit(struct origin *origin, struct flush_op *op, enum outcome *outcome);
enum outcome in_place_probe(struct origin *origin, struct flush_op *op);

/* base.c: follows a put that has ended so, and returns the outcome that holds. */
enum outcome base_check(struct origin *origin, struct flush_op *op, enum outcome outcome);
