/* Bodies that the kernel reads and writes itself.
 *
 * The first open of a file decides, and all others must follow while it lasts. The daemon finds
 * the kernel's writes afterwards, by the body's size and mtime. Stores through a mapping leave no
 * such trace, so a file that may be mapped counts as changed until a lease shows that it is not.
 */
#include <fcntl.h>
#include <sys/param.h>

#include "stage/flush.h"

/* The page cache serves a smaller file better, and leaves it free to grow past the cache's size. */
#define LEAST_READ MIB
/* Short, since an open waits all of it where the file is really still open. */
#define REOPEN_GRACE (50 * MILLISECOND)

static bool suits(struct stage *stage, const struct node *node, const struct rule *rule,
                  const struct opening *opening)
{
    bool log_overwriter = rule->kind == RULE_LOG && !(opening->flags & O_APPEND);

    if (!opening->back || !opening->pass_writes || node->snapshot || log_overwriter ||
        rule->kind == RULE_MARKER)
        return false;
    /* Only the daemon can make a writer wait for room. */
    space_probe(stage);
    return !stage->pressure && stage->limit == stage->config.cache_size;
}

static void watch(struct stage *stage, struct node *node, struct entry *entry)
{
    if (node->silent++)
        return;
    node_stamp(node);
    node->look_at = FOREVER;
    LIST_INSERT_HEAD(&stage->watched, node, watched);
    entry->flags |= ENTRY_PASSED;
}

static void unwatch(struct node *node, bool overwriter)
{
    node->overwriters -= overwriter;
    if (!--node->silent)
        LIST_REMOVE(node, watched);
}

static void look_later(struct stage *stage, struct node *node, int64_t span)
{
    node->look_every = span;
    node->look_at = clock_after(clock_now(), span);
    stage_alarm(stage, node->look_at);
}

/* An msync through passthrough never reaches the daemon. So a handle that may be mapped for writing
 * does not follow one that is closed already, which the kernel tells only later. */
int passthrough_await(struct stage *stage, struct call *call, struct node *node, int flags)
{
    int64_t deadline = call->began + REOPEN_GRACE;

    if (!node || !node->passed || node->mapped || (flags & O_ACCMODE) != O_RDWR ||
        clock_now() >= deadline)
        return 0;
    return call_park(stage, call, &node->reopeners, deadline);
}

void passthrough_open(struct stage *stage, struct entry *entry, const struct rule *rule,
                      struct opening *opening)
{
    struct handle *handle = opening->handle;
    struct node *node = handle->node;
    int access = opening->flags & O_ACCMODE;
    bool silent = handle->writer && suits(stage, node, rule, opening);

    if (!node->passed) {
        bool wanted = handle->writer ? silent && access == O_WRONLY
                                     : entry->size >= LEAST_READ && rule->kind != RULE_LOG;
        if (!opening->back || node->opens || !wanted || !entry_complete(stage->cache, entry) ||
            node_body(stage, node, entry) < 0)
            return;
    }
    int backing = node->backing ? node->backing : opening->back(opening->context, node->fd);
    if (backing <= 0)
        return;
    node->passed = true;
    opening->backing = node->backing = backing;
    opening->direct = handle->writer && !silent;
    if (silent) {
        handle->silent = true;
        handle->overwriter = !(opening->flags & O_APPEND);
        node->overwriters += handle->overwriter;
        watch(stage, node, entry);
        if (rule->kind == RULE_LOG)
            look_later(stage, node, MAX(stage->config.flush_delay, 100 * MILLISECOND));
    }
    if (access == O_RDWR && !node->mapped) {
        node->mapped = true;
        node->overwriters++;
        node_add_writer(stage, node_hold(stage, entry), entry);
        watch(stage, node, entry);
        entry->flags |= ENTRY_MAPPED;
        if (node->snapshot)
            snapshot_protect(node->snapshot, (struct range){0, UINT64_MAX});
    }
    entry_put(stage->cache, entry);
}

int passthrough_release(struct stage *stage, struct handle *handle)
{
    struct node *node = handle->node;

    if (handle->silent) {
        passthrough_look(stage, node);
        unwatch(node, handle->overwriter);
    }
    if (node->opens)
        return 0;
    node->passed = node->mapped;
    calls_wake(stage, &node->reopeners, 0);
    if (node->mapped)
        look_later(stage, node, 5 * MILLISECOND);
    return TAKE_AS(node->backing, 0);
}

void passthrough_look(struct stage *stage, struct node *node)
{
    struct entry entry;
    struct stat st;

    if (!node || !node->silent || fstat(node->fd, &st) < 0)
        return;
    int64_t mtime = clock_from_timespec(st.st_mtim);
    uint64_t size = node->size, stored = 512 * (uint64_t)st.st_blocks;
    if (mtime == node->body_mtime && size == (uint64_t)st.st_size && !node->mapped)
        return;
    if (mtime != node->body_mtime)
        node->mtime = node->body_mtime = mtime;
    node->size = st.st_size;
    if (stored > node->stored + node->unmeasured) {
        stage->unmeasured += stored - node->stored - node->unmeasured;
        node->unmeasured = stored - node->stored;
    }
    uint64_t offset = node->overwriters ? 0 : size;
    if ((!node->dirty || offset < node->sent) && entry_load(stage, node->ino, &entry))
        node_dirty(stage, NULL, node, &entry, offset);
    space_prepare(stage, 0);
}

void passthrough_look_all(struct stage *stage)
{
    struct node *node;

    LIST_FOREACH (node, &stage->watched, watched)
        passthrough_look(stage, node);
}

/* A read lease is refused while anybody has the body open for writing, as a mapping does. */
static bool still_mapped(struct stage *stage, struct node *node)
{
    auto_close int probe = body_open(stage->cache, node->ino, O_RDONLY);

    node_drain(node);
    if (probe < 0 || dup3(probe, node->fd, O_CLOEXEC) < 0)
        return true;
    bool mapped = fcntl(probe, F_SETLEASE, F_RDLCK) < 0 && errno == EAGAIN;
    fcntl(probe, F_SETLEASE, F_UNLCK);
    close(TAKE_FD(probe));
    probe = body_open(stage->cache, node->ino, O_RDWR);
    return probe < 0 || dup3(probe, node->fd, O_CLOEXEC) < 0 || mapped;
}

static void end_mapping(struct stage *stage, struct node *node)
{
    struct entry entry;

    passthrough_look(stage, node);
    node->mapped = node->passed = false;
    unwatch(node, true);
    if (entry_load(stage, node->ino, &entry))
        node_drop_writer(stage, node, &entry);
    node_release(stage, node);
}

int64_t passthrough_tick(struct stage *stage, int64_t now)
{
    int64_t soonest = FOREVER;

    for (struct node *node = LIST_FIRST(&stage->watched), *next; node; node = next) {
        next = LIST_NEXT(node, watched);
        bool due = node->look_at <= now;
        if (due && !node->opens && !still_mapped(stage, node)) {
            end_mapping(stage, node);
            continue;
        }
        if (due && node->opens)
            passthrough_look(stage, node);
        if (due)
            look_later(stage, node,
                       node->look_every < SECOND && node->mapped ? 2 * node->look_every
                                                                 : node->look_every);
        soonest = MIN(soonest, node->look_at);
    }
    return soonest;
}

bool stage_outlived(struct stage *stage)
{
    LOCKED(stage);
    return !LIST_EMPTY(&stage->watched);
}
