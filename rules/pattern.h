/* Patterns with gitignore's meaning. A pattern never changes once compiled, so any thread may use
 * it. Paths are relative, with no empty component; they are compared as bytes.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "util/log.h"

struct pattern;

/* Refuses what could never match, such as an unclosed bracket. */
int pattern_compile(const char *text, struct pattern **pattern, struct why *why);
void pattern_free(struct pattern *pattern);

/* `name` is the last component of `path`. Allocates nothing, and takes at worst the product of the
 * two lengths. */
bool pattern_match(const struct pattern *pattern, const char *path, const char *name,
                   bool directory);

/* The length of the pattern's top directory in a path that it matches. That is the last directory
 * which the pattern names without a wildcard, before any "**"; with none, the root. */
size_t pattern_top(const struct pattern *pattern, const char *path);

/* `text` as such a path, for the caller to free: without "." and empty components. NULL if it has a
 * "..". */
char *path_clean(const char *text);
