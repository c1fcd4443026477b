/* The syntax of the AWS CLI's `config` and `credentials` files. No message quotes a value. */
#pragma once

#include <jansson.h>

#include "util/log.h"

/* Gives an object of sections, each an object of strings. Keys are in lower case, and one that is
 * indented under another is "outer.inner". A section's name is its words, joined by one space. A
 * missing file has no sections. */
int aws_file_read(const char *path, json_t **sections, struct why *why);

/* Splits at blanks, with a POSIX shell's quotes and backslashes and none of its expansions. Gives
 * an array of strings, or NULL if a quote is not closed. */
json_t *aws_words(const char *text);
