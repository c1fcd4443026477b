/* The users that a root daemon acts as. Each set of ids is kept once, and for good. */
#include <string.h>

#include "stage/core/internal.h"
#include "util/cleanup.h"
#include "util/process.h"
#include "util/text.h"

#define IDS_LAST (250 * MILLISECOND) /* too short for a pid to be used again */

size_t user_size(const struct origin_user *user)
{
    return sizeof *user + user->group_count * sizeof *user->groups;
}

bool user_in_group(const struct origin_user *user, gid_t gid)
{
    for (uint32_t i = 0; i < user->group_count; i++)
        if (user->groups[i] == gid)
            return true;
    return user->gid == gid;
}

const struct origin_user *user_intern(struct core *core, const struct origin_user *user)
{
    struct users *users = &core->state->users;
    size_t size = user_size(user);
    const struct origin_user *known;

    pthread_mutex_lock(&users->lock);
    uint64_t key = text_hash(0, user, size) | 1;
    while ((known = map_get(&users->all, key).pointer) &&
           (user_size(known) != size || memcmp(known, user, size)))
        key += 2;
    if (!known)
        known = map_put(&users->all, key)->pointer = memcpy(must(malloc(size)), user, size);
    pthread_mutex_unlock(&users->lock);
    return known;
}

static const struct origin_user *user_of(struct core *core, uid_t uid, gid_t gid,
                                         const gid_t *groups, size_t count)
{
    auto_free struct origin_user *user = must(malloc(sizeof *user + count * sizeof *groups));

    *user = (struct origin_user){uid, gid, count};
    for (size_t i = 0; i < count; i++)
        user->groups[i] = groups[i];
    return user_intern(core, user);
}

const struct origin_user *user_of_daemon(struct core *core)
{
    int count = getgroups(0, NULL);
    auto_free gid_t *groups = must(calloc(count + 1, sizeof *groups));

    count = getgroups(count, groups);
    return user_of(core, geteuid(), getegid(), groups, count < 0 ? 0 : count);
}

static const struct origin_user *recall(struct users *users, const struct call *call)
{
    pthread_mutex_lock(&users->lock);
    if (call->began - users->recent_since > IDS_LAST) {
        map_clear(&users->recent);
        users->recent_since = call->began;
    }
    const struct origin_user *user = map_get(&users->recent, call->pid).pointer;
    pthread_mutex_unlock(&users->lock);
    return user && user->uid == call->uid && user->gid == call->gid ? user : NULL;
}

/* A request carries no supplementary groups. A process that /proc does not show gets none. */
void user_identify(struct core *core, struct call *call)
{
    struct users *users = &core->state->users;
    auto_free gid_t *groups = NULL;

    if (call->user || !core->config.shared || core->owner || !call->uid ||
        (call->user = recall(users, call)))
        return;
    int count = call->pid ? process_groups(call->pid, &groups) : 0;
    call->user = user_of(core, call->uid, call->gid, groups, count < 0 ? 0 : count);
    pthread_mutex_lock(&users->lock);
    if (call->pid)
        map_put(&users->recent, call->pid)->pointer = (void *)call->user;
    pthread_mutex_unlock(&users->lock);
}
