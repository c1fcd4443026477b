/* What the files of fetch/ share. */
#pragma once

#include "stage/fetch/fetch.h"
#include "util/cleanup.h"
#include "util/map.h"
#include "util/text.h"
#include "util/trace.h"
#include "util/units.h"

#define STALL SECOND /* a revalidation that takes longer is answered from the cache */

struct fetcher {
    struct core *core;
    struct cache *cache;
    struct inodes *inodes;
    struct space *space;

    TAILQ_HEAD(, query) queries;
    struct map made; /* dir -> new names in it, since `made_since` or its last listing ahead */
    int64_t made_since;
    struct statvfs origin_space;
    int64_t origin_space_at;

    unsigned fetches;
    TAILQ_HEAD(, claim) claims;
    struct call_list displaced; /* readers of what a flush is moving */
};

/* query.c */

enum query_kind {
    QUERY_STAT,
    QUERY_LIST,
    QUERY_XATTRS,
    QUERY_STATFS
};

/* Parks the call on an answer that is no older than `since`. A stat is of `place`, or of the root
 * if its dir is 0; the others are of the entry `place->dir`. With `cached` it returns 0 instead if
 * the origin stalls or fails. */
int query_ask(struct fetcher *fetcher, struct call *call, enum query_kind kind,
              const struct place *place, int64_t since, bool cached);
/* Lists a directory with nobody waiting, unless that is under way. */
void query_list_ahead(struct fetcher *fetcher, const struct call *call, uint64_t dir);
/* Outdates the answers that the claim's flush may overtake. */
void queries_outdate(struct fetcher *fetcher, const struct claim *claim);
/* Has those asked again that no claim holds up any more. */
void queries_resume(struct fetcher *fetcher);

/* claim.c */
bool path_claimed(const struct fetcher *fetcher, const char *path);
