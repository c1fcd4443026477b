/* Refusals. Steps that are alike, and fail in one directory or in many of one user's, back off as
 * one: a single step probes the origin, and the others are passed over until it succeeds. A barrier
 * always gets its own attempt, and so does a file that is smaller than any that did not fit. The
 * flusher owns the refusals, and the lock guards them.
 */
#pragma once

#include "stage/flush/op.h"

/* Before a step of `dirty`, or its op's next attempt, which `asker` needs. If it is to be passed
 * over, makes it wait as after a failure, and returns true. */
bool refusal_stops_step(struct flusher *flusher, struct dirty_entry *dirty,
                        const struct dirty_entry *asker, const struct step *step);
bool refusal_stops_op(struct flusher *flusher, struct dirty_entry *dirty);

void refusal_op_began(const struct flush_op *op);
/* Returns whether the log has said enough about such failures. */
bool refusal_op_failed(const struct flush_op *op, const char *text);
void refusal_op_succeeded(const struct flush_op *op);
/* Nothing is pending any more. */
void refusals_forget(struct flusher *flusher);
