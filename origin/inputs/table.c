#include "origin/inputs/table.h"

#include <errno.h>
#include <string.h>

#include "util/cleanup.h"
#include "util/text.h"

#define LEAST_CRC 6 /* digits: some programs drop leading zeros */

/* What a row says besides, for a warning. Each is a title or a value, or NULL. */
struct doubts {
    const char *unchecked, *damaged, *unused_name, *empty_source;
};

int table_unknown(const char *seems, struct why *why)
{
    return why_set(why, -EINVAL,
                   "this seems to be %s; give a header with the columns path, url, size and a "
                   "checksum, or a checksum list, or one URL or path a line (./NAME if it is "
                   "relative), and start any other text with #",
                   seems);
}

static int no_source(struct why *why)
{
    return why_set(why, -EINVAL,
                   "no URL or absolute path follows the path; separate fields with tabs or commas "
                   "throughout, start any other text with #, and give --inputs-base for relative "
                   "sources");
}

static int misplaced_url(struct why *why)
{
    return why_set(why, -EINVAL,
                   "a URL stands in place of the path; give the path first, or name the columns in "
                   "a header, or quote a URL that holds the separator");
}

static int read_size(const char *text, struct row *row, struct why *why)
{
    if (cell_read_size(text, &row->size) || cell_is_missing(text))
        return 0;
    return why_set(why, -EINVAL,
                   "the size is not a plain number of bytes; write only digits, and quote a URL "
                   "that holds the separator");
}

/* Without a header */

bool table_starts_with_path(const struct cells *cells)
{
    return cells->count > 1 && !cell_is_source(cells->text[0]) && cell_is_source(cells->text[1]);
}

/* Returns 1 if the cell is neither a size nor a checksum. */
static int read_check(const char *cell, struct row *row, struct doubts *doubts, struct why *why)
{
    if (cell_is_missing(cell) || (row->size == ROW_NO_SIZE && cell_read_size(cell, &row->size)))
        return 0;
    enum checksum_is is = checksum_read(cell, NULL, &row->checksum);
    if (is == CHECKSUM_FOREIGN)
        doubts->unchecked = cell;
    return is == CHECKSUM_DAMAGED ? rows_bad_checksum(NULL, why) : is == CHECKSUM_NONE;
}

static int read_unnamed_cell(const struct cells *cells, size_t at, struct row *row,
                             struct doubts *doubts, struct why *why)
{
    char *cell = cells->text[at];

    if (cell_is_source(cell) && !row->source) {
        row->source = cell;
        return 0;
    }
    int rc = read_check(cell, row, doubts, why);
    if (rc <= 0)
        return rc;
    if (row->path && row->source)
        return why_set(
            why, -EINVAL,
            "field %zu is not a plain number of bytes or a checksum; name the columns in "
            "a header, and quote a field that holds the separator",
            at + 1);
    bool source_first = row->source && row->source == cells->text[0];
    if (source_first && *row->source != '/')
        return misplaced_url(why);
    if (source_first)
        return why_set(why, -EINVAL,
                       "the path '%s' leaves the mount; give it relative to the top, before its "
                       "source, or quote a path that holds the separator",
                       row->source);
    if (row->path)
        return table_unknown("a table whose columns are not known", why);
    row->path = cell;
    return 0;
}

/* Each cell is known by its form, but for a path that its source follows. */
static int read_unnamed(struct table *table, struct cells *cells, struct row *row,
                        struct doubts *doubts, struct rows *rows, struct why *why)
{
    cells_close_up(cells, 0);
    bool path_first = table_starts_with_path(cells);
    if (path_first)
        row->path = cells->text[0];
    for (size_t i = path_first; i < cells->count; i++) {
        int rc = read_unnamed_cell(cells, i, row, doubts, why);
        if (rc)
            return rc;
    }
    bool checked = row->checksum.algorithm;
    if (path_first && !checked && checksum_read(row->path, NULL, NULL) == CHECKSUM_GOOD)
        rows_note(rows, NOTE_NAME,
                  "the first field looks like a checksum, but names the file and is not checked; "
                  "to choose, add the header 'checksum,url' or 'path,url', with this separator");
    if (table->has_paths && !row->path)
        return why_set(why, -EINVAL, "the row has no path, as earlier ones have");
    if (table->has_paths && !row->source && !checked)
        return no_source(why);
    /* Those of `du` and `cksum` begin with a number that is no size. */
    if ((!row->path && !row->source) || (!row->source && !checked && row->path != cells->text[0]))
        return table_unknown("a table whose columns are not known", why);
    table->has_paths |= row->path && row->source;
    row->source = row->source ?: TAKE(row->path);
    return 0;
}

/* With a header */

static char *cell_at(const struct cells *cells, size_t at)
{
    static char nothing[1];

    return at < cells->count ? cells->text[at] : nothing;
}

static bool is_name(const char *text)
{
    return *text && !cell_is_source(text);
}

static bool is_value(const char *text)
{
    return !cell_is_missing(text);
}

/* The best column of that role, but for `other`, whose cell fits (NULL: any does); or NO_COLUMN. */
static size_t best_column(const struct header *header, const struct cells *cells, enum role role,
                          bool (*fits)(const char *), size_t other)
{
    size_t best = NO_COLUMN;

    for (size_t i = 0; i < header->titles.count; i++)
        if (header->columns[i].role == role && i != other &&
            (best == NO_COLUMN || header->columns[i].rank < header->columns[best].rank) &&
            (!fits || fits(cell_at(cells, i))))
            best = i;
    return best;
}

static int read_places(const struct header *header, const struct cells *cells, struct row *row,
                       struct doubts *doubts, struct why *why)
{
    enum role role = header->has_source ? ROLE_SOURCE : ROLE_PATH;
    size_t first = best_column(header, cells, role, NULL, NO_COLUMN);
    size_t source = best_column(header, cells, role, cell_is_source, NO_COLUMN);
    size_t path = best_column(header, cells, ROLE_PATH, is_name, NO_COLUMN);

    if (source == NO_COLUMN)
        source = header->has_source ? first : path;
    else if (header->has_source && source != first && cell_is_missing(cell_at(cells, first)))
        doubts->empty_source = header->titles.text[first];
    if (path == NO_COLUMN && header->has_source)
        path = best_column(header, cells, ROLE_PATH, NULL, NO_COLUMN);
    row->source = cell_at(cells, source);
    row->path = path == NO_COLUMN || path == source ? NULL : cell_at(cells, path);

    size_t unused = best_column(header, cells, ROLE_PATH, is_name, path);
    if (unused != NO_COLUMN && strcmp(cells->text[unused], path_name(cell_at(cells, path))))
        doubts->unused_name = header->titles.text[unused];
    if (row->path && remote_scheme(row->path))
        return misplaced_url(why);
    if (header->has_source ? cell_is_missing(row->source) : !*row->source)
        return header->has_source ? no_source(why) : why_set(why, -EINVAL, "the row has no path");
    return 0;
}

static bool is_unchecked(const struct column *column, const char *cell, enum checksum_is is)
{
    if (column->role == ROLE_FOREIGN_CHECKSUM)
        return strlen(cell) >= LEAST_CRC;
    return (is == CHECKSUM_GOOD) != (column->role == ROLE_CHECKSUM);
}

/* Of several checksums the strongest is used. Only a row with none is at fault for a bad one. */
static int read_checksums(const struct header *header, const struct cells *cells, struct row *row,
                          struct doubts *doubts, struct why *why)
{
    const struct algorithm *expected = NULL;

    for (size_t i = 0; i < cells->count; i++) {
        const struct column *column = &header->columns[i];
        const char *cell = cells->text[i], *title = header->titles.text[i];
        bool own = column->role == ROLE_CHECKSUM;
        if ((column->role != ROLE_OTHER && column->role < ROLE_CHECKSUM) || cell_is_missing(cell))
            continue;
        enum checksum_is is = checksum_read(cell, column->algorithm, own ? &row->checksum : NULL);
        if (own && is == CHECKSUM_DAMAGED) {
            doubts->damaged = title;
            expected = column->algorithm;
        } else if (is_unchecked(column, cell, is)) {
            doubts->unchecked = *title ? title : cell;
        }
    }
    return doubts->damaged && !row->checksum.algorithm ? rows_bad_checksum(expected, why) : 0;
}

/* It changes no cell, so that another reading can be tried. */
static int read_named(const struct header *header, const struct cells *cells, struct row *row,
                      struct doubts *doubts, bool has_base, struct why *why)
{
    *row = (struct row){.size = ROW_NO_SIZE};
    *doubts = (struct doubts){0};
    int rc = read_places(header, cells, row, doubts, why);

    if (!rc && header->has_source && !has_base && !cell_is_source(row->source))
        rc = no_source(why);
    if (!rc && cells->count > header->titles.count)
        rc = why_set(why, -EINVAL,
                     "the row has %zu fields, not %zu; quote a field that holds the separator",
                     cells->count, header->titles.count);
    size_t size = best_column(header, cells, ROLE_SIZE, is_value, NO_COLUMN);
    return rc ?: read_size(cell_at(cells, size), row, why)
                     ?: read_checksums(header, cells, row, doubts, why);
}

static bool is_astray(const struct header *header, size_t at, const char *cell)
{
    const struct column *column = &header->columns[at];

    if (!*header->titles.text[at])
        return *cell;
    return (column->role >= ROLE_SIZE && cell_is_source(cell)) ||
           (column->algorithm && cell_read_size(cell, NULL));
}

/* Puts the cells under the titles in turn, as the eye does where several tabs line the columns up.
 * Returns whether that may be meant: a cell stands under no title or a wrong one, or there is one
 * for each. An empty title at the start is a column of row numbers. */
static bool line_up(const struct header *header, const struct cells *cells, struct cells *lined)
{
    const struct cells *titles = &header->titles;
    size_t first = 0, from, to;
    bool astray = cells->count > titles->count;

    while (!*titles->text[first])
        first++;
    for (size_t i = first; !astray && i < cells->count; i++)
        astray = is_astray(header, i, cells->text[i]);
    lined->count = 0;
    for (from = to = 0; to < titles->count; to++) {
        bool titled = to >= first && *titles->text[to];
        while (titled && from < cells->count && !*cells->text[from])
            from++;
        if (from >= cells->count)
            return astray;
        lined->text[lined->count++] = cell_at(cells, titled || to < first ? from++ : NO_COLUMN);
    }
    return from == cells->count;
}

/* A program gives each row as many tabs as the header, and then every cell counts. */
static int read_aligned(const struct table *table, const struct cells *cells, struct row *row,
                        struct doubts *doubts, bool has_base, struct why *why)
{
    const struct header *header = table->header;
    bool regular = table->separator != '\t' || cells->all == header->titles.all;
    struct cells lined;

    if (regular && !read_named(header, cells, row, doubts, has_base, NULL))
        return 0;
    if (table->separator == '\t' && line_up(header, cells, &lined) &&
        !read_named(header, &lined, row, doubts, has_base, NULL))
        return 0;
    return read_named(header, cells, row, doubts, has_base, why);
}

/* A run's files are separated by semicolons, in each of the three columns. */
static int read_ena(const struct header *header, const struct cells *cells, struct rows *rows,
                    struct why *why)
{
    const struct ena_group *group = header->groups, *end = group + COUNT(header->groups);
    const struct algorithm *md5 = checksum_algorithm("md5", 3);
    int rc = 0;

    while (group < end && cell_is_missing(cell_at(cells, group->ftp)))
        group++;
    if (group == end) {
        rows_note(rows, NOTE_SOURCE, "the run has no files");
        return 0;
    }
    char *files = cell_at(cells, group->ftp), *sizes = cell_at(cells, group->bytes);
    char *sums = cell_at(cells, group->md5);
    bool has_sizes = is_value(sizes), has_sums = is_value(sums);
    while (!rc && files) {
        struct row row = {.source = strsep(&files, ";"), .size = ROW_NO_SIZE};
        const char *size = has_sizes ? strsep(&sizes, ";") : "";
        const char *sum = has_sums ? strsep(&sums, ";") : "";
        if ((has_sizes && !sizes != !files) || (has_sums && !sums != !files))
            return why_set(why, -EINVAL, "the run's files, sizes and checksums differ in number");
        if (*sum && checksum_read(sum, md5, &row.checksum) != CHECKSUM_GOOD)
            return rows_bad_checksum(md5, why);
        if (*row.source)
            rc = read_size(size, &row, why) ?: rows_add_ena(rows, &row, why);
    }
    return rc;
}

/* As where two tables were joined with cat. */
static bool repeats_header(const struct header *header, const struct cells *cells)
{
    for (size_t i = 0; i < header->titles.count; i++)
        if (strcmp(cell_at(cells, i), header->titles.text[i]))
            return false;
    return cells->count == header->titles.count;
}

static bool is_uuid(const char *text)
{
    return strlen(text) == 36 && strspn(text, "0123456789abcdef-") == 36;
}

int table_read(struct table *table, char *line, struct rows *rows, struct why *why)
{
    const struct header *header = table->header;
    struct row row = {.size = ROW_NO_SIZE};
    struct doubts doubts = {0};
    struct cells cells;
    int rc = cells_split(line, table->separator, &cells, why);

    if (rc || !cells.count || (header && repeats_header(header, &cells)))
        return rc;
    if (header && header->ena)
        return read_ena(header, &cells, rows, why);
    rc = header ? read_aligned(table, &cells, &row, &doubts, rows->base, why)
                : read_unnamed(table, &cells, &row, &doubts, rows, why);
    if (rc)
        return rc;
    if (doubts.unchecked && !row.checksum.algorithm)
        rows_unchecked(rows, doubts.unchecked);
    if (doubts.damaged)
        rows_note(rows, NOTE_DAMAGED, "'%.80s' is malformed, so only another checksum is checked",
                  doubts.damaged);
    if (doubts.unused_name)
        rows_note(rows, NOTE_NAME,
                  "another column names the file, and '%.80s' is passed over; to use that, make it "
                  "the only one called path",
                  doubts.unused_name);
    if (doubts.empty_source)
        rows_note(rows, NOTE_SOURCE, "'%.80s' is empty, so another column gives the source",
                  doubts.empty_source);
    if (header && header->gdc && is_uuid(cells.text[0]))
        return rows_add_gdc(rows, &row, cells.text[0], why);
    return rows_add(rows, &row, why);
}
