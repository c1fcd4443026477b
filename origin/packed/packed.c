/* The origin that shows packs: its life, and the calls that never concern a member. */
#include <inttypes.h>
#include <stdio.h>
#include <sys/param.h>

#include "origin/packed/internal.h"
#include "util/pool.h"
#include "util/units.h"

#define LEAST_MEMORY MIB
#define MOST_MEMORY (32 * MIB)

static int packed_statfs(struct origin *origin, struct statvfs *st)
{
    struct origin *inner = packed_of(origin)->inner;

    return inner->ops->statfs(inner, st);
}

static int packed_patch(struct origin *origin, const char *path, uint64_t keep,
                        const struct origin_source *source, const struct origin_attrs *attrs,
                        struct origin_stat *st)
{
    struct origin *inner = packed_of(origin)->inner;

    return inner->ops->patch(inner, path, keep, source, attrs, st);
}

static void packed_close(struct origin *origin)
{
    struct packed *packed = packed_of(origin);

    folders_free(packed);
    pack_store_free(packed->store);
    packed->inner->ops->close(packed->inner);
    free(packed);
}

static struct origin_ops ops_over(const struct origin_ops *inner)
{
    return (struct origin_ops){.stat = packed_stat,
                               .readlink = packed_readlink,
                               .list = packed_list,
                               .read = packed_read,
                               .xattrs = inner->xattrs ? packed_xattrs : NULL,
                               .acls = inner->acls ? packed_acls : NULL,
                               .access = inner->access ? packed_access : NULL,
                               .hold = inner->hold ? packed_hold : NULL,
                               .read_held = packed_read_held,
                               .stat_held = packed_stat_held,
                               .let_go = packed_let_go,
                               .statfs = packed_statfs,
                               .mkdir = packed_mkdir,
                               .put = packed_put,
                               .append = inner->append ? packed_append : NULL,
                               .patch = inner->patch ? packed_patch : NULL,
                               .rewrite = inner->rewrite ? packed_rewrite : NULL,
                               .edit = inner->edit ? packed_edit : NULL,
                               .rename = packed_rename,
                               .copy = packed_copy,
                               .remove_copied = packed_remove_copied,
                               .remove = packed_remove,
                               .setattr = packed_setattr,
                               .abandon = packed_abandon,
                               .batch = packed_batch,
                               .finish = packed_finish,
                               .open_direct = inner->open_direct ? packed_open_direct : NULL,
                               .close = packed_close};
}

struct origin *packed_open(struct origin *inner, const struct packed_options *options)
{
    if (!rules_use(options->rules, RULE_PACK) || inner->can & ORIGIN_DISCARD)
        return inner;
    struct packed *packed = NEW(struct packed);

    packed->ops = ops_over(inner->ops);
    packed->origin = *inner;
    packed->origin.ops = &packed->ops;
    packed->inner = inner;
    packed->rules = options->rules;
    const uint64_t memory = MIN(MAX(options->cache_size / 8, LEAST_MEMORY), MOST_MEMORY);
    packed->most_weight = memory / 4;
    packed->store = pack_store_new(inner, memory, options->cached);
    packed->opened = clock_wall();
    gethostname(packed->host, sizeof packed->host - 1);
    packed->host[strcspn(packed->host, "./")] = 0;
    snprintf(packed->temporary, sizeof packed->temporary, ".stagefs-%016" PRIx64 "-a.tmp",
             options->identity);
    pthread_mutex_init(&packed->lock, NULL);
    condition_init(&packed->changed);
    TAILQ_INIT(&packed->by_use);
    return &packed->origin;
}
