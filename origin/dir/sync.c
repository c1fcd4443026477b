/* Making changes durable. */
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/dir/internal.h"
#include "util/cleanup.h"

int dir_sync_attrs(const struct dir_name *at, int held, uint32_t type)
{
    if (at->dir->nfs)
        return 0;
    /* What cannot be opened goes to disk with its directory. */
    bool openable = S_ISREG(type) || S_ISDIR(type);
    auto_close int fd =
        open(dir_fd_path(openable ? held : at->parent).text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);

    if (fd < 0)
        return errno == EACCES ? 0 : dir_error(errno);
    int rc = REQUEST(at, TRAFFIC_fsync, fsync(fd));
    return rc == -EINVAL ? 0 : rc; /* a filesystem with nothing to sync */
}

static int sync_names_beside(struct origin *origin, const char *path)
{
    auto_dir_name at = NO_DIR_NAME;

    return dir_unsure(dir_name_reach(origin, path, &at) ?: dir_sync_attrs(&at, at.parent, S_IFDIR));
}

int dir_sync_names(const struct dir_name *at)
{
    struct origin_sync *later = origin_sync_later;

    if (at->dir->nfs || !later || !later->path || strcmp(later->path, at->path))
        return dir_sync_attrs(at, at->parent, S_IFDIR);
    later->origin = &at->dir->origin;
    later->sync = sync_names_beside;
    return 0;
}
