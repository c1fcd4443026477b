#include "daemon/control/control.h"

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

void outcome_add_conflicts(json_t *outcome, const json_t *other)
{
    json_t *failures = json_object_get(outcome, "failures"), *failure;
    size_t index;

    json_array_foreach(json_object_get(other, "failures"), index, failure)
    {
        bool skip = !json_is_true(json_object_get(failure, "conflict"));
        for (size_t i = 0; !skip && i < json_array_size(failures); i++)
            skip = json_equal(json_array_get(failures, i), failure);
        if (skip)
            continue;
        json_array_append_new(failures, json_deep_copy(failure));
        json_object_set_new(outcome, "failed", json_integer(message_number(outcome, "failed") + 1));
        json_object_set_new(outcome, "ok", json_false());
    }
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

void outcome_report(const json_t *outcome)
{
    const json_t *failures = json_object_get(outcome, "failures"), *failure;
    const json_t *kept = json_object_get(outcome, "kept");
    size_t index;

    if (outcome_ok(outcome))
        return;
    json_array_foreach(failures, index, failure)
    {
        auto_free char *path = message_text(failure, "path");
        auto_free char *error = message_text(failure, "error");
        log_error("%s %s: %s",
                  json_is_true(json_object_get(failure, "conflict")) ? "conflict on"
                                                                     : "cannot flush",
                  path && *path ? path : ".", error);
    }
    long long more = message_number(outcome, "failed") - (long long)json_array_size(failures);
    if (more > 0)
        log_error("and %lld more", more);
    if (outcome_only_conflicts(outcome) && !json_is_true(json_object_get(outcome, "unflushed")))
        return;

    auto_free char *state = message_text(outcome, "state"), *host = message_text(outcome, "host");
    auto_free char *mountpoint = message_text(outcome, "mountpoint");
    auto_free char *quoted = advice_quote(mountpoint);
    writers_log(json_object_get(outcome, "writers"), LEVEL_ERROR);
    log_error("kept on %s, in the state %s: %s", host, state, outcome_describe(kept).text);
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
