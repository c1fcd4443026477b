/* A list of inputs: finds its layout from its first lines, and reads them all. */
#pragma once

#include "origin/inputs/row.h"

/* `text` ends with a NUL, and is cut up in place. A fault is on rows->line. */
int list_read(char *text, struct rows *rows, struct why *why);
