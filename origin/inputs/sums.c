#include "origin/inputs/sums.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

#include "origin/inputs/cells.h"
#include "util/cleanup.h"

#define LEAST_SUM 8

struct parts {
    char *label; /* the algorithm's name, in the BSD form */
    char *sum, *name;
    bool escaped;
    bool marked; /* a second blank or a star stands before the name, as GNU writes it */
};

static bool split_tagged(char *line, struct parts *parts)
{
    char *end = line, *close = strrchr(line, ')');

    while (isalnum((unsigned char)*end) || (end > line && *end && strchr("-_/", *end)))
        end++;
    char *open = end + strspn(end, " \t");
    if (end == line || *open != '(' || !close || close < open)
        return false;
    char *equals = close + 1 + strspn(close + 1, " \t");
    if (*equals != '=')
        return false;
    *end = *close = 0;
    parts->label = line;
    parts->name = open + 1;
    parts->sum = cell_trim(equals + 1);
    return true;
}

static bool split(char *line, struct parts *parts)
{
    line = cell_trim(line);
    *parts = (struct parts){.escaped = *line == '\\'};
    line += parts->escaped;
    if (split_tagged(line, parts))
        return true;
    char *blank = strchr(line, ' ');
    if (!blank)
        return false;
    *blank++ = 0;
    parts->sum = line;
    parts->marked = *blank == ' ' || *blank == '*';
    parts->name = *blank == '*' ? blank + 1 : blank + strspn(blank, " ");
    return true;
}

static bool is_number_at(const char *word)
{
    size_t digits = strspn(word, "0123456789");

    return digits && strchr(" ", word[digits]);
}

/* Whether what follows a checksum is rather the further fields of a row. */
static bool has_fields(const struct parts *parts)
{
    const char *name = parts->name, *last = strrchr(name, ' ');

    if (strchr(",;\t\"", *name) || strstr(name, " \"") || (!parts->marked && remote_scheme(name)))
        return true;
    if (!last)
        return false;
    if (remote_scheme(name) || checksum_read(last + 1, NULL, NULL) == CHECKSUM_GOOD)
        return true;
    if (!parts->marked)
        return is_number_at(name) || is_number_at(last + 1) || cell_is_missing(last + 1);
    return last > name && last[-1] == ' ' && is_number_at(last + 1);
}

bool sums_fit(const char *line)
{
    auto_free char *copy = must(strdup(line));
    struct parts parts;

    if (!split(copy, &parts))
        return false;
    if (parts.label)
        return strlen(parts.sum) >= LEAST_SUM && !strpbrk(parts.sum, " \t,;");
    enum checksum_is is = checksum_read(parts.sum, NULL, NULL);
    /* Shorter numbers also make good names, as dates do. */
    bool likely = is == CHECKSUM_GOOD || (is && parts.marked && !cell_is_source(parts.name) &&
                                          !cell_read_size(parts.sum, NULL));
    return likely && !has_fields(&parts);
}

static int unescape(char *name, struct why *why)
{
    char *to = name;

    for (const char *from = name; *from; from++) {
        bool escape = *from == '\\';
        if (escape && (!*++from || !strchr("\\nr", *from)))
            return why_set(why, -EINVAL, "the name has an escape other than \\\\, \\n and \\r");
        *to++ = escape && *from == 'n' ? '\n' : escape && *from == 'r' ? '\r' : *from;
    }
    *to = 0;
    return 0;
}

int sums_read(char *line, struct rows *rows, struct why *why)
{
    struct row row = {.size = ROW_NO_SIZE};
    const struct algorithm *expected = NULL;
    struct parts parts;
    enum checksum_is is = CHECKSUM_NONE;

    if (split(line, &parts) && *parts.name) {
        expected = parts.label ? checksum_algorithm(parts.label, strlen(parts.label)) : NULL;
        is = parts.label && !expected ? CHECKSUM_FOREIGN
                                      : checksum_read(parts.sum, expected, &row.checksum);
    }
    if (is == CHECKSUM_NONE && !expected)
        return why_set(
            why, -EINVAL,
            "the other lines are a checksum list, but this one is neither 'SUM  NAME' nor "
            "'SHA256 (NAME) = SUM'; start any other text with #");
    if (is == CHECKSUM_NONE || is == CHECKSUM_DAMAGED)
        return rows_bad_checksum(expected, why);
    if (is == CHECKSUM_FOREIGN)
        rows_unchecked(rows, parts.label ?: parts.sum);
    if (!strcmp(parts.name, "-") || (parts.label && !strcmp(parts.name, "stdin")))
        return why_set(why, -EINVAL,
                       "the checksum is of standard input; put the file's name there");
    row.source = parts.name;
    return (parts.escaped ? unescape(parts.name, why) : 0) ?: rows_add(rows, &row, why);
}
