/* Finding names and attributes. */
#include <string.h>

#include "stage/ops/internal.h"

int op_lookup(struct stage *stage, struct call *call, uint64_t dir, const char *name,
              struct found *found)
{
    struct place place = place_of(dir, name);
    struct entry entry;

    found->name_lease = 0;
    if (strlen(name) > NAME_MAX)
        return -ENAMETOOLONG;
    SERVING(stage, call);
    bool alike;
    int rc = access_search(stage, call, dir, &alike);
    if (rc)
        return rc;
    if (!call->resume)
        miss_asked_again(stage->inodes, &place);
    uint64_t ino = slot_get(stage->cache, &place).here;
    passthrough_look(stage->inodes, ino);
    bool is_dir =
        stage->core->config.rules && entry_load(stage->inodes, ino, &entry) && S_ISDIR(entry.mode);
    struct rule rule = place_rule(stage->core, &place, is_dir);
    rc = fetch_name(stage->fetcher, call, &place, &rule, fresh_since(stage->core, call, &rule),
                    &entry);
    fetch_ahead(stage->fetcher, call, ino, &rule, false, rc == PARKED);
    if (rc == -ENOENT && alike)
        found->name_lease = miss_grant(stage->inodes, &place, &rule);
    if (rc)
        return rc;
    kernel_describe(stage->inodes, &entry, &rule, found);
    found->name_lease = alike ? found->name_lease : 0;
    kernel_refer(stage->inodes, entry.ino);
    direct_note_lookup(stage, &entry, &rule);
    return 0;
}

void op_forget(struct stage *stage, uint64_t ino, uint64_t references)
{
    core_lock(stage->core);
    kernel_forget(stage->inodes, ino, references);
    core_unlock_lazily(stage->core);
}

static int load_fresh(struct stage *stage, struct call *call, uint64_t ino, struct entry *entry,
                      struct rule *rule)
{
    passthrough_look(stage->inodes, ino);
    if (!entry_load(stage->inodes, ino, entry) ||
        (entry->flags & ENTRY_DETACHED && !open_info(stage->inodes, ino).opens &&
         !direct_just_removed(stage, entry)))
        return -ESTALE;
    *rule = entry_rule(stage->core, entry);
    int rc = fetch_entry(stage->fetcher, call, entry, rule, fresh_since(stage->core, call, rule));
    fetch_ahead(stage->fetcher, call, ino, rule, false, rc == PARKED);
    return rc;
}

int op_getattr(struct stage *stage, struct call *call, uint64_t ino, struct found *found)
{
    struct entry entry;
    struct rule rule;

    SERVING(stage, call);
    int rc = load_fresh(stage, call, ino, &entry, &rule);
    if (!rc)
        kernel_describe(stage->inodes, &entry, &rule, found);
    return rc;
}

int op_readlink(struct stage *stage, struct call *call, uint64_t ino, char **target)
{
    struct entry entry;
    struct rule rule;

    SERVING(stage, call);
    int rc = load_fresh(stage, call, ino, &entry, &rule);
    if (rc)
        return rc;
    *target = blob_get(stage->cache, BLOB_TARGET, ino, NULL);
    return *target ? 0 : -EINVAL;
}
