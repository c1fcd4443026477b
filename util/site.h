/* The site's configuration: defaults for the mount options, and ceilings, a `name = value` a line.
 * It is $STAGEFS_CONFIG, or else stagefs.conf in the build's sysconfdir, which need not exist.
 */
#pragma once

#include <stdint.h>

#include "util/log.h"

/* `name` is a long option's, in lower case and without its leading dashes. `value` is NULL if the
 * line has none. Both last until the next site_read(). */
typedef int site_option_fn(void *context, const char *name, const char *value, struct why *why);

/* NULL if STAGEFS_CONFIG is empty, which turns the file off. */
const char *site_path(void);

/* Calls `each` for every line but the ceilings, in order. Stops at the first error, and puts the
 * file and the line in front of its `why`. */
int site_read(site_option_fn *each, void *context, struct why *why);

enum ceiling {
    CEILING_CACHE,
    CEILING_OPS,
    CEILING_BANDWIDTH,
    CEILING_COUNT
};

/* The lowest that site_read() has met, or that the system's files have now, whatever the
 * environment says; UINT64_MAX if there is none. Safe from any thread. */
uint64_t site_ceiling(enum ceiling ceiling);

/* Lowers a limit, of which 0 is none, to its ceiling. Warns if one was chosen, unless `option` is
 * NULL. */
void site_lower(enum ceiling ceiling, const char *option, uint64_t *limit);
