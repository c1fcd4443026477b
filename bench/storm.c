#include "bench/bench.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "util/cleanup.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/text.h"

enum {
    INPUTS = 10,
    INPUTS_PER_TASK = 2,
    INPUT_SIZE = 65536,
    OUTPUT_SIZE = 4096,
    BUCKETS = 36
};

#define FIRST_LOG "_wrapper.log"

struct task {
    const char *run; /* absolute; also the current directory */
    uint64_t number;
    char id[24], job[40], bucket;
    int info;
    uint64_t digest; /* of its inputs, so that a wrong byte read shows in the output */
};

struct path {
    char text[PATH_MAX];
};

static PRINTF(1, 2) struct path path_of(const char *format, ...)
{
    struct path path;
    va_list args;

    va_start(args, format);
    vsnprintf(path.text, sizeof path.text, format, args);
    va_end(args);
    return path;
}

/* In a worker, any failure ends the process. */
static int need(ssize_t result, const char *action, const char *path)
{
    if (result < 0) {
        log_error("the storm cannot %s %s: %m", action, path);
        _exit(EXIT_FAILURE);
    }
    return (int)result;
}

static int make_directories(struct path path)
{
    for (char *end = path.text; *end;) {
        end = strchrnul(end + 1, '/');
        char after = TAKE_AS(*end, 0);
        if (mkdir(path.text, 0777) < 0 && errno != EEXIST)
            return -1;
        *end = after;
    }
    return 0;
}

static void mkdir_p(struct path path)
{
    need(make_directories(path), "make", path.text);
}

static void write_file(struct path path, const void *bytes, size_t size)
{
    int fd = need(open(path.text, O_WRONLY | O_CREAT | O_TRUNC, 0666), "create", path.text);

    errno = -file_write_at(fd, bytes, size, 0);
    need(-errno, "write", path.text);
    need(close(fd), "close", path.text);
}

/* As `rm -rf` does it: list, then remove. */
static void remove_tree(int parent, const char *name)
{
    DIR *directory = must(fdopendir(need(openat(parent, name, O_DIRECTORY), "list", name)));

    for (struct dirent *entry; (entry = readdir(directory));) {
        if (*entry->d_name == '.')
            continue;
        if (entry->d_type == DT_DIR || unlinkat(dirfd(directory), entry->d_name, 0) < 0)
            remove_tree(dirfd(directory), entry->d_name);
    }
    closedir(directory);
    need(unlinkat(parent, name, AT_REMOVEDIR), "remove", name);
}

/* One `echo >&3`: the shell writes through a duplicate, and closes it. */
static void echo(const struct task *task, const char *line)
{
    int copy = need(dup(task->info), "log", task->id);

    need(write(copy, line, strlen(line)), "log", task->id);
    need(close(copy), "log", task->id);
}

/* A stage line, and `remarks` other lines after it. */
static void stage(const struct task *task, const char *name, unsigned remarks)
{
    struct timespec now = clock_to_timespec(clock_wall());
    char date[24], line[128];
    struct tm fields;

    strftime(date, sizeof date, "%F %T", gmtime_r(&now.tv_sec, &fields));
    snprintf(line, sizeof line, "Progress  %s.%09ld+0000  %s\n", date, now.tv_nsec, name);
    echo(task, line);
    for (unsigned i = 1; i <= remarks; i++) {
        snprintf(line, sizeof line, "%s: remark %u of %u\n", task->job, i, remarks);
        echo(task, line);
    }
}

/* All tasks share the first name, so losing the race for it is no failure. */
static void open_info(struct task *task)
{
    struct path info = path_of("info/%c/%s-info", task->bucket, task->id);
    int first = open(FIRST_LOG, O_WRONLY | O_CREAT | O_APPEND, 0666);

    cleanup_close(&first);
    mkdir_p(path_of("info/%c", task->bucket));
    rename(FIRST_LOG, info.text);
    task->info = need(open(info.text, O_WRONLY | O_CREAT | O_APPEND, 0666), "open", info.text);
}

static unsigned input_of(const struct task *task, unsigned index)
{
    return (task->number + index) % INPUTS;
}

static struct path link_of(const struct task *task, unsigned index)
{
    return path_of("%s/in/%u", task->job, input_of(task, index));
}

static void link_input(const struct task *task, unsigned index)
{
    struct path target = path_of("%s/shared/in/%u", task->run, input_of(task, index));

    need(access(target.text, F_OK), "find", target.text);
    need(symlink(target.text, link_of(task, index).text), "link", target.text);
}

static void read_input(struct task *task, struct path link)
{
    auto_close int fd = need(open(link.text, O_RDONLY), "open", link.text);
    uint64_t words[INPUT_SIZE / sizeof(uint64_t)];

    for (size_t size; (size = need(read(fd, words, sizeof words), "read", link.text));)
        for (size_t i = 0; i < size / sizeof *words; i++)
            task->digest = task->digest * 31 + words[i];
}

static void execute(struct task *task)
{
    char output[OUTPUT_SIZE];

    write_file(path_of("%s/_stdout.txt", task->job), "", 0);
    write_file(path_of("%s/_stderr.txt", task->job), "", 0);
    for (unsigned i = 0; i < INPUTS_PER_TASK; i++)
        read_input(task, link_of(task, i));
    memset(output, '\n', sizeof output);
    output[snprintf(output, sizeof output, "%s %016" PRIx64, task->id, task->digest)] = '\n';
    write_file(path_of("%s/out/%s", task->job, task->id), output, sizeof output);
}

static void run_task(const char *run, uint64_t number)
{
    struct task task = {run, number,
                        .bucket = "0123456789abcdefghijklmnopqrstuvwxyz"[number % BUCKETS]};

    snprintf(task.id, sizeof task.id, "t%" PRIu64, number);
    snprintf(task.job, sizeof task.job, "jobs/%c/t%" PRIu64, task.bucket, number);
    open_info(&task);
    stage(&task, "LOG_START", 27);
    mkdir_p(path_of("status/%c", task.bucket));

    stage(&task, "CREATE_JOBDIR", 2);
    mkdir_p(path_of("%s", task.job));
    stage(&task, "CREATE_INPUTDIR", 4);
    mkdir_p(path_of("%s/in", task.job));
    mkdir_p(path_of("%s/out", task.job));
    stage(&task, "LINK_INPUTS", 6);
    for (unsigned i = 0; i < INPUTS_PER_TASK; i++)
        link_input(&task, i);

    stage(&task, "EXECUTE", 4);
    execute(&task);
    stage(&task, "DONE EXITCODE=0", 0);
    stage(&task, "EXECUTE_DONE", 2);

    struct path output = path_of("shared/out/%s", task.id);
    stage(&task, path_of("MOVING_OUTPUTS out/%s", task.id).text, 3);
    need(rename(path_of("%s/out/%s", task.job, task.id).text, output.text), "move", output.text);
    stage(&task, "RM_JOBDIR", 1);
    remove_tree(AT_FDCWD, task.job);
    stage(&task, "TOUCH_SUCCESS", 0);
    write_file(path_of("status/%c/_%s-success", task.bucket, task.id), "", 0);
    stage(&task, "END", 0);
    need(close(task.info), "log", task.id);
}

int storm_prepare(const char *run, struct why *why)
{
    char bytes[INPUT_SIZE];

    if (make_directories(path_of("%s/shared/in", run)) < 0)
        return why_set(why, -errno, "cannot make %s/shared/in: %m", run);
    for (int input = 0; input < INPUTS; input++) {
        struct path path = path_of("%s/shared/in/%d", run, input);
        auto_close int fd = open(path.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);

        for (size_t i = 0; i < sizeof bytes; i++)
            bytes[i] = (char)('a' + (i / 64 + i + input) % 26);
        int rc = fd < 0 ? -errno : file_write_at(fd, bytes, sizeof bytes, 0);
        if (rc < 0)
            return why_set(why, rc, "cannot write %s: %s", path.text, strerror(-rc));
    }
    return 0;
}

static _Noreturn void work(const char *run, uint64_t first, uint64_t step, uint64_t tasks)
{
    struct path absolute;

    need(chdir(run), "enter", run);
    need(getcwd(absolute.text, sizeof absolute.text) ? 0 : -1, "name", run);
    mkdir_p(path_of("shared/out"));
    for (uint64_t number = first; number < tasks; number += step)
        run_task(absolute.text, number);
    _exit(EXIT_SUCCESS);
}

int storm_run(const char *run, uint64_t tasks, unsigned workers, struct why *why)
{
    pid_t pids[STORM_MOST_WORKERS];
    unsigned started = 0;
    int rc = 0;

    for (; started < workers && !rc; started++) {
        pids[started] = fork();
        if (!pids[started])
            work(run, started, workers, tasks);
        if (pids[started] < 0)
            rc = why_set(why, -errno, "cannot start a worker: %m; use fewer");
    }
    for (unsigned i = 0; i < started && pids[i] > 0; i++) {
        int status = 0;
        if (TEMP_FAILURE_RETRY(waitpid(pids[i], &status, 0)) < 0 || (status && !rc))
            rc = why_set(why, -EIO, "the storm failed in %s", run);
    }
    return rc;
}
