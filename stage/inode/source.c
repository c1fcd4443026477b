/* Where an entry's gaps are read from. */
#include "stage/inode/internal.h"

struct source source_of(const struct core *core, const struct entry *entry)
{
    struct source source = {.version = entry->seen,
                            .any_version = entry->flags & ENTRY_SPILLED,
                            .whole = entry->flags & ENTRY_WHOLE};

    if (entry->flags & ENTRY_SHED)
        return source;
    if (entry->flags & ENTRY_APPENDED || entry_rule(core, entry).kind == RULE_LOG)
        source.version = version_growing(entry->seen);
    uint64_t holder = packed_source(core->cache, entry, &source);
    source.path = holder ? entry_path(core->cache, holder, THERE) : NULL;
    return source;
}

bool source_is_plain(const struct entry *entry)
{
    return !(entry->flags & (ENTRY_WHOLE | ENTRY_FROM_PACK));
}
