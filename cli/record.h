/* Reading and writing a Slurm job's record, whose names util/job_record.h lists. */
#pragma once

#include <stdbool.h>

#include "util/job_record.h"

/* Where one of its links leads, for the caller to free; NULL if it has none. */
char *record_link(const char *record, const char *name);

/* One of the files that the user writes, for the caller to free; NULL if it is empty. */
char *record_note(const char *record, const char *name);
void record_set_note(const char *record, const char *name, const char *text);
