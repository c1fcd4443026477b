/* Processes that go through a directory of inputs in order, while the origin replaces some. What is
 * fetched ahead of them must be as fresh and as whole as anything else (promise 5).
 */
#include <fcntl.h>
#include <sys/param.h>

#include "tests/sim/actors.h"
#include "tests/sim/model.h"

#define INPUTS 12
#define MOST_EDITIONS 64
#define LEAST_SIZE 100 /* each edition is a byte longer than the last */

struct input {
    char *path;
    unsigned latest;
    const struct content *editions[MOST_EDITIONS];
    int64_t replaced_at[MOST_EDITIONS];
};

struct scanner {
    struct actor actor;
    unsigned opened[INPUTS]; /* one more than the latest edition that it has read */
};

#define CLIENT (&scanner->actor.client)
#define HOST (scanner->actor.client.host)

static struct input inputs[INPUTS];

static void publish(struct input *input)
{
    input->editions[input->latest] =
        content_write(&no_content, 0, LEAST_SIZE + input->latest, content_noise());
    input->replaced_at[input->latest] = FOREVER;
    store_write(input->path, input->editions[input->latest]);
}

static void replace_soon(void *argument)
{
    struct input *input = argument;

    thread_sleep((int64_t)random_below(20 * setup.latency));
    if (input->latest + 1 == MOST_EDITIONS)
        return;
    event("replace %s at the origin", input->path);
    input->replaced_at[input->latest++] = sim_now;
    publish(input);
}

void inputs_init(void)
{
    store_link(INPUTS_DIR, object_new(S_IFDIR | 0755));
    for (unsigned i = 0; i < INPUTS; i++) {
        inputs[i].path = text_format(INPUTS_DIR "/%02u", i);
        publish(&inputs[i]);
    }
}

static bool succeeded(const struct scanner *scanner, ssize_t rc, int64_t began)
{
    REQUIRE(rc >= 0 || rc == -ESTALE || error_excused(HOST, (int)rc, began), "1 (POSIX)",
            "a call on an input gives '%s'", strerror((int)-rc));
    return rc >= 0;
}

static unsigned require_fresh(struct scanner *scanner, const struct input *input, uint64_t size,
                              int64_t began)
{
    /* When the origin fails or stalls, the cache answers. */
    int64_t since = HOST->troubled_at > began - SECOND ? 0 : began - setup.ttl;
    uint64_t edition = size - LEAST_SIZE;

    since = CLIENT->task ? MAX(since, CLIENT->task_began) : since;
    REQUIRE(edition <= input->latest, "5 (one version)", "%s has a size that it never had",
            input->path);
    REQUIRE(input->replaced_at[edition] >= since, "5 (fresh)", "%s shows what is too old",
            input->path);
    return edition;
}

static void read_input(struct scanner *scanner, unsigned index)
{
    const struct input *input = &inputs[index];
    char bytes[LEAST_SIZE + MOST_EDITIONS];
    int64_t began = sim_now;
    struct file *file;

    tally->rare[RARE_fetched_ahead] +=
        store_find(input->path)->read_by[HOST->index] && scanner->opened[index] <= input->latest;
    if (!succeeded(scanner, sys_open(CLIENT, input->path, O_RDONLY, &file), began))
        return;
    ssize_t n = sys_read(CLIENT, file, bytes, sizeof bytes, 0);
    sys_close(CLIENT, file);
    if (!succeeded(scanner, n, began))
        return;
    unsigned edition = require_fresh(scanner, input, n, began);
    REQUIRE(content_is(input->editions[edition], bytes, n), "5 (one version)", "%s mixes versions",
            input->path);
    scanner->opened[index] = edition + 1;
}

static void step(struct actor *actor)
{
    struct scanner *scanner = (struct scanner *)actor;
    bool reading = !one_in(4);
    struct listing listing;
    struct stat st;

    actor_pause();
    int64_t began = sim_now;
    if (one_in(2))
        succeeded(scanner, sys_list(CLIENT, INPUTS_DIR, &listing), began);
    for (unsigned i = 0; i < INPUTS; i += 1 + one_in(16)) {
        if (one_in(3))
            thread_spawn(NULL, "direct", replace_soon, &PICK(inputs));
        if (one_in(12))
            actor_pause();
        began = sim_now;
        if (one_in(8) && CLIENT->task)
            sys_task_end(CLIENT);
        else if (one_in(8) && !CLIENT->task)
            sys_task_begin(CLIENT);
        else if (reading)
            read_input(scanner, i);
        else if (succeeded(scanner, sys_stat(CLIENT, inputs[i].path, &st), began))
            require_fresh(scanner, &inputs[i], st.st_size, began);
    }
}

static void stop(struct actor *actor)
{
    if (actor->client.task)
        sys_task_end(&actor->client);
}

static void do_nothing(struct actor *actor)
{
}

struct actor *scanner_new(struct host *host)
{
    struct scanner *scanner = NEW(struct scanner);

    scanner->actor = (struct actor){{host}, 4, do_nothing, step, stop, do_nothing, do_nothing};
    return &scanner->actor;
}
