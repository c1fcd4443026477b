#include "origin/remote/remote.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

#include "origin/remote/web.h"
#include "util/cleanup.h"
#include "util/text.h"

size_t remote_scheme(const char *location)
{
    size_t length = 0;

    while (isalnum((unsigned char)location[length]) ||
           (location[length] && strchr("+.-", location[length])))
        length++;
    return strncmp(location + length, "://", 3) ? 0 : length;
}

bool remote_scheme_is(const char *location, const char *scheme)
{
    return remote_scheme(location) == strlen(scheme) &&
           !strncasecmp(location, scheme, strlen(scheme));
}

char *remote_web_url(const char *location)
{
    const char *rest = location + remote_scheme(location);

    if (remote_scheme_is(location, "http") || remote_scheme_is(location, "dav"))
        return text_format("http%s", rest);
    if (remote_scheme_is(location, "https") || remote_scheme_is(location, "davs"))
        return text_format("https%s", rest);
    return NULL;
}

int remote_open(const char *location, const struct origin_options *options, struct traffic *traffic,
                struct origin **origin, struct why *why)
{
    auto_free char *url = remote_web_url(location);

    /* The rest of the URL may hold a password. */
    if (!url && !remote_scheme_is(location, "s3"))
        return why_set(why, -EINVAL,
                       "'%.*s://' is no kind of origin; give a directory, http(s)://, dav(s)://, "
                       "s3:// or null:",
                       (int)remote_scheme(location), location);
#if HAVE_REMOTE
    if (url)
        return (strncasecmp(location, "dav", 3) ? http_open : dav_open)(url, options, traffic,
                                                                        origin, why);
#endif
#if HAVE_S3
    return s3_open(location + strlen("s3://"), options, traffic, origin, why);
#else
    return why_set(why, -EPROTONOSUPPORT, HAVE_REMOTE ? REMOTE_S3_MISSING : REMOTE_MISSING);
#endif
}
