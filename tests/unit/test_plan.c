/* The planner alone. The names "there" in the cache stand for the origin: each step is checked as a
 * filesystem would check it, and then made.
 */
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/origin.h"
#include "stage/flush/plan.h"
#include "tests/unit/scratch_cache.h"

static struct cache *cache;
static struct core core;
static struct planner planner;
static unsigned activities[4096];
static char journal[1 << 16];

static unsigned activity(void *context, uint64_t ino)
{
    struct entry entry;

    return activities[ino % COUNT(activities)] |
           (entry_get(cache, ino, &entry) && plan_needed(cache, &entry) ? ACTIVE_PENDING : 0);
}

static struct entry get(uint64_t ino)
{
    struct entry entry;

    assert_true(entry_get(cache, ino, &entry));
    return entry;
}

static void begin(void **state, const char *rules)
{
    static struct rules *set;

    rules_free(TAKE(set));
    assert_int_equal(rules_add(&set, "test", rules, strlen(rules), NULL), 0);
    cache = ((struct scratch *)*state)->cache;
    core = (struct core){{.rules = set}, cache, ORIGIN_MODES | ORIGIN_PATCH, 100};
    planner = (struct planner){&core, activity};
    memset(activities, 0, sizeof activities);
    entry_put(cache, &(struct entry){ROOT, .mode = S_IFDIR | 0755, .names = 1});
}

/* A dir of 0 says that the path leads nowhere. */
static struct place at(const char *path)
{
    auto_free char *copy = must(strdup(path));
    struct place place = {ROOT};

    for (char *rest = copy, *name; (name = strsep(&rest, "/"));) {
        uint64_t dir = *place.name ? slot_get(cache, &place).here : ROOT;
        place = place_of(dir && S_ISDIR(get(dir).mode) ? dir : 0, name);
    }
    return place;
}

static uint64_t find(const char *path)
{
    struct place place = at(path);

    return slot_get(cache, &place).here;
}

static void name(struct place place, uint64_t ino)
{
    const uint64_t both[] = {slot_get(cache, &place).here, ino};

    slot_set(cache, &place, HERE, ino);
    for (size_t i = 0; i < COUNT(both); i++)
        if (both[i]) {
            struct entry entry = get(both[i]);
            entry.names += i ? 1 : -1;
            entry_put(cache, &entry);
        }
}

static uint64_t make(const char *path, uint32_t type)
{
    struct entry entry = {cache_new_number(cache), S_ISREG(type) ? ENTRY_DIRTY : 0, type | 0755};

    entry_put(cache, &entry);
    name(at(path), entry.ino);
    return entry.ino;
}

static void move(const char *from, const char *to)
{
    struct place source = at(from), target = at(to);
    uint64_t ino = find(from);

    name(source, 0);
    name(target, ino);
}

static void mark(uint64_t ino, uint32_t flags)
{
    struct entry entry = get(ino);

    entry.flags |= flags;
    entry_put(cache, &entry);
}

static bool holds(uint64_t dir, enum side side)
{
    struct slot slot;

    for (struct place place = {dir}; slot_next(cache, &place, &slot);)
        if (side == HERE ? slot.here : slot.there)
            return true;
    return false;
}

static void write_journal(const char *word, const struct place *place)
{
    auto_free char *path = place && place->dir ? place_path(cache, place, THERE) : NULL;
    size_t used = strlen(journal) % (sizeof journal / 2);

    assert_true(path || !place || !place->dir);
    snprintf(journal + used, sizeof journal - used, "%s%s%s", word, path ? " " : "",
             !path                      ? ""
             : name_hidden(place->name) ? "HIDDEN"
                                        : path);
}

static void check_target(const struct step *step, const struct entry *entry)
{
    uint64_t holder = slot_get(cache, &step->to).there;
    struct place other;

    for (other.dir = step->to.dir; link_find(cache, other.dir, THERE, &other);)
        assert_int_not_equal(slot_get(cache, &other).there, entry->ino);
    if (!holder || holder == entry->ino)
        return;
    assert_false(S_ISDIR(entry->mode) || S_ISDIR(get(holder).mode));
    slot_set(cache, &step->to, THERE, 0);
    /* What still has a name here must not lose its only copy. */
    assert_true(!get(holder).names || link_find(cache, holder, THERE, &other));
}

static void apply(struct step step)
{
    static const char *const words[] = {
        [STEP_MKDIR] = "mkdir",     [STEP_PUT] = "put",      [STEP_APPEND] = "append",
        [STEP_MOVE] = "move",       [STEP_LINK] = "link",    [STEP_REMOVE] = "remove",
        [STEP_SETATTR] = "setattr", [STEP_OPEN_UP] = "open", [STEP_FETCH] = "fetch",
        [STEP_WAIT] = NULL};
    struct entry entry = get(step.ino);

    assert_non_null(words[step.kind]);
    if (step.to.dir && !*step.to.name)
        snprintf(step.to.name, NAME_MAX, HIDDEN_PREFIX "%016x-%x.tmp", 0,
                 (unsigned)cache_new_number(cache));
    write_journal(words[step.kind], &step.from);
    write_journal("", &step.to);
    write_journal("; ", NULL);
    if (step.from.dir)
        assert_int_equal(slot_get(cache, &step.from).there, entry.ino);
    if (step.to.dir)
        check_target(&step, &entry);
    if (step.kind == STEP_REMOVE)
        assert_false(holds(entry.ino, THERE));
    if (step.kind == STEP_MOVE || step.kind == STEP_REMOVE)
        slot_set(cache, &step.from, THERE, 0);
    struct entry old = {cache_new_number(cache), .mode = entry.mode};
    for (struct place place; step.kind == STEP_PUT && link_find(cache, entry.ino, THERE, &place);) {
        entry_put(cache, &old);
        slot_set(cache, &place, THERE, old.ino);
    }
    if (step.to.dir)
        slot_set(cache, &step.to, THERE, entry.ino);
    if (step.kind == STEP_PUT || step.kind == STEP_APPEND || step.kind == STEP_SETATTR)
        entry.flags &= ~ENTRY_CHANGES;
    if (step.kind == STEP_FETCH)
        entry.flags |= ENTRY_BODY;
    if (step.kind == STEP_MKDIR || step.kind == STEP_SETATTR || step.kind == STEP_OPEN_UP)
        entry.seen.mode = entry.mode | (step.kind == STEP_SETATTR ? 0 : S_IRWXU);
    if (S_ISDIR(entry.mode) && entry.seen.mode != entry.mode)
        entry.flags |= ENTRY_NEW_MODE;
    entry_put(cache, &entry);
    cache_checkpoint(cache);
}

/* Makes every step that there is, and returns them as text. */
static const char *drain(void)
{
    unsigned steps = 0;

    *journal = 0;
    for (struct entry entry = {0}; entry_next(cache, entry.ino, &entry);) {
        struct step step = plan(&planner, entry.ino);
        if (step.kind && step.kind != STEP_WAIT) {
            assert_true(++steps < 500);
            apply(step);
            entry.ino = 0;
        } else if (!entry.names && !plan_needed(cache, &entry)) {
            entry_delete(cache, entry.ino);
        }
    }
    return journal;
}

static void what_does_not_survive_costs_nothing(void **state)
{
    begin(state, "");
    make("job", S_IFDIR);
    make("job/link", S_IFLNK);
    make("job/draft", S_IFREG);
    move("job/draft", "result");
    name(at("job/link"), 0);
    name(at("job"), 0);
    assert_string_equal(drain(), "put result; ");
}

static void a_rename_is_a_rename(void **state)
{
    begin(state, "");
    make("a", S_IFDIR);
    make("a/f", S_IFREG);
    make("g", S_IFREG);
    assert_string_equal(drain(), "mkdir a; put a/f; put g; ");
    move("a", "b");
    assert_string_equal(drain(), "move a b; ");
    move("g", "b/f");
    assert_string_equal(drain(), "move g b/f; ");
}

static void the_old_name_of_a_changed_file_goes_last(void **state)
{
    begin(state, "");
    uint64_t file = make("f", S_IFREG);
    drain();
    mark(file, ENTRY_DIRTY);
    move("f", "f.bak");
    make("f", S_IFREG);
    assert_string_equal(drain(), "put f.bak; put f; ");
}

static void a_swap_goes_through_a_hidden_name(void **state)
{
    begin(state, "");
    make("a", S_IFREG);
    make("b", S_IFREG);
    drain();
    move("a", "t");
    move("b", "a");
    move("t", "b");
    assert_string_equal(drain(), "move a HIDDEN; move b a; move HIDDEN b; ");
}

static void rules_and_writers_hold_a_file_back(void **state)
{
    begin(state, "held hold\nlocal local\n*.log log\n");
    uint64_t held = make("held", S_IFREG), local = make("local", S_IFREG),
             open = make("open", S_IFREG);
    activities[open] = activities[make("a.log", S_IFREG)] = ACTIVE_OPEN | ACTIVE_WRITER;
    assert_string_equal(drain(), "append a.log; ");
    assert_int_equal(plan_spill(&planner, held, 0).kind, STEP_PUT);
    assert_int_equal(plan_spill(&planner, local, 0).kind, STEP_NONE);
    activities[held] = activities[local] = activities[open] |= ACTIVE_URGENT;
    assert_string_equal(drain(), "put held; put open; ");
}

static void a_conflict_name_is_not_local(void **state)
{
    begin(state, "* local\n*.out flush\n");
    make("a.out" CONFLICT_MARK "node-1", S_IFREG);
    make("a.tmp" CONFLICT_MARK "node-1", S_IFREG);
    assert_string_equal(drain(), "put a.out.conflict-node-1; ");
}

static void an_open_file_outlives_its_name(void **state)
{
    begin(state, "");
    const uint64_t files[] = {make("small", S_IFREG), make("large", S_IFREG)};
    drain();
    for (size_t i = 0; i < COUNT(files); i++) {
        struct entry entry = get(files[i]);
        entry.size = core.fetch_limit + i;
        entry_put(cache, &entry);
        activities[entry.ino] = ACTIVE_OPEN;
        name(at(i ? "large" : "small"), 0);
    }
    assert_string_equal(drain(), "fetch; remove small; move large HIDDEN; ");
    activities[files[1]] = 0;
    assert_string_equal(drain(), "remove HIDDEN; ");
}

static void a_read_only_directory_is_closed_last(void **state)
{
    begin(state, "");
    struct entry dir = get(make("d", S_IFDIR));
    dir.mode = S_IFDIR | 0555;
    dir.flags = ENTRY_OWN_MODE;
    entry_put(cache, &dir);
    make("d/f", S_IFREG);
    assert_string_equal(drain(), "mkdir d; put d/f; setattr d; ");
    mark(find("d/f"), ENTRY_DIRTY);
    assert_string_equal(drain(), "open d; put d/f; setattr d; ");
}

static void random_path(unsigned *seed, char *path)
{
    for (int depth = rand_r(seed) % 3; depth >= 0; depth--) {
        *path++ = (char)('a' + rand_r(seed) % 3);
        *path++ = depth ? '/' : 0;
    }
}

static void random_change(unsigned *seed)
{
    char a[8], b[8];

    random_path(seed, a);
    random_path(seed, b);
    uint64_t from = find(a), to = find(b);
    bool directory = from && S_ISDIR(get(from).mode), free = !to && at(b).dir;
    bool replaces = from && to && !holds(to, HERE) && directory == S_ISDIR(get(to).mode);
    int what = rand_r(seed) % 10;

    if (what < 3 && free)
        make(b, what ? S_IFDIR : S_IFREG);
    else if (what == 3 && from && !holds(from, HERE))
        name(at(a), 0);
    else if (what == 4 && from && !directory)
        mark(from, ENTRY_DIRTY);
    else if (what == 5 && from && !directory && free)
        name(at(b), from);
    else if (what > 5 && from && from != to && (free || replaces) && !path_within(b, a))
        move(a, b);
    cache_checkpoint(cache);
}

static void any_changes_converge_by_legal_steps(void **state)
{
    struct entry entry;
    unsigned seed = 7, drained = 0;

    begin(state, "");
    for (int round = 0; round < 3000; round++) {
        for (int changes = rand_r(&seed) % 60; changes; changes--)
            random_change(&seed);
        /* One step of each entry in turn, so that changes also meet half-done plans. */
        for (entry.ino = 0; round % 2 && entry_next(cache, entry.ino, &entry);) {
            struct step step = plan(&planner, entry.ino);
            if (step.kind && step.kind != STEP_WAIT && rand_r(&seed) % 2)
                apply(step);
        }
        if (round % 2)
            continue;
        drained += !!strstr(drain(), "HIDDEN");
        for (entry.ino = 0; entry_next(cache, entry.ino, &entry);)
            assert_false(plan_needed(cache, &entry));
    }
    assert_true(drained > 20);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(what_does_not_survive_costs_nothing),
        SCRATCH_TEST(a_rename_is_a_rename),
        SCRATCH_TEST(the_old_name_of_a_changed_file_goes_last),
        SCRATCH_TEST(a_swap_goes_through_a_hidden_name),
        SCRATCH_TEST(rules_and_writers_hold_a_file_back),
        SCRATCH_TEST(a_conflict_name_is_not_local),
        SCRATCH_TEST(an_open_file_outlives_its_name),
        SCRATCH_TEST(a_read_only_directory_is_closed_last),
        SCRATCH_TEST(any_changes_converge_by_legal_steps),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
