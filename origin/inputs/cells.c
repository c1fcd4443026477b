#include "origin/inputs/cells.h"

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <string.h>

#include "origin/remote/remote.h"
#include "util/cleanup.h"

#define NO_BREAK_SPACE "\xc2\xa0"

static char *skip_blanks(char *text, char separator)
{
    for (;;) {
        if (*text != separator && (*text == ' ' || *text == '\t'))
            text++;
        else if (!strncmp(text, NO_BREAK_SPACE, 2))
            text += 2;
        else
            return text;
    }
}

static void trim_end(const char *start, char *end)
{
    for (;;) {
        if (end > start && (end[-1] == ' ' || end[-1] == '\t'))
            end--;
        else if (end - start >= 2 && !strncmp(end - 2, NO_BREAK_SPACE, 2))
            end -= 2;
        else
            break;
    }
    *end = 0;
}

char *cell_trim(char *text)
{
    text = skip_blanks(text, 0);
    trim_end(text, text + strlen(text));
    return text;
}

char cells_separator(const char *line)
{
    char found = ' ';
    bool quoted = false;

    for (const char *c = line; *c; c++) {
        quoted ^= *c == '"';
        if (!quoted && *c == '\t' && c[strspn(c, " \t")])
            return '\t';
        if (!quoted && found == ' ' && (*c == ',' || *c == ';'))
            found = *c;
    }
    return found;
}

/* Removes the quotes of the cell at `start`, and returns what follows it, or NULL. */
static char *unquote(char *start)
{
    char *to = start;

    for (char *from = start + 1; *from; from++) {
        if (*from == '"' && *++from != '"') {
            *to = 0;
            return from;
        }
        *to++ = *from;
    }
    return NULL;
}

int cells_split(char *line, char separator, struct cells *cells, struct why *why)
{
    cells->count = 0;
    for (size_t i = 0; line; i++) {
        char *cell = skip_blanks(line, separator == ' ' ? 0 : separator), *end;
        bool quoted = *cell == '"';
        if (!quoted)
            end = strchrnul(cell, separator);
        else if (!(end = unquote(cell)) ||
                 (*(end = skip_blanks(end, separator)) && *end != separator))
            return why_set(
                why, -EINVAL,
                "a quoted field does not end at its closing quote, or holds a line break");
        line = *end ? end + 1 : NULL;
        if (!quoted)
            trim_end(cell, end);
        if (i >= MOST_CELLS && *cell)
            return why_set(why, -EINVAL, "the row has more than %d fields", MOST_CELLS);
        if (i < MOST_CELLS)
            cells->text[i] = cell;
        if (*cell)
            cells->count = i + 1;
        cells->all = i + 1;
    }
    return 0;
}

void cells_copy(const char *line, struct cells_copy *copy)
{
    *(char *)mempcpy(copy->line, line, strnlen(line, MOST_LINE)) = 0;
    copy->separator = cells_separator(line);
    if (cells_split(copy->line, copy->separator, &copy->cells, NULL))
        copy->cells.count = 0;
}

void cells_close_up(struct cells *cells, size_t first)
{
    size_t count = TAKE_AS(cells->count, 0);

    for (size_t i = 0; i < count; i++)
        if (i < first || *cells->text[i])
            cells->text[cells->count++] = cells->text[i];
}

bool cell_is_missing(const char *text)
{
    static const char *const words[] = {"",    "-",    ".",    "?",    "na",  "n/a",    "#n/a",
                                        "nan", "<na>", "none", "null", "\\n", "unknown"};

    for (size_t i = 0; i < COUNT(words); i++)
        if (tolower((unsigned char)*text) == *words[i] && !strcasecmp(text, words[i]))
            return true;
    return false;
}

/* Such as 1e+05 or 2.5e+07. */
static bool is_round_number(const char *text)
{
    return !fnmatch("[1-9]?(.[0-9]?([0-9]))e+@(0[5-9]|1[0-5])", text, FNM_EXTMATCH);
}

bool cell_read_size(const char *text, uint64_t *size)
{
    size_t digits = strspn(text, "0123456789");

    /* R writes round numbers so. With a capital E, a spreadsheet has dropped digits. */
    if (digits == 1 && strchr(text, '+') && is_round_number(text)) {
        if (size)
            *size = strtod(text, NULL);
        return true;
    }
    /* A table that has gaps in a column of numbers saves the rest as 123.0. */
    if (!digits || digits > 18 || (text[digits] && strcmp(text + digits, ".0")))
        return false;
    if (size)
        *size = strtoull(text, NULL, 10);
    return true;
}

bool cell_is_source(const char *text)
{
    return *text == '/' ||
           (strchr(text, ':') && (remote_scheme(text) || !strncasecmp(text, "file:/", 6)));
}
