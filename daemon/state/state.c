#include "daemon/state/state.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "daemon/control/control.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

/* A daemon that was just killed or unmounted holds its lock a moment longer. */
#define LOCK_TIMEOUT (2 * SECOND)
#define LOCK_PAUSE_US 5000

/* What the identity is renamed to while the state is removed, so that a kill is not damage. */
#define SPENT "spent"
#define MOST_DEVICES 16
#define DATA_PREFIX "stagefs-"

static const char *const own_files[] = {
    "namespace.mdb", "namespace.mdb-lock", "bodies",      "profile",   "rules", "rule-lines",
    "control",       STATE_RESCUED,        STATE_STANDBY, STATE_DRAFT, SPENT};

static bool holds(const char *directory, const char *name)
{
    auto_free char *path = path_join(directory, name);
    struct stat st;

    return !lstat(path, &st);
}

static bool is_empty(const char *path)
{
    static const char *const ignored[] = {".", "..", "lost+found"};
    DIR *directory = opendir(path);
    bool empty = true;

    for (const struct dirent *entry; directory && empty && (entry = readdir(directory));) {
        empty = false;
        for (size_t i = 0; i < COUNT(ignored); i++)
            empty |= !strcmp(entry->d_name, ignored[i]);
    }
    if (directory)
        closedir(directory);
    return empty;
}

static int keep_file(const struct state *state, const char *name, const char *bytes, size_t size,
                     struct why *why)
{
    auto_free char *draft = path_join(state->path, STATE_DRAFT),
                   *path = path_join(state->path, name);
    auto_close int fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
    auto_free char *old = NULL;
    size_t old_size;
    int rc = fd < 0 ? -errno : 0;

    /* A state on a full filesystem must still open, so what is already there is not rewritten. */
    if (!file_load(path, size, &old, &old_size) && old_size == size && !memcmp(old, bytes, size)) {
        unlink(draft);
        return 0;
    }
    if (!rc)
        rc = file_write_at(fd, bytes, size, 0);
    if (!rc && rename(draft, path) < 0)
        rc = -errno;
    if (rc < 0)
        return why_set(why, rc, "cannot write %s: %s; free some space, or choose another --state",
                       path, strerror(-rc));
    return 0;
}

int state_identity(const char *path, json_t **identity, struct why *why)
{
    auto_free char *file = path_join(path, "identity"), *text = NULL;
    struct stat st;
    /* Root reads the identities of others, which must lead neither elsewhere nor to a pipe. */
    auto_close int fd = open(file, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    int rc = fd < 0 || fstat(fd, &st) < 0 ? -errno : S_ISREG(st.st_mode) ? 0 : -EINVAL;
    auto_free char *opened = text_format("/proc/self/fd/%d", fd);

    if (!rc)
        rc = file_load(opened, MIB, &text, NULL);
    if (rc < 0)
        return why_set(why, rc, "cannot read %s: %s", file, strerror(-rc));
    json_auto_t *read = json_loads(text, 0, NULL);
    int64_t format = message_number(read, "format");
    if (format > STATE_FORMAT)
        return why_set(why, -EPROTONOSUPPORT,
                       "the state %s has format %lld, newer than this program's %d; it is kept: "
                       "use the stagefs that wrote it",
                       path, (long long)format, STATE_FORMAT);
    const char *origin, *mountpoint, *data;
    if (format < 1 || json_unpack(read, "{ssssss}", "origin", &origin, "mountpoint", &mountpoint,
                                  "data", &data) < 0)
        return why_set(why, -EUCLEAN, "%s cannot be understood", file);
    *identity = TAKE(read);
    return 0;
}

pid_t state_holder(const char *path)
{
    auto_free char *file = path_join(path, STATE_LOCK);
    auto_close int fd = open(file, O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
    struct flock lock = {.l_type = F_WRLCK};

    if (fd < 0 || fcntl(fd, F_GETLK, &lock) < 0)
        return -errno;
    return lock.l_type == F_UNLCK ? -ESRCH : lock.l_pid;
}

static int check_directory(struct state *state, bool create, struct why *why)
{
    const char *path = state->path;
    struct stat st;

    state->made |= create && !mkdir(path, 0700);
    if ((create && !state->made && errno != EEXIST) || lstat(path, &st) < 0)
        return why_set(why, -errno, "cannot %s the state %s: %m; %s", create ? "make" : "find",
                       path,
                       create ? "give --state a directory that you may create"
                              : "'stagefs list' shows the states on this node");
    if (!S_ISDIR(st.st_mode))
        return why_set(why, -ENOTDIR, "the state %s is not a directory; choose another --state",
                       path);
    if (st.st_uid != geteuid())
        return why_set(why, -EACCES,
                       "the state %s belongs to another user (uid %u); choose another --state",
                       path, st.st_uid);
    bool known = holds(path, "namespace.mdb") || holds(path, STATE_LOCK);
    if (!known && !create)
        return why_set(why, -ENOENT, "%s holds no state; 'stagefs list' shows the states", path);
    if (!known && !is_empty(path))
        return why_set(why, -ENOTEMPTY,
                       "%s holds other files; give --state a new or empty directory", path);
    if ((st.st_mode & 07777) != 0700 && chmod(path, 0700) < 0)
        return why_set(why, -errno, "cannot make the state %s private: %m", path);
    return 0;
}

/* -EAGAIN if the state's last user removed it meanwhile. */
static int take_lock(struct state *state, struct why *why)
{
    auto_free char *file = path_join(state->path, STATE_LOCK);
    auto_close int fd = open(file, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    struct flock lock = {.l_type = F_WRLCK};
    struct stat st;

    if (fd >= 0 && !fcntl(fd, F_SETLK, &lock)) {
        if (fstat(fd, &st) < 0 || !st.st_nlink)
            return why_set(why, -EAGAIN, "the state %s was removed; try again", state->path);
        state->lock = TAKE_FD(fd);
        return 0;
    }
    if (fd < 0 || (errno != EAGAIN && errno != EACCES))
        return why_set(why, errno == ENOENT ? -EAGAIN : -errno,
                       "cannot lock %s: %m; put --state on a local filesystem", file);
    fcntl(fd, F_GETLK, &lock);
    return why_set(why, -EBUSY,
                   "the state %s is in use by process %d; unmount that mount, let its flush "
                   "finish, or choose another --state",
                   state->path, lock.l_pid);
}

static void remove_own_files(const struct state *state, const json_t *identity)
{
    auto_free char *data = message_text(identity, "data");

    if (data && !strncmp(path_name(data), DATA_PREFIX, strlen(DATA_PREFIX)))
        file_remove_tree(data);
    for (size_t i = 0; i < COUNT(own_files); i++) {
        auto_free char *path = path_join(state->path, own_files[i]);
        file_remove_tree(path);
    }
}

static int read_identity(struct state *state, struct why *why)
{
    auto_free char *spent = path_join(state->path, SPENT);

    if (!holds(state->path, "identity") && holds(state->path, SPENT)) {
        json_auto_t *last = json_load_file(spent, 0, NULL);
        remove_own_files(state, last);
    }
    int rc = state_identity(state->path, &state->identity, why);
    if (rc == -EPROTONOSUPPORT)
        return rc;
    auto_free char *data = message_text(state->identity, "data");
    state->data = must(strdup(data && *data ? data : state->path));
    state->made |= json_is_true(json_object_get(state->identity, "made"));
    return 0;
}

int state_open(const char *path, bool create, struct state **opened, struct why *why)
{
    auto_state struct state *state = NEW(struct state);
    int64_t deadline = clock_now() + LOCK_TIMEOUT;
    int rc;

    state->path = must(strdup(path));
    state->lock = -1;
    for (;; usleep(LOCK_PAUSE_US)) {
        rc = check_directory(state, create, why);
        if (!rc)
            rc = take_lock(state, why);
        if ((rc != -EBUSY && rc != -EAGAIN) || clock_now() > deadline)
            break;
    }
    if (!rc)
        rc = read_identity(state, why);
    if (!rc)
        *opened = TAKE(state);
    return rc;
}

void state_close(struct state *state)
{
    if (!state)
        return;
    cleanup_close(&state->lock);
    json_decref(state->identity);
    free(state->data);
    free(state->path);
    free(state);
}

bool state_used(const struct state *state)
{
    auto_free char *bodies = path_join(state->data, "bodies");

    return holds(state->path, "namespace.mdb") || !is_empty(bodies);
}

static char *boot_id(void)
{
    char *id;

    if (file_load("/proc/sys/kernel/random/boot_id", KIB, &id, NULL) < 0)
        return must(strdup(""));
    id[strcspn(id, "\n")] = 0;
    return id;
}

int state_check_boot(const struct state *state, struct why *why)
{
    auto_free char *then = message_text(state->identity, "boot_id"), *now = boot_id();
    auto_free char *quoted = advice_quote(state->path);

    if (then && !strcmp(then, now))
        return 0;
    return why_set(why, -ESTALE,
                   "the state %s was written before a reboot, or on another node, so its files may "
                   "be torn; it is kept: look at them with 'stagefs check --state %s --copy-to "
                   "DIR', then flush them with 'stagefs recover --trust --state %s'",
                   state->path, quoted, quoted);
}

/* Many mounts may share one --data, so each gets a directory of its own there. */
static int make_data(struct state *state, const char *parent, struct why *why)
{
    auto_free char *data = text_format("%s/" DATA_PREFIX "%u-XXXXXX", parent, geteuid());

    if ((mkdir(parent, 0700) < 0 && errno != EEXIST) || !mkdtemp(data))
        return why_set(why, -errno,
                       "cannot keep file bodies in %s: %m; give --data a directory that you may "
                       "write",
                       parent);
    free(state->data);
    state->data = TAKE(data);
    return 0;
}

static json_t *text_or_null(const char *text)
{
    return text ? text_json(text) : NULL;
}

static int keep_identity(const struct state *state, struct why *why)
{
    auto_free char *text = must(json_dumps(state->identity, JSON_INDENT(2)));

    return keep_file(state, "identity", text, strlen(text), why);
}

/* Two jobs on one host can have one path for their states, each in a namespace of its own. */
static json_int_t tag_after(const json_t *earlier)
{
    uint64_t tag = (uint64_t)json_integer_value(json_object_get(earlier, "tag"));

    if (!tag && getrandom(&tag, sizeof tag, 0) < 0)
        abort();
    return (json_int_t)(tag & INT64_MAX);
}

int state_claim(struct state *state, const struct settings *settings, const char *origin,
                struct why *why)
{
    auto_free char *before = message_text(state->identity, "origin"), *boot = boot_id();
    auto_free char *quoted = advice_quote(state->path);
    int rc = 0;

    if (state_used(state) && before && strcmp(before, origin) != 0)
        return why_set(why, -EXDEV,
                       "the state %s belongs to another origin, %s; choose another --state, or "
                       "finish its flush with 'stagefs recover --state %s'",
                       state->path, before, quoted);
    if (!state_used(state)) {
        remove_own_files(state, state->identity);
        free(state->data);
        state->data = must(strdup(state->path));
        if (settings->data && strcmp(settings->data, state->path) != 0)
            rc = make_data(state, settings->data, why);
    }
    if (rc < 0)
        return rc;
    json_auto_t *earlier = state->identity;
    state->identity = must(
        json_pack("{si so so sI ss so so sb sb sI so* so* so* so*}", "format", STATE_FORMAT,
                  "origin", text_json(origin), "mountpoint", text_json(settings->mountpoint), "uid",
                  (json_int_t)geteuid(), "boot_id", boot, "host", text_json(advice_host()), "data",
                  text_json(strcmp(state->data, state->path) ? state->data : ""), "made",
                  state->made, "xattrs", settings->xattrs, "cache_size",
                  (json_int_t)settings->cache_size, "inputs", text_or_null(settings->remote.inputs),
                  "ca_file", text_or_null(settings->remote.ca_file), "token_file",
                  text_or_null(settings->remote.token_file), "job", text_or_null(settings->job)));
    if (settings->remote.inputs && settings->remote.inputs_base)
        json_object_set_new(state->identity, "inputs_base",
                            text_json(settings->remote.inputs_base));
    json_object_set_new(state->identity, "tag", json_integer(tag_after(earlier)));
    if (json_is_array(json_object_get(earlier, "devices")))
        json_object_set(state->identity, "devices", json_object_get(earlier, "devices"));
    return keep_identity(state, why);
}

void state_note_device(struct state *state, dev_t device)
{
    json_t *devices = json_incref(json_object_get(state->identity, "devices")) ?: json_array();
    struct why why;

    if (json_array_size(devices) >= MOST_DEVICES)
        json_array_remove(devices, 0);
    json_array_append_new(devices, json_integer((json_int_t)device));
    json_object_set_new(state->identity, "devices", devices);
    if (keep_identity(state, &why) < 0)
        log_info("%s", why.text);
}

void state_recall(const struct state *state, struct settings *settings)
{
    const json_t *identity = state->identity;
    struct origin_options *remote = &settings->remote;

    settings->origin = message_text(identity, "origin");
    settings->mountpoint = message_text(identity, "mountpoint");
    settings->job = message_text(identity, "job");
    settings->xattrs = json_is_true(json_object_get(identity, "xattrs"));
    settings->cache_size = message_number(identity, "cache_size");
    remote->mountpoint = NULL; /* nothing is mounted, also where a new mount has asked for this */
    remote->inputs_base = message_text(identity, "inputs_base") ?: remote->inputs_base;
    if (!remote->inputs)
        remote->inputs = message_text(identity, "inputs");
    if (!remote->ca_file)
        remote->ca_file = message_text(identity, "ca_file");
    if (!remote->token_file)
        remote->token_file = message_text(identity, "token_file");
}

/* An earlier release's state has no such file, and may have no room for one. */
static int keep_rule_lines(const struct state *state, const char *lines, struct why *why)
{
    return *lines || holds(state->path, "rule-lines")
               ? keep_file(state, "rule-lines", lines, strlen(lines), why)
               : 0;
}

int state_keep_rules(const struct state *state, const struct settings *settings,
                     struct rules **rules, struct why *why)
{
    auto_free char *text = NULL, *profile = NULL;
    size_t size = 0;
    int rc = rules_add_profiles(rules, settings->profile, &profile, why);

    if (!rc && settings->rules) {
        rc = rules_read(settings->rules, &text, &size, why);
        if (!rc)
            rc = rules_add(rules, settings->rules, text, size, why);
    }
    const char *lines = settings->rule_lines ?: "";
    if (!rc && *lines)
        rc = rules_add(rules, "--rule", lines, strlen(lines), why);
    if (rc)
        return rc;
    rules_warn(*rules);
    rc = keep_rule_lines(state, lines, why);
    if (!rc)
        rc = keep_file(state, "profile", profile, strlen(profile), why);
    return rc ? rc : keep_file(state, "rules", text ? text : "", size, why);
}

int state_rules(const struct state *state, struct rules **rules, struct why *why)
{
    static const char *const names[] = {"profile", "rules", "rule-lines"};
    const size_t count = COUNT(names) - !holds(state->path, "rule-lines");

    for (size_t i = 0; i < count; i++) {
        auto_free char *path = path_join(state->path, names[i]), *text = NULL;
        size_t size;
        int rc = rules_read(path, &text, &size, why);
        if (!rc)
            rc = rules_add(rules, path, text, size, why);
        if (rc < 0)
            return rc;
    }
    return 0;
}

void state_remove(struct state *state)
{
    auto_free char *identity = path_join(state->path, "identity");
    auto_free char *spent = path_join(state->path, SPENT),
                   *lock = path_join(state->path, STATE_LOCK);

    if (rename(identity, spent) < 0 && errno != ENOENT)
        return;
    remove_own_files(state, state->identity);
    unlink(lock);
    if (state->made)
        rmdir(state->path);
}
