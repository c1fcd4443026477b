/* Runs seeds, each in a process of its own. docs/simulation.md has the options. */
#include <getopt.h>
#include <inttypes.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "tests/sim/content.h"
#include "util/file.h"
#include "util/tar.h"

#define SEED_SECONDS 120

struct sim_options sim_options;
struct tally *tally;

static const char *program;

#define RARE_NAME(name) #name,
static const char *const rare_names[] = {RARE_THINGS(RARE_NAME)};

static void print_and_die(int number)
{
    events_print();
    raise(number);
}

static bool run_seed(uint64_t seed)
{
    const struct sigaction last_words = {.sa_handler = print_and_die, .sa_flags = SA_RESETHAND};
    char scratch[] = "/dev/shm/stagefs-sim-XXXXXX";
    int status;

    tally->hash = 0;
    pid_t child = (sim_options.scratch = mkdtemp(scratch)) ? fork() : -1;
    if (!child) {
        sigaction(SIGABRT, &last_words, NULL);
        sigaction(SIGALRM, &last_words, NULL);
        alarm(SEED_SECONDS);
        scenario_run(seed);
    }
    sim_options.scratch = NULL;
    if (child < 0 || waitpid(child, &status, 0) < 0) {
        perror("cannot run a seed");
        exit(2);
    }
    file_remove_tree(scratch);
    if (WIFSIGNALED(status))
        fprintf(stderr, "BROKEN 8 (progress): %s\n", strsignal(WTERMSIG(status)));
    if (status)
        fprintf(stderr,
                "seed %" PRIu64 " fails; repeat it with: %s --seed %" PRIu64 " --verbose%s\n", seed,
                program, seed, sim_options.open_window ? " --open-window" : "");
    return !status;
}

static bool repeats(uint64_t seed)
{
    bool passed = run_seed(seed);
    uint64_t hash = tally->hash;

    if (run_seed(seed) == passed && tally->hash == hash)
        return true;
    fprintf(stderr, "seed %" PRIu64 " takes another course the second time\n", seed);
    return false;
}

static bool print_counts(void)
{
    bool all = true;

    for (int i = 0; i < RARE_COUNT; i++) {
        printf("%10" PRIu64 " %s%s\n", tally->rare[i], rare_names[i],
               tally->rare[i] ? "" : ": NEVER");
        all &= tally->rare[i] > 0;
    }
    return all;
}

static _Noreturn void usage(void)
{
    fprintf(stderr,
            "usage: %s [--seed N]... [--from N] [--seeds N] [--crashes N] [--verbose] [--twice]\n"
            "       [--counts] [--keep-going] [--open-window]\n",
            program);
    exit(2);
}

static uint64_t number_of(const char *text)
{
    char *end;
    uint64_t number = strtoull(text, &end, 10);

    if (*text < '0' || *text > '9' || *end)
        usage();
    return number;
}

struct plan {
    uint64_t *listed;
    size_t listed_count;
    uint64_t from, seeds, crashes;
    bool twice, counts, keep_going;
};

static struct plan parse(int argc, char **argv)
{
    static const struct option options[] = {
        {"seed", required_argument, NULL, 's'},  {"from", required_argument, NULL, 'f'},
        {"seeds", required_argument, NULL, 'n'}, {"crashes", required_argument, NULL, 'c'},
        {"verbose", no_argument, NULL, 'v'},     {"twice", no_argument, NULL, 't'},
        {"counts", no_argument, NULL, 'o'},      {"keep-going", no_argument, NULL, 'k'},
        {"open-window", no_argument, NULL, 'w'}, {0}};
    struct plan plan = {must(calloc(argc, sizeof(uint64_t))), .from = 1};

    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (option == '?')
            usage();
        if (option == 's')
            plan.listed[plan.listed_count++] = number_of(optarg);
        plan.from = option == 'f' ? number_of(optarg) : plan.from;
        plan.seeds = option == 'n' ? number_of(optarg) : plan.seeds;
        plan.crashes = option == 'c' ? number_of(optarg) : plan.crashes;
        plan.twice |= option == 't';
        plan.counts |= option == 'o';
        plan.keep_going |= option == 'k';
        sim_options.verbose |= option == 'v';
        sim_options.open_window |= option == 'w';
    }
    if (optind < argc || !(plan.listed_count || plan.seeds || plan.crashes))
        usage();
    return plan;
}

int main(int argc, char **argv)
{
    uint64_t ran = 0, failed = 0;
    struct why why;

    program = argv[0];
    struct plan plan = parse(argc, argv);
    auto_free uint64_t *listed = plan.listed;
    tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (tally == MAP_FAILED || tar_available(&why) < 0) {
        fprintf(stderr, "%s\n", tally == MAP_FAILED ? strerror(errno) : why.text);
        return 2;
    }
    umask(0);
    /* Memory that is given back would soon be faulted in again. */
    mallopt(M_MMAP_THRESHOLD, 16 * MIB);
    mallopt(M_TRIM_THRESHOLD, 256 * MIB);
    content_init();
    while ((ran < plan.listed_count + plan.seeds || tally->rare[RARE_crash] < plan.crashes) &&
           (!failed || plan.keep_going)) {
        uint64_t seed = ran < plan.listed_count ? listed[ran] : plan.from + ran - plan.listed_count;
        failed += !(plan.twice ? repeats(seed) : run_seed(seed));
        ran++;
    }
    bool covered = !plan.counts || print_counts();
    printf("seeds: %" PRIu64 ", failed: %" PRIu64 ", crashes: %" PRIu64 "\n", ran, failed,
           tally->rare[RARE_crash]);
    return failed || !covered;
}
