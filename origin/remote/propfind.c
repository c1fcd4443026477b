#include "origin/remote/propfind.h"

#include <errno.h>

#include "origin/remote/url.h"
#include "util/cleanup.h"
#include "util/units.h"

#define MOST_LISTING (64 * MIB)

int propfind(struct client *client, const char *url, const char *path, bool children,
             struct listing *listing)
{
    const char *const headers[] = {children ? "Depth: 1" : "Depth: 0",
                                   "Content-Type: application/xml; charset=utf-8", "Expect:", NULL};
    auto_free char *place = url_path(url);
    auto_reply struct reply reply = {0};
    struct request request = {
        "PROPFIND",
        url,
        path,
        children ? TRAFFIC_readdir : TRAFFIC_getattr,
        headers,
        .text = "<?xml version=\"1.0\"?><propfind xmlns=\"DAV:\"><prop><resourcetype/>"
                "<getcontentlength/><getlastmodified/><getetag/></prop></propfind>",
        .limit = children ? MOST_LISTING : 0};
    int rc = place ? client_send(client, &request, &reply) : -EINVAL;

    if (rc)
        return rc;
    if (reply.status != 207) {
        why_set(origin_detail(), 0, "HTTP %ld, which is no answer of a WebDAV server",
                reply.status);
        return -EPROTO;
    }
    if (reply.server == SERVER_DCACHE)
        listing->server = SERVER_DCACHE;
    return listing_read_dav(reply.body.data ?: "", reply.body.size, place, listing,
                            origin_detail());
}
