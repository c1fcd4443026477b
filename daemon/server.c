/* The control socket's server: a thread for each connection, since most of them wait. */
#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "daemon/control/control.h"
#include "daemon/internal.h"
#include "daemon/node.h"
#include "util/cleanup.h"
#include "util/map.h"
#include "util/pool.h"

#define MOST_CONNECTIONS 16384
#define MOST_USER_CONNECTIONS 1024
#define USER_SEND_SECONDS 10
#define ACCEPT_PAUSE_US 100000

struct server {
    struct daemon *daemon;
    int listener;
    bool for_users; /* of a shared mount, and not for the daemon's owner */
    pthread_mutex_t lock;
    struct map open; /* uid + 1 -> that user's connections; under `lock` */
};

struct client {
    struct job job;
    struct server *server;
    struct connection connection;
};

/* Returns false, and counts nothing, if the user would have too many. */
static bool count_connection(struct server *server, uid_t uid, int change)
{
    const uint64_t key = (uint64_t)uid + 1;

    pthread_mutex_lock(&server->lock);
    uint64_t count = map_get(&server->open, key).number + change;
    if (!count)
        map_remove(&server->open, key);
    else if (count <= MOST_USER_CONNECTIONS)
        map_put(&server->open, key)->number = count;
    pthread_mutex_unlock(&server->lock);
    return count <= MOST_USER_CONNECTIONS;
}

static void serve_connection(struct job *job)
{
    auto_free struct client *client = CONTAINER(job, struct client, job);
    struct connection *connection = &client->connection;
    int rc = 0;

    while (!rc) {
        json_auto_t *request = NULL;
        rc = control_read(connection->fd, CONTROL_REQUEST_LIMIT, &request);
        if (!rc) {
            json_t *reply = answer(connection, request);
            log_drain();
            rc = control_write(connection->fd, reply);
        }
        answer_sent(connection);
    }
    if (rc == -EBADMSG || rc == -EMSGSIZE)
        control_write(connection->fd,
                      json_pack("{ss}", "error", "a request is one JSON object of at most 64 KiB"));
    answer_hangup(connection);
    close(connection->fd);
    if (client->server->for_users)
        count_connection(client->server, connection->user, -1);
}

/* Returns NULL, or why the peer is refused. */
static const char *admit(struct server *server, int fd, uid_t uid)
{
    const struct timeval patience = {.tv_sec = USER_SEND_SECONDS};

    if (!server->for_users)
        return uid && uid != geteuid()
                   ? "permission denied: the daemon answers only its owner and root"
                   : NULL;
    /* One who does not read must not hold up the daemon's end. */
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    return count_connection(server, uid, 1) ? NULL
                                            : "you have too many commands on this mount; try again";
}

static void *accept_clients(void *context)
{
    struct server *server = context;
    struct pool *pool = pool_new("control", MOST_CONNECTIONS);

    for (;;) {
        auto_close int fd = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC);
        struct ucred peer;
        socklen_t size = sizeof peer;

        if (fd < 0 || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0) {
            usleep(ACCEPT_PAUSE_US); /* out of descriptors */
            continue;
        }
        const char *refusal = admit(server, fd, peer.uid);
        if (refusal) {
            control_write(fd, json_pack("{ss}", "error", refusal));
            continue;
        }
        struct client *client = NEW(struct client);
        *client = (struct client){.job.run = serve_connection, .server = server};
        client->connection = (struct connection){server->daemon, TAKE_FD(fd), peer.pid,
                                                 server->for_users ? peer.uid : ALL_USERS};
        pool_add(pool, &client->job);
    }
    return NULL;
}

static int start_listener(struct server *server, struct why *why)
{
    pthread_t thread;

    pthread_mutex_init(&server->lock, NULL);
    int rc = thread_start(&thread, "listener", accept_clients, server);
    if (rc < 0)
        return why_set(why, rc, "cannot start a thread: %s; raise 'ulimit -u'", strerror(-rc));
    pthread_detach(thread);
    return 0;
}

int server_start(struct daemon *daemon, struct why *why)
{
    static struct server owner, users;
    int rc = 0;

    if (daemon->session)
        node_share_room(daemon->stage, daemon->state->data, &daemon->settings);
    if (daemon->session && daemon->settings.allow_other && !geteuid()) {
        users = (struct server){daemon, control_listen_shared(daemon->state->path, daemon->device),
                                true};
        rc = users.listener < 0 ? why_set(why, users.listener, "cannot make the users' socket: %s",
                                          strerror(-users.listener))
                                : start_listener(&users, why);
    }
    owner = (struct server){daemon, daemon->listener};
    return rc ?: start_listener(&owner, why);
}
