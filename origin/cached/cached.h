/* --input-cache: makes any origin read through the input cache.
 *
 * The origin stays the same object, and gets a copy of its table in which only the calls that read
 * are replaced. So every other op, present or future, reaches it untouched. The origin owns what is
 * added, which has a lock of its own, and borrows the cache.
 */
#pragma once

#include "origin/origin.h"

/* `stat_reads`: its `stat` succeeds only where a read would be permitted. `has_inputs`: it is the
 * result of inputs_open(). */
void cached_attach(struct origin *origin, struct input_cache *cache, bool stat_reads,
                   bool has_inputs);
