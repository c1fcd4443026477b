/* Looking into a state that no daemon serves. LMDB trusts its file, so a damaged one may crash its
 * reader: the reader is a child process. The caller has one thread.
 */
#pragma once

#include <jansson.h>

#include "daemon/state.h"
#include "stage/stage.h"

typedef json_t *inspect_fn(struct stage *stage, void *context);

/* Opens the stage for reading only, and stores the object that `look` returns. */
int inspect_state(const struct state *state, inspect_fn *look, void *context, json_t **result,
                  struct why *why);

/* The same for a state that the caller has not locked, as its owner. */
int inspect_path(const char *path, inspect_fn *look, json_t **result, struct why *why);

/* Fails unless a used state is whole, so that a daemon may take it over. */
int inspect_sound(const struct state *state, struct why *why);
