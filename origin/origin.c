#include "origin/origin.h"

#include <errno.h>
#include <stdlib.h>

void origin_close(struct origin *origin)
{
    if (!origin)
        return;
    char *name = origin->name;
    struct traffic *traffic = origin->traffic;

    origin->ops->close(origin);
    free(name);
    traffic_free(traffic);
}

_Thread_local const struct origin_user *origin_user;
_Thread_local struct origin_freshness *origin_freshness;
_Thread_local const struct version *origin_just_seen;
_Thread_local bool origin_uncached;
_Thread_local struct origin_sync *origin_sync_later;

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
