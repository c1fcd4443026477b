/* URLs, through libcurl, which must be loaded. Results are the caller's to free. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "util/log.h"

/* Percent-encodes all but letters, digits and "-._~"; url_encode_path also keeps "/". */
char *url_encode(const char *text);
char *url_encode_path(const char *path);
/* NULL if the result would hold a NUL. */
char *url_decode(const char *text);

/* "scheme://host:port" in lower case, which is what credentials are tied to. NULL for a bad URL. */
char *url_site(const char *url);
/* The length of "scheme://host:port" as the URL spells it. */
size_t url_site_length(const char *url);
/* The decoded path, without slashes at its ends. NULL for a bad URL. */
char *url_path(const char *url);
/* What a message may show: the URL without user, password and query. */
char *url_shown(const char *url);

/* Checks the http or https URL of a directory, and returns it without a final slash. One with a
 * password or a query is refused, since an origin's name is shown and stored. */
int url_base(const char *url, char **base, struct why *why);
