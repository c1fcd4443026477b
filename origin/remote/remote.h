/* Origins at a URL. This is in every build; one without them says so. */
#pragma once

#include "origin/origin.h"

#define REMOTE_MISSING                                                                             \
    "this stagefs was built without remote origins; build it with libcurl, expat and libcrypto"
#define REMOTE_S3_MISSING "this stagefs was built without S3; build it with libcurl 7.87 or later"

/* The length of the scheme in "SCHEME://...", or 0. */
size_t remote_scheme(const char *location);
/* Whether the scheme is this one, in any case. */
bool remote_scheme_is(const char *location, const char *scheme);
/* The http or https URL that an http(s) or dav(s) URL stands for, to be freed; otherwise NULL. */
char *remote_web_url(const char *location);

int remote_open(const char *location, const struct origin_options *options, struct traffic *traffic,
                struct origin **origin, struct why *why);
