#include "util/site.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdbool.h>
#include <string.h>

#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

#define SITE_LIMIT (64 * KIB)
#define BLANKS " \t"
#define NO_BREAK_SPACE "\xc2\xa0"
#define SYSTEM_FILE STAGEFS_SYSCONFDIR "/stagefs.conf"

static const char *const ceiling_names[CEILING_COUNT] = {"cache-size-ceiling", "max-ops-ceiling",
                                                         "max-bandwidth-ceiling"};

/* Those of site_read(); 0 is none. */
static uint64_t configured[CEILING_COUNT];

struct reader {
    site_option_fn *each; /* NULL to take only the ceilings, and to pass over bad lines */
    void *context;
    uint64_t *ceilings;
};

const char *site_path(void)
{
    const char *path = getenv("STAGEFS_CONFIG");

    return !path ? SYSTEM_FILE : *path ? path : NULL;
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

static int take_option(const struct reader *reader, const char *name, const char *value,
                       struct why *why)
{
    for (size_t i = 0; i < CEILING_COUNT; i++) {
        uint64_t number = 0, *ceiling = &reader->ceilings[i];
        if (strcmp(name, ceiling_names[i]) != 0)
            continue;
        if (!value || units_parse_size(value, &number) ||
            number < (i == CEILING_CACHE ? LEAST_CACHE : 1) ||
            (i == CEILING_OPS && value[strspn(value, "0123456789")]))
            return why_set(why, -EINVAL, "%s takes %s; for no ceiling, remove the line", name,
                           i == CEILING_OPS ? "a whole number above 0" : "a size such as 64M");
        if (!*ceiling || number < *ceiling)
            *ceiling = number;
        return 0;
    }
    return reader->each ? reader->each(reader->context, name, value, why) : 0;
}

static int read_line(char *line, const struct reader *reader, struct why *why)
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
    return rc < 0 ? rc : take_option(reader, name, value, why);
}

static int read_text(const char *path, char *text, const struct reader *reader, struct why *why)
{
    char *line = text + text_bom(text);
    for (unsigned number = 1; *line; number++) {
        char *end = line + strcspn(line, "\r\n");
        char *next = end + (!strncmp(end, "\r\n", 2) ? 2 : *end != 0);
        struct why cause = {""};

        *end = 0;
        int rc = strstr(line, NO_BREAK_SPACE) && !at_end(line)
                     ? why_set(&cause, -EINVAL, "it has a no-break space; type a plain one")
                     : read_line(line, reader, &cause);
        if (rc < 0 && reader->each)
            return why_set(why, rc, "%s:%u: %s", path, number, cause.text);
        line = next;
    }
    return 0;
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
    return read_text(path, text, &(struct reader){each, context, configured}, why);
}

uint64_t site_ceiling(enum ceiling ceiling)
{
    /* A user's own install has another sysconfdir. */
    static const char *const paths[] = {"/etc/stagefs.conf", SYSTEM_FILE};
    uint64_t ceilings[CEILING_COUNT];

    memcpy(ceilings, configured, sizeof ceilings);
    for (size_t i = 0; i < COUNT(paths); i++) {
        auto_free char *text = NULL;
        if (!file_load(paths[i], SITE_LIMIT, &text, NULL))
            read_text(paths[i], text, &(struct reader){.ceilings = ceilings}, NULL);
    }
    return ceilings[ceiling] ?: UINT64_MAX;
}

void site_lower(enum ceiling ceiling, const char *option, uint64_t *limit)
{
    uint64_t most = site_ceiling(ceiling);

    if (most == UINT64_MAX || (*limit && *limit <= most))
        return;
    if (option && *limit && ceiling == CEILING_OPS)
        log_warning("%s is lowered to the site's ceiling, %" PRIu64, option, most);
    else if (option && *limit)
        log_warning("%s is lowered to the site's ceiling, %s", option, units_size(most).text);
    *limit = most;
}
