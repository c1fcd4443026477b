/* Strings and paths. Results are the caller's to free. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "util/log.h"

char *text_format(const char *format, ...) PRINTF(1, 2);

/* Valid UTF-8 without control characters: any other byte, and a backslash, becomes \xNN. */
char *text_escape(const char *raw);
/* Undoes text_escape. */
char *text_unescape(const char *escaped);
/* The escaped text as a JSON string. Every path in JSON goes through this. */
json_t *text_json(const char *raw);

/* The length of the UTF-8 byte-order mark that the text begins with, or 0. */
size_t text_bom(const char *text);

/* Continues a 64-bit hash; start with 0. Stored states hold its results, so it cannot change. */
uint64_t text_hash(uint64_t hash, const void *bytes, size_t size);

/* Relative paths, in which "" is the root. */
char *path_join(const char *directory, const char *name);
/* Whether `path` is `top` or lies below it. */
bool path_within(const char *path, const char *top);
/* The last component, inside `path`. */
const char *path_name(const char *path);
