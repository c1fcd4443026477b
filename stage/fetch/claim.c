/* The paths that flushes have claimed. An outage leaves a claim for every pending file, so they are
 * gone through only where their counts by hash show that one may be in the way.
 */
#include <string.h>

#include "stage/fetch/internal.h"

#define MARKS_AT_ONCE 8

/* What a hash is counted as. */
enum mark {
    MARK_AT,     /* `from` or `to` */
    MARK_BELOW,  /* the same, of a claim that has all below it */
    MARK_PARENT, /* the directory of either */
    MARK_SOURCE,
    MARK_ANCESTOR, /* any directory above one of the three */
    MARK_REPLACED  /* an entry's number */
};

static uint64_t key_of(uint64_t hash, enum mark mark)
{
    return text_hash(text_hash(0, &hash, sizeof hash), &mark, sizeof mark) | 1;
}

static uint64_t hash_of(const char *path)
{
    return text_hash(0, path, strlen(path));
}

/* Steps through the hashes of the directories above a path, from "" down, and ends with its own. */
struct descent {
    const char *rest;
    uint64_t hash;
};

static struct descent descent_to(const char *path)
{
    return (struct descent){path, hash_of("")};
}

static void descend(struct descent *at)
{
    size_t size = 1 + strcspn(at->rest + 1, "/");

    at->hash = text_hash(at->hash, at->rest, size);
    at->rest += size;
}

static bool marked(const struct fetcher *fetcher, uint64_t hash, enum mark mark)
{
    return map_get(&fetcher->claim_marks, key_of(hash, mark)).key;
}

static void add_mark(struct fetcher *fetcher, struct claim *claim, uint64_t hash, enum mark mark)
{
    uint64_t key = key_of(hash, mark);

    if (!(claim->mark_count % MARKS_AT_ONCE))
        claim->marks =
            must(reallocarray(claim->marks, claim->mark_count + MARKS_AT_ONCE, sizeof key));
    claim->marks[claim->mark_count++] = key;
    map_put(&fetcher->claim_marks, key)->number++;
}

static void mark_path(struct fetcher *fetcher, struct claim *claim, const char *path,
                      enum mark mark)
{
    struct descent at = descent_to(path);

    if (!path)
        return;
    for (; *at.rest; descend(&at)) {
        add_mark(fetcher, claim, at.hash, MARK_ANCESTOR);
        if (mark != MARK_SOURCE && !strchr(at.rest + 1, '/'))
            add_mark(fetcher, claim, at.hash, MARK_PARENT);
    }
    add_mark(fetcher, claim, at.hash, mark);
}

static void unmark(struct fetcher *fetcher, struct claim *claim)
{
    while (claim->mark_count) {
        uint64_t key = claim->marks[--claim->mark_count];
        if (!--map_put(&fetcher->claim_marks, key)->number)
            map_remove(&fetcher->claim_marks, key);
    }
    free(TAKE(claim->marks));
}

static bool may_be_covered(const struct fetcher *fetcher, const char *path)
{
    if (!path || !fetcher->claim_marks.count)
        return false;
    for (struct descent at = descent_to(path);; descend(&at)) {
        if (marked(fetcher, at.hash, MARK_BELOW))
            return true;
        if (!*at.rest)
            return marked(fetcher, at.hash, MARK_AT);
    }
}

bool claims_may_concern(const struct fetcher *fetcher, const char *path, bool listing)
{
    return may_be_covered(fetcher, path) ||
           (listing && marked(fetcher, hash_of(path), MARK_PARENT));
}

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

    if (!may_be_covered(fetcher, path))
        return false;
    TAILQ_FOREACH (claim, &fetcher->claims, all)
        if (!claim->reserved && covers(claim, path))
            return true;
    return false;
}

bool path_was_reserved(struct fetcher *fetcher, const char *path)
{
    struct claim *claim;

    if (!may_be_covered(fetcher, path))
        return false;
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

    if (!marked(fetcher, hash_of(dir), deep ? MARK_ANCESTOR : MARK_PARENT))
        return false;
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

static bool may_cover_others(const struct fetcher *fetcher, const char *path, bool below)
{
    return path && (marked(fetcher, hash_of(path), MARK_SOURCE) ||
                    (below && marked(fetcher, hash_of(path), MARK_ANCESTOR)));
}

static bool may_collide(const struct fetcher *fetcher, const struct claim *claim)
{
    return may_be_covered(fetcher, claim->from) || may_be_covered(fetcher, claim->to) ||
           may_be_covered(fetcher, claim->source) ||
           may_cover_others(fetcher, claim->from, claim->below) ||
           may_cover_others(fetcher, claim->to, claim->below) ||
           marked(fetcher, claim->ino, MARK_REPLACED) ||
           marked(fetcher, claim->replaced, MARK_REPLACED);
}

const struct claim *claim_blocker(const struct fetcher *fetcher, const struct claim *claim)
{
    const struct claim *other;

    if (!may_collide(fetcher, claim))
        return NULL;
    TAILQ_FOREACH (other, &fetcher->claims, all)
        if (touches(claim, other) || touches(other, claim) || takes_copy(other, claim))
            break;
    return other;
}

void claim_take(struct fetcher *fetcher, struct claim *claim)
{
    if (!TAKE_AS(claim->taken, true))
        TAILQ_INSERT_TAIL(&fetcher->claims, claim, all);
    unmark(fetcher, claim);
    mark_path(fetcher, claim, claim->from, claim->below ? MARK_BELOW : MARK_AT);
    mark_path(fetcher, claim, claim->to, claim->below ? MARK_BELOW : MARK_AT);
    mark_path(fetcher, claim, claim->source, MARK_SOURCE);
    if (claim->replaced)
        add_mark(fetcher, claim, claim->replaced, MARK_REPLACED);
    queries_outdate(fetcher, claim);
    held_drop(fetcher, claim->ino);
    held_drop(fetcher, claim->replaced);
}

void claim_drop(struct fetcher *fetcher, struct claim *claim)
{
    if (TAKE_AS(claim->taken, false))
        TAILQ_REMOVE(&fetcher->claims, claim, all);
    unmark(fetcher, claim);
}

void claims_review(struct fetcher *fetcher)
{
    calls_wake(fetcher->core, &fetcher->displaced, 0);
    queries_resume(fetcher);
}
