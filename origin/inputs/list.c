#include "origin/inputs/list.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

#include "origin/inputs/sums.h"
#include "origin/inputs/table.h"
#include "util/cleanup.h"
#include "util/text.h"

#define SAMPLE_LINES 64

enum layout {
    LAYOUT_TABLE,
    LAYOUT_SUMS,
    LAYOUT_PLAIN
};

struct line {
    char *text;
    uint32_t number;
};

struct list {
    char *next;
    uint32_t number;
    enum {
        PGP_NONE,
        PGP_HEADERS,
        PGP_TEXT,
        PGP_SIGNATURE
    } pgp;
    struct line sample[SAMPLE_LINES];
    size_t sampled, taken;

    enum layout layout;
    struct table table;
    struct header header;
    struct cells_copy copy;
};

/* Lines */

/* The line without the armour of a clear-signed text, or NULL if it is all armour. */
static char *unsign(struct list *list, char *line, struct rows *rows)
{
    static const char begin[] = "-----BEGIN PGP SIGNED MESSAGE-----";

    if (!strncmp(line, begin, sizeof begin - 1)) {
        rows->line = list->number;
        rows_note(rows, NOTE_SIGNED, "the PGP signature is not checked; use 'gpg --verify'");
        list->pgp = PGP_HEADERS;
    } else if (list->pgp == PGP_HEADERS) {
        list->pgp = line[strspn(line, " \t")] ? PGP_HEADERS : PGP_TEXT;
    } else if (list->pgp == PGP_SIGNATURE) {
        list->pgp = strncmp(line, "-----END PGP", 12) ? PGP_SIGNATURE : PGP_NONE;
    } else if (list->pgp == PGP_TEXT && !strncmp(line, "-----BEGIN PGP", 14)) {
        list->pgp = PGP_SIGNATURE;
    } else {
        return line + (list->pgp == PGP_TEXT && !strncmp(line, "- ", 2) ? 2 : 0);
    }
    return NULL;
}

/* The next line that holds something. At the end, its text is NULL. */
static struct line cut_line(struct list *list, struct rows *rows)
{
    while (*list->next) {
        char *line = list->next, *end = line + strcspn(line, "\r\n");
        list->next = end + (!strncmp(end, "\r\n", 2) ? 2 : *end != 0);
        list->number++;
        *end = 0;
        line = unsign(list, line + text_bom(line), rows);
        if (!line || !line[strspn(line, " \t,;\"")] || line[strspn(line, " \t")] == '#')
            continue;
        /* Excel's own way to name the separator. */
        if (list->sampled || strlen(line) != 5 || strncasecmp(line, "sep=", 4))
            return (struct line){line, list->number};
    }
    return (struct line){0};
}

/* Plain lists */

static bool has_extension(const char *name)
{
    const char *dot = strrchr(path_name(name), '.');
    bool letter = false;

    for (const char *c = dot ? dot + 1 : ""; *c; c++) {
        if (!isalnum((unsigned char)*c))
            return false;
        letter |= isalpha((unsigned char)*c) != 0;
    }
    return letter;
}

static bool is_surely_path(const char *text)
{
    return cell_is_source(text) || !strncmp(text, "./", 2);
}

/* Any line could be a file's name. This keeps out those that are more likely to be something else.
 */
static bool is_one_name(const char *line, const struct cells_copy *copy)
{
    const struct cells *cells = &copy->cells;

    if (copy->separator == '\t' || strstr(line, " http") ||
        (cells->count && checksum_read(cells->text[cells->count - 1], NULL, NULL) == CHECKSUM_GOOD))
        return false;
    return is_surely_path(line) ||
           (cells->count && has_extension(line) && !strstr(line, "  ") && !strstr(line, "://") &&
            !cell_is_source(cells->text[1]) && !cell_read_size(cells->text[0], NULL) &&
            checksum_read(cells->text[0], NULL, NULL) != CHECKSUM_GOOD);
}

static int read_plain(struct list *list, char *line, struct rows *rows, struct why *why)
{
    struct row row = {.source = cell_trim(line), .size = ROW_NO_SIZE, .listed = true};
    struct cells *cells = &list->copy.cells;

    cells_copy(row.source, &list->copy);
    cells_close_up(cells, 0);
    if (cells->count == 1)
        memcpy(row.source, cells->text[0], strlen(cells->text[0]) + 1);
    else if (!is_one_name(row.source, &list->copy))
        return table_unknown(list->copy.separator == ' ' ? "text, not one file's name"
                                                         : "a table whose columns are not known",
                             why);
    return rows_add(rows, &row, why);
}

/* The layout */

static struct cells *sample_cells(struct list *list, size_t index)
{
    cells_copy(list->sample[index].text, &list->copy);
    cells_close_up(&list->copy.cells, 0);
    return &list->copy.cells;
}

static bool has_cell(const struct cells *cells, size_t first, bool (*test)(const char *))
{
    for (size_t i = first; i < cells->count; i++)
        if (test(cells->text[i]))
            return true;
    return false;
}

static bool is_checksum(const char *cell)
{
    return checksum_read(cell, NULL, NULL) >= CHECKSUM_DAMAGED;
}

static bool is_field(const char *cell)
{
    return cell_is_source(cell) || cell_read_size(cell, NULL) || checksum_read(cell, NULL, NULL);
}

static bool is_label(const char *cell)
{
    return cell[strlen(cell) - 1] == ':';
}

/* How much a line is like a header: 0 if it is none, and -1 if it holds data, so none can follow. A
 * title may have a column's name among its words, and a plain list may have a file of such a name.
 */
static int header_score(struct list *list, size_t index)
{
    struct header *header = &list->header;
    const struct cells *cells = sample_cells(list, index);
    bool spaced = list->copy.separator == ' ';

    if (has_cell(cells, 0, is_checksum) || has_cell(cells, 0, cell_is_source))
        return has_cell(cells, 0, is_label) ? 0 : -1;
    header->titles = *cells;
    if (!header_identify(header))
        return 0;
    if (cells->count == 1)
        return !index || (index + 1 < list->sampled && header->has_source &&
                          remote_scheme(list->sample[index + 1].text));
    if (header->known < 2 && (spaced || has_cell(cells, 0, is_field)))
        return 0;
    return (int)(header->known + !spaced * 4 + header->has_source * 8) * MOST_CELLS +
           (int)cells->count;
}

/* The header's index in the sample, or -1. */
static int find_header(struct list *list)
{
    int best = -1, best_score = 0;

    for (int i = 0, score = 0; score >= 0 && i < (int)list->sampled; i++)
        if ((score = header_score(list, i)) > best_score) {
            best = i;
            best_score = score;
        }
    return best;
}

static int take_header(struct list *list, size_t index, struct rows *rows, struct why *why)
{
    struct header *header = &list->header;
    char *line = list->sample[index].text;

    list->taken = index + 1;
    list->table = (struct table){cells_separator(line), header};
    rows->line = list->sample[index].number;
    int rc = cells_split(line, list->table.separator, &header->titles, why);
    if (rc)
        return rc;
    header_identify(header);
    /* With one column nothing is separated, so names need no quotes. */
    if (header->titles.count == 1 && !header->ena)
        list->layout = LAYOUT_PLAIN;
    rows->kind = header->gdc ? "a GDC manifest" : "a table with no url column";
    return header_check(header, why);
}

/* A table may name its files by their checksums, but then hardly only the first. */
static bool is_checksum_list(struct list *list)
{
    if (!sums_fit(list->sample[0].text))
        return false;
    for (size_t i = 1; i < list->sampled; i++) {
        const struct cells *cells = sample_cells(list, i);
        if (table_starts_with_path(cells) &&
            !is_checksum(cells->text[0] + (*cells->text[0] == '\\')))
            return false;
    }
    return true;
}

/* Whether the separators in a line part fields, and do not belong to one name. */
static bool has_fields(struct list *list, size_t index)
{
    const struct cells *cells = sample_cells(list, index);

    if (cells->count < 2)
        return false;
    if (list->copy.separator == '\t' || has_cell(cells, 0, is_checksum))
        return true;
    if (list->copy.separator == ' ' && !is_surely_path(cells->text[0]) &&
        !has_extension(cells->text[0]))
        return false;
    if (remote_scheme(cells->text[0]) && strchr(cells->text[0], '?'))
        return list->copy.separator == ' ';
    return has_cell(cells, 1, is_field)
               ? !has_extension(cells->text[cells->count - 1]) || has_cell(cells, 1, cell_is_source)
               : has_extension(cells->text[0]);
}

static bool is_table(struct list *list)
{
    if (table_starts_with_path(sample_cells(list, 0)) || list->copy.cells.count == 0)
        return true;
    if (has_cell(&list->copy.cells, 1, is_checksum))
        return true;
    for (size_t i = 0; i < list->sampled; i++)
        if (!has_fields(list, i))
            return false;
    return true;
}

static int find_layout(struct list *list, struct rows *rows, struct why *why)
{
    int header = -1;

    if (is_checksum_list(list)) {
        list->layout = LAYOUT_SUMS;
        rows->kind = "a checksum list";
    } else if ((header = find_header(list)) >= 0) {
        return take_header(list, header, rows, why);
    } else if (is_table(list)) {
        list->table.separator = cells_separator(list->sample[0].text);
        rows->kind = "a table of names";
    } else {
        list->layout = LAYOUT_PLAIN;
        rows->kind = "a list of names";
    }
    return 0;
}

static int read_line(struct list *list, char *line, struct rows *rows, struct why *why)
{
    if (strlen(line) > MOST_LINE)
        return why_set(why, -EINVAL, "the line is longer than %d bytes", MOST_LINE);
    if (list->layout == LAYOUT_SUMS)
        return sums_read(line, rows, why);
    return list->layout == LAYOUT_PLAIN ? read_plain(list, line, rows, why)
                                        : table_read(&list->table, line, rows, why);
}

int list_read(char *text, struct rows *rows, struct why *why)
{
    auto_free struct list *list = NEW(struct list);
    struct line line;

    list->next = text;
    while (list->sampled < SAMPLE_LINES && (line = cut_line(list, rows)).text)
        list->sample[list->sampled++] = line;
    int rc = list->sampled ? find_layout(list, rows, why) : 0;
    while (!rc) {
        line = list->taken < list->sampled ? list->sample[list->taken++] : cut_line(list, rows);
        if (!line.text)
            break;
        rows->line = line.number;
        rc = read_line(list, line.text, rows, why);
    }
    if (rc)
        return rc;
    if (list->pgp == PGP_HEADERS || list->pgp == PGP_TEXT) {
        rows->line = list->number;
        return why_set(why, -EINVAL,
                       "the signed list ends before its signature; download it again");
    }
    return rows_finish(rows, why);
}
