/* A table's header: what each column holds, going by its title. */
#pragma once

#include "origin/inputs/cells.h"
#include "origin/inputs/checksum.h"

#define NO_COLUMN SIZE_MAX

enum role {
    ROLE_OTHER,
    ROLE_PATH,
    ROLE_SOURCE,
    ROLE_SIZE,
    ROLE_CHECKSUM,
    ROLE_FOREIGN_CHECKSUM
};

struct column {
    enum role role;
    size_t rank;                       /* among columns of one role, the lowest is used */
    const struct algorithm *algorithm; /* if a checksum's title names one */
};

/* In an ENA report, these columns list a run's files of one kind. Any may be NO_COLUMN. */
struct ena_group {
    size_t ftp, bytes, md5;
};

/* It points into the header's line. */
struct header {
    struct cells titles;
    struct column columns[MOST_CELLS];
    size_t known; /* how many have a role */
    bool has_path, has_source;
    bool gdc, ena;
    struct ena_group groups[4]; /* the most wanted first */
};

/* Fills in the rest from `titles`. Returns whether the table can name files. */
bool header_identify(struct header *header);
/* Refuses two columns that cannot be told apart. */
int header_check(const struct header *header, struct why *why);
