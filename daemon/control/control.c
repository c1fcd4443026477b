#include "daemon/control/control.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "daemon/mounts/mounts.h"
#include "util/cleanup.h"
#include "util/clock.h"
#include "util/text.h"

int control_read(int fd, size_t limit, json_t **message)
{
    auto_free char *line = NULL;
    size_t used = 0, room = 0;

    for (const char *end = NULL; !end;) {
        if (used == limit)
            return -EMSGSIZE;
        if (used == room) {
            room = 2 * room + 4096 < limit ? 2 * room + 4096 : limit;
            line = must(realloc(line, room));
        }
        ssize_t n = TEMP_FAILURE_RETRY(recv(fd, line + used, room - used, MSG_PEEK));
        if (n > 0) {
            end = memchr(line + used, '\n', n);
            n = recv(fd, line + used, end ? end + 1 - (line + used) : n, 0);
        }
        if (n <= 0)
            return !n || errno == ECONNRESET ? -EPIPE : -errno;
        used += n;
    }
    json_auto_t *parsed = json_loadb(line, used, 0, NULL);
    if (!json_is_object(parsed))
        return -EBADMSG;
    *message = TAKE(parsed);
    return 0;
}

int control_write(int fd, json_t *message)
{
    auto_free char *line = must(json_dumps(message, JSON_COMPACT));
    size_t size = strlen(line) + 1;

    json_decref(message);
    line[size - 1] = '\n';
    for (size_t done = 0; done < size;) {
        ssize_t n = TEMP_FAILURE_RETRY(send(fd, line + done, size - done, MSG_NOSIGNAL));
        if (n < 0)
            return -errno;
        done += n;
    }
    return 0;
}

/* A state's path may be longer than a socket's, so the socket is named through a descriptor. */
static int open_socket(const char *state, bool server, int flags)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    auto_close int directory = open(state, O_PATH | O_DIRECTORY | O_CLOEXEC);

    if (directory < 0)
        return -errno;
    auto_close int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
    if (fd < 0)
        return -errno;
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/control", directory);
    if (!server)
        return connect(fd, (struct sockaddr *)&address, sizeof address) < 0 ? -errno : TAKE_FD(fd);
    unlink(address.sun_path);
    if (bind(fd, (struct sockaddr *)&address, sizeof address) < 0 || listen(fd, SOMAXCONN) < 0)
        return -errno;
    return TAKE_FD(fd);
}

int control_listen(const char *state)
{
    return open_socket(state, true, 0);
}

static char *shared_topic(const char *state, dev_t device)
{
    return text_format("shared-%jx-%016" PRIx64, (uintmax_t)device,
                       text_hash(0, state, strlen(state)));
}

int control_listen_shared(const char *state, dev_t device)
{
    auto_free char *topic = shared_topic(state, device);

    return public_listen(topic);
}

struct search {
    const char *state;
    int fd;
};

static void try_shared(void *context, const struct mount *mount)
{
    struct search *search = context;

    if (search->fd >= 0 || strcmp(mount->state, search->state) != 0)
        return;
    auto_free char *topic = shared_topic(mount->state, mount->device);
    auto_free int *sockets = NULL;
    size_t count = public_connect(topic, &sockets);
    for (size_t i = 0; i < count; i++) {
        auto_close int fd = sockets[i];
        struct ucred peer;
        socklen_t size = sizeof peer;
        /* Anybody may listen under such a name. */
        if (search->fd < 0 && !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) && !peer.uid &&
            !fcntl(fd, F_SETFL, 0))
            search->fd = TAKE_FD(fd);
    }
}

static int reach(const char *state, int flags)
{
    struct search search = {state, open_socket(state, false, flags)};

    if (geteuid() && (search.fd == -EACCES || search.fd == -ENOENT))
        mounts_each(try_shared, &search);
    return search.fd;
}

int control_connect_now(const char *state)
{
    int fd = reach(state, SOCK_NONBLOCK);

    if (fd >= 0)
        fcntl(fd, F_SETFL, 0);
    return fd;
}

int control_connect(const char *state, struct why *why)
{
    int fd = reach(state, 0);

    if (fd >= 0)
        return fd;
    if (fd == -EACCES)
        return why_set(why, fd,
                       "permission denied: only its owner and root may use the state %s, unless "
                       "root has mounted it with --allow-other and its daemon runs",
                       state);
    if (fd == -ECONNREFUSED || (fd == -ENOENT && !access(state, F_OK)))
        return why_set(why, -ECONNREFUSED, "the daemon is not running; %s",
                       advice_recover(state).text);
    return why_set(why, fd,
                   "cannot reach the daemon through its state %s: %s; the state must be visible "
                   "here, so keep it out of a private /dev/shm with --state",
                   state, strerror(-fd));
}

void control_set_timeout(int fd, int64_t timeout)
{
    struct timeval span = {timeout / SECOND, timeout % SECOND / MICROSECOND};

    if (timeout != FOREVER)
        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &span, sizeof span);
}

int control_call(int fd, json_t *request, void (*progress)(const json_t *message), json_t **reply,
                 struct why *why)
{
    /* A daemon that hangs up at once has sent its reason first, so read even if this fails. */
    control_write(fd, request);
    for (;;) {
        json_auto_t *message = NULL;
        int rc = control_read(fd, CONTROL_REPLY_LIMIT, &message);
        if (rc < 0)
            return why_set(why, rc, "the daemon did not answer: %s",
                           rc == -EPIPE    ? "it has ended"
                           : rc == -EAGAIN ? "it is stopped or stuck"
                                           : strerror(-rc));
        auto_free char *error = message_text(message, "error");
        if (error)
            return why_set(why, -EREMOTEIO, "%s", error);
        if (!json_object_get(message, "progress")) {
            *reply = TAKE(message);
            return 0;
        }
        if (progress)
            progress(json_object_get(message, "progress"));
    }
}

int control_ask(const char *state, json_t *request, json_t **reply, struct why *why)
{
    auto_close int fd = control_connect(state, why);

    if (fd < 0) {
        json_decref(request);
        return fd;
    }
    return control_call(fd, request, NULL, reply, why);
}

char *message_text(const json_t *message, const char *key)
{
    const char *escaped = json_string_value(json_object_get(message, key));

    return escaped ? text_unescape(escaped) : NULL;
}

int64_t message_number(const json_t *message, const char *key)
{
    return json_integer_value(json_object_get(message, key));
}
