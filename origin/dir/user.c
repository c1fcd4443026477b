/* Acting as origin_user. The system calls are made directly where libc's would change every thread.
 */
#include <linux/capability.h>
#include <pthread.h>
#include <sys/fsuid.h>
#include <sys/syscall.h>

#include "origin/dir/internal.h"
#include "util/cleanup.h"

static struct {
    uid_t uid;
    gid_t gid, *groups;
    int group_count;
    struct __user_cap_data_struct capabilities[_LINUX_CAPABILITY_U32S_3];
} own;

static _Thread_local const struct origin_user *acting;

static long capabilities(long call, struct __user_cap_data_struct *data)
{
    return syscall(call, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3}, data);
}

static void note_own(void)
{
    int room = getgroups(0, NULL);

    own.uid = geteuid();
    own.gid = getegid();
    own.groups = must(calloc(room + 1, sizeof(gid_t)));
    own.group_count = getgroups(room, own.groups);
    if (own.group_count < 0 || capabilities(SYS_capget, own.capabilities) < 0)
        abort();
}

/* Neither call reports a failure, but each returns the id that was in force. */
static bool set_ids(uid_t uid, gid_t gid)
{
    setfsgid(gid);
    setfsuid(uid);
    return (gid_t)setfsgid((gid_t)-1) == gid && (uid_t)setfsuid((uid_t)-1) == uid;
}

/* setfsuid() leaves the capability that overrides quotas. */
static bool drop_capabilities(void)
{
    struct __user_cap_data_struct none[] = {own.capabilities[0], own.capabilities[1]};

    none[0].effective = none[1].effective = 0;
    return capabilities(SYS_capset, none) == 0;
}

int dir_user_begin(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const struct origin_user *user = origin_user;

    if (!user || acting)
        return 0;
    pthread_once(&once, note_own);
    if (syscall(SYS_setgroups, (size_t)user->group_count, user->groups) == 0) {
        acting = user;
        if (set_ids(user->uid, user->gid) && (!user->uid || drop_capabilities()))
            return 1;
        dir_user_end();
    }
    return why_set(origin_detail(), -EPERM, "the daemon may not act as user %u and group %u",
                   user->uid, user->gid);
}

bool dir_user_end(void)
{
    if (!TAKE(acting))
        return false;
    if (capabilities(SYS_capset, own.capabilities) < 0 || !set_ids(own.uid, own.gid) ||
        syscall(SYS_setgroups, (size_t)own.group_count, own.groups) < 0)
        abort();
    return true;
}

void dir_user_resume(bool acted)
{
    /* It has worked before, and going on as the daemon is no choice. */
    if (acted && dir_user_begin() <= 0)
        abort();
}

uid_t dir_user_uid(void)
{
    return acting ? acting->uid : geteuid();
}

gid_t dir_user_gid(void)
{
    return acting ? acting->gid : getegid();
}
