/* dav(s)://: a WebDAV server. Its verbs are blunt: PUT may ignore conditions, and DELETE and MOVE
 * destroy whole trees. So a file goes up under a temporary name, and every change looks first.
 */
#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/dav.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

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

static int dav_mkdir(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                     struct origin_stat *st)
{
    struct web *web = (struct web *)origin;
    struct origin_stat there;
    int rc = dav_stat(origin, path, &there);

    if (rc != -ENOENT)
        return rc ?: -EEXIST;
    if ((rc = server_check_new(web->server, path) ?: check_parent(web, path)))
        return rc;
    rc = dav_make_collection(web, path);
    /* 405 means either that the name is taken, or that the server is read-only. */
    if (rc == -EOPNOTSUPP && !dav_stat(origin, path, &there))
        return -EEXIST;
    return rc ?: web_half_done(dav_stat(origin, path, st));
}

static bool takes_turns(const struct web *web)
{
    return web->server != SERVER_ORDINARY;
}

static int check_upload(struct web *web, const char *path, uint64_t size, struct origin_stat *st)
{
    int rc = dav_stat(&web->origin, path, st);

    if (rc == -ENOENT || (!rc && st->version.size != size))
        return why_set(origin_detail(), -EIO, "the server did not keep all that was uploaded");
    return rc;
}

/* Gives the uploaded file its name. `there` is what that replaces, or stays zeroed. */
static int publish(struct web *web, struct origin_put *put, const char *upload,
                   const struct version *ours, struct origin_stat *there)
{
    int rc = dav_stat(&web->origin, put->path, there);
    bool taken = !rc;

    if (rc != -ENOENT && (rc = rc ?: web_may_replace(put, &there->version)))
        return rc;
    if (put->publishing && (rc = put->publishing(put->context, ours)))
        return rc;
    rc = dav_move(web, upload, put->path, false, taken);
    return rc == -ENOENT && takes_turns(web)
               ? why_set(origin_detail(), -EAGAIN, "another node did not wait for this upload")
               : rc;
}

/* A server that misreads Destination says that all went well. Where the path has nothing to
 * misread, a file that is not there has been taken away by whoever waited for it. */
static int check_arrival(struct web *web, const char *path, const struct version *replaced,
                         struct origin_stat *ours)
{
    auto_free char *url = web_url(web, path, false);
    struct origin_stat now;
    int rc = dav_stat(&web->origin, path, &now);

    if (strchr(url, '%') && (rc || (replaced->mode && version_same(replaced, &now.version) &&
                                    !version_same_object(&ours->version, &now.version))))
        return rc && rc != -ENOENT
                   ? web_half_done(rc)
                   : why_set(origin_detail(), -EIO,
                             "the server has not put it under this name, and may not decode "
                             "Destination; try a path of letters, digits and -._ only");
    /* A move may change the ETag. Another size is another writer's file, which is not ours to
     * claim as seen. */
    if (!rc && now.version.size == ours->version.size)
        *ours = now;
    return 0;
}

static int dav_abandon(struct origin *origin, const char *path, const char *temporary)
{
    struct web *web = (struct web *)origin;

    if (!takes_turns(web) || !temporary || server_check_path(web->server, path))
        return 0;
    auto_turn struct turn turn = turn_of(path, temporary);
    return turn_abandon(web, &turn, true);
}

static int dav_put(struct origin *origin, struct origin_put *put, struct origin_stat *st)
{
    struct web *web = (struct web *)origin;
    auto_turn struct turn turn = turn_of(put->path, put->temporary);
    const bool turns = takes_turns(web);
    const char *upload = turns ? turn.waiting : put->temporary;
    struct origin_stat ours, there = {0};

    put->litter = false;
    if (put->link || !S_ISREG(put->attrs.mode))
        return why_set(origin_detail(), -EOPNOTSUPP, "WebDAV holds only files and directories");
    int rc = server_check_new(web->server, put->path) ?: check_parent(web, put->path);
    if (rc)
        return rc;
    rc = turns ? turn_upload(web, &turn, &put->source) : dav_upload(web, upload, &put->source);
    rc = rc ?: check_upload(web, upload, put->source.size, &ours);
    if (!rc && turns)
        rc = turn_take(web, &turn);
    rc = rc ?: publish(web, put, turns ? turn.held : upload, &ours.version, &there);
    if (rc) {
        struct why detail = *origin_detail();
        put->litter = turns ? turn_abandon(web, &turn, false) : dav_discard(web, upload, false);
        *origin_detail() = detail;
        return rc;
    }
    if (turns)
        turn_end(web, &turn);
    if (!(rc = check_arrival(web, put->path, &there.version, &ours)))
        *st = ours;
    return rc;
}

/* -ENOTEMPTY unless the directory looks empty. A probe, which a killed daemon may have left, does
 * not count; `probed` tells whether one is listed. */
static int check_empty(struct web *web, const char *directory, bool *probed)
{
    auto_listing struct listing listing = {0};
    int rc = dav_children(web, directory, &listing);

    *probed = false;
    for (size_t i = 1; !rc && i < listing.count; i++)
        if (!strcmp(listing.items[i].name, PROBE))
            *probed = true;
        else if (!takes_turns(web) || !turn_sweep(web, directory, &listing.items[i]))
            rc = -ENOTEMPTY;
    return rc;
}

/* Finds out, in a directory that looks empty, whether its listing shows a dot file. */
static int test_listing(struct dav *dav, const char *directory, bool *listed)
{
    auto_free char *path = path_join(directory, PROBE);
    int rc = dav_upload(&dav->web, path, &(struct origin_source){0});

    *listed = false;
    /* Removing must work on a full server, so take the careful way this once. */
    if (rc)
        return origin_lasting(rc) ? 0 : rc;
    rc = check_empty(&dav->web, directory, listed);
    int erased = dav_erase(&dav->web, path, false);
    if (rc || (erased && erased != -ENOENT))
        return rc ?: erased;
    /* Another node has taken the probe away, so its absence from the listing says nothing. */
    if (erased && !*listed)
        return -EAGAIN;
    /* dCache answers a listing that fails as if the directory were empty, so it is tested each
     * time. */
    if (dav->web.server == SERVER_DCACHE)
        return *listed ? 0 : why_set(origin_detail(), -EAGAIN, "the server cannot list it");
    if (atomic_exchange(&dav->dot_files, *listed ? DOTS_LISTED : DOTS_HIDDEN) == DOTS_UNTESTED &&
        !*listed)
        log_warning("%s hides dot files, so no directory is known to be empty; removed ones are "
                    "kept there as .stagefs-removed-*",
                    dav->web.origin.name);
    return 0;
}

static int remove_directory(struct dav *dav, const char *path)
{
    const enum dot_files dot_files = dav->dot_files;
    bool probed, empty = dot_files == DOTS_LISTED;
    int rc = check_empty(&dav->web, path, &probed);

    if (!rc && dot_files == DOTS_UNTESTED)
        rc = test_listing(dav, path, &empty);
    if (rc)
        return rc;
    if (empty)
        return dav_erase(&dav->web, path, true);
    auto_free char *name = text_format(".stagefs-removed-%" PRIx64 "-%x", clock_wall(), getpid());
    auto_free char *parent = web_parent(path), *aside = path_join(parent, name);
    return dav_move(&dav->web, path, aside, true, false);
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
    return S_ISDIR(type) ? remove_directory((struct dav *)origin, path)
                         : dav_erase(web, path, false);
}

static int move_if_free(struct web *web, const char *from, const char *to, bool directory,
                        const struct version *replaces)
{
    struct origin_stat there;
    int rc = dav_stat(&web->origin, to, &there);
    bool replace = !rc && !directory && replaces && version_same(replaces, &there.version);

    if (rc != -ENOENT && !replace)
        return rc ?: -EEXIST;
    rc = dav_move(web, from, to, directory, replace);
    return rc == -ESTALE || rc == -ENOTEMPTY || rc == -EISDIR ? -EEXIST : rc;
}

static int move_in_turn(struct web *web, const char *from, const char *to,
                        const struct version *replaces)
{
    auto_turn struct turn turn = turn_of_move(from, to);
    int rc = turn_upload(web, &turn, &(struct origin_source){0}) ?: turn_take(web, &turn);

    /* Renaming must work on a full server, where nobody else can make the name either. */
    if (!rc || rc == -ENOSPC || rc == -EDQUOT)
        rc = move_if_free(web, from, to, false, replaces);
    struct why detail = *origin_detail();
    turn_abandon(web, &turn, false);
    *origin_detail() = detail;
    return rc;
}

static int dav_rename(struct origin *origin, const char *from, const char *to, uint32_t type,
                      const struct version *replaces, struct origin_stat *st)
{
    struct web *web = (struct web *)origin;
    struct origin_stat there;
    auto_free char *parent = web_parent(to);
    int rc = server_check_new(web->server, to) ?: stat_as(web, from, type, &there);

    if (rc || (!path_within(from, parent) && (rc = check_parent(web, to))))
        return rc;
    rc = takes_turns(web) && !S_ISDIR(type) ? move_in_turn(web, from, to, replaces)
                                            : move_if_free(web, from, to, S_ISDIR(type), replaces);
    return rc ?: web_half_done(dav_stat(origin, to, st));
}

/* WebDAV has no place for a mode, an owner or a chosen mtime, as `can` says. */
static int dav_setattr(struct origin *origin, const char *path, const struct origin_attrs *attrs,
                       struct origin_stat *st)
{
    return dav_stat(origin, path, st);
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
                                          .abandon = dav_abandon,
                                          .close = web_close};
    struct web *web = &NEW(struct dav)->web;

    web->origin = (struct origin){&ops, ORIGIN_WRITE | ORIGIN_PARTIAL_LISTS | ORIGIN_WEAK_STAMPS,
                                  .traffic = traffic};
    int rc = web_start(web, url, options, why);
    if (!rc) {
        web->origin.name = text_format("dav%s", web->base + strlen("http"));
        rc = dav_meet(web);
    }
    if (!rc)
        server_warn(web->server, web->origin.name);
    return web_started(web, rc, origin, why);
}
