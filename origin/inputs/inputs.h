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
