#include "daemon/daemon.h"

#include <errno.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include "daemon/control/control.h"
#include "daemon/internal.h"
#include "daemon/node.h"
#include "util/cleanup.h"
#include "util/descriptors.h"
#include "util/map.h"
#include "util/text.h"

/* sd_notify(3)'s protocol: one datagram. */
static void tell_systemd(const struct launch *launch)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *name = getenv("NOTIFY_SOCKET");

    if (launch->role != ROLE_MOUNT || !name || strlen(name) >= sizeof address.sun_path)
        return;
    auto_free char *message = text_format("READY=1\nMAINPID=%d\n", getpid());
    auto_close int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    memcpy(address.sun_path, name, strlen(name) + 1);
    if (*name == '@')
        address.sun_path[0] = 0;
    if (sendto(fd, message, strlen(message), MSG_NOSIGNAL, (struct sockaddr *)&address,
               offsetof(struct sockaddr_un, sun_path) + strlen(name)) < 0)
        log_warning("cannot tell systemd that the mount is ready: %m");
}

static _Noreturn void run_and_exit(struct daemon *daemon)
{
    int status = daemon_run(daemon);

    log_finish();
    _exit(status);
}

void launch_foreground(const struct settings *settings, const struct launch *launch)
{
    static struct daemon daemon;
    struct why why;

    daemon = (struct daemon){.settings = *settings, .launch = *launch, .launch_socket = -1};
    node_admit(&daemon.settings);
    if (daemon_start(&daemon, &why) < 0) {
        log_set_sink("stderr", NULL);
        log_fatal("%s", why.text);
    }
    tell_systemd(launch);
    run_and_exit(&daemon);
}

static void note(void *inherited, int fd)
{
    if (fd > STDERR_FILENO)
        map_put(inherited, fd)->number = 1;
}

static _Noreturn void be_daemon(const struct settings *settings, const struct launch *launch,
                                int launch_socket)
{
    bool has_launcher = launch->role == ROLE_RUN || launch->role == ROLE_RECOVER;
    static struct daemon daemon;
    struct map inherited = {0};
    struct why why;

    setsid();
    /* They stay open for now, since an option may name one, as in --rules <(...). */
    descriptors_each(note, &inherited);
    map_remove(&inherited, launch_socket);
    daemon =
        (struct daemon){.settings = *settings, .launch = *launch, .launch_socket = launch_socket};
    node_admit(&daemon.settings);
    int rc = daemon_start(&daemon, &why);
    /* The launcher shares our stderr until here, and goes on once it has our message. */
    log_drain();
    if (rc < 0) {
        control_write(launch_socket, json_pack("{sosi}", "error", text_json(why.text), "code", rc));
        _exit(EXIT_FAILURE);
    }
    map_each (slot, &inherited)
        close((int)slot->key);
    map_clear(&inherited);
    if (!settings->log && !has_launcher)
        log_set_sink("syslog", NULL);
    descriptors_silence(!has_launcher &&
                        (!settings->log || strcasecmp(settings->log, "stderr") != 0));
    tell_systemd(launch);
    /* A launcher that was interrupted meanwhile no longer wants the mount. */
    if (control_write(launch_socket, json_pack("{so}", "state", text_json(daemon.state->path))) < 0)
        daemon_stop(&daemon, FOREVER);
    if (!has_launcher)
        close(TAKE_FD(daemon.launch_socket));
    run_and_exit(&daemon);
}

int launch_background(const struct settings *settings, const struct launch *launch,
                      struct launched *launched, struct why *why)
{
    json_auto_t *message = NULL;
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return why_set(why, -errno, "cannot make a socket: %m");
    auto_close int launch_socket = ends[0];
    fflush(NULL);
    pid_t child = fork();
    if (!child) {
        close(launch_socket);
        /* As an orphan the daemon is no part of a task that its launcher goes on to run. */
        if (fork())
            _exit(EXIT_SUCCESS);
        be_daemon(settings, launch, ends[1]);
    }
    close(ends[1]);
    if (child > 0)
        TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    if (control_read(launch_socket, CONTROL_REQUEST_LIMIT, &message) < 0)
        return why_set(why, -ECHILD, "the daemon did not start; check 'ulimit -u' and free memory");
    auto_free char *error = message_text(message, "error"), *state = message_text(message, "state");
    if (error)
        return why_set(why, (int)message_number(message, "code"), "%s", error);
    snprintf(launched->state, sizeof launched->state, "%s", state);
    launched->launch_socket = TAKE_FD(launch_socket);
    return 0;
}
