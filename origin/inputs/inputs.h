/* --inputs: an origin that lays a manifest's files over another origin. An input hides what the
 * other has at its path. The directories that lead to inputs are merged with the other's, and are
 * made there only when something is flushed into them.
 */
#pragma once

#include "origin/origin.h"

/* On success it owns `inner`, whose name and traffic become its own. */
int inputs_open(struct origin *inner, const struct origin_options *options, struct origin **origin,
                struct why *why);
