#include "daemon/state/state.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "daemon/control/control.h"
#include "daemon/host/host.h"
#include "util/cleanup.h"
#include "util/text.h"

/* A damaged tree may hold a loop. */
#define MOST_CPU_SECONDS 600

static json_t *look_inside(const struct state *state, const char *path, inspect_fn *look,
                           void *context)
{
    struct state *opened = NULL;
    struct rules *rules = NULL;
    struct stage *stage;
    struct why why;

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
    if (!child)
        _exit(control_write(ends[1], look_inside(state, path, look, context)) < 0);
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

static json_t *first_fault(struct stage *stage, void *context)
{
    json_auto_t *faults = stage_verify(stage);

    return json_pack("{sO*}", "error", json_array_get(faults, 0));
}

int inspect_sound(const struct state *state, struct why *why)
{
    auto_free char *quoted = advice_quote(state->path);
    json_auto_t *result = NULL;
    int rc = state->identity ? inspect_state(state, first_fault, NULL, &result, why)
                             : why_set(why, -EUCLEAN, "its identity file is missing or unreadable");

    if (rc != -EUCLEAN)
        return rc;
    return why_set(why, rc,
                   "the state %s is damaged: %s; it is kept: on %s, save its files with 'stagefs "
                   "check --state %s --copy-to DIR', then remove it",
                   state->path, why->text, advice_host(), quoted);
}
