/* WebDAV's one question. */
#pragma once

#include "origin/remote/client.h"
#include "origin/remote/listing.h"

/* Describes `url` in the listing's first item, and with `children` what it holds. `path` is for
 * the trace. */
int propfind(struct client *client, const char *url, const char *path, bool children,
             struct listing *listing);
