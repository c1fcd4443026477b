#include "daemon/launch.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include "daemon/control.h"
#include "daemon/daemon.h"
#include "util/cleanup.h"
#include "util/map.h"
#include "util/text.h"

void launch_each_descriptor(void (*each)(void *context, int fd), void *context)
{
    DIR *directory = opendir("/proc/self/fd");

    if (!directory)
        return;
    for (const struct dirent *entry; (entry = readdir(directory));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (*entry->d_name != '.' && fd != dirfd(directory))
            each(context, fd);
    }
    closedir(directory);
}

static void close_other(void *keep, int fd)
{
    if (fd > STDERR_FILENO && fd != *(int *)keep)
        close(fd);
}

void launch_close_all(int keep)
{
    launch_each_descriptor(close_other, &keep);
}

void launch_silence(bool all)
{
    auto_close int null = open("/dev/null", O_RDWR | O_CLOEXEC);

    for (int fd = 0; null >= 0 && fd <= (all ? STDERR_FILENO : STDOUT_FILENO); fd++)
        dup2(null, fd);
}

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

void launch_foreground(const struct settings *settings, const struct launch *launch)
{
    static struct daemon daemon;
    struct why why;

    daemon = (struct daemon){.settings = *settings, .launch = *launch, .leash = -1};
    if (daemon_start(&daemon, &why) < 0) {
        log_set_sink("stderr", NULL);
        log_error("%s", why.text);
        _exit(EXIT_FAILURE);
    }
    tell_systemd(launch);
    _exit(daemon_live(&daemon));
}

static void note(void *inherited, int fd)
{
    if (fd > STDERR_FILENO)
        map_put(inherited, fd)->number = 1;
}

static _Noreturn void be_daemon(const struct settings *settings, const struct launch *launch,
                                int leash)
{
    bool leashed = launch->role == ROLE_RUN || launch->role == ROLE_RECOVER;
    static struct daemon daemon;
    struct map inherited = {0};
    struct why why;

    setsid();
    /* They stay open for now, since an option may name one, as in --rules <(...). */
    launch_each_descriptor(note, &inherited);
    map_remove(&inherited, leash);
    daemon = (struct daemon){.settings = *settings, .launch = *launch, .leash = leash};
    int rc = daemon_start(&daemon, &why);
    if (rc < 0) {
        control_write(leash, json_pack("{sosi}", "error", text_json(why.text), "code", rc));
        _exit(EXIT_FAILURE);
    }
    map_each (slot, &inherited)
        close((int)slot->key);
    map_clear(&inherited);
    if (!settings->log && !leashed)
        log_set_sink("syslog", NULL);
    launch_silence(!leashed && (!settings->log || strcasecmp(settings->log, "stderr") != 0));
    tell_systemd(launch);
    /* A launcher that was interrupted meanwhile no longer wants the mount. */
    if (control_write(leash, json_pack("{so}", "state", text_json(daemon.state->path))) < 0)
        daemon_stop(&daemon, FOREVER);
    if (!leashed)
        close(TAKE_FD(daemon.leash));
    _exit(daemon_live(&daemon));
}

int launch_background(const struct settings *settings, const struct launch *launch,
                      struct launched *launched, struct why *why)
{
    json_auto_t *message = NULL;
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return why_set(why, -errno, "cannot make a socket: %m");
    auto_close int leash = ends[0];
    fflush(NULL);
    pid_t child = fork();
    if (!child) {
        close(leash);
        /* As an orphan the daemon is no part of a task that its launcher goes on to run. */
        if (fork())
            _exit(EXIT_SUCCESS);
        be_daemon(settings, launch, ends[1]);
    }
    close(ends[1]);
    if (child > 0)
        TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    if (control_read(leash, CONTROL_REQUEST_LIMIT, &message) < 0)
        return why_set(why, -ECHILD, "the daemon did not start; check 'ulimit -u' and free memory");
    auto_free char *error = message_text(message, "error"), *state = message_text(message, "state");
    if (error)
        return why_set(why, (int)message_number(message, "code"), "%s", error);
    snprintf(launched->state, sizeof launched->state, "%s", state);
    launched->leash = TAKE_FD(leash);
    return 0;
}
