/* An origin that wraps another, and shows the members of its packs as ordinary files. A tree is all
 * that lies below the top directory of a `pack` rule. Any ordinary directory in a tree may hold
 * packs. An ordinary file hides a member of its name, and so does a member of a deeper directory's
 * packs. Outside the trees every call goes straight through.
 *
 * `batch` puts new files into packs. The other calls make ordinary ones, and change or remove a
 * member with a pack of its own. It owns the inner origin and borrows the rules. It has one lock,
 * which is never held across a call to the inner origin.
 */
#pragma once

#include "origin/origin.h"
#include "rules/rules.h"

struct packed_options {
    const struct rules *rules;
    uint64_t cache_size; /* the mount's; what is kept of packs is in proportion */
    uint64_t identity;   /* of this mount among all; it stays the same after a crash */
    bool cached;         /* the inner origin has an input cache */
};

/* Returns `inner` itself if no rule says `pack`, or if it holds nothing. */
struct origin *packed_open(struct origin *inner, const struct packed_options *options);

/* [{"path", "packs", "merge"}], for the directories with packs that are in use. Any origin will do.
 */
json_t *packed_status(struct origin *origin);
