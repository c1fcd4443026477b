/* The fields of a line, as people and spreadsheets save them. The line is cut up in place. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "util/log.h"

#define MOST_LINE 16384
#define MOST_CELLS 512

struct cells {
    char *text[MOST_CELLS];
    size_t count; /* without the empty ones at the end */
    size_t all;   /* with them, as the line was split */
};

/* Cells that leave their line as it is. */
struct cells_copy {
    struct cells cells;
    char separator;
    char line[MOST_LINE + 1];
};

/* A tab if there is one, else whichever of comma and semicolon comes first, else a space. */
char cells_separator(const char *line);
int cells_split(char *line, char separator, struct cells *cells, struct why *why);
/* With the line's own separator. A line that cannot be split has no cells. */
void cells_copy(const char *line, struct cells_copy *copy);
/* Removes the empty cells from index `first` on. */
void cells_close_up(struct cells *cells, size_t first);

/* Cuts the blanks off both ends. */
char *cell_trim(char *text);
/* Empty, or a word for "no value", such as NA. */
bool cell_is_missing(const char *text);
/* Whether it is a number of bytes. `size` may be NULL. */
bool cell_read_size(const char *text, uint64_t *size);
/* A URL of any scheme, or an absolute path. */
bool cell_is_source(const char *text);
