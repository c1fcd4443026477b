/* `stagefs pack` at work on one top. Its own thread owns all of this, and lends single files to a
 * pool while it waits.
 */
#pragma once

#include "origin/pack/busy.h"
#include "origin/pack/merge.h"

struct tree {
    const struct pack_tree_options *options;
    struct pack_tree_counts *counts;
    struct origin *origin;
    struct pack_view *view;
    const char *top;
    struct merge merge;
    struct busy busy, mounts;
    int64_t busy_until;

    struct ordinary **files; /* each directory before what it holds */
    size_t count;
    struct map by_record; /* the number of a record, to its ordinary file */
    struct map linked;    /* likewise, the id of one that has several names */
    char **deeper;        /* directories that hold packs of their own */
    size_t deeper_count;
};

/* tree_files.c */

/* Calls `each` for all of those files, many at once. */
void tree_for_each(struct tree *tree, struct ordinary **files, size_t count,
                   void (*each)(struct tree *tree, struct ordinary *file));
/* From the origin's root, for the caller to free. */
char *tree_path(const struct tree *tree, const struct ordinary *file);
/* Sets `sum`, and `bytes` or `error`. */
void tree_load(struct tree *tree, struct ordinary *file);
void tree_progress(const struct tree *tree, const char *doing, uint64_t done, uint64_t total);
/* Both count it, and name the first few. */
void tree_leave(struct tree *tree, struct ordinary *file, const char *cause);
void tree_fail(struct tree *tree, const char *verb, const char *path, int error);

/* tree_survey.c: finds the ordinary files, and gives the batch those that the packs lack. */
int tree_survey(struct tree *tree);
