/* Which rule holds for a name or an entry. */
#include <string.h>

#include "origin/pack/pack.h"
#include "origin/rescue/rescue.h"
#include "stage/inode/internal.h"

bool name_hidden(const char *name)
{
    const char *const digits = "0123456789abcdef";

    if (!strncmp(name, RESCUE_PREFIX, strlen(RESCUE_PREFIX)))
        return !name[strlen(RESCUE_PREFIX) + strspn(name + strlen(RESCUE_PREFIX), "0123456789")];
    if (strncmp(name, HIDDEN_PREFIX, strlen(HIDDEN_PREFIX)))
        return false;
    name += strlen(HIDDEN_PREFIX);
    if (strspn(name, digits) != 16 || name[16] != '-')
        return false;
    return !strcmp(name + 17 + strspn(name + 17, digits), ".tmp");
}

struct rule place_rule(const struct core *core, const struct place *place, bool dir)
{
    auto_free char *path = core->config.rules ? place_path_any(core->cache, place, HERE) : NULL;
    struct rule rule = rules_match(core->config.rules, path ? path : "", dir);

    /* A conflict's name must not be what keeps its file on this node. */
    char *mark = rule.kind == RULE_LOCAL && path ? strstr(path, CONFLICT_MARK) : NULL;
    if (!mark)
        return rule;
    char *rest = strchrnul(mark, '/');
    memmove(mark, rest, strlen(rest) + 1);
    return rules_match(core->config.rules, path, dir);
}

bool place_is_for_pack(const struct core *core, const struct place *place)
{
    auto_free char *dir = pack_is_name(place->name) || pack_is_unfinished(place->name)
                              ? entry_path_any(core->cache, place->dir)
                              : NULL;

    return dir && rules_pack_tops(core->config.rules, dir, &(struct rule_tops){0});
}

struct rule link_rule(const struct core *core, const struct entry *entry, const struct place *place)
{
    struct rule rule = place_rule(core, place, S_ISDIR(entry->mode));

    rule.kind = packed_into(entry) ? RULE_FLUSH : rule.kind;
    /* Neither reaches beyond its node anyway. */
    if ((S_ISFIFO(entry->mode) || S_ISSOCK(entry->mode)) && !entry->seen.mode &&
        core->config.origin && !origin_can(core, ORIGIN_SPECIAL_FILES))
        rule.kind = RULE_LOCAL;
    return rule;
}

static int lateness(enum rule_kind kind)
{
    return kind == RULE_LOCAL ? 2 : kind == RULE_HOLD;
}

struct rule entry_rule(const struct core *core, const struct entry *entry)
{
    struct rule best = rules_match(NULL, "", false);
    bool found = false,
         ruled = core->config.rules || S_ISFIFO(entry->mode) || S_ISSOCK(entry->mode);
    unsigned kinds = entry->names ? LINKS_HERE : LINKS_ALL;

    for (struct link link = {0}; ruled && link_next_of(core->cache, entry->ino, kinds, &link);) {
        if (!entry->names && name_hidden(link.place.name))
            continue;
        struct rule rule = link_rule(core, entry, &link.place);
        if (!found || lateness(rule.kind) < lateness(best.kind))
            best = rule;
        found = true;
        if (!lateness(best.kind))
            break;
    }
    return best;
}
