/* The barriers of a Slurm job. They run in the job's own processes and time, where Slurm can kill
 * them, and where a failure becomes the exit status of a task.
 */
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "cli/commands.h"
#include "cli/flush.h"
#include "cli/keeper.h"
#include "cli/options.h"
#include "cli/record.h"
#include "cli/relay.h"
#include "cli/slurm.h"
#include "daemon/control/control.h"
#include "util/cleanup.h"
#include "util/descriptors.h"
#include "util/text.h"
#include "util/units.h"

/* Progress is judged this many times in a stall's timeout. */
#define ROUNDS 4
/* After SIGTERM the epilog does better, since it can write a rescue archive. */
#define FLUSH_AFTER_TERM (2 * SECOND)

enum watched {
    WATCHED_TASK,   /* of a step: its own changes are flushed */
    WATCHED_SCRIPT, /* all changes are, on every node */
    WATCHED_LAST,   /* that barrier's task on one node */
};

static struct {
    const char *record, *srun;
    char *state;
    int64_t stall_timeout;
    int control;
    int status;       /* the task's */
    bool terminated;  /* SIGTERM came while it ran */
    int64_t leave_at; /* when to leave the flush to the epilog, or 0 */
} job;

#define FLAG_STALL_TIMEOUT                                                                         \
    FLAG_DURATION("stall-timeout", &job.stall_timeout, "Give up on a flush that stalls this long")

static int connect_daemon(const struct usage *usage, int argc, char **argv, struct why *why)
{
    job.record = options_parse(usage, argc, argv)[0];
    job.state = record_link(job.record, RECORD_STATE);
    if (!job.state)
        return why_set(why, -ENOENT, "the job has no mount on %s", advice_host());
    job.control = control_connect(job.state, why);
    return job.control < 0 ? job.control : 0;
}

static int ask(const char *name, json_t **reply, struct why *why)
{
    json_auto_t *ignored = NULL;

    return control_call(job.control, json_pack("{ss}", "request", name), NULL, reply ?: &ignored,
                        why);
}

struct progress {
    int64_t pending, written;
};

/* Bytes that are sent again after an error are no progress. */
static bool progressed(struct progress *progress)
{
    json_auto_t *status = NULL;

    ask("status", &status, NULL);
    struct progress before = *progress;
    progress->pending = message_number(json_object_get(status, "pending"), "entries");
    progress->written = message_number(json_object_get(status, "sent"), "bytes_written");
    return progress->pending < before.pending ||
           (progress->written > before.written &&
            !message_number(json_object_get(status, "counts"), "failed"));
}

static void leave_if_ended(void)
{
    if (!job.leave_at && (relay_take(SIGTERM) || relay_take(SIGINT)))
        job.leave_at = clock_now() + FLUSH_AFTER_TERM;
    if (!job.leave_at || clock_now() < job.leave_at)
        return;
    log_error("not all files have arrived yet; %s goes on with their flush", advice_host());
    record_set_note(job.record, RECORD_FAILED, "yes");
    keeper_exit_as(job.status, false);
}

/* Whether a barrier was cut short, or met an outage. */
static bool worth_repeating(const json_t *outcome, int64_t began, int64_t timeout)
{
    return !outcome_only_conflicts(outcome) &&
           (outcome_may_pass(outcome) || clock_now() - began >= timeout);
}

/* Makes the barrier `name`, and goes on for as long as the origin keeps taking files. */
static bool flush(const char *name)
{
    json_auto_t *outcome = NULL, *conflicts = outcome_new();
    int64_t timeout = job.stall_timeout / ROUNDS;
    struct progress progress = {0};
    struct why why;
    int rc, stalled = 0;

    for (bool first = true;; first = false, name = "sync") {
        json_t *request = flush_request(name, timeout);
        int64_t began = clock_now();
        json_object_set_new(request, "persist", json_true());
        json_decref(TAKE(outcome));
        rc = flush_await(job.control, request, leave_if_ended, &outcome, &why);
        outcome_add_conflicts(conflicts, outcome);
        if (!outcome_ok(conflicts))
            record_set_note(job.record, RECORD_CONFLICTS, "yes");
        if (rc || !worth_repeating(outcome, began, timeout))
            break;
        stalled = progressed(&progress) && !first ? 0 : stalled + 1;
        if (stalled == ROUNDS)
            break;
    }
    if (!rc)
        outcome_add_conflicts(outcome, conflicts);
    if (rc || !outcome_only_conflicts(outcome))
        record_set_note(job.record, RECORD_FAILED, "yes");
    else if (!strcmp(name, "sync"))
        record_set_note(job.record, RECORD_FAILED, "");
    if (stalled == ROUNDS)
        log_error("the origin has taken nothing for %s", units_duration(job.stall_timeout).text);
    return flush_report(rc, outcome, job.state, &why);
}

/* The script may have ignored the status of the step that met it. */
static bool had_no_conflict(void)
{
    auto_free char *conflicts = record_note(job.record, RECORD_CONFLICTS);

    if (conflicts)
        log_error("a file from %s was in conflict, so it is not under its own name", advice_host());
    return !conflicts;
}

/* Nodes do not talk to each other, so a last step asks them all. */
static bool flush_other_nodes(void)
{
    char *command[] = {(char *)job.srun,
                       "--job-name=stagefs",
                       "--overlap",
                       "--ntasks-per-node=1",
                       "--mpi=none",
                       "--gres=none",
                       "--chdir=/",
                       "--input=none",
                       "--export=ALL",
                       "--kill-on-bad-exit=0",
                       "--wait=0",
                       "/bin/true",
                       NULL};
    sigset_t none;
    int status;

    if (!strcmp(getenv("SLURM_JOB_NUM_NODES") ?: "", "1"))
        return true;
    pid_t child = fork();
    if (!child) {
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
        setenv(JOB_LAST_STEP_VARIABLE, "1", 1);
        execvp(command[0], command);
        log_error("cannot run %s: %m; set srun= in plugstack.conf", command[0]);
        _exit(EXIT_FAILURE);
    }
    if (child > 0 && waitpid(child, &status, 0) == child && !status)
        return true;
    log_error("not every node of the job has confirmed that its files arrived");
    return false;
}

static bool flush_watched(enum watched role)
{
    if (job.terminated && job.status)
        job.leave_at = clock_now() + FLUSH_AFTER_TERM;
    if (!flush("end"))
        return false;
    if (role == WATCHED_TASK)
        return true;
    /* After a failure of the script nothing depends on the other nodes, and their epilogs flush. */
    return flush("sync") && had_no_conflict() &&
           (role == WATCHED_LAST || job.status || flush_other_nodes());
}

static void hurry(void)
{
    job.terminated = true;
    ask("hurry", NULL, NULL);
}

int slurm_watch(int argc, char **argv)
{
    unsigned role = WATCHED_TASK;
    uint64_t task = 0, gate = 0;
    const struct flag flags[] = {
        FLAG_CHOICE("role", "task|script|last", &role, "What the task is"),
        FLAG_NUMBER("pid", &task, "The task, which is a child"),
        FLAG_NUMBER("gate", &gate, "The task waits for a byte from this descriptor"),
        FLAG_TEXT("srun", "PROGRAM", &job.srun, "Slurm's srun"),
        FLAG_STALL_TIMEOUT,
        {0}};
    const struct usage usage = {"watch [options] RECORD", "For the Slurm plugin.", flags, 1, 1};
    const char *output = getenv(JOB_OUTPUT_VARIABLE);
    struct why why;
    sigset_t all;

    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    /* The task's orphans stay part of it. */
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    signal(SIGCHLD, SIG_DFL);
    if (connect_daemon(&usage, argc, argv, &why) < 0 || ask("begin", NULL, &why) < 0)
        return fail(&why);
    if (output)
        record_set_note(job.record, RECORD_OUTPUT, output);
    if (chdir("/") < 0 || write((int)gate, "", 1) < 0)
        return EXIT_FAILURE;
    descriptors_close_all(job.control);
    descriptors_silence(false);
    job.status = relay_signals((pid_t)task, hurry);
    /* Those that came with the task's end are not news. */
    job.terminated |= relay_take(SIGTERM) | relay_take(SIGINT);
    keeper_exit_as(job.status, flush_watched(role));
}

int slurm_launch(int argc, char **argv)
{
    const struct flag flags[] = {FLAG_STALL_TIMEOUT, {0}};
    const struct usage usage = {"launch [options] RECORD", "For the Slurm plugin.", flags, 1, 1};
    struct why why;

    if (connect_daemon(&usage, argc, argv, &why) < 0)
        fail(&why);
    else if (flush("sync"))
        return EXIT_SUCCESS;
    log_error("nothing is started, since other nodes would not see what this one has written");
    return EXIT_UNFLUSHED;
}

int slurm_return(int argc, char **argv)
{
    const struct flag flags[] = {FLAG_STALL_TIMEOUT, {0}};
    const struct usage usage = {"return [options] RECORD", "For the Slurm plugin.", flags, 1, 1};

    /* Without a daemon there is nothing stale, and the next barrier says so. */
    return connect_daemon(&usage, argc, argv, NULL) || ask("renew", NULL, NULL) ? EXIT_FAILURE
                                                                                : EXIT_SUCCESS;
}
