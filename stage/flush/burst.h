/* Bursts: the ops that change names in one directory at about the same time. They share the sync
 * of that directory, and many new files are written in hidden subdirectories of it, since making a
 * name holds its directory's lock. The flusher owns them, and the lock guards them.
 */
#pragma once

#include "stage/flush/op.h"

/* Before an op's launch. It may get a subdirectory for its temporary. */
void burst_join(struct flush_op *op);
/* These enclose its work, without the lock. The first returns whether it can go ahead. */
bool burst_enter(struct origin *origin, struct flush_op *op);
void burst_leave(struct origin *origin, struct flush_op *op);
/* After its work. Returns whether the burst keeps it, and will complete it. */
bool burst_keeps(struct flush_op *op);
/* Starts the syncs that are due, and returns when to look again. */
int64_t bursts_review(struct flusher *flusher, int64_t now);
