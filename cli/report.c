/* stagefs report: checks the options, and hands over to the Python in bench/report/. */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "bench/bench.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"

int command_report(int argc, char **argv)
{
    const char *page = "", *plots = "", *merge = "", *python = getenv("STAGEFS_PYTHON");
    bool json = false;
    /* clang-format off */
    const struct flag flags[] = {
        {"output", KIND_TEXT, {.text = &page}, "FILE", "The page (stagefs-report.html)", 'o'},
        FLAG_SWITCH("json", &json, "Print the sums of the counters as JSON"),
        FLAG_TEXT("merge", "FILE", &merge, "Write the traces as one, for Perfetto"),
        FLAG_TEXT("plots", "DIR", &plots, "Save each plot as an SVG file"),
        {0}};
    /* clang-format on */
    const struct usage usage = {
        "report [options] INPUT...",
        "Sums counters across nodes, and draws one self-contained HTML page. An INPUT is a "
        "--stats\n"
        "file, a --trace file, the output of 'bench --json', a Swift info file, or a directory "
        "with\n"
        "such files. With --json, --merge or --plots, the page is written only if -o names it.\n"
        "Needs Python 3.9 (python3, or STAGEFS_PYTHON), and matplotlib for the plots.",
        flags, 1, ANY_NUMBER};
    char **inputs = options_parse(&usage, argc, argv);

    if (!*page && !json && !*merge && !*plots)
        page = "stagefs-report.html";
    if (!python || !*python)
        python = "python3";

    auto_close int zip = memfd_create("report.zip", 0);
    int rc = zip < 0 ? -errno : file_write_at(zip, report_zip, report_zip_size, 0);
    if (rc < 0) {
        log_error("cannot unpack the report's code: %s", strerror(-rc));
        return EXIT_FAILURE;
    }

    auto_free char *program = text_format("/proc/self/fd/%d", zip);
    const char *head[] = {python, program, page, plots, merge, json ? "json" : ""};
    auto_free char **words = must(calloc(COUNT(head) + argc, sizeof *words));

    memcpy(words, head, sizeof head);
    for (size_t i = 0; inputs[i]; i++)
        words[COUNT(head) + i] = inputs[i];
    execvp(python, words);
    log_error("cannot run %s: %m; install Python 3, or set STAGEFS_PYTHON", python);
    return EXIT_FAILURE;
}
