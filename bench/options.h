/* The instruments' options. A bad one is logged here, with what was expected. */
#pragma once

#include <getopt.h>
#include <stdbool.h>
#include <stdint.h>

/* getopt_long(); `letters` must begin with a colon. */
int option_next(int argc, char **argv, const char *letters, const struct option *options);
bool option_duration(const char *name, const char *text, int64_t *ns);
bool option_count(const char *name, const char *text, uint64_t least, uint64_t most,
                  uint64_t *count);
