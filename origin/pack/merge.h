/* Rewrites one user's packs of a top as few archives as their readers allow, with the ordinary
 * files that `stagefs pack` adds. One thread at a time uses all that is here.
 */
#pragma once

#include "origin/pack/batch.h"

/* An ordinary file or directory, on its way into a pack. */
struct ordinary {
    char *path; /* from the top */
    struct version version;
    char *target;
    uint64_t sum;
    void *bytes;
    struct record *record; /* the batch's; NULL if the packs have it already */
    const char *left;      /* why it is not packed, or NULL */
    bool stays;            /* packed or not, it must not be removed */
    bool is_new;           /* the packs had nothing under its name */
    int error;
};

/* Who may read an archive. */
struct audience {
    uint32_t readers, gid;
};

/* A record that stays. */
struct kept {
    struct record *record;
    const char *directory; /* whose members it lies among */
    struct audience audience;
    bool is_ordinary; /* its bytes are in no pack yet */
    bool is_bound;    /* its audience may not grow */
    bool leads;       /* it is the record of that directory itself */
};

struct merge {
    struct pack_batch *batch; /* has the ordinary files' records */
    bool may_widen;           /* the packs know the mode of every directory */

    /* Optional. `load` gives the bytes of those files, or NULL for each that
     * cannot be read. `publishing` comes when the archives are verified, and may refuse. */
    void (*load)(void *context, struct kept *const *files, size_t count, void **bytes);
    int (*publishing)(void *context);
    void (*progress)(void *context, const char *doing, uint64_t done, uint64_t total);
    void *context;

    /* Set by merge_plan(). */
    struct snapshot *own;
    struct audience *audiences; /* of the records that stay, the widest first */
    size_t audience_count;
    uint64_t files;
    uint64_t *includes;
    size_t include_count;
    uint64_t withdrawals;
    bool needed; /* the result would differ from what is there */

    /* merge_plan.c's. Only directories are kept in memory. */
    struct map directories;
    struct kept *kept; /* their records */
    size_t count;
    const struct directory **by_path;
    struct sorter members;

    /* Set by merge_run(). */
    uint64_t written, removed; /* archives */
};

/* merge_plan.c */

int merge_plan(struct merge *merge);
/* Gives the records that stay, by audience with the widest last, and then in the order of members.
 * Each lasts for its call. */
typedef int kept_fn(void *context, const struct kept *kept);
int merge_each(struct merge *merge, kept_fn *each, void *context);
/* Frees what the plan has made. */
void merge_clear(struct merge *merge);

/* merge.c */

/* PACK_GONE if another merge has got in the way, and nothing was changed. */
int merge_run(struct merge *merge);

/* output.c: an archive on its way to the origin. Where files can be patched it grows there, under
 * a hidden name; otherwise in a temporary file of this host's. Start with a zeroed one. */

#define OUTPUT_PREFIX ".stagefs-pack-"

struct output {
    struct origin *origin;
    struct writer writer;
    struct origin_attrs attrs;
    char *path, *hidden;
    const char *at;    /* which of them it is at, or NULL */
    bool may_be_named; /* a call that gives it its name may have happened */
    int fd;
    uint64_t sent;
    struct origin_stat st;
};

int output_open(struct output *output, const struct snapshot *snapshot, struct audience audience,
                const struct footer *footer);
/* After writer_finish(). It is then durable, and at `at`. */
int output_send(struct output *output);
int output_publish(struct output *output);
/* Removes it from the origin, unless it is to be kept. */
void output_close(struct output *output, bool keep);
/* The id of the merge whose part 0 has that hidden name, or 0. */
uint64_t output_merge_id(const char *name);
/* Whether a hidden name is that of an archive whose writer has died. */
bool output_is_litter(const char *name, const struct origin_stat *st);
