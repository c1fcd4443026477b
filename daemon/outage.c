/* Flushing through an outage. A barrier retries each of its files every second, and gives up after
 * a while. From then on the files back off, and a barrier over just one finds the outage's end.
 */
#include "daemon/control/control.h"
#include "daemon/internal.h"
#include "util/cleanup.h"
#include "util/text.h"

/* Lasting errors are listed first, and a directory would bring in all that is below it. */
static char *choose_probe(const json_t *outcome)
{
    const json_t *failure;
    char *probe = NULL;
    size_t index;

    json_array_foreach(json_object_get(outcome, "failures"), index, failure)
    {
        auto_free char *path = message_text(failure, "path");
        if (!path || json_is_true(json_object_get(failure, "conflict")) ||
            (probe && path_within(probe, path)))
            continue;
        free(probe);
        probe = TAKE(path);
    }
    return probe;
}

json_t *outage_outlast(const char *path, const struct outage_rounds *rounds, void *context)
{
    json_auto_t *earlier = outcome_new();
    auto_free char *probe = NULL;

    for (;;) {
        json_auto_t *outcome = rounds->flush(context, probe ?: path);
        bool again = outcome_may_pass(outcome) && rounds->go_on(context, outcome);
        if (!again && !probe) {
            outcome_add_conflicts(outcome, earlier);
            return TAKE(outcome);
        }
        outcome_add_conflicts(earlier, outcome);
        if (!again)
            free(TAKE(probe));
        else if (!probe)
            probe = choose_probe(outcome);
    }
}
