#include "util/site.h"

#include <ctype.h>
#include <errno.h>
#include <stdbool.h>
#include <string.h>

#include "util/cleanup.h"
#include "util/file.h"
#include "util/units.h"

#define SITE_LIMIT (64 * KIB)
#define BLANKS " \t"
#define NO_BREAK_SPACE "\xc2\xa0"
#define BOM "\xef\xbb\xbf"

const char *site_path(void)
{
    const char *path = getenv("STAGEFS_CONFIG");

    return !path ? STAGEFS_SYSCONFDIR "/stagefs.conf" : *path ? path : NULL;
}

static bool at_end(const char *s)
{
    return strchr("#;", s[strspn(s, BLANKS)]);
}

/* Cuts the quotes, or else the comment and the blanks, off a value. */
static int trim_value(char **value, struct why *why)
{
    char *start = *value, *end = start;

    if (*start == '"' || *start == '\'') {
        end = strchr(start + 1, *start);
        if (!end || !at_end(end + 1))
            return why_set(why, -EINVAL, "put the whole value between one pair of quotes");
        start++;
    } else {
        while (*end && !(isblank((unsigned char)*end) && at_end(end)))
            end++;
    }
    *end = 0;
    *value = start;
    return 0;
}

static int read_line(char *line, site_option_fn *each, void *context, struct why *why)
{
    if (at_end(line))
        return 0;
    char *name = line + strspn(line, BLANKS "-"), *end = name;
    for (; isalnum((unsigned char)*end) || *end == '-' || *end == '_'; end++)
        *end = (char)(*end == '_' ? '-' : tolower((unsigned char)*end));
    if (end == name || !strchr(BLANKS "=:", *end))
        return why_set(why, -EINVAL, "write one option a line, as in 'cache-size = 4G'");

    char *value = end + strspn(end, BLANKS);
    bool assigned = *value == '=' || *value == ':';
    if (assigned)
        value += 1 + strspn(value + 1, BLANKS);
    if (at_end(value))
        value = NULL;
    *end = 0;
    if (assigned && !value)
        return why_set(why, -EINVAL, "%s has no value: give one, or remove the line", name);
    int rc = value ? trim_value(&value, why) : 0;
    return rc < 0 ? rc : each(context, name, value, why);
}

int site_read(site_option_fn *each, void *context, struct why *why)
{
    static char *text;
    const char *path = site_path();
    size_t size;

    if (!path)
        return 0;
    free(TAKE(text));
    int rc = file_load(path, SITE_LIMIT, &text, &size);
    if (rc == -ENOENT && !getenv("STAGEFS_CONFIG"))
        return 0;
    if (rc < 0)
        return why_set(why, rc, "cannot read %s: %s; mend it, or set STAGEFS_CONFIG= to go without",
                       path, rc == -EFBIG ? "It is larger than 64 KiB" : strerror(-rc));
    if (strlen(text) != size)
        return why_set(why, -EINVAL, "%s holds NUL bytes, as UTF-16 does: save it as UTF-8", path);

    char *line = text + (strncmp(text, BOM, strlen(BOM)) ? 0 : strlen(BOM));
    for (unsigned number = 1; *line; number++) {
        char *end = line + strcspn(line, "\r\n");
        char *next = end + (!strncmp(end, "\r\n", 2) ? 2 : *end != 0);
        struct why cause = {""};

        *end = 0;
        rc = strstr(line, NO_BREAK_SPACE) && !at_end(line)
                 ? why_set(&cause, -EINVAL, "it has a no-break space; type a plain one")
                 : read_line(line, each, context, &cause);
        if (rc < 0)
            return why_set(why, rc, "%s:%u: %s", path, number, cause.text);
        line = next;
    }
    return 0;
}
