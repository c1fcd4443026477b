/* The control socket's server: a thread for each connection, since most of them wait. */
#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "daemon/control/control.h"
#include "daemon/internal.h"
#include "daemon/node.h"
#include "util/cleanup.h"
#include "util/pool.h"

#define MOST_CONNECTIONS 16384
#define ACCEPT_PAUSE_US 100000

struct client {
    struct job job;
    struct connection connection;
};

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
}

static void *accept_clients(void *context)
{
    struct daemon *daemon = context;
    struct pool *pool = pool_new("control", MOST_CONNECTIONS);

    for (;;) {
        auto_close int fd = accept4(daemon->listener, NULL, NULL, SOCK_CLOEXEC);
        struct ucred peer;
        socklen_t size = sizeof peer;

        if (fd < 0 || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0) {
            usleep(ACCEPT_PAUSE_US); /* out of descriptors */
        } else if (peer.uid && peer.uid != geteuid()) {
            control_write(fd, json_pack("{ss}", "error",
                                        "permission denied: the daemon answers only its owner "
                                        "and root"));
        } else {
            struct client *client = NEW(struct client);
            client->job.run = serve_connection;
            client->connection = (struct connection){daemon, TAKE_FD(fd), peer.pid};
            pool_add(pool, &client->job);
        }
    }
    return NULL;
}

int server_start(struct daemon *daemon, struct why *why)
{
    pthread_t thread;
    int rc = thread_start(&thread, "listener", accept_clients, daemon);

    if (rc < 0)
        return why_set(why, rc, "cannot start a thread: %s; raise 'ulimit -u'", strerror(-rc));
    pthread_detach(thread);
    if (daemon->session)
        node_share_room(daemon->stage, daemon->state->data);
    return 0;
}
