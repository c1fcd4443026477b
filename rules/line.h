/* One line of a rules file: a pattern, and what its words say. */
#pragma once

#include "rules/rules.h"

/* The parts of a rule. Each is decided by the last matching line that speaks of it. */
enum rule_part {
    PART_KIND,
    PART_PRIVATE,
    PART_PIN,
    PART_INPLACE,
    PART_TTL,
    PART_COUNT
};

struct line {
    struct pattern *pattern;
    unsigned parts;            /* a bit for each part that it speaks of */
    int64_t value[PART_COUNT]; /* a rule_kind, three truth values and a duration */
    char *source, *text;
    unsigned number;
};

/* Fills the first three fields from `text`, which has no line end and no outer blanks. */
int line_parse(const char *text, struct line *line, struct why *why);
