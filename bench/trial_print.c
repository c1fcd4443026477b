/* A trial's result as a table for people. */
#include <stdio.h>
#include <string.h>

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
    if (json_object_get(direct, "peak_rate"))
        field_row("  in the busiest second", 0, direct, staged, "peak_rate");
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

static const char *text(json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key)) ?: "";
}

static void print_setting(json_t *result)
{
    double saved = number(result, "share_saved");

    printf("\nMeasured on %s at %s, in %s (%s).\n", text(result, "host"), text(result, "date"),
           text(result, "directory"), text(result, "filesystem"));
    if (json_object_get(result, "share_saved"))
        printf(saved < 0 ? "stagefs sent %.0f%% more requests to the origin.\n"
                         : "stagefs saved the origin %.0f%% of its requests.\n",
               100 * (saved < 0 ? -saved : saved));
}

/* As a shell would take it back. */
static void print_word(const char *word)
{
    if (!strncmp(word, "--", 2) && strspn(word, "-abcdefghijklmnopqrstuvwxyz") == strlen(word)) {
        printf(" %s", word);
        return;
    }
    printf(" '");
    for (; *word; word++)
        printf(*word == '\'' ? "'\\''" : "%c", *word);
    putchar('\'');
}

static void print_advice(json_t *requests, json_t *advice)
{
    json_t *each, *word;
    size_t i, k;

    if (!advice)
        return;
    printf("\nThe directories that cost most through stagefs:\n");
    json_array_foreach(json_object_get(requests, "directories"), i, each)
    {
        printf("%12.0f  %s/\n", number(each, "total"),
               *text(each, "path") ? text(each, "path") : ".");
    }
    puts(json_array_size(advice) ? "\nOptions that would help; try one for each directory:"
                                 : "\nNo rule would save much there.");
    json_array_foreach(advice, i, each)
    {
        putchar(' ');
        json_array_foreach(json_object_get(each, "options"), k, word)
        {
            print_word(json_string_value(word));
        }
        printf("\n      %s\n", text(each, "why"));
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
    print_setting(result);
    print_trees(json_object_get(result, "trees"));
    print_advice(json_object_get(staged, "requests"), json_object_get(result, "advice"));
}
