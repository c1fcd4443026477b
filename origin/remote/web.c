#include "origin/remote/web.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/remote/download.h"
#include "origin/remote/libraries.h"
#include "origin/remote/login.h"
#include "origin/remote/url.h"
#include "util/cleanup.h"
#include "util/text.h"

int web_start(struct web *web, const char *url, const struct origin_options *options,
              struct why *why)
{
    int rc = libraries_load_web(why) ?: url_base(url, &web->base, why);
    struct home home = {web->base,
                        web->origin.can & ORIGIN_WRITE ? HOME_DAV_ORIGIN : HOME_WEB_ORIGIN};

    return rc ?: client_open(&home, options, web->origin.traffic, &web->client, why);
}

int web_started(struct web *web, int rc, struct origin **origin, struct why *why)
{
    const char *detail = origin_detail()->text;

    if (!rc) {
        client_disconnect(web->client);
        *origin = &web->origin;
        return 0;
    }
    if (web->origin.name)
        why_set(why, rc, "cannot read %s: %s", web->origin.name, *detail ? detail : strerror(-rc));
    free(web->origin.name);
    web->origin.ops->close(&web->origin);
    return rc;
}

void web_close(struct origin *origin)
{
    struct web *web = (struct web *)origin;

    client_close(web->client);
    free(web->base);
    free(web);
}

char *web_url(const struct web *web, const char *path, bool directory)
{
    auto_free char *encoded = url_encode_path(path);

    return text_format("%s/%s%s", web->base, encoded, directory && *path ? "/" : "");
}

char *web_parent(const char *path)
{
    const char *slash = strrchr(path, '/');

    return must(strndup(path, slash ? slash - path : 0));
}

void web_note_version(struct web *web, const struct version *version)
{
    if (!S_ISREG(version->mode) || !version->size || version->stamp ||
        atomic_exchange(&web->warned, true))
        return;
    log_warning(version->mtime == ORIGIN_NO_TIME
                    ? "%s gives neither ETags nor times: a change that keeps a file's size goes "
                      "unseen, even while the file is being read"
                    : "%s gives no ETags: a change that keeps a file's size and the second of its "
                      "mtime can go unseen",
                web->origin.name);
}

int web_read(struct origin *origin, const char *path, const struct version *version,
             uint64_t offset, uint64_t size, origin_sink_fn *sink, void *context)
{
    struct web *web = (struct web *)origin;
    auto_free char *url = web_url(web, path, false);
    struct download download = {web->client, origin->traffic,    url,
                                path,        .stat = reply_stat, .webdav = web->webdav};

    return server_check_path(web->server, path)
               ?: download_range(&download, version, offset, size, sink, context);
}

int web_no_readlink(struct origin *origin, const char *path, char **target)
{
    return -EINVAL;
}

int web_no_statfs(struct origin *origin, struct statvfs *st)
{
    return -EOPNOTSUPP;
}

int web_may_replace(const struct origin_put *put, const struct version *there)
{
    bool same = put->replaces && !S_ISDIR(there->mode) && version_same(put->replaces, there);

    return same ? 0 : -ESTALE;
}

int web_half_done(int rc)
{
    const char *detail = origin_detail()->text;

    if (!rc)
        return 0;
    return why_set(origin_detail(), -EIO, "%s, with part of the change made",
                   *detail ? detail : strerror(-rc));
}
