#include "daemon/host/host.h"

#include <errno.h>
#include <grp.h>
#include <linux/capability.h>
#include <pwd.h>
#include <stdint.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "util/cleanup.h"

static bool changed;

static int set_capabilities(uint32_t mask)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct data[_LINUX_CAPABILITY_U32S_3] = {{mask, mask, 0}};

    return (int)syscall(SYS_capset, &header, data);
}

/* `name` is NULL for a uid without an account, which gets no further groups. */
static int become(const char *name, uid_t uid, gid_t gid, bool keep_admin, struct why *why)
{
    if (uid == getuid() && uid == geteuid())
        return 0;
    if (geteuid())
        return why_set(why, -EPERM, "only root can act as another user; leave --user out");
    if (prctl(PR_SET_KEEPCAPS, keep_admin) < 0 ||
        (name ? initgroups(name, gid) : setgroups(0, NULL)) < 0 || setresgid(gid, gid, gid) < 0 ||
        setresuid(uid, uid, uid) < 0 ||
        set_capabilities(keep_admin ? CAP_TO_MASK(CAP_SYS_ADMIN) : 0) < 0)
        return why_set(why, -errno, "cannot become the user with uid %u: %m", uid);
    changed = true;
    return 0;
}

bool account_changed(void)
{
    return changed;
}

int account_become(const char *user, bool keep_admin, struct why *why)
{
    const struct passwd *account = getpwnam(user);

    if (!account && strlen(user) <= 10 && !user[strspn(user, "0123456789")] &&
        strtoull(user, NULL, 10) < UINT32_MAX)
        account = getpwuid(strtoul(user, NULL, 10));
    if (!account)
        return why_set(why, -ENOENT, "there is no user '%s'; give --user a name that 'id' knows",
                       user);
    auto_free char *name = must(strdup(account->pw_name));
    return become(name, account->pw_uid, account->pw_gid, keep_admin, why);
}

int account_become_owner(const char *path, struct why *why)
{
    struct stat st;

    if (geteuid() || lstat(path, &st) < 0)
        return 0;
    const struct passwd *account = getpwuid(st.st_uid);
    auto_free char *name = account ? must(strdup(account->pw_name)) : NULL;
    return become(name, st.st_uid, account ? account->pw_gid : st.st_gid, false, why);
}

int account_drop_admin(struct why *why)
{
    if (geteuid() && set_capabilities(0) < 0)
        return why_set(why, -errno, "cannot give up privilege: %m");
    return 0;
}

const char *account_job(void)
{
    static const char *const variables[] = {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"};

    for (size_t i = 0; i < COUNT(variables); i++) {
        const char *id = getenv(variables[i]);
        if (id && *id)
            return id;
    }
    return NULL;
}
