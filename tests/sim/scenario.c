/* One seed: its setup, the life of each host, and the calm end in which everything must arrive. */
#include <stdio.h>
#include <sys/param.h>

#include "origin/pack/pack.h"
#include "origin/packed/packed.h"
#include "tests/sim/actors.h"
#include "tests/sim/model.h"
#include "tests/sim/origin_burst.h"

#define MOST_ACTORS 9
#define MOST_WORKERS 3
#define LONGEST_RUN (7200 * SECOND)
#define AFTER_FAULTS (200 * SECOND) /* a few of the longest pauses between attempts */

struct machine {
    struct host host;
    struct origin *origin;
    struct actor *actors[MOST_ACTORS];
    unsigned actor_count, running;
    bool finished;
};

struct setup setup;

static struct machine machines[MOST_HOSTS];

void watch_arrival(const char *path, const struct object *object)
{
    struct model *model = model_of(path);

    if (is_being_built(path) || pack_is_unfinished(path_name(path)))
        return;
    if (model)
        delivery_watch(model, path, object);
    else if (path_within(path, SHARED_DIR))
        shared_arrival(path, object);
    else if (path_within(path, RIVALS_DIR))
        rivals_arrival(path, object);
    else if (path_within(path, CROWD_DIR))
        crowd_arrival(path, object);
    else if (path_within(path, GROWERS_DIR))
        growers_arrival(path, object);
}

/* A file that needs the name which a removal frees does so too. */
void watch_spill(const char *path)
{
    const struct model *model = model_of(path);

    REQUIRE(!setup.roomy || pack_is_unfinished(path_name(path)) || (model && model->has_freed_name),
            "2 (stays)", "a file spills from a cache with room");
}

void watch_name_freed(const char *path)
{
    shared_name_freed(path);
}

void watch_loss(const char *path, const struct object *object, bool replaced)
{
    struct model *model = model_of(path);

    if (is_temporary(path) || is_being_built(path))
        return;
    if (model && !replaced)
        delivery_watch_removal(model, path, object);
    else if (path_within(path, SHARED_DIR))
        shared_loss(path, object);
}

void actor_pause(void)
{
    const int64_t spans[] = {MILLISECOND, 10 * setup.latency, setup.ttl, SECOND,
                             MIN(2 * setup.flush_delay, 20 * SECOND)};

    thread_sleep((int64_t)random_below(PICK(spans)));
}

static void choose_origin(void)
{
    const unsigned s3 = ORIGIN_WRITE | ORIGIN_SYMLINKS | ORIGIN_MODES | ORIGIN_MTIMES;
    const unsigned dav = ORIGIN_WRITE | ORIGIN_PARTIAL_LISTS;
    const unsigned dir = s3 | ORIGIN_HARD_LINKS | ORIGIN_SPECIAL_FILES | ORIGIN_OWNERS |
                         ORIGIN_XATTRS | ORIGIN_APPEND | ORIGIN_PATCH;
    const unsigned kinds[] = {dir, dir, dir, dir, dir, dir & ~ORIGIN_PATCH, s3, dav};

    setup.can = PICK(kinds);
    setup.ids = setup.can & ORIGIN_HARD_LINKS;
    setup.holds = setup.ids && !one_in(4);
    setup.boundaries = setup.ids && one_in(5);
    setup.in_place = setup.ids && one_in(5);
    setup.whole_seconds = setup.ids && one_in(4);
    setup.edits = setup.ids && !one_in(6);
    setup.growers = setup.edits && one_in(2);
    tally->rare[RARE_origin_without_ids] += !setup.ids;
    tally->rare[RARE_origin_without_patch] += !(setup.can & ORIGIN_PATCH);
}

static void add_rules(const char *text)
{
    struct why why;

    REQUIRE(!rules_add(&setup.rules, "sim", text, strlen(text), &why), "setup", "%s", why.text);
}

static void choose_setup(void)
{
    static const uint64_t cache_sizes[] = {128 * KIB, 256 * KIB, MIB, GIB, GIB};
    static const int64_t delays[] = {0, 20 * MILLISECOND, SECOND, 5 * SECOND, 600 * SECOND};
    static const int64_t ttls[] = {0, 100 * MILLISECOND, 5 * SECOND};
    static const int64_t latencies[] = {50 * MICROSECOND, MILLISECOND, 20 * MILLISECOND};
    static const unsigned error_odds[] = {0, 0, 25, 100, 400};
    static const unsigned crash_odds[] = {0, 30, 30, 60, 150, 600};
    static const unsigned switch_odds[] = {1, 4, 16};

    setup.hosts = 1 + random_below(MOST_HOSTS);
    setup.rivals = setup.hosts > 1 && one_in(2);
    setup.cache_size = PICK(cache_sizes);
    setup.roomy = setup.cache_size == GIB;
    setup.flush_delay = PICK(delays);
    setup.ttl = PICK(ttls);
    setup.latency = PICK(latencies);
    setup.error_odds = PICK(error_odds);
    setup.crash_odds = PICK(crash_odds);
    setup.switch_odds = PICK(switch_odds);
    choose_origin();
    for (unsigned i = 0; setup.packs && i < MOST_HOSTS * MOST_WORKERS; i++) {
        auto_free char *line = text_format("w%u%u/** pack", i / MOST_WORKERS, 1 + i % MOST_WORKERS);
        add_rules(line);
    }
    if (setup.packs)
        add_rules(RIVALS_DIR "/** pack");
    add_rules("*.hold hold\n*.local local\n*.done marker\n*.thru through\n*/pk/u* pack\n"
              "*.priv private\n*.pin pin\n*.ttl ttl=1s\n*.inpl inplace\nr/*[0-3]-name inplace\n");
    if (setup.can & ORIGIN_APPEND)
        add_rules("*.log log\n");
    event("holds %d, boundaries %d, in place %d, whole seconds %d", setup.holds, setup.boundaries,
          setup.in_place, setup.whole_seconds);
    event("%u hosts, cache %s, delay %s, ttl %s, origin can %#x, error odds %u, crash odds %u",
          setup.hosts, units_size(setup.cache_size).text, units_duration(setup.flush_delay).text,
          units_duration(setup.ttl).text, setup.can, setup.error_odds, setup.crash_odds);
}

static void verify(struct host *host)
{
    json_t *faults = stage_verify(host->stage);

    REQUIRE(!json_array_size(faults), "6 (state)", "the state of %s is damaged: %s", host->name,
            json_string_value(json_array_get(faults, 0)));
    json_decref(faults);
}

static void run_actor(void *argument)
{
    struct actor *actor = argument;
    struct host *host = actor->client.host;

    actor->client = client_new(host);
    actor->restart(actor);
    while (actor->steps) {
        actor->steps--;
        actor->step(actor);
        client_forget(&actor->client, one_in(4));
    }
    actor->stop(actor);
    client_forget(&actor->client, true);
    machines[host->index].running--;
}

/* The commands that a person might give meanwhile. */
static void administer(struct machine *machine)
{
    struct client client = client_new(&machine->host);
    struct stage *stage = machine->host.stage;
    struct stage_amount dropped;

    while (machine->running > 1) {
        thread_sleep(10 * setup.latency);
        actor_pause();
        if (one_in(16)) {
            sys_sync(&client, "");
        } else if (one_in(4)) {
            event("evict");
            stage_evict(stage, "", &dropped);
            tally->rare[RARE_evicted] += dropped.entries;
        } else if (one_in(8)) {
            json_decref(stage_status(stage));
            json_decref(stage_pending(stage));
        }
    }
}

static void run_daemon(void *argument)
{
    struct machine *machine = argument;
    struct host *host = &machine->host;
    const struct packed_options packs = {setup.rules, setup.cache_size, host->index};
    const struct stage_config config = {.state = host->state,
                                        .data = host->state,
                                        .origin = packed_open(machine->origin, &packs),
                                        .rules = setup.rules,
                                        .cache_size = setup.cache_size,
                                        .flush_delay = setup.flush_delay,
                                        .ttl = setup.ttl,
                                        .xattrs = setup.can & ORIGIN_XATTRS,
                                        .data_in_memory = true};
    struct why why;

    event("mount");
    for (int rc; (rc = stage_open(&config, &host->stage, &why)); thread_sleep(SECOND))
        REQUIRE(error_excused(host, rc, sim_now), "6 (state)", "cannot mount: %s", why.text);
    verify(host);
    kernel_attach(host->stage);
    for (unsigned i = 0; i < machine->actor_count; i++)
        thread_spawn(host, "process", run_actor, machine->actors[i]);
    administer(machine);
    machine->running--;
}

/* Mounts again after each crash. */
static void supervise(void *argument)
{
    struct machine *machine = argument;

    for (;;) {
        unsigned life = one_in(8) ? 10 : one_in(8) ? 10 * setup.crash_odds : 2 * setup.crash_odds;
        life += life * machine->host.crashes / 128;
        machine->host.fuse = setup.crash_odds ? 1 + random_below(life) : 0;
        machine->running = machine->actor_count + 1;
        machine->origin->traffic = traffic_new();
        thread_spawn(&machine->host, "daemon", run_daemon, machine);
        thread_wait(&machine->host, FOREVER);
        actor_pause();
    }
}

static void add_machine(unsigned index)
{
    struct machine *machine = &machines[index];
    struct host *host = &machine->host;

    host->index = index;
    snprintf(host->name, sizeof host->name, "n%u", index);
    host->state = path_join(sim_options.scratch, host->name);
    REQUIRE(!mkdir(host->state, 0700), "setup", "cannot make %s", host->state);
    machine->origin = with_bursts(fake_origin_new());
    machine->actors[machine->actor_count++] = sharer_new(host);
    for (unsigned i = index ? random_below(2) : 1 + random_below(MOST_WORKERS); i; i--) {
        auto_free char *top = text_format("w%u%u", index, i);
        machine->actors[machine->actor_count++] = worker_new(host, top);
    }
    for (unsigned i = 0; i < machine->actor_count; i++)
        machine->actors[i]->steps = 10 + random_below(110);
    if (setup.scanners)
        machine->actors[machine->actor_count++] = scanner_new(host);
    if (setup.crowds) {
        machine->actors[machine->actor_count] = crowd_new(host);
        machine->actors[machine->actor_count++]->steps = 6;
    }
    if (setup.rivals) {
        machine->actors[machine->actor_count] = rival_new(host);
        machine->actors[machine->actor_count++]->steps = 30;
    }
    if (setup.growers) {
        machine->actors[machine->actor_count] = grower_new(host);
        machine->actors[machine->actor_count++]->steps = 30;
    }
}

static bool any_running(void)
{
    for (unsigned i = 0; i < setup.hosts; i++)
        if (machines[i].running || !machines[i].host.stage)
            return true;
    return false;
}

static void write_directly(void *argument)
{
    for (unsigned changes = 0; changes < 100 && !setup.calm; changes++) {
        shared_change_directly();
        actor_pause();
        actor_pause();
    }
}

/* But for markers that are withheld. */
static void require_nothing_pending(const struct host *host)
{
    json_t *pending = stage_pending(host->stage);
    uint64_t withheld = 0;

    for (size_t i = 0; i < json_array_size(pending); i++) {
        const json_t *each = json_array_get(pending, i);
        const char *path = json_string_value(json_object_get(each, "path"));
        const struct model *model = model_of(path);
        unsigned inode = model ? tree_find(&model->now, path) : 0;
        withheld += inode && may_withhold(model, inode);
    }
    REQUIRE(stage_unflushed(host->stage).entries <= withheld, "4 (barrier)",
            "pending after the last sync: %s", json_dumps(pending, 0));
    json_decref(pending);
}

static void finish(void *argument)
{
    struct machine *machine = argument;
    struct host *host = &machine->host;
    struct client client = client_new(host);

    thread_sleep(setup.flush_delay / 4 * 5 + 500 * setup.latency + SECOND +
                 (host->troubles ? AFTER_FAULTS : 0));
    trace_pending(host);
    for (unsigned i = 0; i < machine->actor_count; i++)
        machine->actors[i]->after_delay(machine->actors[i]);
    REQUIRE(!sys_sync(&client, "").failures, "4 (barrier)", "the last sync fails");
    REQUIRE(!host->conflicts_made || host->conflicts_reported || host->crashes, "7 (conflict)",
            "no barrier of %s has reported its conflict", host->name);
    require_nothing_pending(host);
    for (unsigned i = 0; i < machine->actor_count; i++) {
        machine->actors[i]->after_sync(machine->actors[i]);
        client_forget(&machine->actors[i]->client, true);
    }
    verify(host);
    thread_sleep(setup.flush_delay / 4 * 5 + 10 * SECOND);
    machine->finished = true;
    thread_wake(&machine->finished);
}

/* One that has spilled stays under its hidden name. */
static bool is_withheld_marker(const struct stored *stored)
{
    const struct model *model = model_of(stored->path);
    const struct object *file = stored->object;

    for (unsigned i = 1; model && i <= model->inode_count; i++)
        if (may_withhold(model, i) && model->pasts[i]->delivered < model->pasts[i]->version_count &&
            content_is(model->pasts[i]->versions[model->pasts[i]->version_count], file->bytes,
                       file->version.size))
            return true;
    return false;
}

static void direct(void *argument)
{
    int64_t deadline = sim_now + LONGEST_RUN;

    choose_setup();
    store_link("", object_new(S_IFDIR | 0755));
    store_link(RIVALS_DIR, object_new(S_IFDIR | 0755));
    store_link(CROWD_DIR, object_new(S_IFDIR | 0755));
    shared_init();
    if (setup.scanners)
        inputs_init();
    if (setup.growers)
        growers_init();
    for (unsigned i = 0; i < setup.hosts; i++) {
        add_machine(i);
        thread_spawn(NULL, "init", supervise, &machines[i]);
    }
    if (one_in(2))
        thread_spawn(NULL, "direct", write_directly, NULL);
    while (any_running()) {
        REQUIRE(sim_now < deadline, "8 (progress)", "a call or a barrier does not end");
        thread_sleep(SECOND);
    }
    event("the faults end");
    setup.calm = true;
    for (unsigned i = 0; i < setup.hosts; i++)
        thread_spawn(&machines[i].host, "finish", finish, &machines[i]);
    deadline = sim_now + LONGEST_RUN;
    for (unsigned i = 0; i < setup.hosts; i++)
        while (!machines[i].finished)
            REQUIRE(thread_wait(&machines[i].finished, deadline), "8 (progress)",
                    "the last sync does not end");
    for (unsigned i = 0; i < setup.hosts; i++)
        REQUIRE(!threads_have_timer(&machines[i].host), "9 (idle)",
                "n%u is idle, and has a timer or a request", i);
    for (const struct stored *at = NULL; (at = store_next("", at));)
        REQUIRE(!is_hidden(at->path) || is_withheld_marker(at) ||
                    pack_is_unfinished(path_name(at->path)),
                "3 (whole)", "%s is left at the origin", at->path);
    _exit(0);
}

void scenario_run(uint64_t seed)
{
    random_seed(seed);
    setup.packs = seed % 4 == 2;
    setup.scanners = seed % 4 == 0;
    setup.crowds = seed % 4 == 1;
    threads_run(direct);
}
