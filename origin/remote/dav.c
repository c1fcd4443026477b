/* dav(s)://: a WebDAV server. Its verbs are blunt: PUT may ignore conditions, and DELETE and MOVE
 * destroy whole trees. So a file goes up under a temporary name, and every change looks first.
 */
#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/download.h"
#include "origin/remote/listing.h"
#include "origin/remote/url.h"
#include "origin/remote/web.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/map.h"
#include "util/text.h"
#include "util/units.h"

#define MOST_LISTING (64 * MIB)
#define PROBE ".stagefs-probe"

enum dot_files {
    DOTS_UNTESTED,
    DOTS_LISTED,
    DOTS_HIDDEN
};

struct dav {
    struct web web;
    _Atomic enum dot_files dot_files;
};

static int propfind(struct web *web, const char *path, bool children, struct listing *listing)
{
    const char *const headers[] = {children ? "Depth: 1" : "Depth: 0",
                                   "Content-Type: application/xml; charset=utf-8", "Expect:", NULL};
    auto_free char *url = web_url(web, path, children), *place = url_path(url);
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
    int rc = client_send(web->client, &request, &reply);

    if (rc)
        return rc;
    if (reply.status != 207) {
        why_set(origin_detail(), 0, "HTTP %ld, which is no answer of a WebDAV server",
                reply.status);
        return -EPROTO;
    }
    return listing_read_dav(reply.body.data ?: "", reply.body.size, place, listing,
                            origin_detail());
}

static int dav_stat(struct origin *origin, const char *path, struct origin_stat *st)
{
    struct web *web = (struct web *)origin;
    auto_listing struct listing listing = {0};
    int rc = propfind(web, path, false, &listing);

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

/* -ENOENT also where the path holds the other type. */
static int stat_as(struct web *web, const char *path, uint32_t type, struct origin_stat *st)
{
    int rc = dav_stat(&web->origin, path, st);

    return rc ?: S_ISDIR(st->version.mode) == S_ISDIR(type) ? 0 : -ENOENT;
}

/* Servers differ on a missing parent: they make it, or fail as if they were broken. */
static int check_parent(struct web *web, const char *path)
{
    auto_free char *parent = web_parent(path);
    struct origin_stat st;

    return *parent ? stat_as(web, parent, S_IFDIR, &st) : 0;
}

static int list_children(struct web *web, const char *path, struct listing *listing)
{
    int rc = propfind(web, path, true, listing);

    return rc ?: S_ISDIR(listing->items[0].st.version.mode) ? 0 : -ENOENT;
}

static int dav_list(struct origin *origin, const char *path, origin_name_fn *each, void *context)
{
    auto_listing struct listing listing = {0};
    struct map seen = {0};
    int rc = list_children((struct web *)origin, path, &listing);

    rc = rc ?: listing_give(&listing, &seen, true, each, context);
    map_clear(&seen);
    return rc;
}

static int change(struct web *web, struct request request, bool directory)
{
    auto_free char *url = web_url(web, request.path, directory);
    auto_reply struct reply reply = {0};

    request.url = url;
    int rc = client_send(web->client, &request, &reply);
    if (reply.status == 207)
        return why_set(origin_detail(), -EIO, "HTTP 207: the server made only part of the change");
    return rc;
}

static int upload(struct web *web, const char *path, const struct origin_source *source)
{
    /* Waiting for leave to send costs a round trip, which only a large body is worth. */
    const char *const at_once[] = {"Expect:", NULL};

    return change(web,
                  (struct request){"PUT", NULL, path, TRAFFIC_create,
                                   source->size < MIB ? at_once : NULL, .source = source,
                                   .size = source->size},
                  false);
}

static int erase(struct web *web, const char *path, bool directory)
{
    enum traffic_kind kind = directory ? TRAFFIC_rmdir : TRAFFIC_unlink;

    return change(web, (struct request){"DELETE", NULL, path, kind, .changes = true}, directory);
}

/* -ESTALE if `to` is taken and may not be replaced. */
static int move(struct web *web, const char *from, const char *to, bool directory, bool replace)
{
    auto_free char *target = web_url(web, to, directory);
    auto_free char *destination = text_format("Destination: %s", target);
    const char *const headers[] = {destination, replace ? "Overwrite: T" : "Overwrite: F", NULL};

    return change(web,
                  (struct request){"MOVE", NULL, from, TRAFFIC_rename, headers, .changes = true},
                  directory);
}

static int dav_mkdir(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                     struct origin_stat *st)
{
    struct web *web = (struct web *)origin;
    struct origin_stat there;
    int rc = dav_stat(origin, path, &there);

    if (rc != -ENOENT)
        return rc ?: -EEXIST;
    if ((rc = check_parent(web, path)))
        return rc;
    rc = change(web, (struct request){"MKCOL", NULL, path, TRAFFIC_mkdir, .changes = true}, true);
    /* 405 means either that the name is taken, or that the server is read-only. */
    if (rc == -EOPNOTSUPP && !dav_stat(origin, path, &there))
        return -EEXIST;
    return rc ?: web_half_done(dav_stat(origin, path, st));
}

/* Gives the uploaded temporary its name. `ours` is the temporary's stat. */
static int publish(struct web *web, struct origin_put *put, struct origin_stat *ours)
{
    struct origin_stat there;
    int rc = dav_stat(&web->origin, put->temporary, ours);

    if (rc == -ENOENT || (!rc && ours->version.size != put->source.size))
        return why_set(origin_detail(), -EIO, "the server did not keep all that was uploaded");
    if (rc)
        return rc;
    rc = dav_stat(&web->origin, put->path, &there);
    bool taken = !rc;
    if (rc != -ENOENT && (rc = rc ?: web_may_replace(put, &there.version)))
        return rc;
    if (put->publishing && (rc = put->publishing(put->context, &ours->version)))
        return rc;
    return move(web, put->temporary, put->path, false, taken);
}

static int dav_put(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    struct web *web = (struct web *)origin;
    struct origin_stat ours, now;

    put->litter = false;
    if (put->link || !S_ISREG(put->attrs.mode))
        return why_set(origin_detail(), -EOPNOTSUPP, "WebDAV holds only files and directories");
    int rc = check_parent(web, put->path);
    if (rc)
        return rc;
    rc = upload(web, put->temporary, &put->source) ?: publish(web, put, &ours);
    if (rc) {
        struct why detail = *origin_detail();
        int erased = erase(web, put->temporary, false);
        put->litter = erased && erased != -ENOENT;
        *origin_detail() = detail;
        return rc;
    }
    /* A move may change the ETag. Another size is another writer's file, which is not ours to
     * claim as seen. */
    bool moved = !dav_stat(origin, put->path, &now) && now.version.size == ours.version.size;
    *st = moved ? now : ours;
    return 0;
}

/* -ENOTEMPTY unless the directory looks empty. A probe, which a killed daemon may have left, does
 * not count; `probed` tells whether one is listed. */
static int check_empty(struct web *web, const char *directory, bool *probed)
{
    auto_listing struct listing listing = {0};
    int rc = list_children(web, directory, &listing);

    *probed = !rc && listing.count == 2 && !strcmp(listing.items[1].name, PROBE);
    return rc ?: listing.count == 1 || *probed ? 0 : -ENOTEMPTY;
}

/* Finds out, in a directory that looks empty, whether listings show dot files. */
static int test_dot_files(struct dav *dav, const char *directory)
{
    auto_free char *path = path_join(directory, PROBE);
    bool listed;
    int rc = upload(&dav->web, path, &(struct origin_source){0});

    /* Removing must work on a full server, so take the careful way this once. */
    if (rc)
        return origin_lasting(rc) ? 0 : rc;
    rc = check_empty(&dav->web, directory, &listed);
    int erased = erase(&dav->web, path, false);
    if (rc || (erased && erased != -ENOENT))
        return rc ?: erased;
    /* Another node has taken the probe away, so its absence from the listing says nothing. */
    if (erased && !listed)
        return -EAGAIN;
    if (atomic_exchange(&dav->dot_files, listed ? DOTS_LISTED : DOTS_HIDDEN) == DOTS_UNTESTED &&
        !listed)
        log_warning("%s hides dot files, so no directory is known to be empty; removed ones are "
                    "kept there as .stagefs-removed-*",
                    dav->web.origin.name);
    return 0;
}

static int remove_directory(struct dav *dav, const char *path)
{
    bool probed;
    int rc = check_empty(&dav->web, path, &probed);

    if (!rc && dav->dot_files == DOTS_UNTESTED)
        rc = test_dot_files(dav, path);
    if (rc)
        return rc;
    if (dav->dot_files == DOTS_LISTED)
        return erase(&dav->web, path, true);
    auto_free char *name = text_format(".stagefs-removed-%" PRIx64 "-%x", clock_wall(), getpid());
    auto_free char *parent = web_parent(path), *aside = path_join(parent, name);
    return move(&dav->web, path, aside, true, false);
}

static int dav_remove(struct origin *origin, const char *path, uint32_t type,
                      const struct version *seen)
{
    struct web *web = (struct web *)origin;
    struct origin_stat there;
    int rc = dav_stat(origin, path, &there);

    if (rc)
        return rc;
    if (S_ISDIR(there.version.mode) != S_ISDIR(type) ||
        (seen && !version_same(seen, &there.version)))
        return -ESTALE;
    return S_ISDIR(type) ? remove_directory((struct dav *)origin, path) : erase(web, path, false);
}

static int dav_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
                      const struct version *replaces, struct origin_stat *st)
{
    struct web *web = (struct web *)origin;
    struct origin_stat there;
    bool directory = S_ISDIR(type), replace = false;
    int rc = stat_as(web, from, type, &there);

    if (rc)
        return rc;
    rc = dav_stat(origin, to, &there);
    if (rc == -ENOENT)
        rc = check_parent(web, to);
    else if (!rc && !directory && replaces && version_same(replaces, &there.version))
        replace = true;
    else if (!rc)
        rc = -EEXIST;
    rc = rc ?: move(web, from, to, directory, replace);
    return rc == -ESTALE ? -EEXIST : rc ?: web_half_done(dav_stat(origin, to, st));
}

/* WebDAV has no place for a mode, an owner or a chosen mtime, as `can` says. */
static int dav_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                       struct origin_stat *st)
{
    return dav_stat(origin, path, st);
}

static int check_root(struct web *web)
{
    struct origin_stat st;
    int rc = dav_stat(&web->origin, "", &st);

    if (rc == -EOPNOTSUPP)
        return why_set(origin_detail(), rc, "the server has no WebDAV; mount it as http(s)://");
    if (!rc && !S_ISDIR(st.version.mode))
        return why_set(origin_detail(), -ENOTDIR, "it is a file; give its directory");
    return rc;
}

int dav_open(const char *url, const struct origin_options *options, struct traffic *traffic,
             struct origin **origin, struct why *why)
{
    static const struct origin_ops ops = {.stat = dav_stat,
                                          .readlink = web_no_readlink,
                                          .list = dav_list,
                                          .read = web_read,
                                          .statfs = web_no_statfs,
                                          .mkdir = dav_mkdir,
                                          .put = dav_put,
                                          .rename = dav_rename,
                                          .remove = dav_remove,
                                          .setattr = dav_setattr,
                                          .close = web_close};
    struct web *web = &NEW(struct dav)->web;

    web->origin = (struct origin){&ops, ORIGIN_WRITE | ORIGIN_PARTIAL_LISTS | ORIGIN_WEAK_STAMPS,
                                  .traffic = traffic};
    int rc = web_start(web, url, options, why);
    if (!rc) {
        web->origin.name = text_format("dav%s", web->base + strlen("http"));
        rc = check_root(web);
    }
    return web_started(web, rc, origin, why);
}
