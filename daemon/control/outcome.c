#include "daemon/control/control.h"

#include <sys/param.h>

#include "util/cleanup.h"
#include "util/units.h"

bool outcome_ok(const json_t *outcome)
{
    return json_is_true(json_object_get(outcome, "ok"));
}

bool outcome_only_conflicts(const json_t *outcome)
{
    return outcome_ok(outcome) || !message_number(json_object_get(outcome, "kept"), "entries");
}

bool outcome_may_pass(const json_t *outcome)
{
    return json_is_true(json_object_get(outcome, "passing"));
}

json_t *outcome_new(void)
{
    return must(json_pack("{sb s[] si}", "ok", true, "failures", "failed", 0));
}

static bool is_conflict(const json_t *failure)
{
    return json_is_true(json_object_get(failure, "conflict"));
}

static void add_failed(json_t *outcome, int64_t count)
{
    json_object_set_new(outcome, "failed", json_integer(message_number(outcome, "failed") + count));
    json_object_set_new(outcome, "ok", json_false());
}

void outcome_add_conflicts(json_t *outcome, const json_t *other)
{
    json_t *failures = json_object_get(outcome, "failures"), *failure;
    const json_t *others = json_object_get(other, "failures");
    int64_t unlisted = message_number(other, "failed") - (int64_t)json_array_size(others);
    size_t index;

    json_array_foreach(others, index, failure)
    {
        bool skip = !is_conflict(failure);
        for (size_t i = 0; !skip && i < json_array_size(failures); i++)
            skip = json_equal(json_array_get(failures, i), failure);
        if (skip)
            continue;
        json_array_append_new(failures, json_deep_copy(failure));
        add_failed(outcome, 1);
    }
    /* After a barrier that has not ended, the next one has them again. */
    if (unlisted > 0 && outcome_only_conflicts(other))
        add_failed(outcome, unlisted);
}

void outcome_hand_over(json_t *outcome, bool unflushed)
{
    json_auto_t *conflicts = outcome_new();

    outcome_add_conflicts(conflicts, outcome);
    json_object_update(outcome, conflicts);
    json_object_set_new(outcome, "rescue", json_boolean(unflushed));
}

bool outcome_wants_rescue(const json_t *outcome)
{
    return json_is_true(json_object_get(outcome, "rescue"));
}

json_t *outcome_amount(struct stage_amount amount)
{
    return must(json_pack("{sIsI}", "entries", (json_int_t)amount.entries, "bytes",
                          (json_int_t)amount.bytes));
}

struct why outcome_describe(const json_t *amount)
{
    long long entries = message_number(amount, "entries");
    struct why text;

    why_set(&text, 0, "%lld change%s (%s)", entries, entries == 1 ? "" : "s",
            units_size(message_number(amount, "bytes")).text);
    return text;
}

/* Names up to `most` conflicts, or other failures, and returns how many. */
static int name_failures(const json_t *outcome, bool conflicts, int most)
{
    const json_t *failure;
    size_t index;
    int named = 0;

    json_array_foreach(json_object_get(outcome, "failures"), index, failure)
    {
        if (is_conflict(failure) != conflicts || named == most)
            continue;
        auto_free char *path = message_text(failure, "path");
        auto_free char *error = message_text(failure, "error");
        log_error("%s %s: %s", conflicts ? "conflict on" : "cannot flush",
                  path && *path ? path : ".", error);
        named++;
    }
    return named;
}

static void report_failures(const json_t *outcome)
{
    /* Neither kind may crowd the other out. */
    const json_t *failures = json_object_get(outcome, "failures");
    int conflicts = 0;

    for (size_t i = 0; i < json_array_size(failures); i++)
        conflicts += is_conflict(json_array_get(failures, i));
    int named = name_failures(outcome, false, MOST_NAMED - MIN(conflicts, MOST_NAMED / 2));
    named += name_failures(outcome, true, MOST_NAMED - named);
    long long more = message_number(outcome, "failed") - named;
    if (more > 0)
        log_error("and %lld more", more);
}

static void report_kept(const json_t *outcome)
{
    auto_free char *state = message_text(outcome, "state"), *host = message_text(outcome, "host");
    auto_free char *mountpoint = message_text(outcome, "mountpoint");
    auto_free char *archive = message_text(outcome, "archive");
    auto_free char *origin = message_text(outcome, "origin"), *quoted = advice_quote(mountpoint);
    const struct why kept = outcome_describe(json_object_get(outcome, "kept"));

    if (archive) {
        log_error("not delivered yet, but safe in %s: %s", archive, kept.text);
        log_error("once the cause is mended, %s", advice_deliver(origin).text);
        return;
    }
    writers_log(json_object_get(outcome, "writers"), LEVEL_ERROR);
    log_error("kept on %s, in the state %s: %s", host, state, kept.text);
    if (json_is_true(json_object_get(outcome, "outlived")))
        log_error("a process still has a file open, and writes to the state by passthrough; once "
                  "it has ended, %s",
                  advice_recover(state).text);
    else if (json_is_true(json_object_get(outcome, "ended")))
        log_error("mend the cause; then, %s", advice_recover(state).text);
    else
        log_error("mend the cause, then run 'stagefs sync %s'; or if the mount has ended by then, "
                  "%s",
                  quoted, advice_recover(state).text);
}

void outcome_report(const json_t *outcome)
{
    const long long failed = message_number(outcome, "failed");
    const bool keeps =
        !outcome_wants_rescue(outcome) &&
        (!outcome_only_conflicts(outcome) || json_is_true(json_object_get(outcome, "unflushed")));

    if (outcome_ok(outcome))
        return;
    if (failed <= MOST_NAMED)
        report_failures(outcome);
    if (keeps)
        report_kept(outcome);
    else if (failed > MOST_NAMED)
        log_error("%lld conflicts, in which nothing was lost: where both sides wrote a file, ours "
                  "is beside it as NAME.conflict-HOST-N; compare the two, and keep one",
                  failed);
    if (failed > MOST_NAMED)
        report_failures(outcome);
}
