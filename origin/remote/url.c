#include "origin/remote/url.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

#include "origin/remote/libraries.h"
#include "util/cleanup.h"
#include "util/text.h"

static void cleanup_url(CURLU **url)
{
    if (*url)
        libcurl.curl_url_cleanup(*url);
}

#define auto_url __attribute__((cleanup(cleanup_url)))

static char *adopt(char *from_curl)
{
    char *copy = from_curl ? must(strdup(from_curl)) : NULL;

    libcurl.curl_free(from_curl);
    return copy;
}

static CURLU *parse(const char *text)
{
    auto_url CURLU *url = must(libcurl.curl_url());

    return libcurl.curl_url_set(url, CURLUPART_URL, text, 0) ? NULL : TAKE(url);
}

static char *part(CURLU *url, CURLUPart which, unsigned flags)
{
    char *text = NULL;

    if (url)
        libcurl.curl_url_get(url, which, &text, flags);
    return adopt(text);
}

static void trim_final_slashes(char *text)
{
    for (size_t size = strlen(text); size && text[size - 1] == '/';)
        text[--size] = 0;
}

char *url_encode(const char *text)
{
    return must(adopt(libcurl.curl_easy_escape(NULL, text, 0)));
}

char *url_encode_path(const char *path)
{
    char *encoded = url_encode(path), *to = encoded;

    for (const char *from = encoded; *from; to++) {
        bool slash = !strncmp(from, "%2F", 3);
        *to = slash ? '/' : *from;
        from += slash ? 3 : 1;
    }
    *to = 0;
    return encoded;
}

char *url_decode(const char *text)
{
    int size = 0;
    auto_free char *decoded = adopt(libcurl.curl_easy_unescape(NULL, text, 0, &size));

    return decoded && strlen(decoded) == (size_t)size ? TAKE(decoded) : NULL;
}

char *url_site(const char *url)
{
    auto_url CURLU *parsed = parse(url);
    auto_free char *scheme = part(parsed, CURLUPART_SCHEME, 0);
    auto_free char *host = part(parsed, CURLUPART_HOST, 0);
    auto_free char *port = part(parsed, CURLUPART_PORT, CURLU_DEFAULT_PORT);

    if (!scheme || !host || !port)
        return NULL;
    char *site = text_format("%s://%s:%s", scheme, host, port);
    for (char *c = site; *c; c++)
        *c = tolower((unsigned char)*c);
    return site;
}

size_t url_site_length(const char *url)
{
    size_t scheme = strcspn(url, ":/?#");

    return strncmp(url + scheme, "://", 3) ? 0 : scheme + 3 + strcspn(url + scheme + 3, "/?#");
}

char *url_path(const char *url)
{
    auto_url CURLU *parsed = parse(url);
    auto_free char *encoded = part(parsed, CURLUPART_PATH, 0);

    if (!encoded)
        return NULL;
    trim_final_slashes(encoded);
    return url_decode(encoded + strspn(encoded, "/"));
}

char *url_shown(const char *url)
{
    static const CURLUPart secret[] = {CURLUPART_USER, CURLUPART_PASSWORD, CURLUPART_OPTIONS,
                                       CURLUPART_QUERY, CURLUPART_FRAGMENT};
    auto_url CURLU *parsed = parse(url);

    for (size_t i = 0; parsed && i < COUNT(secret); i++)
        libcurl.curl_url_set(parsed, secret[i], NULL, 0);
    return part(parsed, CURLUPART_URL, 0) ?: must(strdup("a malformed URL"));
}

int url_base(const char *url, char **base, struct why *why)
{
    auto_url CURLU *parsed = parse(url);
    auto_free char *scheme = part(parsed, CURLUPART_SCHEME, 0);
    auto_free char *user = part(parsed, CURLUPART_USER, 0);
    auto_free char *path = url_path(url);

    if (!path || !scheme || (strcmp(scheme, "http") && strcmp(scheme, "https")))
        return why_set(why, -EINVAL,
                       "the URL is malformed; check its host and port, and write a space as %%20");
    if (user)
        return why_set(why, -EINVAL,
                       "the URL holds a user name, which others could see; put it in ~/.netrc, or "
                       "set STAGEFS_HTTP_USER and STAGEFS_HTTP_PASSWORD");
    if (strpbrk(url, "?#"))
        return why_set(why, -EINVAL,
                       "the URL of a directory cannot have a query; write ? as %%3F and # as %%23, "
                       "or name single files with --inputs");
    *base = must(part(parsed, CURLUPART_URL, 0));
    trim_final_slashes(*base);
    return 0;
}
