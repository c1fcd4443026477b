/* http(s)://: a web server, read-only. It lists a directory where it has an index page. */
#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/dav.h"
#include "origin/remote/download.h"
#include "origin/remote/url.h"
#include "util/cleanup.h"
#include "util/map.h"
#include "util/units.h"

#define MOST_INDEX (64 * MIB)

static int ask_directory(struct web *web, const char *path, struct reply *reply)
{
    auto_free char *url = web_url(web, path, true);

    return client_send(web->client, &(struct request){"HEAD", url, path, TRAFFIC_getattr}, reply);
}

static int http_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    struct web *web = (struct web *)origin;
    if (web->webdav)
        return dav_stat(origin, path, st);

    auto_free char *url = web_url(web, path, false);
    struct download download = {web->client, origin->traffic, url, path, .stat = reply_stat};
    auto_reply struct reply reply = {0};
    int rc = *path ? download_probe(&download, st) : -EISDIR;

    /* Most servers redirect a directory's name to NAME/, but some know only the latter. */
    if (rc == -ENOENT) {
        rc = ask_directory(web, path, &reply) ?: -EISDIR;
        rc = origin_lasting(rc) ? -ENOENT : rc;
    }
    if (!rc)
        web_note_version(web, &st->version);
    if (rc != -EISDIR)
        return rc;
    *st = web_stat(S_IFDIR);
    st->version.mtime = st->ctime = web_file_time(reply_header(&reply, "last-modified"));
    return 0;
}

static int http_list(struct origin *origin, const char *path, origin_name_fn *each, void *context)
{
    struct web *web = (struct web *)origin;
    if (web->webdav)
        return dav_list(origin, path, each, context);

    auto_free char *url = web_url(web, path, true), *place = url_path(url);
    auto_reply struct reply reply = {0};
    auto_listing struct listing listing = {0};
    struct request request = {"GET", url, path, TRAFFIC_readdir, .limit = MOST_INDEX};
    int rc = client_send(web->client, &request, &reply);
    const char *type = reply_header(&reply, "content-type");

    if (rc && reply.status != 403 && rc != -ENOENT)
        return rc;
    if (rc || !type || !strcasestr(type, "html"))
        return -EOPNOTSUPP;
    struct map seen = {0};
    listing_read_html(reply.body.data ?: "", place, &listing);
    rc = listing_give(&listing, &seen, false, each, context);
    map_clear(&seen);
    return rc;
}

static int refuse_attrs(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                        struct origin_stat *st)
{
    return -EROFS;
}

static int refuse_put(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    put->litter = false;
    return -EROFS;
}

static int refuse_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
                         const struct version *replaces, struct origin_stat *st)
{
    return -EROFS;
}

static int refuse_remove(struct origin *origin, const char *path, uint32_t type,
                         const struct version *seen)
{
    return -EROFS;
}

/* A server that cannot list refuses its directories, or denies that they exist. */
static int check_root(struct web *web)
{
    auto_reply struct reply reply = {0};
    int rc = ask_directory(web, "", &reply);

    /* These tell types and versions only through WebDAV. */
    if (reply.server) {
        int met = dav_meet(web);
        if (met != -EOPNOTSUPP && met != -EACCES)
            return met;
        if (!rc || reply.status == 403)
            log_warning("%s cannot be listed: %s", web->base, origin_detail()->text);
    }
    if (rc == -ENOENT)
        log_warning("%s/ is not found; that is right only if the server cannot list", web->base);
    return rc == -ENOENT || rc == -EOPNOTSUPP || reply.status == 403 ? 0 : rc;
}

int http_open(const char *url, const struct origin_options *options, struct traffic *traffic,
              struct origin **origin, struct why *why)
{
    static const struct origin_ops ops = {.stat = http_stat,
                                          .readlink = web_no_readlink,
                                          .list = http_list,
                                          .read = web_read,
                                          .statfs = web_no_statfs,
                                          .mkdir = refuse_attrs,
                                          .put = refuse_put,
                                          .rename = refuse_rename,
                                          .remove = refuse_remove,
                                          .setattr = refuse_attrs,
                                          .close = web_close};
    struct web *web = NEW(struct web);

    web->origin =
        (struct origin){&ops, ORIGIN_PARTIAL_LISTS | ORIGIN_WEAK_STAMPS, .traffic = traffic};
    int rc = web_start(web, url, options, why);
    if (!rc) {
        web->origin.name = must(strdup(web->base));
        rc = check_root(web);
    }
    return web_started(web, rc, origin, why);
}
