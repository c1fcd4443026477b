/* The lines of a checksum list: "SUM  NAME" as GNU writes them, and "ALGORITHM (NAME) = SUM" as BSD
 * and OpenSSL do.
 */
#pragma once

#include "origin/inputs/row.h"

/* Whether it is such a line, and not a table's row that starts with a checksum. */
bool sums_fit(const char *line);
/* Cuts the line up in place. */
int sums_read(char *line, struct rows *rows, struct why *why);
