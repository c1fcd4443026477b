#include "cli/demand.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>

#include "cli/settings.h"
#include "daemon/daemon.h"
#include "daemon/state/state.h"
#include "util/cleanup.h"
#include "util/units.h"

#define DEFAULT_LINGER (30 * SECOND)

static const char *variable(const char *name, const char *otherwise)
{
    const char *value = getenv(name);

    return value && *value ? value : otherwise;
}

static bool serves(const char *point, struct mount *mount)
{
    return mounts_holding(point, mount) && !mountpoint_dead(mount);
}

static int start(struct settings *settings, struct why *why)
{
    struct launch launch = {ROLE_DEMAND, DEFAULT_LINGER};
    const char *linger = variable("STAGEFS_LINGER", NULL);
    struct launched launched;

    if (linger && units_parse_duration(linger, &launch.linger) < 0)
        return why_set(why, -EINVAL, "STAGEFS_LINGER takes a duration such as 30s, not '%s'",
                       linger);
    settings->profile = variable("STAGEFS_PROFILE", settings->profile);
    settings->rules = variable("STAGEFS_RULES", settings->rules);
    settings->input_cache = variable("STAGEFS_INPUT_CACHE", settings->input_cache);
    int rc = launch_background(settings, &launch, &launched, why);
    if (!rc)
        close(launched.launch_socket);
    return rc;
}

int demand_mount(const char *origin, const char *point, struct mount *mount, struct why *why)
{
    auto_free char *resolved = NULL, *home = NULL;

    if (!point && *origin != '/')
        return why_set(why, -EINVAL,
                       "STAGEFS_ORIGIN is '%s'; make it an absolute path, or say where to mount it "
                       "with STAGEFS_MOUNT",
                       origin);
    int rc = path_resolve(point ? point : origin, &resolved);
    if (rc < 0)
        return why_set(why, rc, "cannot find %s: %s", point ? point : origin, strerror(-rc));
    if (serves(resolved, mount))
        return 0;

    struct settings settings = *settings_load(NULL);
    rc = home_open(settings.state_root, &home, why);
    if (rc < 0)
        return rc;
    auto_free char *file = home_lock_path(home, resolved);
    auto_close int lock = open(file, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (lock < 0 || TEMP_FAILURE_RETRY(flock(lock, LOCK_EX)) < 0)
        return why_set(why, -errno, "cannot lock %s: %m", file);
    settings.origin = origin;
    settings.mountpoint = resolved;
    rc = serves(resolved, mount) ? 0 : start(&settings, why);
    if (!rc && !mounts_holding(resolved, mount))
        rc = why_set(why, -EAGAIN, "the mount on %s went away at once", resolved);
    return rc;
}
