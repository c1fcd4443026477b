#include "origin/inputs/row.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <string.h>

#include "origin/remote/remote.h"
#include "util/cleanup.h"

#define MOST_LINE 16384
#define MOST_CELLS 64
#define NO_BREAK_SPACE "\xc2\xa0"

struct cells {
    char *text[MOST_CELLS];
    size_t count; /* without the empty ones at the end */
};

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

/* The next line that holds something, or NULL. */
static char *next_line(struct row_reader *reader)
{
    while (*reader->next) {
        char *line = reader->next, *end = line + strcspn(line, "\r\n");
        reader->next = end + (!strncmp(end, "\r\n", 2) ? 2 : *end != 0);
        reader->line++;
        *end = 0;
        line += strncmp(line, "\xef\xbb\xbf", 3) ? 0 : 3;
        if (line[strspn(line, " \t,;\"")] && line[strspn(line, " \t")] != '#')
            return line;
    }
    return NULL;
}

/* A tab if there is one, else whichever of comma and semicolon comes first, else a space. */
static char find_separator(const char *line)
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

static int split(char *line, char separator, struct cells *cells, struct why *why)
{
    cells->count = 0;
    for (size_t i = 0; line; i++) {
        char *cell = skip_blanks(line, separator == ' ' ? 0 : separator), *end;
        bool quoted = *cell == '"';
        if (!quoted)
            end = strchrnul(cell, separator);
        else if (!(end = unquote(cell)) ||
                 (*(end = skip_blanks(end, separator)) && *end != separator))
            return why_set(why, -EINVAL, "a quoted field does not end at its closing quote");
        line = *end ? end + 1 : NULL;
        if (!quoted)
            trim_end(cell, end);
        if (i >= MOST_CELLS && *cell)
            return why_set(why, -EINVAL, "the row has more than %d fields", MOST_CELLS);
        if (i < MOST_CELLS)
            cells->text[i] = cell;
        if (*cell)
            cells->count = i + 1;
    }
    return 0;
}

static enum column column_named(const char *title)
{
    static const char *const names[COLUMN_COUNT] = {
        " path name file filename filepath target destination dest ",
        " url source uri src location link sourceurl ",
        " size bytes length sizebytes filesize ",
        " sha256 checksum sha256sum hash digest ",
    };
    char word[24] = " ";
    size_t size = 1;

    for (; *title && size < sizeof word - 2; title++)
        if (isalnum((unsigned char)*title))
            word[size++] = tolower((unsigned char)*title);
    word[size] = ' ';
    enum column column = 0;
    while (column < COLUMN_COUNT && !strstr(names[column], word))
        column++;
    return column;
}

static bool looks_like_source(const char *text)
{
    return *text == '/' || remote_scheme(text);
}

/* Returns 1 if the row is a header. */
static int read_header(struct row_reader *reader, const struct cells *cells, struct why *why)
{
    size_t at[COLUMN_COUNT + 1] = {0};
    const char *twice = NULL, *unknown_sum = NULL;

    for (size_t i = 0; i < cells->count; i++) {
        const char *title = cells->text[i];
        enum column column = column_named(title);
        if (looks_like_source(title))
            return 0;
        if (column < COLUMN_COUNT && at[column])
            twice = title;
        if (column == COLUMN_COUNT && (strcasestr(title, "sha") || strcasestr(title, "sum")))
            unknown_sum = title;
        at[column] = i + 1;
    }
    if (!at[COLUMN_PATH] && !at[COLUMN_SOURCE])
        return 0;
    if (!at[COLUMN_PATH] || !at[COLUMN_SOURCE])
        return why_set(why, -EINVAL,
                       "the header has no '%s' column; the columns are path, url, "
                       "size and sha256",
                       at[COLUMN_PATH] ? "url" : "path");
    if (twice)
        return why_set(why, -EINVAL, "the column '%s' means the same as an earlier one", twice);
    /* Passing it over would leave files unchecked that the user believes to be checked. */
    if (unknown_sum && !at[COLUMN_SHA256])
        return why_set(why, -EINVAL, "the column '%s' is not known; call it sha256, or remove it",
                       unknown_sum);
    memcpy(reader->column, at, sizeof reader->column);
    reader->header_size = cells->count;
    return 1;
}

static int clean_path(char *path, struct why *why)
{
    size_t size = strlen(path);
    char *to = path;

    if (*path == '/')
        return why_set(why, -EINVAL, "the path '%s' leaves the mount; give it relative to the top",
                       path);
    if (size >= PATH_MAX)
        return why_set(why, -EINVAL, "the path is longer than %d bytes", PATH_MAX - 1);
    for (const char *name = path, *end;; name = end + 1) {
        end = strchrnul(name, '/');
        if (end - name == 2 && !strncmp(name, "..", 2))
            return why_set(why, -EINVAL, "the path '%s' leaves the mount; write it without '..'",
                           path);
        if (end - name > NAME_MAX)
            return why_set(why, -EINVAL, "a name in the path is longer than %d bytes", NAME_MAX);
        if (!*end && (!*name || !strcmp(name, ".")))
            return why_set(why, -EINVAL, "the path '%s' names no file", path);
        if (!*end)
            break;
    }
    for (const char *name = path; *name;) {
        size = strcspn(name, "/");
        bool empty = !size || (size == 1 && *name == '.');
        size += name[size] == '/';
        if (!empty)
            to = (char *)memmove(to, name, size) + size;
        name += size;
    }
    *to = 0;
    return 0;
}

static int read_source(const char *text, struct row *row, struct why *why)
{
    static const char *const schemes[] = {"http", "https", "dav", "davs", "s3"};

    row->source = text;
    for (size_t i = 0; i < COUNT(schemes); i++)
        if (remote_scheme_is(text, schemes[i]))
            return 0;
    /* The field is not quoted back, since a URL can hold a secret. */
    if (remote_scheme(text))
        return why_set(why, -EINVAL,
                       "'%.*s://' cannot be fetched; give an http(s), dav(s) or s3 "
                       "URL, or an absolute path",
                       (int)remote_scheme(text), text);
    if (*text != '/')
        return why_set(why, -EINVAL,
                       "no URL or absolute path follows the path; separate fields with tabs or "
                       "commas throughout, and start any other text with #");
    return 0;
}

static bool is_sha256(const char *text)
{
    return strlen(text) == 64 && strspn(text, "0123456789abcdefABCDEF") == 64;
}

static char *skip_label(char *sum)
{
    return sum + (strncasecmp(sum, "sha256:", 7) ? 0 : 7);
}

static int read_checks(const char *size, char *sum, struct row *row, struct why *why)
{
    size_t digits = strspn(size, "0123456789");

    if (*size && strcmp(size, "-")) {
        /* A table that has gaps in a column of numbers saves the rest as 123.0. */
        if (!digits || digits > 18 || (size[digits] && strcmp(size + digits, ".0")))
            return why_set(why, -EINVAL,
                           "the size is not a plain number of bytes; write only digits, and quote "
                           "a URL that holds the separator");
        row->size = strtoull(size, NULL, 10);
    }
    if (!*sum || !strcmp(sum, "-"))
        return 0;
    row->sha256 = sum = skip_label(sum);
    if (!is_sha256(sum))
        return why_set(why, -EINVAL, "the checksum is not the 64 hexadecimal digits of a SHA-256");
    for (; *sum; sum++)
        *sum = tolower((unsigned char)*sum);
    return 0;
}

static int read_cells(const struct row_reader *reader, const struct cells *cells, struct row *row,
                      struct why *why)
{
    static char nothing[1];
    char *field[COLUMN_COUNT];
    size_t most = reader->header_size ?: COLUMN_COUNT;

    for (size_t i = 0; i < COLUMN_COUNT; i++) {
        size_t at = reader->header_size ? reader->column[i] : i + 1;
        field[i] = at && at <= cells->count ? cells->text[at - 1] : nothing;
    }
    if (!reader->header_size && is_sha256(skip_label(field[COLUMN_SIZE]))) {
        char *sum = field[COLUMN_SIZE];
        field[COLUMN_SIZE] = field[COLUMN_SHA256];
        field[COLUMN_SHA256] = sum;
    }
    *row = (struct row){field[COLUMN_PATH], .size = ROW_NO_SIZE, .line = reader->line};
    if (remote_scheme(row->path))
        return why_set(why, -EINVAL,
                       "a URL stands in place of the path; give the path first, or "
                       "name the columns in a header");
    int rc = read_source(field[COLUMN_SOURCE], row, why) ?: clean_path(row->path, why);
    if (!rc && cells->count > most)
        return why_set(why, -EINVAL,
                       "the row has %zu fields, not %zu; quote a field that holds the separator",
                       cells->count, most);
    return rc ?: read_checks(field[COLUMN_SIZE], field[COLUMN_SHA256], row, why) ?: 1;
}

int row_read(struct row_reader *reader, struct row *row, struct why *why)
{
    for (char *line; (line = next_line(reader));) {
        bool first = !reader->separator;
        struct cells cells;
        if (strlen(line) > MOST_LINE)
            return why_set(why, -EINVAL, "the line is longer than %d bytes", MOST_LINE);
        /* Excel's own way to name the separator. */
        if (first && strlen(line) == 5 && !strncasecmp(line, "sep=", 4))
            continue;
        if (first)
            reader->separator = find_separator(line);
        int rc = split(line, reader->separator, &cells, why);
        if (!rc && first)
            rc = read_header(reader, &cells, why);
        if (rc <= 0)
            return rc ?: read_cells(reader, &cells, row, why);
    }
    return 0;
}
