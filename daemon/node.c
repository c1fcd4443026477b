/* To ask for room is to connect. The daemon looks for itself whether room is short, makes some, and
 * hangs up, so it need not trust who asks.
 */
#include "daemon/node.h"

#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "cache/input/input.h"
#include "daemon/control/control.h"
#include "daemon/host/host.h"
#include "util/cleanup.h"
#include "util/pool.h"
#include "util/site.h"
#include "util/text.h"
#include "util/units.h"

/* For daemons that are stopped. */
#define ROOM_TIMEOUT (5 * SECOND)
#define ROOM_TICK_MS 100
#define ACCEPT_PAUSE_US 100000

static char *topic_of(const char *path)
{
    return text_format("room-%jx", (uintmax_t)storage_device(path));
}

static void ask_for_room(const char *path)
{
    if (!storage_shortfall(path))
        return;
    auto_free char *topic = topic_of(path);
    auto_free int *sockets = NULL;
    size_t count = public_connect(topic, &sockets);
    int64_t deadline = clock_now() + ROOM_TIMEOUT;

    for (size_t i = 0; i < count; i++) {
        while (storage_shortfall(path) && clock_now() < deadline &&
               poll(&(struct pollfd){sockets[i], POLLIN}, 1, ROOM_TICK_MS) <= 0)
            ;
        close(sockets[i]);
    }
}

void node_admit(struct settings *settings)
{
    auto_free char *home = storage_home(settings->state_root, geteuid());

    settings->job = account_job();
    site_lower(CEILING_OPS, "--max-ops", &settings->remote.max_ops);
    site_lower(CEILING_BANDWIDTH, "--max-bandwidth", &settings->remote.max_bandwidth);
    /* The default size keeps to the ceiling by itself. */
    if (settings->cache_size)
        site_lower(CEILING_CACHE, "--cache-size", &settings->cache_size);
    if (settings->cache_size && settings->cache_size < MIB)
        log_warning("with a --cache-size of %s, most writes wait for the origin; give 64M or more",
                    units_size(settings->cache_size).text);
    if (settings->input_cache_size)
        site_lower(CEILING_CACHE, "--input-cache-size", &settings->input_cache_size);
    ask_for_room(settings->state ?: home);
    if (settings->data)
        ask_for_room(settings->data);
}

/* One of the two, which has its files at `path`. */
struct sharing {
    struct stage *stage;
    struct input_cache *inputs;
    const char *path;
    int listener;
};

static void *give_room(void *context)
{
    const struct sharing *sharing = context;

    for (;;) {
        auto_close int fd = accept4(sharing->listener, NULL, NULL, SOCK_CLOEXEC);
        uint64_t bytes = fd < 0 ? 0 : storage_shortfall(sharing->path);

        if (fd < 0)
            usleep(ACCEPT_PAUSE_US);
        if (bytes && sharing->stage)
            stage_shrink(sharing->stage, bytes);
        else if (bytes)
            input_cache_shrink(sharing->inputs, bytes);
    }
    return NULL;
}

static void share(struct sharing *sharing)
{
    auto_free char *topic = topic_of(sharing->path);
    pthread_t thread;

    sharing->listener = public_listen(topic);
    int rc = sharing->listener < 0 ? sharing->listener
                                   : thread_start(&thread, "room", give_room, sharing);
    if (rc < 0) {
        log_info("other mounts cannot ask this one for room: %s", strerror(-rc));
        cleanup_close(&sharing->listener);
        return;
    }
    pthread_detach(thread);
}

void node_share_room(struct stage *stage, const char *data, const struct settings *settings)
{
    static struct sharing bodies, inputs;

    bodies = (struct sharing){stage, .path = data};
    inputs = (struct sharing){.inputs = settings->remote.input_cache, settings->input_cache};
    share(&bodies);
    if (inputs.inputs)
        share(&inputs);
}
