#include "daemon/state/state.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "daemon/control/control.h"
#include "daemon/host/host.h"
#include "util/cleanup.h"
#include "util/text.h"

/* A damaged tree may hold a loop. */
#define MOST_CPU_SECONDS 600

/* The child's end of the socket. */
static int to_parent;

static void report_damage(const char *what)
{
    json_t *message =
        json_pack("{so}", "error", json_sprintf("its namespace cannot be read: %s", what));

    _exit(control_write(to_parent, message) < 0);
}

static json_t *look_inside(const struct state *state, const char *path, inspect_fn *look,
                           void *context)
{
    struct state *opened = NULL;
    struct rules *rules = NULL;
    struct stage *stage;
    struct why why;

    cache_on_damage(report_damage);
    signal(SIGSEGV, SIG_DFL);
    signal(SIGBUS, SIG_DFL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    setrlimit(RLIMIT_CPU, &(struct rlimit){MOST_CPU_SECONDS, MOST_CPU_SECONDS});
    if (!state &&
        (account_become_owner(path, &why) < 0 || state_open(path, false, &opened, &why) < 0))
        return json_pack("{so}", "error", text_json(why.text));
    state = state ? state : opened;
    /* Without its rules, a state's files can still be copied out. */
    state_rules(state, &rules, &why);
    struct stage_config config = {
        .state = state->path, .data = state->data, .rules = rules, .xattrs = true};
    if (stage_open(&config, &stage, &why) < 0)
        return json_pack("{so}", "error", text_json(why.text));
    return look(stage, context);
}

static int inspect(const struct state *state, const char *path, inspect_fn *look, void *context,
                   json_t **result, struct why *why)
{
    json_auto_t *message = NULL;
    int ends[2], status = 0;

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return why_set(why, -errno, "cannot make a socket: %m");
    pid_t child = fork();
    if (!child) {
        to_parent = ends[1];
        _exit(control_write(to_parent, look_inside(state, path, look, context)) < 0);
    }
    close(ends[1]);
    int rc = control_read(ends[0], CONTROL_REPLY_LIMIT, &message);
    close(ends[0]);
    if (child < 0)
        return why_set(why, -EAGAIN, "cannot start a process; raise 'ulimit -u'");
    TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    if (rc < 0)
        return why_set(why, -EUCLEAN, "its namespace cannot be read (%s)",
                       WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : strerror(-rc));
    auto_free char *error = message_text(message, "error");
    if (error)
        return why_set(why, -EUCLEAN, "%s", error);
    *result = TAKE(message);
    return 0;
}

int inspect_state(const struct state *state, inspect_fn *look, void *context, json_t **result,
                  struct why *why)
{
    return inspect(state, NULL, look, context, result, why);
}

int inspect_path(const char *path, inspect_fn *look, void *context, json_t **result,
                 struct why *why)
{
    return inspect(NULL, path, look, context, result, why);
}

static json_t *list_faults(struct stage *stage, void *context)
{
    return json_pack("{so}", "list", stage_verify(stage));
}

/* A daemon must be able to write or replace these, where they exist. */
static void check_writable(const struct state *state, json_t *faults)
{
    static const char *const names[] = {"namespace.mdb", "control", STATE_DRAFT};
    struct stat st;

    for (size_t i = 0; i < COUNT(names); i++) {
        auto_free char *path = path_join(state->path, names[i]);
        if (!lstat(path, &st) &&
            (S_ISDIR(st.st_mode) || (S_ISREG(st.st_mode) && euidaccess(path, W_OK) < 0)))
            json_array_append_new(faults,
                                  json_sprintf("its file '%s' cannot be written", names[i]));
    }
}

int inspect_faults(const struct state *state, json_t **faults, struct why *why)
{
    json_auto_t *found = must(json_array()), *verified = NULL;
    struct why cause;

    if (!state->identity)
        json_array_append_new(found, json_string("its identity file is missing or unreadable"));
    int rc = inspect_state(state, list_faults, NULL, &verified, &cause);
    if (rc < 0 && rc != -EUCLEAN)
        return why_set(why, rc, "%s", cause.text);
    if (rc < 0)
        json_array_append_new(found, text_json(cause.text));
    json_array_extend(found, json_object_get(verified, "list"));
    check_writable(state, found);
    *faults = TAKE(found);
    return 0;
}

int inspect_sound(const struct state *state, struct why *why)
{
    auto_free char *quoted = advice_quote(state->path);
    json_auto_t *faults = NULL;
    int rc = inspect_faults(state, &faults, why);

    if (rc < 0 || !json_array_size(faults))
        return rc;
    auto_free char *first = text_unescape(json_string_value(json_array_get(faults, 0)));
    return why_set(why, -EUCLEAN,
                   "the state %s is damaged: %s; it is kept: on %s, save its files with 'stagefs "
                   "check --state %s --copy-to DIR', then remove it",
                   state->path, first, advice_host(), quoted);
}
