/* The requests that change something on a WebDAV server. */
#include <errno.h>
#include <string.h>

#include "origin/remote/dav.h"
#include "origin/remote/readahead.h"
#include "origin/remote/url.h"
#include "util/cleanup.h"
#include "util/text.h"
#include "util/units.h"

static int change(struct web *web, struct request request, bool directory)
{
    auto_free char *url = web_url(web, request.path, directory);
    auto_reply struct reply reply = {0};

    request.url = url;
    int rc =
        server_check_path(web->server, request.path) ?: client_send(web->client, &request, &reply);
    if (reply.status == 207)
        return why_set(origin_detail(), -EIO, "HTTP 207: the server made only part of the change");
    return rc;
}

int dav_upload(struct web *web, const char *path, const struct origin_source *source)
{
    /* Waiting for leave to send costs a round trip, which only a large body is worth. But XRootD
     * hangs up when it redirects or refuses, and its answer is lost if a body is on its way. */
    bool waits = source->size >= (web->server == SERVER_XROOTD ? 1 : MIB);
    const char *const headers[] = {waits ? "Expect: 100-continue" : "Expect:", NULL};
    auto_readahead struct readahead ahead;

    /* The server waits while that much is fetched. */
    readahead_init(&ahead, source, source->size, 4 * MIB);
    int rc = change(web,
                    (struct request){"PUT", NULL, path, TRAFFIC_create, headers,
                                     .source = &ahead.source, .size = source->size},
                    false);
    if (rc == -EIO && web->server == SERVER_XROOTD && *origin_detail()->text &&
        strncmp(origin_detail()->text, "HTTP", 4))
        why_set(origin_detail(), 0, "%s; XRootD hangs up when it cannot write, as on a full disk",
                origin_detail()->text);
    return rc;
}

int dav_make_collection(struct web *web, const char *path)
{
    return change(web, (struct request){"MKCOL", NULL, path, TRAFFIC_mkdir, .changes = true}, true);
}

int dav_erase(struct web *web, const char *path, bool directory)
{
    enum traffic_kind kind = directory ? TRAFFIC_rmdir : TRAFFIC_unlink;

    return change(web, (struct request){"DELETE", NULL, path, kind, .changes = true}, directory);
}

int dav_discard(struct web *web, const char *path, bool directory)
{
    enum traffic_kind kind = directory ? TRAFFIC_rmdir : TRAFFIC_unlink;
    int rc = change(web, (struct request){"DELETE", NULL, path, kind}, directory);

    return rc == -ENOENT ? 0 : rc;
}

static char *destination(const struct web *web, const char *path, bool directory)
{
    auto_free char *url = web_url(web, path, directory);

    if (web->server != SERVER_XROOTD)
        return text_format("Destination: %s", url);
    /* XRootD does not decode it. The empty query keeps it from trimming the name's last bytes. */
    auto_free char *plain = url_path(url);
    return text_format("Destination: %.*s/%s?", (int)url_site_length(url), url, plain);
}

int dav_move(struct web *web, const char *from, const char *to, bool directory, bool replace)
{
    auto_free char *target = destination(web, to, directory);
    const char *const headers[] = {target, replace ? "Overwrite: T" : "Overwrite: F", NULL};
    struct request request = {"MOVE", NULL, from, TRAFFIC_rename, headers, .changes = true};

    return server_check_path(web->server, to) ?: change(web, request, directory);
}
