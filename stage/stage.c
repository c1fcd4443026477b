/* A stage's life: it makes the modules, and connects the events of each to those above it. */
#include "stage/stage.h"

#include <string.h>

#include "stage/flush/flush.h"
#include "stage/ops/ops.h"
#include "util/cleanup.h"
#include "util/tar.h"

/* A stage is never freed, since threads may be stuck at its origin. This shows leak checkers so. */
static struct stage *volatile last_stage;

static struct flusher *flusher_of(void *stage)
{
    return ((struct stage *)stage)->flusher;
}

static void on_written(void *stage, struct call *call, struct entry *entry)
{
    flush_changed(flusher_of(stage), call, entry, NULL);
}

static void on_closed(void *stage, const struct entry *entry)
{
    flush_closed(flusher_of(stage), entry);
}

static void on_closes_known(void *stage)
{
    flush_closes_known(flusher_of(stage));
}

static void on_learned(void *stage, uint64_t ino)
{
    flush_review(flusher_of(stage), ino);
}

static void on_conflict(void *stage, uint64_t ino, const char *path, const char *text)
{
    flush_conflict(flusher_of(stage), ino, path, text);
}

static bool is_unflushed(void *stage, uint64_t ino)
{
    return flush_is_pending(flusher_of(stage), ino);
}

static bool overrides_origin(void *stage, uint64_t ino)
{
    return flush_overrides_origin(flusher_of(stage), ino);
}

static void on_grew(void *stage)
{
    space_make_room(((struct stage *)stage)->space);
}

static void on_entry_added(void *stage)
{
    space_entry_added(((struct stage *)stage)->space);
}

static void on_pressure(void *stage)
{
    flush_pressure(flusher_of(stage));
}

static bool relieve(void *stage, uid_t user)
{
    return flush_relieve(flusher_of(stage), user);
}

static void count_held(void *stage, struct map *held)
{
    flush_count_held(flusher_of(stage), held);
}

static int refusal(void *stage, uid_t user, uint64_t held)
{
    return flush_refusal(flusher_of(stage), user, held);
}

static void covers_direct(void *stage, struct barrier *barrier, uint64_t ino)
{
    direct_sync_for(stage, barrier, ino);
}

static struct stage *stage_new(const struct stage_config *config, struct cache *cache)
{
    struct stage *stage = NEW(struct stage);
    struct core *core = core_new(config, cache);

    *stage = (struct stage){core, cache};
    stage->inodes =
        inodes_new(core, &(struct inode_events){on_written, on_closed, on_closes_known, on_learned,
                                                on_conflict, overrides_origin, on_grew,
                                                on_entry_added, stage});
    stage->space = space_new(
        core, stage->inodes,
        &(struct space_events){on_pressure, relieve, is_unflushed, count_held, refusal, stage});
    stage->fetcher = fetcher_new(core, stage->inodes, stage->space);
    stage->flusher = flusher_new(core, stage->inodes, stage->space, stage->fetcher,
                                 &(struct flush_events){covers_direct, stage});
    stage->locks =
        config->origin && rules_use(config->rules, RULE_THROUGH) ? locks_new(stage) : NULL;
    return stage;
}

static int make_root(struct cache *cache, struct origin *origin, struct why *why)
{
    struct entry root = {.ino = ROOT, .names = 1};
    struct origin_stat st;

    int rc = origin->ops->stat(origin, "", &st);
    if (rc < 0)
        return why_set(why, rc, "cannot read the origin %s: %s; check that it can be reached",
                       origin->name, strerror(-rc));
    learn_attributes(&root, &st);
    root.checked = clock_now();
    entry_put(cache, &root);
    return 0;
}

static int check_origin(const struct stage_config *config, struct why *why)
{
    const struct origin *origin = config->origin;

    if (rules_use(config->rules, RULE_LOG) && !(origin->can & ORIGIN_APPEND))
        return why_set(why, -EOPNOTSUPP, "%s cannot append, so no rule may say 'log'; use 'flush'",
                       origin->name);
    if (config->xattrs && origin->can & ORIGIN_WRITE && !(origin->can & ORIGIN_XATTRS))
        return why_set(why, -EOPNOTSUPP, "%s cannot hold extended attributes; leave out --xattrs",
                       origin->name);
    return rules_use(config->rules, RULE_PACK) ? tar_available(why) : 0;
}

/* Like a closed stage, one that fails to start stays locked until the process ends. */
static int start(struct stage *stage, bool used, struct why *why)
{
    struct core *core = core_lock(stage->core);
    int rc = used ? flusher_recover(stage->flusher, why) : 0;

    if (!rc && core->config.origin)
        rc = core_start(core, why);
    if (rc)
        core_close(core);
    else
        core_unlock(core);
    return rc;
}

int stage_open(const struct stage_config *config, struct stage **result, struct why *why)
{
    struct cache *cache;
    struct entry root;

    int rc = cache_open(config->state, config->data, !config->origin, &cache, why);
    if (rc < 0)
        return rc;
    bool used = entry_get(cache, ROOT, &root);
    if (config->journal.resumed)
        cache_resume_journal(cache);
    if (config->origin)
        rc = check_origin(config, why);
    if (!rc && config->origin && !used)
        rc = make_root(cache, config->origin, why);
    if (rc < 0) {
        cache_close(cache);
        return rc;
    }
    if (config->origin) {
        body_sweep(cache);
        cache_check_commits(cache);
    }
    struct stage *stage = stage_new(config, cache);
    last_stage = stage;
    rc = start(stage, used, why);
    if (!rc)
        *result = stage;
    return rc;
}

bool stage_close(struct stage *stage)
{
    core_lock(stage->core);
    passthrough_look_all(stage->inodes);
    bool unflushed =
        flush_amount(stage->flusher, false).entries || passthrough_has_writers(stage->inodes);
    core_close(stage->core);
    return unflushed;
}
