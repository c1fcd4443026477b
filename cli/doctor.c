/* stagefs doctor: whether this user can mount here, and what they would get. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "cli/commands.h"
#include "cli/settings.h"
#include "daemon/host/host.h"
#include "daemon/mounts/mounts.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/site.h"
#include "util/text.h"
#include "util/units.h"

#define SAFE_STATE                                                                                 \
    "use 'stagefs run --rescue DIR', or ask an administrator for a tmpfs at /run/stagefs"

enum verdict {
    GOOD,
    WARNING,
    FAULT
};

/* Returns whether the finding still allows a mount. */
static PRINTF(3, 4) bool say(enum verdict verdict, const char *topic, const char *format, ...)
{
    static const char *const words[] = {"ok", "warn", "FAIL"};
    char text[2 * PATH_MAX];
    va_list args;

    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    auto_free char *printable = text_escape(text);
    printf("%-4s  %-10s  %s\n", words[verdict], topic, printable);
    fflush(stdout);
    return verdict != FAULT;
}

/* `path`, or the nearest directory above it that exists. */
static char *existing(const char *path)
{
    auto_free char *copy = must(strdup(path));
    char *at = copy;

    while (access(at, F_OK) < 0 && errno == ENOENT && at[1])
        at = dirname(at);
    return must(strdup(at));
}

struct filesystem {
    char type[64];
    bool is_private; /* to this job or session: the node's first process does not have it */
};

static struct filesystem filesystem_of(const char *path)
{
    struct filesystem fs = {"an unknown filesystem"};
    auto_close int fd = open(path, O_PATH | O_CLOEXEC);
    auto_free char *name = text_format("/proc/self/fdinfo/%d", fd);
    auto_free char *info = NULL, *ours = NULL, *nodes = NULL;

    if (file_load(name, MIB, &info, NULL) < 0 || !strstr(info, "mnt_id:") ||
        file_load("/proc/self/mountinfo", 64 * MIB, &ours, NULL) < 0)
        return fs;
    long id = strtol(strstr(info, "mnt_id:") + strlen("mnt_id:"), NULL, 10);
    for (char *rest = ours, *line; (line = strsep(&rest, "\n"));) {
        int start = 0, end = 0;
        /* Marks the device, its directory and the mount point, with the spaces around them. */
        sscanf(line, "%*s %*s%n %*s %*s %*s %n", &start, &end);
        if (!end || strtol(line, NULL, 10) != id || !strstr(line, " - "))
            continue;
        sscanf(strstr(line, " - "), " - %63s", fs.type);
        line[end] = 0;
        fs.is_private =
            !file_load("/proc/1/mountinfo", 64 * MIB, &nodes, NULL) && !strstr(nodes, line + start);
        break;
    }
    return fs;
}

static bool is_shared(const char *type)
{
    static const char *const types[] = {"nfs",  "nfs4",  "lustre", "gpfs", "beegfs",
                                        "ceph", "panfs", "wekafs", "cifs", "smb3"};

    for (size_t i = 0; i < COUNT(types); i++)
        if (!strcmp(type, types[i]))
            return true;
    return false;
}

static bool check_directory(const char *path)
{
    struct mount mount;

    if (mounts_holding(path, &mount))
        return say(FAULT, "directory",
                   "%s is in the stagefs mount %s; see 'stagefs status', or unmount that first",
                   path, mount.mountpoint);
    auto_close int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return say(FAULT, "directory", "cannot open %s: %m; name a directory that you may read",
                   path);
    struct filesystem fs = filesystem_of(path);
    if (access(path, W_OK) < 0)
        return say(FAULT, "directory",
                   "cannot write in %s (%s): %m; nothing could be flushed, so name one of your own",
                   path, fs.type);
    return say(GOOD, "directory", "%s is writable, on %s%s", path, fs.type,
               is_shared(fs.type) ? ", a shared filesystem" : "");
}

/* Runs this program without the site's defaults. `why` gets what it printed. */
static bool attempt(const char *const *argv, struct why *why)
{
    auto_close int output = memfd_create("output", MFD_CLOEXEC);
    posix_spawn_file_actions_t actions;
    int status = 0;
    pid_t child;

    *why = (struct why){""};
    setenv("STAGEFS_CONFIG", "", 1);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
    int error = posix_spawn(&child, "/proc/self/exe", &actions, NULL, (char **)argv, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error)
        return why_set(why, false, "cannot start a process: %s", strerror(error));
    TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    file_read_at(output, why->text, sizeof why->text - 1, 0);
    /* Its advice is to come here. */
    char *advice = strstr(why->text, "; run 'stagefs doctor'");
    if (advice)
        *advice = 0;
    for (char *end = why->text; (end = strchr(end, '\n'));)
        *end = end[1] ? ' ' : 0;
    return !status;
}

/* Only a trial tells what fusermount3 and the site's security policy allow on a filesystem. It is
 * made below `path`, so that the processes that work there do not notice. */
static enum verdict try_mount(const char *path, const struct settings *settings, struct why *why)
{
    auto_free char *trial = text_format("%s/.stagefs-doctor-XXXXXX", path);
    auto_free char *home = storage_home(settings->state_root, getuid());
    const char *root = dirname(home);
    const char *mount[] = {"stagefs",     "mount", "--state-root", root,
                           "--this-step", trial,   trial,          NULL};
    const char *umount[] = {"stagefs", "umount", trial, NULL};
    const char *run[] = {"stagefs", "run", "--state-root", root, trial, trial, "true", NULL};
    struct why again;

    if (!mkdtemp(trial))
        return why_set(why, FAULT, "cannot make a directory in %s: %m", path);
    enum verdict verdict = GOOD;
    if (!attempt(mount, why) || !attempt(umount, why))
        verdict = attempt(run, &again) ? WARNING : FAULT;
    rmdir(trial);
    return verdict;
}

static bool check_mounting(const char *path, bool usable, const struct settings *settings)
{
    struct why why;

    if (device_check(&why) < 0)
        return say(FAULT, "FUSE", "%s", why.text);
    say(GOOD, "FUSE", "you can open /dev/fuse");

    if (!device_probe_apart(&why))
        say(GOOD, "namespaces", "each 'stagefs run' gets a mount that no other job sees");
    else
        say(WARNING, "namespaces", "%s; until then, give each 'stagefs run' its own mount point",
            why.text);
    if (!usable)
        return false;
    enum verdict verdict = try_mount(path, settings, &why);
    if (verdict == GOOD)
        return say(GOOD, "mount", "a trial mount worked, %s",
                   device_privileged() ? "by your own privilege" : "through fusermount3");
    return say(verdict, "mount", "%s. The trial said: %s",
               verdict == WARNING
                   ? "'stagefs mount' fails on this filesystem, but 'stagefs run' works: use that"
                   : "nothing can be mounted; an administrator must install fuse3, with "
                     "fusermount3 setuid root, and let jobs run setuid programs",
               why.text);
}

static bool check_io(const struct settings *settings, const char *data)
{
    auto_free char *directory = existing(data);
    struct why reason = {""};
    enum io_mode mode = session_io_mode(settings->io, directory, &reason);

    if (settings->io == IO_PASSTHROUGH && mode != IO_PASSTHROUGH)
        return say(FAULT, "I/O", "no passthrough: %s; use --io auto", reason.text);
    return say(GOOD, "I/O", "%s: %s", mode == IO_PASSTHROUGH ? "passthrough" : "daemon",
               reason.text);
}

static bool check_cache(const struct settings *settings, const char *data)
{
    auto_free char *directory = existing(data);
    uint64_t size = settings->cache_size ?: storage_cache_size(data);
    bool in_memory = storage_in_memory(data);
    uint64_t limit = in_memory ? storage_memory_limit() : UINT64_MAX;
    struct statvfs fs;

    site_lower(CEILING_CACHE, NULL, &size);
    if (access(directory, W_OK | X_OK) < 0 || statvfs(directory, &fs) < 0)
        return say(FAULT, "cache", "cannot write in %s: %m; name another place with --data",
                   directory);
    if (size > limit / 2)
        return say(WARNING, "cache",
                   "%s in memory counts against your limit of %s; lower --cache-size, or put "
                   "--data on a local disk",
                   units_size(size).text, units_size(limit).text);
    if (fs.f_blocks && size > fs.f_bavail * fs.f_frsize)
        return say(WARNING, "cache",
                   "%s, but %s has only %s free; lower --cache-size, or name another place with "
                   "--data",
                   units_size(size).text, directory, units_size(fs.f_bavail * fs.f_frsize).text);
    return say(GOOD, "cache", "%s %s, in %s; --cache-size and --data change that",
               units_size(size).text, in_memory ? "of memory" : "on disk", data);
}

static void check_ceiling(enum ceiling ceiling, const char *option, uint64_t chosen)
{
    const uint64_t most = site_ceiling(ceiling);

    if (most == UINT64_MAX)
        return;
    auto_free char *text = ceiling == CEILING_OPS ? text_format("%" PRIu64, most)
                                                  : must(strdup(units_size(most).text));
    if (chosen > most)
        say(WARNING, "ceiling", "%s is lowered to the site's ceiling, %s", option, text);
    else
        say(GOOD, "ceiling", "the site allows a %s of up to %s", option, text);
}

/* Whether what is unflushed in `path` can still be recovered after the job. */
static bool check_lifetime(const char *topic, const char *path)
{
    auto_free char *directory = existing(path);
    struct filesystem fs = filesystem_of(directory);

    if (access(directory, W_OK | X_OK) < 0)
        return say(FAULT, topic, "cannot write in %s: %m; name another place with --%s", directory,
                   topic);
    if (is_shared(fs.type))
        return say(WARNING, topic, "%s is on %s, the kind of load to avoid; keep --%s on the node",
                   path, fs.type, topic);
    if (fs.is_private)
        return say(WARNING, topic,
                   "%s is private to this job or session, and ends with it; " SAFE_STATE, path);
    if (!access("/run/systemd/users", F_OK) && getuid() &&
        (path_within(path, "/dev/shm") || path_within(path, "/run/user")))
        return say(WARNING, topic,
                   "%s outlives a job, but systemd-logind may clear it when you log out of this "
                   "node; " SAFE_STATE,
                   path);
    return say(GOOD, topic, "%s outlives the job%s", path,
               storage_in_memory(path) ? ", but not a reboot" : "");
}

static char *absolute(const char *path)
{
    char *resolved;
    int rc = path_resolve(path, &resolved);

    if (rc < 0) {
        log_error("cannot find %s: %s", path, strerror(-rc));
        exit(EXIT_FAILURE);
    }
    return resolved;
}

static bool examine(const char *path, const struct settings *settings)
{
    auto_free char *home = storage_home(settings->state_root, getuid());
    auto_free char *state = absolute(settings->state ? settings->state : home);
    auto_free char *data = absolute(settings->data ? settings->data : state);

    if (site_path() && !access(site_path(), F_OK))
        say(GOOD, "defaults", "read from %s", site_path());
    check_ceiling(CEILING_CACHE, "--cache-size", settings->cache_size);
    check_ceiling(CEILING_OPS, "--max-ops", settings->remote.max_ops);
    check_ceiling(CEILING_BANDWIDTH, "--max-bandwidth", settings->remote.max_bandwidth);
    bool good = check_mounting(path, check_directory(path), settings);
    good &= check_io(settings, data);
    bool placed = check_lifetime("state", state);
    placed &= !settings->data || check_lifetime("data", data);
    good &= placed && check_cache(settings, data);
    if (getenv("SLURM_JOB_ID"))
        say(WARNING, "job",
            "a daemon that 'stagefs mount' starts here ends with this job step; use 'stagefs run'");
    return good;
}

int command_doctor(int argc, char **argv)
{
    static const char *const names[] = {"state", "state-root", "data", "cache-size", "io"};
    struct flag flags[COUNT(names) + 1] = {{0}};
    const struct flag *mount_flag;
    const struct settings *settings = settings_load(&mount_flag);
    const struct usage usage = {
        "doctor [options] DIR",
        "Says whether you can mount over DIR on this node, which I/O mode and cache you would\n"
        "get, and whether the state would outlive a job. Run it in a job, with the options that\n"
        "the job uses. It tries a mount in a temporary directory below DIR.",
        flags, 1, 1};

    for (; mount_flag->name; mount_flag++)
        for (size_t i = 0; i < COUNT(names); i++)
            if (!strcmp(mount_flag->name, names[i]))
                flags[i] = *mount_flag;
    auto_free char *path = absolute(options_parse(&usage, argc, argv)[0]);
    return examine(path, settings) ? EXIT_SUCCESS : EXIT_FAILURE;
}
