/* The plugin's settings, and running stagefs. */
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

#include "spank/spank.h"
#include "util/cleanup.h"
#include "util/job_record.h"

static const struct {
    const char *name, *fallback;
} settings[] = {{"program", STAGEFS_PROGRAM},
                {"srun", "srun"},
                {"stall-timeout", "2m"},
                {"epilog-timeout", "30s"}};

void words_add(struct words *words, const char *format, ...)
{
    va_list arguments;

    words->items = must(reallocarray(words->items, words->count + 2, sizeof *words->items));
    va_start(arguments, format);
    if (vasprintf(&words->items[words->count], format, arguments) < 0)
        abort();
    va_end(arguments);
    words->items[++words->count] = NULL;
}

void words_clear(struct words *words)
{
    while (words->count)
        free(words->items[--words->count]);
    free(TAKE(words->items));
}

static const char *value_of(const char *word, const char *name)
{
    size_t length = strlen(name);

    return !strncmp(word, name, length) && word[length] == '=' ? word + length + 1 : NULL;
}

const char *line_setting(struct line line, const char *name)
{
    const char *value = NULL;

    for (size_t i = 0; i < COUNT(settings); i++)
        if (!strcmp(settings[i].name, name))
            value = settings[i].fallback;
    for (int i = 0; i < line.count; i++)
        value = value_of(line.words[i], name) ?: value;
    return value;
}

void line_add_options(struct line line, struct words *words)
{
    for (int i = 0; i < line.count; i++) {
        bool setting = false;
        for (size_t k = 0; k < COUNT(settings); k++)
            setting |= value_of(line.words[i], settings[k].name) != NULL;
        if (!setting)
            words_add(words, "%s", line.words[i]);
    }
}

/* With the node's name, since one host may run several slurmd. */
char *record_path(const char *job)
{
    const char *node = getenv("SLURMD_NODENAME");
    char *path;

    return job && node && asprintf(&path, JOB_RECORDS "/%s.%s", job, node) >= 0 ? path : NULL;
}

void program_exec(struct line line, const struct words *words, char **environment)
{
    const char *program = line_setting(line, "program");

    execve(program, words->items, environment);
    dprintf(STDERR_FILENO, "stagefs: cannot run %s: %m; set program= in plugstack.conf\n", program);
    _exit(EXIT_FAILURE);
}

int program_run(struct line line, const struct words *words, int output)
{
    int status;
    pid_t child = fork();

    if (!child) {
        dup2(output, STDERR_FILENO);
        dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
        program_exec(line, words, environ);
    }
    if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0) {
        dprintf(output, "stagefs: cannot run %s: %m\n", line_setting(line, "program"));
        return EXIT_FAILURE;
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE;
}
