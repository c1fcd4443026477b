/* The outcome of a barrier: barrier_finish()'s object, with "host", "state" and "mountpoint". After
 * a daemon's last flush it also has "ended", "unflushed" if the state was kept, and "outlived" if a
 * process can still write to it by passthrough.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "stage/stage.h"

bool outcome_ok(const json_t *outcome);
/* Whether everything has reached the origin, if not always under its own name. */
bool outcome_only_conflicts(const json_t *outcome);

/* A success. */
json_t *outcome_new(void);
/* Adds those conflicts of `other` that `outcome` does not have. */
void outcome_add_conflicts(json_t *outcome, const json_t *other);

/* Logs each failure, what is kept and where, and the way out. Says nothing after a success. */
void outcome_report(const json_t *outcome);

/* {"entries", "bytes"} */
json_t *outcome_amount(struct stage_amount amount);

/* "3 changes (41 MiB)", for an object of that kind. */
struct why outcome_describe(const json_t *amount);
