/* The store as a reader of its packs sees it: their members are there, and they are not. These
 * calls take no time, and switch no threads.
 */
#pragma once

#include "tests/sim/store.h"

/* As store_find() and store_next(). */
struct object *shown_find(const char *path);
const struct stored *shown_next(const char *top, const struct stored *after);

/* A pack has come or gone. Shows the checks what that has changed. */
void shown_review(const char *archive);
