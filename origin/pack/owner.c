#include "origin/pack/owner.h"

#include <errno.h>
#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <stdbool.h>
#include <string.h>

#include "util/cleanup.h"

#define NO_GROUP 65534

static struct {
    bool away;
    gid_t gid, *groups;
    int count;
} root;

int owner_enter(uid_t uid)
{
    if (geteuid() || !uid)
        return 0;
    const struct passwd *account = getpwuid(uid);
    auto_free char *name = account ? must(strdup(account->pw_name)) : NULL;
    gid_t gid = account ? account->pw_gid : NO_GROUP;

    root.groups = must(calloc(NGROUPS_MAX, sizeof *root.groups));
    root.count = getgroups(NGROUPS_MAX, root.groups);
    root.gid = getegid();
    root.away = (name ? initgroups(name, gid) : setgroups(0, NULL)) == 0;
    return !root.away || setegid(gid) < 0 || seteuid(uid) < 0 ? -errno : 0;
}

void owner_leave(void)
{
    auto_free gid_t *groups = TAKE(root.groups);

    /* The next pack must not be read with this one's ids. */
    if (TAKE_AS(root.away, false) &&
        (seteuid(0) < 0 || setegid(root.gid) < 0 || setgroups(root.count, groups) < 0))
        abort();
}
