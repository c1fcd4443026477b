/* The rows of a table, with a header or without. Lines are cut up in place. */
#pragma once

#include "origin/inputs/header.h"
#include "origin/inputs/row.h"

/* Start with `separator` set, and `header` if there is one. */
struct table {
    char separator;
    const struct header *header;
    bool has_paths; /* without a header: an earlier row has had a path and a source */
};

/* Whether the cells are a path, then a source, then anything. */
bool table_starts_with_path(const struct cells *cells);
int table_read(struct table *table, char *line, struct rows *rows, struct why *why);
/* Returns -EINVAL, and says what a list must look like. */
int table_unknown(const char *seems, struct why *why);
