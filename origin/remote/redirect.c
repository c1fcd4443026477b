/* Which redirects a request may follow. */
#include <errno.h>
#include <string.h>

#include "origin/remote/attempt.h"
#include "origin/remote/url.h"
#include "util/cleanup.h"
#include "util/text.h"

static bool adds_a_slash(const char *from, const char *to)
{
    auto_free char *before = url_path(from), *after = url_path(to);
    size_t end = strcspn(to, "?#");

    return before && after && !strcmp(before, after) && end && to[end - 1] == '/';
}

/* Whether the front of a storage system passes a request on to the server that has the data. */
static bool hands_over(const struct attempt *attempt)
{
    auto_free char *before = url_path(attempt->url), *after = url_path(attempt->redirect);

    return !attempt->request->signing && attempt->reply->status == 307 && before && after &&
           !strcmp(path_name(before), path_name(after));
}

static int check_redirect(const struct attempt *attempt)
{
    const struct request *request = attempt->request;
    bool reads = !strcmp(request->method, "GET") || !strcmp(request->method, "HEAD");
    auto_free char *from = url_site(attempt->url), *site = url_site(attempt->redirect);
    bool stays = site && !strcmp(site, from);
    auto_free char *shown = url_shown(attempt->redirect);

    if (request->stops_at_directory && adds_a_slash(attempt->url, attempt->redirect))
        return -EISDIR;
    if (!site || (strncmp(site, "https:", 6) && strncmp(site, "http:", 5)))
        return why_set(origin_detail(), -EPROTO, "the server redirects to %s, which is not HTTP",
                       shown);
    if (!strncmp(site, "http:", 5) && !strncasecmp(attempt->url, "https:", 6))
        return why_set(origin_detail(), -EPROTO, "the server redirects to %s, without TLS", shown);
    /* A 303 asks for a GET in place of the method. */
    if (!reads && (attempt->reply->status == 303 || !(stays || hands_over(attempt))))
        return why_set(origin_detail(), -EPROTO, "the server redirects to %s; mount that URL",
                       shown);
    return 0;
}

/* XRootD before 5.8 puts the decoded path into Location, where a # would cut it short. */
static void mend_redirect(struct attempt *attempt)
{
    const char *location = reply_header(attempt->reply, "location") ?: "";
    size_t site = url_site_length(location);
    const char *theirs = location + site + strspn(location + site, "/");
    auto_free char *path = url_path(attempt->url);

    if (!site || !path || !*path)
        return;
    /* A header's value has lost the blanks at its end. */
    size_t size = strnlen(theirs, strlen(path));
    if (strncmp(theirs, path, size) || path[size + strspn(path + size, " \t")])
        return;
    const char *rest = theirs + size, *end = rest + (*rest == '/');
    if (*end && *end != '?')
        return;
    auto_free char *encoded = url_encode_path(path);
    free(attempt->redirect);
    attempt->redirect = text_format("%.*s%s%s", (int)(theirs - location), location, encoded, rest);
}

int redirect_accept(struct attempt *attempt)
{
    if (attempt->server == SERVER_XROOTD)
        mend_redirect(attempt);
    return check_redirect(attempt);
}
