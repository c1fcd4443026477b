/* The site's configuration: one file of defaults for the mount options, a `name = value` a line.
 * It is $STAGEFS_CONFIG, or else stagefs.conf in the build's sysconfdir, which need not exist.
 */
#pragma once

#include "util/log.h"

/* `name` is a long option's, in lower case and without its leading dashes. `value` is NULL if the
 * line has none. Both last until the next site_read(). */
typedef int site_option_fn(void *context, const char *name, const char *value, struct why *why);

/* NULL if STAGEFS_CONFIG is empty, which turns the file off. */
const char *site_path(void);

/* Calls `each` for every line, in order. Stops at the first error, and puts the file and the line
 * in front of its `why`. */
int site_read(site_option_fn *each, void *context, struct why *why);
