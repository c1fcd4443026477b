#include "origin/kinds/kinds.h"

#include <string.h>

#include "origin/cached/cached.h"
#include "origin/dir/dir.h"
#include "origin/inputs/inputs.h"
#include "origin/kinds/null.h"
#include "origin/remote/remote.h"

static int open_kind(const char *location, const struct origin_options *options,
                     struct traffic *traffic, struct origin **origin, struct why *why)
{
    if (!strcmp(location, "null:")) {
        *origin = null_open(traffic);
        return 0;
    }
    if (!remote_scheme(location))
        return dir_open(location, traffic, origin, why);
    return remote_open(location, options, traffic, origin, why);
}

/* A HEAD or a GET is refused as a read would be, but not a PROPFIND. */
static bool stat_reads(const char *location)
{
    return remote_scheme(location) && !remote_scheme_is(location, "dav") &&
           !remote_scheme_is(location, "davs");
}

int origin_open(const char *location, const struct origin_options *options, struct origin **origin,
                struct why *why)
{
    struct traffic *traffic = traffic_new();
    struct origin *opened = NULL;
    int rc = open_kind(location, options, traffic, &opened, why);

    if (rc < 0) {
        traffic_free(traffic);
        return rc;
    }
    if (options->inputs && (rc = inputs_open(opened, options, &opened, why)) < 0) {
        origin_close(opened);
        return rc;
    }
    if (options->input_cache)
        cached_attach(opened, options->input_cache, stat_reads(location), options->inputs);
    traffic_limit(traffic, options->max_ops, options->max_bandwidth);
    *origin = opened;
    return 0;
}
