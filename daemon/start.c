/* Sets a daemon up. All that can be refused is checked before anything is mounted. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

#include "cache/input/input.h"
#include "daemon/control/control.h"
#include "daemon/daemon.h"
#include "daemon/host/host.h"
#include "daemon/internal.h"
#include "daemon/mounts/mounts.h"
#include "daemon/state/state.h"
#include "origin/kinds/kinds.h"
#include "origin/packed/packed.h"
#include "util/cleanup.h"
#include "util/pool.h"
#include "util/text.h"
#include "util/trace.h"

/* A daemon that was just killed looks alive a moment longer. */
#define EXIT_TIMEOUT SECOND
#define EXIT_PAUSE_US 5000

static int make_absolute(const char **path, struct why *why)
{
    char *resolved;

    if (!*path)
        return 0;
    int rc = path_resolve(*path, &resolved);
    if (rc < 0)
        return why_set(why, rc, "cannot find '%s': %s; check the path", *path, strerror(-rc));
    *path = resolved;
    return 0;
}

static bool below(const char *path, const char *top)
{
    return *path == '/' && *top == '/' && path_within(path + 1, top + 1);
}

/* The daemon must never wait for itself. */
static int keep_outside(const char *option, const char **path, const char *mountpoint,
                        struct why *why)
{
    int rc = make_absolute(path, why);

    if (!rc && *path && below(*path, mountpoint))
        return why_set(why, -EDEADLK, "%s %s lies in the mount point; put it elsewhere", option,
                       *path);
    return rc;
}

/* An absolute base stays as it is, since the manifest's own paths may begin with it. */
static int find_inputs(struct origin_options *remote, struct why *why)
{
    const char *base = remote->inputs_base;
    struct stat st;

    if (base && !remote->inputs)
        log_warning("--inputs-base has no effect without --inputs");
    int rc =
        base && *base != '/' && !strstr(base, ":/") ? make_absolute(&remote->inputs_base, why) : 0;
    if (rc)
        return rc;
    rc = make_absolute(&remote->inputs, why);
    if (rc && !stat(remote->inputs, &st) && S_ISFIFO(st.st_mode))
        return why_set(
            why, rc,
            "--inputs %s is a pipe, which a recovery could not read again; save the list as a file",
            remote->inputs);
    return rc;
}

static int free_mountpoint(const char *mountpoint, struct why *why)
{
    int64_t deadline = clock_now() + EXIT_TIMEOUT;
    auto_free char *quoted = advice_quote(mountpoint);
    struct mount mount;

    for (;; usleep(EXIT_PAUSE_US)) {
        int rc = mountpoint_clear(mountpoint, why);
        if (rc < 0 || !mounts_holding(mountpoint, &mount) || !mount.top)
            return rc;
        if (clock_now() > deadline)
            return why_set(why, -EBUSY,
                           "%s is already a stagefs mount; use it as it is, or first run "
                           "'stagefs umount %s'",
                           mountpoint, quoted);
    }
}

static int check_mountpoint(struct daemon *daemon, struct why *why)
{
    struct settings *settings = &daemon->settings;
    struct stat st;
    int rc = make_absolute(&settings->mountpoint, why);
    const char *mountpoint = settings->mountpoint;

    if (!rc)
        rc = free_mountpoint(mountpoint, why);
    if (rc < 0)
        return rc;
    rc = stat(mountpoint, &st) < 0 ? -errno : S_ISDIR(st.st_mode) ? 0 : -ENOTDIR;
    if (rc < 0)
        return why_set(why, rc, "cannot mount on %s: %s; make that directory, or choose another",
                       mountpoint, strerror(-rc));
    rc = daemon->launch.apart ? 0 : device_may_cover(mountpoint);
    if (rc < 0)
        return why_set(why, rc, "cannot mount on %s: %s; choose a directory of your own",
                       mountpoint, strerror(-rc));
    rc = keep_outside("--state", &settings->state, mountpoint, why);
    if (!rc)
        rc = keep_outside("--data", &settings->data, mountpoint, why);
    if (!rc)
        rc = keep_outside("--input-cache", &settings->input_cache, mountpoint, why);
    if (!rc)
        rc = keep_outside("--ca-file", &settings->remote.ca_file, mountpoint, why);
    if (!rc)
        rc = keep_outside("--token-file", &settings->remote.token_file, mountpoint, why);
    return rc ? rc : find_inputs(&settings->remote, why);
}

/* A wrong path is refused. But neither a bad disk, nor another user who has taken the directory's
 * name, may keep a job from running; and nothing may keep a state from being recovered. */
static int open_input_cache(struct daemon *daemon, struct why *why)
{
    struct settings *settings = &daemon->settings;
    const char *top = settings->input_cache;

    if (!top)
        return 0;
    int rc = input_cache_open(top, settings->input_cache_size ?: storage_cache_size(top),
                              &settings->remote.input_cache, why);
    if ((rc == -ENOENT || rc == -ENOTDIR) && daemon->launch.role != ROLE_RECOVER)
        return why_set(why, rc, "%s; choose another --input-cache", why->text);
    if (rc < 0)
        log_warning("%s; going on without it", why->text);
    return 0;
}

static int open_origin(struct daemon *daemon, struct why *why)
{
    struct settings *settings = &daemon->settings;

    settings->remote.other_user = account_changed();
    int rc = open_input_cache(daemon, why)
                 ?: origin_open(settings->origin, &settings->remote, &daemon->origin, why);

    if (rc < 0)
        return rc;
    const char *name = daemon->origin->name;
    if (daemon->launch.role != ROLE_RECOVER && below(settings->mountpoint, name) &&
        strcmp(settings->mountpoint, name) != 0)
        return why_set(why, -EDEADLK,
                       "the mount point %s lies inside the origin, so it would hold itself; mount "
                       "on the origin itself, or outside it",
                       settings->mountpoint);
    if (!daemon->rescue_dir && *name == '/')
        daemon->rescue_dir = rescue_dir_open(name, geteuid(), NULL);
    return 0;
}

static ino_t mount_namespace(pid_t pid)
{
    auto_free char *path = text_format("/proc/%d/ns/mnt", pid);
    struct stat st;

    return stat(path, &st) < 0 ? 0 : st.st_ino;
}

/* Whether a state is in use by a daemon whose mount cannot be seen from here, as in another job. */
static bool serves_elsewhere(const char *state)
{
    pid_t holder = state_holder(state);
    ino_t theirs = holder > 0 ? mount_namespace(holder) : 0;

    return !holder || (theirs && theirs != mount_namespace(getpid()));
}

static int choose_state(struct daemon *daemon, struct why *why)
{
    struct settings *settings = &daemon->settings;
    int rc = home_open(settings->state_root, &daemon->home, why);

    if (settings->state || rc < 0)
        return settings->state ? 0 : rc;
    auto_free char *path = home_path(daemon->home, daemon->origin->name, settings->mountpoint);
    enum role role = daemon->launch.role;
    bool apart =
        role == ROLE_RUN || daemon->launch.apart || (role == ROLE_DEMAND && serves_elsewhere(path));
    char *own = apart ? text_format("%s-XXXXXX", path) : NULL;
    settings->state = own ? own : TAKE(path);
    if (below(settings->state, settings->mountpoint))
        return why_set(why, -EDEADLK, "the state %s would lie in the mount point; give --state",
                       settings->state);
    if (own && (!mkdtemp(own) || rmdir(own) < 0))
        return why_set(why, -errno, "cannot make a state in %s: %m; give --state", daemon->home);
    return 0;
}

static int open_state(struct daemon *daemon, bool create, struct why *why)
{
    int rc = state_open(daemon->settings.state, create, &daemon->state, why);

    if (!rc)
        mountpoint_detach_stale(daemon->state->path);
    return rc;
}

static int take_over(struct daemon *daemon, struct why *why)
{
    if (!state_used(daemon->state))
        return 0;
    int rc = inspect_sound(daemon->state, why);
    return rc || daemon->launch.trust ? rc : state_check_boot(daemon->state, why);
}

static int prepare_mount(struct daemon *daemon, struct why *why)
{
    struct settings *settings = &daemon->settings;
    int rc = check_mountpoint(daemon, why);

    settings->remote.mountpoint = settings->mountpoint;
    if (!rc)
        rc = open_origin(daemon, why) ?: daemon_deliver_archives(daemon, why);
    if (!rc)
        rc = choose_state(daemon, why);
    if (!rc)
        rc = open_state(daemon, true, why) ?: daemon_replace_rescued(daemon, why);
    if (!rc)
        rc = take_over(daemon, why);
    if (!rc)
        rc = state_claim(daemon->state, settings, daemon->origin->name, why);
    if (!rc)
        rc = state_keep_rules(daemon->state, settings, &daemon->rules, why);
    if (!rc && daemon->home)
        home_remember(daemon->home, daemon->state->path);
    return rc;
}

/* Dead mounts stand in the way of the origin, and of whoever comes next. */
static void clear_dead_mounts(const char *state)
{
    auto_free char *mount_path = path_join(state, LAUNCH_BIND_SOURCE);
    json_auto_t *identity = NULL;
    struct why why;

    mountpoint_clear(mount_path, NULL);
    rmdir(mount_path);
    if (state_identity(state, &identity, NULL) < 0)
        return;
    auto_free char *mountpoint = message_text(identity, "mountpoint");
    auto_free char *origin = message_text(identity, "origin");
    if ((*mountpoint == '/' && mountpoint_clear(mountpoint, &why) < 0) ||
        (*origin == '/' && mountpoint_clear(origin, &why) < 0))
        log_warning("%s", why.text);
}

static void clear_own_mount(void *state, const struct mount *mount)
{
    if (!strcmp(mount->state, state))
        mountpoint_clear(mount->mountpoint, NULL);
}

static void forget_credentials(void)
{
    static const char *const names[] = {"AWS_ACCESS_KEY_ID",  "AWS_SECRET_ACCESS_KEY",
                                        "AWS_SESSION_TOKEN",  "AWS_SECURITY_TOKEN",
                                        "AWS_PROFILE",        "AWS_DEFAULT_PROFILE",
                                        "AWS_CONFIG_FILE",    "AWS_SHARED_CREDENTIALS_FILE",
                                        "STAGEFS_HTTP_USER",  "STAGEFS_HTTP_PASSWORD",
                                        "STAGEFS_HTTP_TOKEN", "BEARER_TOKEN",
                                        "BEARER_TOKEN_FILE",  "X509_USER_PROXY",
                                        "X509_USER_CERT",     "X509_USER_KEY"};

    for (size_t i = 0; i < COUNT(names); i++)
        unsetenv(names[i]);
}

static int open_dead_state(struct daemon *daemon, struct why *why)
{
    struct settings *settings = &daemon->settings;
    int64_t deadline = clock_now() + EXIT_TIMEOUT;
    int rc = make_absolute(&settings->state, why);

    if (rc < 0)
        return rc;
    while (state_holder(settings->state) >= 0 && clock_now() < deadline)
        usleep(EXIT_PAUSE_US);
    /* What the state says is its owner's to choose, so root goes by the mount table alone. */
    bool dead = state_holder(settings->state) == -ESRCH;
    uid_t caller = geteuid();
    if (dead)
        mounts_each(clear_own_mount, (void *)settings->state);
    rc = account_become_owner(settings->state, why);
    if (geteuid() != caller && daemon->launch.no_credentials)
        forget_credentials();
    if (!rc && dead)
        clear_dead_mounts(settings->state);
    if (!rc)
        rc = open_state(daemon, false, why);
    if (rc < 0)
        return rc;
    home_open(settings->state_root, &daemon->home, NULL);
    return daemon_replace_rescued(daemon, why);
}

static int prepare_recovery(struct daemon *daemon, struct why *why)
{
    struct settings *settings = &daemon->settings;
    int rc = daemon->launch.archive ? daemon_restore_archive(daemon, daemon->launch.archive, why)
                                    : open_dead_state(daemon, why);

    if (rc < 0)
        return rc;
    if (!state_used(daemon->state))
        return why_set(why, -EALREADY, "the state %s holds nothing", settings->state);
    rc = take_over(daemon, why);
    if (rc < 0)
        return rc;
    state_recall(daemon->state, settings);
    rc = state_rules(daemon->state, &daemon->rules, why);
    if (!rc)
        rc = open_origin(daemon, why);
    if (rc < 0) {
        auto_free char *quoted = advice_quote(settings->state);
        return why_set(why, rc,
                       "%s; if it is gone for good, run 'stagefs check --state %s "
                       "--copy-to DIR'",
                       why->text, quoted);
    }
    return state_claim(daemon->state, settings, daemon->origin->name, why);
}

/* %h is the host, %p the daemon's pid and %% a percent sign. */
static const char *expand(const char *name)
{
    char *expanded;
    size_t size;

    if (!name)
        return NULL;
    FILE *out = must(open_memstream(&expanded, &size));
    for (; *name; name++) {
        int word = *name == '%' && name[1] && strchr("hp%", name[1]) ? *++name : 0;
        if (word == 'h')
            fputs(advice_host(), out);
        else if (word == 'p')
            fprintf(out, "%d", getpid());
        else
            fputc(*name, out);
    }
    fclose(out);
    return expanded;
}

/* Opened before the mount, so that none of them is reached through it. */
static int open_outputs(struct daemon *daemon, struct why *why)
{
    struct settings *settings = &daemon->settings;
    int rc = 0;

    settings->log = expand(settings->log);
    settings->stats = expand(settings->stats);
    settings->trace = expand(settings->trace);
    if (settings->log && log_sink_is_file(settings->log))
        rc = make_absolute(&settings->log, why);
    if (!rc && settings->log)
        rc = log_set_sink(settings->log, why);
    if (!rc && settings->trace)
        rc = trace_open(settings->trace, why);
    if (rc || !settings->stats)
        return rc;
    daemon->stats = open(settings->stats, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (daemon->stats < 0)
        return why_set(why, -errno, "cannot write %s: %m; choose another --stats", settings->stats);
    return 0;
}

static int open_events(struct daemon *daemon, struct why *why)
{
    struct rlimit files;
    sigset_t taken;

    /* A batch system signals every process of a job, whatever it means the signal for. */
    static const int ignored[] = {SIGPIPE, SIGUSR1, SIGUSR2, SIGXFSZ};
    for (size_t i = 0; i < COUNT(ignored); i++)
        signal(ignored[i], SIG_IGN);
    sigemptyset(&taken);
    sigaddset(&taken, SIGTERM);
    sigaddset(&taken, SIGINT);
    if (signal(SIGHUP, SIG_DFL) == SIG_IGN) /* nohup */
        signal(SIGHUP, SIG_IGN);
    else
        sigaddset(&taken, SIGHUP);
    sigprocmask(SIG_SETMASK, &taken, NULL);
    if (!getrlimit(RLIMIT_NOFILE, &files))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    daemon->signals = signalfd(-1, &taken, SFD_CLOEXEC | SFD_NONBLOCK);
    daemon->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (daemon->signals < 0 || daemon->wake < 0)
        return why_set(why, -errno, "cannot set the daemon up: %m; raise 'ulimit -n'");
    daemon->listener = control_listen(daemon->state->path);
    if (daemon->listener < 0)
        return why_set(why, daemon->listener,
                       "cannot make the control socket in %s: %s; put --state on a local "
                       "filesystem",
                       daemon->state->path, strerror(-daemon->listener));
    return 0;
}

/* The kernel would refuse what an ACL grants that it cannot interpret. It must check all the same
 * where others share its caches, and it refuses root nothing. */
static bool kernel_checks_access(const struct daemon *daemon)
{
    return daemon->settings.allow_other || !geteuid() ||
           !(daemon->origin->can & ORIGIN_OPAQUE_ACLS);
}

static void show_packs(struct daemon *daemon, uint64_t cache_size)
{
    const uint64_t tag = json_integer_value(json_object_get(daemon->state->identity, "tag"));

    daemon->origin =
        packed_open(daemon->origin, &(struct packed_options){daemon->rules, cache_size, tag,
                                                             daemon->settings.remote.input_cache});
}

static int open_stage(struct daemon *daemon, struct why *why)
{
    const struct settings *settings = &daemon->settings;
    const struct state *state = daemon->state;
    const uint64_t cache_size = settings->cache_size ?: storage_cache_size(state->data);

    show_packs(daemon, cache_size);
    struct stage_config config = {.state = state->path,
                                  .data = state->data,
                                  .origin = daemon->origin,
                                  .rules = daemon->rules,
                                  .cache_size = cache_size,
                                  .flush_delay = settings->flush_delay,
                                  .ttl = settings->ttl,
                                  .fsync_local = settings->fsync == FSYNC_LOCAL,
                                  .xattrs = settings->xattrs,
                                  .data_in_memory = storage_in_memory(state->data),
                                  .shared = settings->allow_other,
                                  .checks_access = !kernel_checks_access(daemon),
                                  .quiet = daemon->launch.role >= ROLE_RUN && !settings->log};

    daemon_rescue_configure(daemon, &config);
    umask(0);
    if (chdir("/") < 0)
        return why_set(why, -errno, "cannot enter /: %m");
    /* The janitor is forked and privileges are given up, so threads may start. */
    log_start_queue();
    /* Traffic is logged, so not before the log has its queue. */
    if (daemon->rescue_dir)
        rescue_dir_set_traffic(daemon->rescue_dir, daemon->origin->traffic);
    return stage_open(&config, &daemon->stage, why);
}

static void session_ended(void *context)
{
    struct daemon *daemon = context;

    /* A run's launcher comes to stop it, and wants the outcome. */
    if (daemon->launch.role == ROLE_RUN)
        return;
    daemon_persist(daemon);
    daemon_stop(daemon, FOREVER);
}

/* Those that have outlived the daemon before this one. */
static void warn_of_writers(const struct daemon *daemon)
{
    json_auto_t *writers = writers_find(daemon->stage, daemon->state->identity, 0);

    writers_log(writers, LEVEL_WARNING);
    if (json_array_size(writers))
        log_warning("what is written there by passthrough is flushed once the file is closed");
}

/* `device` is -1 where fusermount3 has to mount. */
static int serve(struct daemon *daemon, int device, struct why *why)
{
    const struct settings *settings = &daemon->settings;
    const char *state = daemon->state->path;
    struct mount mount;
    int rc = 0;

    daemon->mount_path = daemon->launch.apart ? path_join(state, LAUNCH_BIND_SOURCE)
                                              : must(strdup(settings->mountpoint));
    if (daemon->launch.apart && mkdir(daemon->mount_path, 0700) < 0 && errno != EEXIST)
        return why_set(why, -errno, "cannot make %s: %m", daemon->mount_path);
    if (device >= 0)
        rc = device_mount(device, state, daemon->mount_path,
                          settings->allow_other || daemon->launch.any_ids,
                          kernel_checks_access(daemon), why);
    /* Where a dead mount hides only an empty directory it stays, so that no job writes there. */
    if (!rc && below(daemon->origin->name, daemon->mount_path))
        janitor_start(daemon->mount_path);
    if (!rc && settings->user && settings->io != IO_PASSTHROUGH)
        rc = account_drop_admin(why);
    if (!rc)
        rc = open_stage(daemon, why);
    if (!rc)
        warn_of_writers(daemon);
    struct session_config config = {.mountpoint = daemon->mount_path,
                                    .source = state,
                                    .data = daemon->state->data,
                                    .io = settings->io,
                                    .allow_other = settings->allow_other,
                                    .device = device,
                                    .ended = session_ended,
                                    .context = daemon};
    if (!rc)
        rc = session_start(&config, daemon->stage, &daemon->session, why);
    if (!rc && mounts_holding(daemon->mount_path, &mount)) {
        daemon->device = mount.device;
        state_note_device(daemon->state, mount.device);
    }
    return rc;
}

static int start(struct daemon *daemon, bool *fresh, struct why *why)
{
    const struct settings *settings = &daemon->settings;
    bool recovery = daemon->launch.role == ROLE_RECOVER;
    auto_close int device = recovery ? -1 : device_open(why);
    int rc = recovery || device >= 0 ? 0 : device;

    if (!rc && settings->user)
        rc = account_become(settings->user, device_privileged(), why);
    if (!rc)
        rc = recovery ? prepare_recovery(daemon, why) : prepare_mount(daemon, why);
    *fresh = daemon->state && (!state_used(daemon->state) || daemon->restored);
    if (!rc)
        rc = open_outputs(daemon, why);
    if (!rc)
        rc = open_events(daemon, why);
    if (!rc && recovery)
        rc = open_stage(daemon, why) ?: daemon_rescue_start(daemon, why);
    else if (!rc)
        rc = serve(daemon, device_privileged() ? TAKE_FD(device) : -1, why);
    return rc ? rc : server_start(daemon, why);
}

int daemon_start(struct daemon *daemon, struct why *why)
{
    bool fresh;

    daemon->stats = -1;
    daemon->started = daemon->last_task = clock_now();
    daemon->deadline = FOREVER;
    daemon->persist = daemon->launch.persist;
    daemon->unreported = outcome_new();
    pthread_mutex_init(&daemon->lock, NULL);
    condition_init(&daemon->changed);
    log_set_level(daemon->settings.log_level);
    signal(SIGCHLD, SIG_DFL);
    /* A prolog has no PATH, and one that is there may not hold fusermount3. */
    auto_free char *path = text_format("%s:/usr/bin:/bin", getenv("PATH") ?: "/usr/local/bin");
    setenv("PATH", path, 1);

    int rc = start(daemon, &fresh, why);
    if (!rc) {
        log_info("serving %s on %s", daemon->origin->name, daemon->settings.mountpoint);
        return 0;
    }
    if (daemon->mount_path)
        mountpoint_detach(daemon->mount_path, daemon->state->path, true, NULL);
    if (fresh)
        daemon_remove_state(daemon);
    return rc;
}
