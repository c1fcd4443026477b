/* Between the files that do one step at the origin: perform.c chooses, and has the simple steps;
 * step_write.c sends bytes, step_move.c moves and links names, and step.c has what they share.
 * With `again`, an earlier attempt may have got anywhere, so each step first finds out how far.
 * Nothing here touches the cache.
 */
#pragma once

#include "stage/flush/op.h"

static inline bool step_checks(const struct origin *origin)
{
    return !(origin->can & ORIGIN_DISCARD);
}

static inline bool step_same_type(const struct flush_op *op, const struct origin_stat *st)
{
    return (st->version.mode & S_IFMT) == op->intent.type;
}

/* Has the origin finish what an earlier attempt may have left undone. */
int step_finish(struct origin *origin, const struct flush_op *op);
/* For an error after which nothing has changed. */
enum outcome step_failed(struct flush_op *op, int rc);
/* For the error of a change. */
enum outcome step_refused(struct flush_op *op, int rc);
/* For one after which anything may have. */
enum outcome step_uncertain(struct flush_op *op, int rc);
/* Stores how far the step is about to get. */
void step_record(struct flush_op *op, enum progress progress);
/* Looks at `from`. Returns OUTCOME_DONE if it is there, and sets `foreign` if it has changed. */
enum outcome step_check_source(struct origin *origin, struct flush_op *op);
/* -ESTALE if there is a digest, and the file at `path` is not that version with those bytes. */
int step_has_digest(struct origin *origin, uint64_t expected, const char *path,
                    const struct version *version);
/* The same with the op's. */
int step_check_digest(struct origin *origin, const struct flush_op *op, const char *path,
                      const struct version *version);

/* Of the op's attributes, those that a file lacks which is changed in place. */
struct origin_attrs step_changed_attrs(const struct flush_op *op);

enum outcome step_put(struct origin *origin, struct flush_op *op);
enum outcome step_append(struct origin *origin, struct flush_op *op);
enum outcome step_patch(struct origin *origin, struct flush_op *op);
enum outcome step_move(struct origin *origin, struct flush_op *op);
/* A move or a link that the origin has refused with EXDEV, and the probe of one. */
enum outcome step_copy(struct origin *origin, struct flush_op *op);
enum outcome step_probe_copy(struct origin *origin, struct flush_op *op);
