#include "bench/nfs.h"

#include <string.h>

#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

/* The kernel writes a space, tab, newline or backslash in a path as three octal digits. */
static void unescape(char *path)
{
    char *to = path;

    for (const char *from = path; *from; to++)
        if (*from == '\\' && strspn(from + 1, "01234567") >= 3) {
            *to = (char)strtol((char[]){from[1], from[2], from[3], 0}, NULL, 8);
            from += 4;
        } else {
            *to = *from++;
        }
    *to = 0;
}

/* Splits "device D mounted on POINT with fstype TYPE ..."; returns POINT, or NULL. */
static char *parse_heading(char *line, bool *is_nfs)
{
    char *point = strstr(line, " mounted on /"), *type = strstr(line, " with fstype ");

    if (!point || !type || type < point)
        return NULL;
    *type = 0;
    type += strlen(" with fstype ");
    type[strcspn(type, " ")] = 0;
    *is_nfs = !strcmp(type, "nfs") || !strcmp(type, "nfs4");
    point = strchr(point, '/');
    unescape(point);
    return point;
}

json_t *nfs_parse(char *mountstats, const char *path)
{
    json_t *counts = NULL;
    size_t longest = 0;
    bool ours = false, in_table = false;

    for (char *line; (line = strsep(&mountstats, "\n"));) {
        bool is_nfs;
        char *point = parse_heading(line, &is_nfs), *colon = strchr(line, ':');

        if (point) {
            ours = path_within(path + 1, point + 1) && strlen(point) >= longest;
            in_table = false;
            if (ours) {
                longest = strlen(point);
                json_decref(counts);
                counts = is_nfs ? json_object() : NULL;
            }
        } else if (strstr(line, "per-op statistics")) {
            in_table = ours;
        } else if (in_table && colon) {
            *colon = 0;
            json_object_set_new(counts, line + strspn(line, " \t"),
                                json_integer(strtoll(colon + 1, NULL, 10)));
        }
    }
    return counts;
}

json_t *nfs_counts(const char *path)
{
    auto_free char *text = NULL;

    return file_load("/proc/self/mountstats", 256 * MIB, &text, NULL) < 0 ? NULL
                                                                          : nfs_parse(text, path);
}

json_t *nfs_growth(json_t *before, json_t *after)
{
    json_t *by_kind = json_object(), *count;
    json_int_t total = 0;
    const char *kind;

    json_object_foreach(after, kind, count)
    {
        json_int_t grown =
            json_integer_value(count) - json_integer_value(json_object_get(before, kind));

        if (grown > 0) {
            json_object_set_new(by_kind, kind, json_integer(grown));
            total += grown;
        }
    }
    return must(json_pack("{sIso}", "total", total, "by_kind", by_kind));
}
