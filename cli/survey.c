#include "cli/survey.h"

#include <errno.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "daemon/control/control.h"
#include "daemon/state/state.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

/* For all the daemons together that are frozen or stuck. */
#define ANSWER_TIMEOUT (5 * SECOND)
/* An answer that has come by then may be longer than the socket holds. */
#define LEAST_TIMEOUT (20 * MILLISECOND)

static bool is_stopped(pid_t pid)
{
    auto_free char *path = text_format("/proc/%d/status", pid), *text = NULL;

    return pid > 0 && !file_load(path, MIB, &text, NULL) && strstr(text, "\nState:\tT");
}

/* Returns the socket on which the answer will come, or an error. */
static int send_question(const char *state)
{
    int fd = is_stopped(state_holder(state)) ? -EAGAIN : control_connect_now(state);

    if (fd >= 0)
        control_write(fd, json_pack("{ss}", "request", "status"));
    return fd;
}

static json_t *read_answer(int fd, int64_t deadline)
{
    json_auto_t *status = NULL;
    int64_t left = deadline - clock_now();

    control_set_timeout(fd, MAX(left, LEAST_TIMEOUT));
    control_read(fd, CONTROL_REPLY_LIMIT, &status);
    return json_object_get(status, "pid") ? TAKE(status) : NULL;
}

static json_t *count_pending(struct stage *stage, void *context)
{
    return json_pack("{so}", "pending", outcome_amount(stage_unflushed(stage)));
}

static json_t *read_dead(const char *state)
{
    json_auto_t *found = NULL;

    if (state_holder(state) == -ESRCH)
        inspect_path(state, count_pending, NULL, &found, NULL);
    return must(json_pack("{sO*}", "pending", json_object_get(found, "pending")));
}

json_t *survey_mounts(const json_t *mounts)
{
    size_t count = json_array_size(mounts);
    auto_free int *sockets = must(calloc(count + 1, sizeof *sockets));
    json_t *statuses = must(json_array());
    struct rlimit files;

    if (!getrlimit(RLIMIT_NOFILE, &files))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    for (size_t i = 0; i < count; i++) {
        auto_free char *state = message_text(json_array_get(mounts, i), "state");
        sockets[i] = send_question(state);
    }
    int64_t deadline = clock_now() + ANSWER_TIMEOUT;
    for (size_t i = 0; i < count; i++) {
        auto_close int fd = sockets[i];
        json_array_append_new(statuses, (fd < 0 ? NULL : read_answer(fd, deadline)) ?: json_null());
    }
    /* The reader of a dead state runs as its owner, so the others' sockets are closed first. */
    for (size_t i = 0; i < count; i++) {
        json_t *mount = json_array_get(mounts, i);
        auto_free char *state = message_text(mount, "state");
        if (json_is_null(json_array_get(statuses, i)))
            json_array_set_new(statuses, i, read_dead(state));
        json_object_update(json_array_get(statuses, i), mount);
    }
    return statuses;
}
