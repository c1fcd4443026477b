/* The storm by itself, for the benchmarks: runs it in any directory and prints tasks per second. */
#include <stdio.h>
#include <stdlib.h>

#include "bench/bench.h"
#include "util/clock.h"

int main(int argc, char **argv)
{
    uint64_t tasks = argc == 4 ? strtoull(argv[2], NULL, 10) : 0;
    uint64_t workers = argc == 4 ? strtoull(argv[3], NULL, 10) : 0;
    int64_t began = clock_now();
    struct why why;

    if (!tasks || !workers || workers > STORM_MOST_WORKERS) {
        fputs("usage: storm RUN_DIR TASKS WORKERS\nRUN_DIR/shared/in/0 to 9 must exist.\n", stderr);
        return 2;
    }
    if (storm_run(argv[1], tasks, workers, &why) < 0) {
        log_error("%s", why.text);
        return EXIT_FAILURE;
    }
    printf("%.1f\n", (double)tasks * SECOND / (double)(clock_now() - began));
    return EXIT_SUCCESS;
}
