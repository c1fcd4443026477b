#include "bench/bench.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>

#include "rules/rules.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"

enum {
    MOST_LISTED = 20,
    BLOCK = 65536
};

struct patterns {
    struct pattern **each;
    size_t count;
};

struct walk {
    const struct trees_config *config;
    struct patterns ignore, size_only;
    json_int_t entries, different;
    json_t *differences;
};

static void patterns_free(struct patterns *patterns)
{
    while (patterns->count)
        pattern_free(patterns->each[--patterns->count]);
    free(patterns->each);
}

static int patterns_read(const char *list, struct patterns *patterns, struct why *why)
{
    auto_free char *copy = must(strdup(list ? list : ""));

    for (char *rest = copy, *text; (text = strsep(&rest, ","));) {
        struct pattern *pattern;

        text += strspn(text, " ");
        if (!*text)
            continue;
        int rc = pattern_compile(text, &pattern, why);
        if (rc < 0)
            return rc;
        patterns->each = must(reallocarray(patterns->each, patterns->count + 1, sizeof(void *)));
        patterns->each[patterns->count++] = pattern;
    }
    return 0;
}

static bool patterns_match(const struct patterns *patterns, const char *path, bool directory)
{
    for (size_t i = 0; i < patterns->count; i++)
        if (pattern_match(patterns->each[i], path, path_name(path), directory))
            return true;
    return false;
}

int trees_check_patterns(const char *list, struct why *why)
{
    struct patterns patterns = {0};
    int rc = patterns_read(list, &patterns, why);

    patterns_free(&patterns);
    return rc;
}

static void differ(struct walk *walk, const char *path, const char *what)
{
    if (what && walk->different++ < MOST_LISTED)
        json_array_append_new(walk->differences,
                              json_pack("{soss}", "path", text_json(path), "what", what));
}

static const char *compare_bytes(const char *direct, const char *staged)
{
    auto_close int a = open(direct, O_RDONLY | O_CLOEXEC), b = open(staged, O_RDONLY | O_CLOEXEC);
    auto_free char *blocks = must(malloc(2 * BLOCK));

    for (uint64_t offset = 0;; offset += BLOCK) {
        ssize_t size = file_read_at(a, blocks, BLOCK, offset);
        ssize_t other = file_read_at(b, blocks + BLOCK, BLOCK, offset);

        if (size < 0 || other < 0)
            return "cannot be read";
        if (size != other || memcmp(blocks, blocks + BLOCK, size))
            return "has other bytes";
        if (size < BLOCK)
            return NULL;
    }
}

static char *read_target(const char *link, const char *view)
{
    char target[PATH_MAX] = "";

    if (readlink(link, target, sizeof target - 1) < 0)
        return NULL;
    bool inside = *target == '/' && path_within(target + 1, view + 1);
    return text_format("%d%s", inside, target + (inside ? strlen(view) : 0));
}

static const char *compare_targets(const struct walk *walk, const char *direct, const char *staged)
{
    auto_free char *a = read_target(direct, walk->config->direct_view);
    auto_free char *b = read_target(staged, walk->config->staged_view);

    return !a || !b ? "cannot be read" : strcmp(a, b) ? "has another target" : NULL;
}

static void compare_directory(struct walk *walk, const char *path);

static void compare_entry(struct walk *walk, const char *path)
{
    auto_free char *direct = text_format("%s/%s", walk->config->direct, path);
    auto_free char *staged = text_format("%s/%s", walk->config->staged, path);
    struct stat a = {0}, b = {0};
    bool has_a = !lstat(direct, &a), has_b = !lstat(staged, &b);

    if (patterns_match(&walk->ignore, path, S_ISDIR(has_a ? a.st_mode : b.st_mode)))
        return;
    walk->entries++;
    if (!has_a && !has_b)
        differ(walk, path, "cannot be read");
    else if (!has_a || !has_b)
        differ(walk, path, has_a ? "is missing after stagefs" : "exists only after stagefs");
    else if (a.st_mode != b.st_mode)
        differ(walk, path,
               (a.st_mode ^ b.st_mode) & S_IFMT ? "has another type" : "has another mode");
    else if (S_ISLNK(a.st_mode))
        differ(walk, path, compare_targets(walk, direct, staged));
    else if (S_ISREG(a.st_mode) && a.st_size != b.st_size)
        differ(walk, path, "has another size");
    else if (S_ISREG(a.st_mode) && !patterns_match(&walk->size_only, path, false))
        differ(walk, path, compare_bytes(direct, staged));
    if (S_ISDIR(a.st_mode) && S_ISDIR(b.st_mode))
        compare_directory(walk, path);
}

static int is_name(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..");
}

/* Returns the sorted names' count. */
static int list(struct walk *walk, const char *top, const char *path, struct dirent ***names)
{
    auto_free char *directory = text_format("%s/%s", top, path);
    int count = scandir(directory, names, is_name, alphasort);

    if (count < 0)
        differ(walk, path, "cannot be listed");
    return count < 0 ? 0 : count;
}

static void compare_directory(struct walk *walk, const char *path)
{
    auto_free struct dirent **a = NULL, **b = NULL;
    int count_a = list(walk, walk->config->direct, path, &a);
    int count_b = list(walk, walk->config->staged, path, &b);

    for (int i = 0, j = 0; i < count_a || j < count_b;) {
        int order = i == count_a ? 1 : j == count_b ? -1 : strcoll(a[i]->d_name, b[j]->d_name);
        auto_free char *child = path_join(path, order <= 0 ? a[i]->d_name : b[j]->d_name);

        compare_entry(walk, child);
        if (order <= 0)
            free(a[i++]);
        if (order >= 0)
            free(b[j++]);
    }
}

json_t *trees_compare(const struct trees_config *config)
{
    struct walk walk = {config, .differences = json_array()};

    patterns_read(config->ignore, &walk.ignore, NULL);
    patterns_read(config->size_only, &walk.size_only, NULL);
    compare_directory(&walk, "");
    patterns_free(&walk.ignore);
    patterns_free(&walk.size_only);
    return must(json_pack("{sbsIsIso}", "same", !walk.different, "entries", walk.entries,
                          "different", walk.different, "differences", walk.differences));
}
