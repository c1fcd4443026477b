#include "stage/flush/plan.h"

#include <string.h>

#include "util/cleanup.h"

/* How long a chain of entries, each in the next one's way, is followed. */
#define MOST_CHAIN 16
/* A spilled copy is written anew once it and its pieces take this many times the file's size. */
#define MOST_OVERHEAD 3

struct walk {
    const struct planner *planner;
    struct cache *cache;
    uint64_t chain[MOST_CHAIN];
    unsigned depth;
};

/* An entry's names, sorted by what they need. A place with dir 0 means "none". */
struct survey {
    struct place kept;   /* on both sides, and may be flushed to */
    struct place fresh;  /* only here, and may be flushed to */
    struct place stale;  /* only there, and may be removed */
    struct place there;  /* any that is there */
    unsigned theres;     /* not counted beyond 2 */
    bool settled;        /* some name is on both sides */
    bool held;           /* none is fresh, but one will be later */
    enum rule_kind kind; /* of `kept`, or else of `fresh` */
};

static const struct step none = {STEP_NONE};

static struct step plan_entry(struct walk *walk, uint64_t ino);

bool plan_needed(struct cache *cache, const struct entry *entry)
{
    if (entry->flags & ENTRY_INTENT)
        return true;
    if (entry->flags & (ENTRY_LOST | ENTRY_PACKED))
        return false;
    if (entry->names && entry->flags & ENTRY_CHANGES)
        return true;
    return link_next_of(cache, entry->ino, LINKS_PENDING, &(struct link){0});
}

static bool active(const struct walk *walk, uint64_t ino, enum activity activity)
{
    return walk->planner->activity(walk->planner->context, ino) & activity;
}

static bool may_leave(const struct walk *walk, uint64_t ino, enum rule_kind kind)
{
    return kind != RULE_LOCAL && (kind != RULE_HOLD || active(walk, ino, ACTIVE_URGENT));
}

/* Whether the entry is being planned for another's sake. */
static bool in_the_way(const struct walk *walk)
{
    return walk->depth > 1;
}

/* The kinds of name that may still tell something new. A file can have thousands. */
static unsigned unsurveyed(const struct survey *survey)
{
    return (survey->theres < 2 ? LINKS_THERE : 0) | (survey->kept.dir ? 0 : LINK_BOTH) |
           (survey->fresh.dir ? 0 : LINK_ONLY_HERE) | (survey->stale.dir ? 0 : LINK_ONLY_THERE);
}

static void survey_names(const struct walk *walk, const struct entry *entry, struct survey *survey)
{
    memset(survey, 0, sizeof *survey);
    for (struct link link = {0};
         link_next_of(walk->cache, entry->ino, unsurveyed(survey), &link);) {
        enum rule_kind kind = RULE_FLUSH;
        if (link.here || !(entry->names || in_the_way(walk) || name_hidden(link.place.name)))
            kind = link_rule(walk->planner->core, entry, &link.place).kind;
        if (link.there && !survey->theres++)
            survey->there = link.place;
        survey->settled |= link.here && link.there;
        if (!may_leave(walk, entry->ino, kind)) {
            survey->held |= link.here && kind == RULE_HOLD;
            continue;
        }
        struct place *class = !link.here   ? &survey->stale
                              : link.there ? &survey->kept
                                           : &survey->fresh;
        if (class->dir)
            continue;
        *class = link.place;
        if (class == &survey->kept || (class == &survey->fresh && !survey->kept.dir))
            survey->kind = kind;
    }
}

bool plan_names_agree(const struct planner *planner, const struct entry *entry)
{
    struct walk walk = {planner, planner->core->cache};
    struct survey survey;

    survey_names(&walk, entry, &survey);
    return !survey.fresh.dir && !survey.stale.dir;
}

static struct step step_of(enum step_kind kind, uint64_t ino, const struct place *from,
                           const struct place *to)
{
    struct step step = {kind, ino};

    if (from)
        step.from = *from;
    if (to)
        step.to = *to;
    return step;
}

/* The step, if any, that gives the daemon the access `bits` to a directory at the origin. */
static struct step open_up(const struct walk *walk, uint64_t dir, uint32_t bits)
{
    struct entry entry;
    struct place place = {0};

    if (!entry_get(walk->cache, dir, &entry) || !S_ISDIR(entry.mode) ||
        !(entry.flags & ENTRY_OWN_MODE) || !(walk->planner->core->can & ORIGIN_MODES) ||
        (entry.seen.mode & bits) == bits ||
        (dir != ROOT && !link_find(walk->cache, dir, THERE, &place)))
        return none;
    return step_of(entry.flags & ENTRY_INTENT ? STEP_WAIT : STEP_OPEN_UP, dir, &place, NULL);
}

/* The same for changing a name in `dir`; ancestors come first. */
static struct step access_to(const struct walk *walk, uint64_t dir, uint32_t bits)
{
    struct step step = open_up(walk, dir, bits);

    for (struct place place = {dir}; link_find(walk->cache, place.dir, THERE, &place);) {
        struct step above = open_up(walk, place.dir, S_IXUSR);
        if (above.kind)
            step = above;
    }
    return step;
}

/* `step`, once the directories that it touches allow it. */
static struct step permitted(const struct walk *walk, struct step step)
{
    uint32_t bits = step.kind == STEP_SETATTR || step.kind == STEP_PATCH ? S_IXUSR : S_IRWXU;
    struct step first = none;

    if (step.from.dir)
        first = access_to(walk, step.from.dir, bits);
    if (!first.kind && step.to.dir)
        first = access_to(walk, step.to.dir, bits);
    if (!first.kind && step.kind == STEP_MOVE && step.from.dir != step.to.dir)
        first = open_up(walk, step.ino, S_IWUSR);
    return first.kind ? first : step;
}

/* The nearest directory, from `dir` up, that is on both sides. */
static struct place hiding_place(const struct walk *walk, uint64_t dir, enum side side)
{
    struct place place = {dir}, other;

    while (place.dir != ROOT &&
           !link_find(walk->cache, place.dir, side == HERE ? THERE : HERE, &other))
        if (!link_find(walk->cache, place.dir, side, &place))
            place.dir = ROOT;
    if (place.dir != ROOT && !link_find(walk->cache, place.dir, THERE, &other))
        place.dir = ROOT;
    return place_of(place.dir, "");
}

/* Such a copy cannot be moved or linked, only read. */
static bool in_pieces(const struct walk *walk, const struct entry *entry)
{
    return entry->seen.mode && patches_of(walk->cache, entry->ino).count;
}

static struct step aside(const struct walk *walk, const struct entry *entry,
                         const struct place *place)
{
    struct place hidden = hiding_place(walk, place->dir, THERE);

    if (!in_pieces(walk, entry))
        return permitted(walk, step_of(STEP_MOVE, entry->ino, place, &hidden));
    if (entry->names || active(walk, entry->ino, ACTIVE_OPEN))
        return permitted(walk, step_of(STEP_PUT, entry->ino, NULL, &hidden));
    return permitted(walk, step_of(STEP_REMOVE, entry->ino, place, NULL));
}

/* Gets `ino` out of a name that it has only there: by its own next step, or else to a hidden name,
 * which breaks every cycle. */
static struct step vacate(struct walk *walk, uint64_t ino, const struct place *place)
{
    bool cycle = walk->depth == MOST_CHAIN;
    struct entry entry;

    if (!entry_get(walk->cache, ino, &entry) || entry.flags & ENTRY_INTENT)
        return step_of(STEP_WAIT, ino, NULL, NULL);
    for (unsigned i = 0; i < walk->depth; i++)
        cycle |= walk->chain[i] == ino;
    struct step step = cycle ? none : plan_entry(walk, ino);
    return step.kind ? step : aside(walk, &entry, place);
}

/* Whether the origin's copy of `ino` at one name may be overwritten by another file. */
static bool replaceable(const struct walk *walk, uint64_t ino)
{
    struct survey survey;
    struct entry entry;

    if (!entry_get(walk->cache, ino, &entry) || S_ISDIR(entry.mode) || entry.flags & ENTRY_INTENT)
        return false;
    if (!entry.names)
        return !active(walk, ino, ACTIVE_OPEN) || entry_complete(walk->cache, &entry);
    survey_names(walk, &entry, &survey);
    return survey.settled;
}

/* `step`, which makes the name `step.to` in a directory that is in place, once that name is free.
 */
static struct step occupy(struct walk *walk, const struct entry *entry, struct step step)
{
    uint64_t holder = slot_get(walk->cache, &step.to).there;

    if (holder && holder != entry->ino &&
        (S_ISDIR(entry->mode) || step.kind == STEP_APPEND || !replaceable(walk, holder)))
        return vacate(walk, holder, &step.to);
    return permitted(walk, step);
}

static bool being_made(const struct walk *walk, uint64_t dir)
{
    return active(walk, dir, ACTIVE_GATHERED) && !entry_is_there(walk->cache, dir);
}

/* The next step of the highest directory, from `dir` up, that is not in its place at the origin. */
static struct step settle(struct walk *walk, uint64_t dir)
{
    struct place top = {0}, from;
    struct entry entry;
    uint64_t ino = 0;

    for (struct link link = {0}; link_next_of(walk->cache, dir, LINKS_HERE, &link);) {
        if (!link.there && !being_made(walk, dir)) {
            ino = dir;
            top = link.place;
        }
        dir = TAKE_AS(link, (struct link){0}).place.dir;
    }
    if (!ino || !entry_get(walk->cache, ino, &entry))
        return none;
    if (entry.flags & ENTRY_INTENT)
        return step_of(STEP_WAIT, ino, NULL, NULL);
    bool moved = link_find(walk->cache, ino, THERE, &from);
    return occupy(walk, &entry,
                  step_of(moved ? STEP_MOVE : STEP_MKDIR, ino, moved ? &from : NULL, &top));
}

static struct step reach(struct walk *walk, const struct entry *entry, struct step step)
{
    struct step first = settle(walk, step.to.dir);

    return first.kind ? first : occupy(walk, entry, step);
}

static struct step plan_removal(struct walk *walk, const struct entry *entry,
                                const struct survey *survey)
{
    const struct place *place = &survey->stale;
    struct entry heir;

    if (!entry->names && entry->flags & ENTRY_SPILLED && active(walk, entry->ino, ACTIVE_OPEN))
        return none;
    if (survey->theres == 1 && (entry->names || active(walk, entry->ino, ACTIVE_OPEN)) &&
        !entry_complete(walk->cache, entry)) {
        if (entry->names || entry->size <= walk->planner->core->fetch_limit)
            return step_of(STEP_FETCH, entry->ino, NULL, NULL);
        return name_hidden(place->name) ? none : aside(walk, entry, place);
    }
    /* A file that has taken the name replaces this one in a single step. */
    if (!in_the_way(walk) && entry_get(walk->cache, slot_get(walk->cache, place).here, &heir) &&
        !S_ISDIR(heir.mode) && !entry->names && active(walk, heir.ino, ACTIVE_PENDING) &&
        (!active(walk, entry->ino, ACTIVE_URGENT) || active(walk, heir.ino, ACTIVE_URGENT))) {
        enum rule_kind kind = place_rule(walk->planner->core, place, false).kind;
        if (kind == RULE_FLUSH || kind == RULE_HOLD || kind == RULE_THROUGH || kind == RULE_PACK)
            return step_of(STEP_WAIT, heir.ino, NULL, NULL);
    }
    return permitted(walk, step_of(STEP_REMOVE, entry->ino, place, NULL));
}

static bool patchable(const struct walk *walk, const struct entry *entry)
{
    return entry->flags & ENTRY_SPILLED && walk->planner->core->can & ORIGIN_PATCH;
}

/* Whether one more piece costs less than a new copy. */
static bool takes_piece(const struct walk *walk, const struct entry *entry)
{
    struct patches patches = patches_of(walk->cache, entry->ino);

    return entry->flags & ENTRY_SPILLED && !entry_complete(walk->cache, entry) &&
           patches.count < PIECES_MOST && patches.bytes / MOST_OVERHEAD <= entry->size;
}

static struct step plan_content(struct walk *walk, const struct entry *entry,
                                const struct survey *survey, bool log)
{
    const struct place *to = survey->kept.dir ? &survey->kept : &survey->fresh;

    if (patchable(walk, entry))
        return permitted(walk, step_of(STEP_PATCH, entry->ino, &survey->there, NULL));
    /* A new copy would be its writer's, so a colleague's file is moved, and then changed in place.
     */
    if (active(walk, entry->ino, ACTIVE_FOREIGN) && !survey->kept.dir && survey->stale.dir &&
        !(entry->flags & ENTRY_SPILLED))
        return reach(walk, entry, step_of(STEP_MOVE, entry->ino, &survey->stale, to));
    /* A log that moves to another log's name keeps the lines of other nodes. */
    if (log && !survey->kept.dir && survey->stale.dir &&
        place_rule(walk->planner->core, &survey->stale, false).kind == RULE_LOG)
        return reach(walk, entry, step_of(STEP_MOVE, entry->ino, &survey->stale, to));
    if (log && !survey->kept.dir && survey->theres && !entry_complete(walk->cache, entry))
        return step_of(STEP_FETCH, entry->ino, NULL, NULL);
    return reach(walk, entry, step_of(log ? STEP_APPEND : STEP_PUT, entry->ino, NULL, to));
}

static struct step plan_file(struct walk *walk, const struct entry *entry)
{
    struct survey survey;

    survey_names(walk, entry, &survey);
    if (survey.kept.dir || survey.fresh.dir) {
        bool log = survey.kind == RULE_LOG && S_ISREG(entry->mode) &&
                   !(entry->flags & (ENTRY_REWRITTEN | ENTRY_EXCLUSIVE));
        bool content =
            entry->flags & ENTRY_DIRTY || !survey.theres || in_pieces(walk, entry) ||
            (patchable(walk, entry) && entry->flags & ENTRY_NEW_ATTRS) ||
            (log && !survey.settled && !(entry->flags & ENTRY_SPILLED) && survey.stale.dir);
        /* Only the scheduler knows when a marker's turn has come. */
        if (survey.kind == RULE_MARKER && in_the_way(walk))
            return none;
        if ((content || entry->flags & ENTRY_SPILLED) && !log &&
            active(walk, entry->ino, ACTIVE_WRITER) && !active(walk, entry->ino, ACTIVE_URGENT))
            return none;
        if (content)
            return plan_content(walk, entry, &survey, log);
    }
    if (survey.fresh.dir && survey.stale.dir)
        return reach(walk, entry, step_of(STEP_MOVE, entry->ino, &survey.stale, &survey.fresh));
    if (survey.fresh.dir)
        return reach(walk, entry, step_of(STEP_LINK, entry->ino, &survey.there, &survey.fresh));
    if (survey.stale.dir && (survey.settled || !survey.held))
        return plan_removal(walk, entry, &survey);
    if (survey.kept.dir && entry->flags & ENTRY_NEW_ATTRS)
        return permitted(walk, step_of(STEP_SETATTR, entry->ino, &survey.kept, NULL));
    return none;
}

/* A mode that shuts the owner out comes after what is in the directory. */
static struct step plan_children(struct walk *walk, uint64_t dir,
                                 bool (*next)(struct cache *, struct place *, struct slot *))
{
    struct slot slot;

    for (struct place place = {dir};
         walk->depth < MOST_CHAIN && next(walk->cache, &place, &slot);) {
        uint64_t child = slot.here ? slot.here : slot.there;
        bool waits = active(walk, child, ACTIVE_PENDING) && !active(walk, child, ACTIVE_GATHERED);
        struct step step = waits ? plan_entry(walk, child) : none;
        if (step.kind)
            return step;
    }
    return none;
}

static struct step plan_directory(struct walk *walk, const struct entry *entry)
{
    struct survey survey;
    struct slot slot;

    survey_names(walk, entry, &survey);
    if (survey.fresh.dir)
        return settle(walk, entry->ino);
    if (survey.stale.dir && !entry->names) {
        for (struct place place = {entry->ino}; slot_next(walk->cache, &place, &slot);)
            if (slot.there && !active(walk, slot.there, ACTIVE_GATHERED))
                return vacate(walk, slot.there, &place);
        return permitted(walk, step_of(STEP_REMOVE, entry->ino, &survey.stale, NULL));
    }
    if (!(entry->flags & ENTRY_NEW_ATTRS) || (!survey.kept.dir && entry->ino != ROOT))
        return none;
    /* New names are found without a walk through all, so those come first. */
    bool closes = (entry->mode & S_IRWXU) != S_IRWXU;
    struct step step = closes ? plan_children(walk, entry->ino, slot_next_pending) : none;
    if (closes && !step.kind)
        step = plan_children(walk, entry->ino, slot_next);
    return step.kind ? step
                     : permitted(walk, step_of(STEP_SETATTR, entry->ino, &survey.kept, NULL));
}

static struct step plan_entry(struct walk *walk, uint64_t ino)
{
    struct entry entry;

    if (!entry_get(walk->cache, ino, &entry) || !plan_needed(walk->cache, &entry))
        return none;
    if (entry.flags & ENTRY_INTENT)
        return step_of(STEP_WAIT, ino, NULL, NULL);
    walk->chain[walk->depth++] = ino;
    struct step step = S_ISDIR(entry.mode) ? plan_directory(walk, &entry) : plan_file(walk, &entry);
    walk->depth--;
    return step;
}

struct step plan(const struct planner *planner, uint64_t ino)
{
    return plan_entry(&(struct walk){planner, planner->core->cache}, ino);
}

struct step plan_spill(const struct planner *planner, uint64_t ino, uint64_t last_dir)
{
    struct walk walk = {planner, planner->core->cache};
    struct entry entry;
    struct place place;

    if (!entry_get(walk.cache, ino, &entry) || !(entry.flags & ENTRY_DIRTY) ||
        entry_rule(planner->core, &entry).kind == RULE_LOCAL)
        return none;
    if ((patchable(&walk, &entry) || takes_piece(&walk, &entry)) &&
        link_find(walk.cache, ino, THERE, &place))
        return permitted(&walk, step_of(STEP_PATCH, ino, &place, NULL));
    place.dir = last_dir;
    if (!link_find(walk.cache, ino, HERE, &place) && !(last_dir && active(&walk, ino, ACTIVE_OPEN)))
        return none;
    if (entry_rule(planner->core, &entry).kind == RULE_LOG && !(entry.flags & ENTRY_REWRITTEN))
        return none;
    /* The rename of a hidden copy would take a colleague's file from them. */
    if (!entry.names || slot_get(walk.cache, &place).there != ino ||
        !(active(&walk, ino, ACTIVE_FOREIGN) || spills_in_place(planner->core, &entry, &place)))
        place = hiding_place(&walk, place.dir, HERE);
    return permitted(&walk, step_of(STEP_PUT, ino, NULL, &place));
}
