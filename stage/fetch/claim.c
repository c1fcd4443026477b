/* The paths that flushes have claimed. */
#include <string.h>

#include "stage/fetch/internal.h"

static bool covers(const struct claim *claim, const char *path)
{
    const char *const own[] = {claim->from, claim->to};

    for (size_t i = 0; path && i < COUNT(own); i++)
        if (own[i] && (claim->below ? path_within(path, own[i]) : !strcmp(path, own[i])))
            return true;
    return false;
}

bool path_claimed(const struct fetcher *fetcher, const char *path)
{
    const struct claim *claim;

    TAILQ_FOREACH (claim, &fetcher->claims, all)
        if (!claim->reserved && covers(claim, path))
            return true;
    return false;
}

bool path_was_reserved(struct fetcher *fetcher, const char *path)
{
    struct claim *claim;

    TAILQ_FOREACH (claim, &fetcher->claims, all)
        if (claim->reserved && covers(claim, path))
            break;
    if (claim)
        claim->reserved = false;
    return claim;
}

static bool lies_in(const char *path, const char *dir, bool deep)
{
    size_t size = strlen(dir);

    return path && *path && path_within(path, dir) &&
           (deep ? path[size] != 0 : path_name(path) == path + size + !!size);
}

bool path_claimed_in(const struct fetcher *fetcher, const char *dir)
{
    /* In a tree of packs, a step may add an archive or a directory anywhere above its name. */
    const bool deep = rules_pack_tops(fetcher->core->config.rules, dir, &(struct rule_tops){0});
    const struct claim *claim;

    TAILQ_FOREACH (claim, &fetcher->claims, all)
        if (lies_in(claim->from, dir, deep) || lies_in(claim->to, dir, deep))
            return true;
    return false;
}

static bool touches(const struct claim *claim, const struct claim *other)
{
    return covers(claim, other->from) || covers(claim, other->to) || covers(claim, other->source);
}

/* A plan counts on a file's other names at the origin, so none of them may be on its way out. */
static bool takes_copy(const struct claim *other, const struct claim *claim)
{
    return other->replaced && (other->replaced == claim->ino || other->replaced == claim->replaced);
}

const struct claim *claim_blocker(const struct fetcher *fetcher, const struct claim *claim)
{
    const struct claim *other;

    TAILQ_FOREACH (other, &fetcher->claims, all)
        if (touches(claim, other) || touches(other, claim) || takes_copy(other, claim))
            break;
    return other;
}

void claim_take(struct fetcher *fetcher, struct claim *claim)
{
    if (!TAKE_AS(claim->taken, true))
        TAILQ_INSERT_TAIL(&fetcher->claims, claim, all);
    queries_outdate(fetcher, claim);
    held_drop(fetcher, claim->ino);
    held_drop(fetcher, claim->replaced);
}

void claim_drop(struct fetcher *fetcher, struct claim *claim)
{
    if (TAKE_AS(claim->taken, false))
        TAILQ_REMOVE(&fetcher->claims, claim, all);
}

void claims_review(struct fetcher *fetcher)
{
    calls_wake(fetcher->core, &fetcher->displaced, 0);
    queries_resume(fetcher);
}
