/* Processes on all hosts that make the same new names, and never replace or remove one. So nothing
 * that they write may ever be lost (promise 7).
 */
#include <fcntl.h>
#include <stdio.h>

#include "tests/sim/actors.h"
#include "tests/sim/model.h"

#define MOST_ROUNDS 128

struct rival {
    struct actor actor;
    unsigned round;
    char *texts[MOST_ROUNDS]; /* what it has put under each name */
};

#define CLIENT (&rival->actor.client)
#define HOST (rival->actor.client.host)

static bool succeeded(const struct rival *rival, int rc, int64_t began)
{
    REQUIRE(!rc || rc == -EEXIST || rc == -ESTALE || error_excused(HOST, rc, began), "1 (POSIX)",
            "a call on a new name gives '%s'", strerror(-rc));
    return !rc;
}

static bool create(struct rival *rival, const char *path, const char *text)
{
    int64_t began = sim_now;
    struct file *file;

    if (!succeeded(rival, sys_open(CLIENT, path, O_WRONLY | O_CREAT | O_EXCL, &file), began))
        return false;
    int rc = sys_write(CLIENT, file, text, strlen(text), 0);
    sys_close(CLIENT, file);
    return succeeded(rival, rc, began);
}

/* In every other round, all hosts write the same bytes. */
static void claim_name(struct rival *rival, unsigned round)
{
    auto_free char *path = text_format(RIVALS_DIR "/%u-name", round);
    auto_free char *draft = text_format(RIVALS_DIR "/draft-%s-%u", HOST->name, round);
    char *text = text_format("%u from %s", round, round % 2 ? HOST->name : "all");
    int64_t began = sim_now;

    if (round % 2 && one_in(2)
            ? create(rival, path, text)
            : create(rival, draft, text) &&
                  succeeded(rival, sys_rename(CLIENT, draft, path, RENAME_NOREPLACE), began))
        rival->texts[round] = text;
}

/* Renames a directory of its own, which somebody has made at the origin too. */
static void rename_namesake(struct rival *rival, unsigned round)
{
    auto_free char *from = text_format(RIVALS_DIR "/old-%s-%u", HOST->name, round);
    auto_free char *to = text_format(RIVALS_DIR "/new-%s-%u", HOST->name, round);
    auto_free char *before = path_join(from, "theirs");
    auto_free char *after = path_join(to, "theirs");
    unsigned conflicts = HOST->conflicts_logged;
    int64_t began = sim_now;

    if (!succeeded(rival, sys_make(CLIENT, from, S_IFDIR | 0755, NULL), began))
        return;
    thread_sleep(setup.ttl < SECOND ? setup.ttl : 0);
    event("make %s at the origin", before);
    if (!store_find(from))
        store_link(from, object_new(S_IFDIR | 0755));
    store_write(before, &no_content);
    if (!succeeded(rival, sys_rename(CLIENT, from, to, 0), began) ||
        sys_sync(CLIENT, RIVALS_DIR).failures)
        return;
    NOTE(namesake_renamed);
    REQUIRE(shown_find(after) || HOST->conflicts_logged > conflicts, "7 (conflict)",
            "%s is left behind by a rename, and nobody is told", before);
}

static void step(struct actor *actor)
{
    struct rival *rival = (struct rival *)actor;

    if (one_in(2))
        actor_pause();
    else if (one_in(4))
        sys_sync(CLIENT, RIVALS_DIR);
    else if (one_in(8))
        rename_namesake(rival, rival->round++);
    else
        claim_name(rival, rival->round++);
}

void rivals_arrival(const char *path, const struct object *object)
{
    const char *suffix = strstr(path, ".conflict-");

    if (!suffix)
        return;
    auto_free char *name = must(strndup(path, suffix - path));
    const struct object *first = shown_find(name);
    NOTE(new_name_conflict);
    /* Under `inplace`, the first may still have been empty when the second came. */
    if (rules_match(setup.rules, name, false).inplace && first && first->found_partial)
        return;
    REQUIRE(!first || !strstr(first->bytes, "from all") || strcmp(first->bytes, object->bytes),
            "7 (conflict)", "%s has the same bytes as %s", path, name);
}

static void require_delivered(struct actor *actor)
{
    struct rival *rival = (struct rival *)actor;

    for (unsigned round = 0; round < rival->round; round++) {
        auto_free char *name = text_format(RIVALS_DIR "/%u-name", round);
        bool found = !rival->texts[round];
        for (const struct stored *at = NULL; !found && (at = shown_next(RIVALS_DIR, at));)
            found = !strncmp(at->path, name, strlen(name)) &&
                    !strcmp(at->object->bytes, rival->texts[round]);
        REQUIRE(found, "7 (conflict)", "what %s wrote to %s is lost", HOST->name, name);
    }
}

static void do_nothing(struct actor *actor)
{
}

struct actor *rival_new(struct host *host)
{
    struct rival *rival = NEW(struct rival);

    rival->actor = (struct actor){
        {host}, 0, do_nothing, step, do_nothing, require_delivered, require_delivered};
    return &rival->actor;
}
