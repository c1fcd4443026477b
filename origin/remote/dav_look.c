/* Reading from a WebDAV server. */
#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/dav.h"
#include "origin/remote/download.h"
#include "origin/remote/propfind.h"
#include "origin/remote/url.h"
#include "util/cleanup.h"
#include "util/map.h"
#include "util/text.h"

static int ask(struct web *web, const char *path, bool children, struct listing *listing)
{
    auto_free char *url = web_url(web, path, children);
    int rc =
        server_check_path(web->server, path) ?: propfind(web->client, url, path, children, listing);

    for (size_t i = 0; !rc && i < listing->count; i++)
        if (listing->items[i].sized)
            web_note_version(web, &listing->items[i].st.version);
    return rc;
}

int dav_meet(struct web *web)
{
    auto_listing struct listing listing = {0};
    auto_free char *top = url_path(web->base);
    int rc = ask(web, "", false, &listing);

    if (rc == -EOPNOTSUPP)
        return why_set(origin_detail(), rc, "the server has no WebDAV; mount it as http(s)://");
    if (rc || (rc = server_check_path(listing.server, top)))
        return rc;
    if (!S_ISDIR(listing.items[0].st.version.mode))
        return why_set(origin_detail(), -ENOTDIR, "it is a file; give its directory");
    web->webdav = true;
    web->server = listing.server;
    return 0;
}

int dav_children(struct web *web, const char *path, struct listing *listing)
{
    int rc = ask(web, path, true, listing);

    return rc ?: S_ISDIR(listing->items[0].st.version.mode) ? 0 : -ENOENT;
}

/* For a name that the server cannot be asked about, but may have. */
static int stat_by_listing(struct web *web, const char *path, struct origin_stat *st)
{
    auto_free char *parent = web_parent(path);
    auto_listing struct listing listing = {0};
    int rc = dav_children(web, parent, &listing);

    if (rc == -EILSEQ && dav_stat(&web->origin, parent, st) == -ENOENT)
        return -ENOENT;
    for (size_t i = 1; !rc && i < listing.count; i++)
        if (!strcmp(listing.items[i].name, path_name(path))) {
            *st = listing.items[i].st;
            return 0;
        }
    return rc ? server_check_path(web->server, parent) ?: rc : -ENOENT;
}

int dav_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    struct web *web = (struct web *)origin;
    auto_listing struct listing listing = {0};
    int rc = ask(web, path, false, &listing);

    if (rc == -EILSEQ)
        return stat_by_listing(web, path, st);
    /* Some servers refuse a path through a file, where others call it missing. */
    if ((rc == -EOPNOTSUPP || rc == -EINVAL) && strchr(path, '/')) {
        struct why detail = *origin_detail();
        auto_free char *parent = web_parent(path);
        struct origin_stat above;
        int found = dav_stat(origin, parent, &above);
        if (found == -ENOENT || (!found && !S_ISDIR(above.version.mode)))
            return -ENOENT;
        *origin_detail() = detail;
    }
    if (rc)
        return rc;
    if (listing.items[0].sized) {
        *st = listing.items[0].st;
        return 0;
    }
    auto_free char *url = web_url(web, path, false);
    return download_probe(
        &(struct download){web->client, origin->traffic, url, path, .stat = reply_stat}, st);
}

int dav_list(struct origin *origin, const char *path, origin_name_fn *each, void *context)
{
    auto_listing struct listing listing = {0};
    struct map seen = {0};
    int rc = dav_children((struct web *)origin, path, &listing);

    rc = rc ?: listing_give(&listing, &seen, true, each, context);
    map_clear(&seen);
    return rc;
}
