/* The Slurm plugin. It runs inside Slurm's own processes, so it does only what must be done there,
 * and starts stagefs (cli/slurm.h) for the rest. No hook on a node returns an error, waits in
 * slurmstepd itself, or exits before its task has been released: each of those can drain the node.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

#include <slurm/spank.h>

/* What a job has asked for. The prolog finds these with "SPANK_" in front, and the job with
 * "SLURM_SPANK_". */
#define ASKED_DIRECTORY "STAGEFS_DIRECTORY"
#define ASKED_RULES "STAGEFS_RULES"
#define ASKED_PROFILE "STAGEFS_PROFILE"

/* A NULL-terminated list that owns its words. */
struct words {
    char **items;
    size_t count;
};

void words_add(struct words *words, const char *format, ...) __attribute__((format(printf, 2, 3)));
void words_clear(struct words *words);
#define auto_words __attribute__((cleanup(words_clear)))

/* The plugin's line in plugstack.conf: settings as NAME=VALUE, and options for the mount. */
struct line {
    int count;
    char **words;
};

/* A setting's value, or its default. */
const char *line_setting(struct line line, const char *name);
/* Adds every word that is no setting. */
void line_add_options(struct line line, struct words *words);

/* The path of this node's record of a job, for the caller to free; NULL off a node. */
char *record_path(const char *job);

/* Runs stagefs to its end, and returns its exit status. Its messages go to `output`. */
int program_run(struct line line, const struct words *words, int output);
/* Becomes stagefs. */
_Noreturn void program_exec(struct line line, const struct words *words, char **environment);

/* fusermount3's rule, for the caller's effective ids: a mount over a directory that the user cannot
 * write to anyway would fool the set-id programs in the job. */
bool may_cover(const char *path, const struct stat *st, uid_t user);
