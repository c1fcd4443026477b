/* When and where a measurement was taken. */
#pragma once

#include <jansson.h>

/* Sets "date" (UTC), "host" and "filesystem": the type of the one that holds `path` underneath any
 * stagefs mount, or null if that is no absolute path. Sends it no request. */
void setting_describe(json_t *result, const char *path);
