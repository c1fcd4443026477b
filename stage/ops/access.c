/* Who may change what. */
#include "stage/ops/internal.h"

int change_allowed(struct stage *stage, const struct call *call, enum rule_kind kind)
{
    if (stage->core->owner && call->uid != stage->core->owner)
        return -EACCES;
    return origin_can(stage->core, ORIGIN_WRITE) || kind == RULE_LOCAL ? 0 : -EROFS;
}

int entry_for_change(struct stage *stage, struct call *call, uint64_t ino, struct entry *entry,
                     struct rule *rule)
{
    if (!entry_load(stage->inodes, ino, entry) || entry->flags & ENTRY_DETACHED)
        return -ESTALE;
    *rule = entry_rule(stage->core, entry);
    if (entry->flags & ENTRY_FIXED)
        return -EROFS;
    return change_allowed(stage, call, entry->names ? rule->kind : RULE_LOCAL);
}
