#include "stage/origin/origin.h"

#include <errno.h>
#include <string.h>

#include "stage/origin/kinds.h"
#include "stage/origin/traffic.h"
#include "util/cleanup.h"

/* The length of the scheme in "SCHEME://...", or 0. */
static size_t scheme_length(const char *location)
{
    size_t length = strspn(location, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                     "0123456789+.-");

    return strncmp(location + length, "://", 3) ? 0 : length;
}

static int open_kind(const char *location, const struct origin_options *options,
                     struct traffic *traffic, struct origin **origin, struct why *why)
{
    size_t scheme = scheme_length(location);

    if (!strcmp(location, "null:")) {
        *origin = null_open(traffic);
        return 0;
    }
    if (!scheme)
        return dir_open(location, traffic, origin, why);
    /* The rest of the URL may hold a password. */
    return why_set(why, -EINVAL,
                   "'%.*s://' is no kind of origin; give a directory or null:", (int)scheme,
                   location);
}

int origin_open(const char *location, const struct origin_options *options, struct origin **origin,
                struct why *why)
{
    struct traffic *traffic = traffic_new();
    int rc = open_kind(location, options, traffic, origin, why);

    if (rc < 0) {
        traffic_free(traffic);
        return rc;
    }
    traffic_limit(traffic, options->max_ops, options->max_bandwidth);
    return 0;
}

void origin_close(struct origin *origin)
{
    if (!origin)
        return;
    auto_free char *name = origin->name;
    struct traffic *traffic = origin->traffic;

    origin->ops->close(origin);
    traffic_free(traffic);
}

bool origin_lasting(int error)
{
    switch (abs(error)) {
    case EACCES:
    case EPERM:
    case EROFS:
    case EDQUOT:
    case ENOSPC:
    case EFBIG:
    case EMLINK:
    case ENAMETOOLONG:
    case EILSEQ:
    case EINVAL:
    case EXDEV:
    case EOPNOTSUPP:
    case ENOSYS:
    case E2BIG:
    case EKEYEXPIRED:
    case ENOKEY:
        return true;
    default:
        return false;
    }
}

struct why *origin_detail(void)
{
    static _Thread_local struct why detail;

    return &detail;
}
