/* A trial's result as a table for people. */
#include <stdio.h>

#include "bench/bench.h"

static double number(json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

/* The last column says how many times better stagefs did. */
static void row(const char *label, int decimals, double direct, double staged, bool more_is_better)
{
    double above = more_is_better ? staged : direct, below = more_is_better ? direct : staged;

    printf("%-28s %12.*f %12.*f", label, decimals, direct, decimals, staged);
    if (above > 0 && below > 0)
        printf(above < below ? " %9.2fx" : " %9.1fx", above / below);
    putchar('\n');
}

static void field_row(const char *label, int decimals, json_t *direct, json_t *staged,
                      const char *key)
{
    row(label, decimals, number(direct, key), number(staged, key), false);
}

static void print_counts(const char *title, json_t *direct, json_t *staged, double tasks)
{
    if (!direct || !staged)
        return;

    json_t *by_direct = json_object_get(direct, "by_kind");
    json_t *by_staged = json_object_get(staged, "by_kind"), *count;
    json_auto_t *kinds = json_copy(by_direct);
    const char *kind;

    putchar('\n');
    field_row(title, 0, direct, staged, "total");
    if (tasks)
        row("  per task", 1, number(direct, "total") / tasks, number(staged, "total") / tasks,
            false);
    if (json_object_get(direct, "changes"))
        field_row("  changes", 0, direct, staged, "changes");
    json_object_update_missing(kinds, by_staged);
    json_object_foreach(kinds, kind, count)
    {
        if (number(by_direct, kind) || number(by_staged, kind)) {
            char label[40];
            snprintf(label, sizeof label, "    %s", kind);
            field_row(label, 0, by_direct, by_staged, kind);
        }
    }
    if (json_object_get(direct, "bytes_read")) {
        field_row("  bytes read", 0, direct, staged, "bytes_read");
        field_row("  bytes written", 0, direct, staged, "bytes_written");
    }
}

static void print_trees(json_t *trees)
{
    json_t *difference;
    size_t i;

    if (json_is_true(json_object_get(trees, "same"))) {
        printf("\nBoth runs left the same tree (%.0f entries).\n", number(trees, "entries"));
        return;
    }
    printf("\nThe trees differ in %.0f of %.0f entries:\n", number(trees, "different"),
           number(trees, "entries"));
    json_array_foreach(json_object_get(trees, "differences"), i, difference)
    {
        printf("  %s %s\n", json_string_value(json_object_get(difference, "path")),
               json_string_value(json_object_get(difference, "what")));
    }
}

void trial_print(json_t *result)
{
    json_t *direct = json_object_get(result, "direct"), *staged = json_object_get(result, "staged");
    double tasks = number(result, "tasks");

    printf("%-28s %12s %12s %10s\n", "", "direct", "stagefs", "gain");
    if (tasks)
        row("Tasks per second", 1, number(direct, "tasks_per_second"),
            number(staged, "tasks_per_second"), true);
    field_row("Seconds to run", 2, direct, staged, "seconds");
    field_row("Seconds until all is flushed", 2, direct, staged, "seconds_flushed");
    print_counts("Requests to the origin", json_object_get(direct, "requests"),
                 json_object_get(staged, "requests"), tasks);
    print_counts("NFS RPCs from this node", json_object_get(direct, "rpcs"),
                 json_object_get(staged, "rpcs"), tasks);
    print_trees(json_object_get(result, "trees"));
}
