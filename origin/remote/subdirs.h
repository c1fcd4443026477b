/* Which subdirectories a bucket's directories have lately had. No condition on a PUT can say that
 * its parent must exist, or that NAME/ must not, so the new files of a directory share a listing.
 *
 * The origin owns it. It is safe from any thread, and its lock is not held across a request.
 */
#pragma once

#include "origin/remote/bucket.h"

struct subdirs *subdirs_new(struct bucket *bucket);
void subdirs_free(struct subdirs *subdirs);

/* What is false is not known. */
struct subdirs_answer {
    bool has_parent, no_directory;
};

/* Answers for `key` from a listing that began at `since` or later, by clock_now(). */
int subdirs_ask(struct subdirs *subdirs, const char *key, int64_t since,
                struct subdirs_answer *answer);
/* The directory with this marker was empty at `time`. */
void subdirs_note_empty(struct subdirs *subdirs, const char *marker, int64_t time);
