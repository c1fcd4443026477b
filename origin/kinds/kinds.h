/* Opens the kind of origin that a location names. This is the only folder that knows every kind.
 * The caller owns the origin, and ends it with origin_close(). There is no lock here.
 */
#pragma once

#include "origin/origin.h"

/* Opens a directory (and holds it, so that it may be mounted over), a URL or "null:", and checks
 * that it can be read. Starts no thread, so it may precede a fork. */
int origin_open(const char *location, const struct origin_options *options, struct origin **origin,
                struct why *why);
