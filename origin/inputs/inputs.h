/* --inputs: an origin that lays a manifest's files over another origin. An input hides what the
 * other has at its path. The directories that lead to inputs are merged with the other's, and are
 * made there only when something is flushed into them.
 *
 * The caller of inputs_open() owns the origin. The manifest never changes once read, so threads
 * share it without a lock.
 */
#pragma once

#include "origin/origin.h"

/* On success it owns `inner`, whose name and traffic become its own. */
int inputs_open(struct origin *inner, const struct origin_options *options, struct origin **origin,
                struct why *why);

/* What an input's version leaves out, and tells its bytes from those of any other manifest's. */
struct input_identity {
    char *text; /* to be freed; NULL for a file that has not been examined yet */
    bool checksummed, file;
    int64_t ctime; /* of a file, at its latest stat */
};

/* For the result of inputs_open(). False if `path` is no input. Takes no request. */
bool inputs_identify(struct origin *origin, const char *path, struct input_identity *identity);
