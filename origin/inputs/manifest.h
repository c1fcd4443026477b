/* A manifest: the tree of inputs and of the directories that lead to them. It never changes once
 * read, so any thread may use it, and it owns its nodes.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "origin/inputs/row.h"
#include "origin/origin.h"

#define MANIFEST_MOST_SIZE ((size_t)1 << 30)

struct manifest;

/* Takes `text`, which has a NUL after its `size` bytes. `name` is for messages, and `base`, which
 * may be NULL, is where relative sources are. What is doubtful is logged. */
int manifest_parse(const char *name, char *text, size_t size, const char *base,
                   struct manifest **manifest, struct why *why);
int manifest_load(const struct origin_options *options, struct manifest **manifest,
                  struct why *why);
void manifest_free(struct manifest *manifest);

/* The deepest node on the way to `path`; *rest is what is left of the path, "" if it was found. */
const struct input *manifest_find(const struct manifest *manifest, const char *path,
                                  const char **rest);
/* The child of `directory` with this name, or NULL. */
const struct input *manifest_child(const struct manifest *manifest, const struct input *directory,
                                   const char *name);
/* The child after `child` (NULL: the first), or NULL. */
const struct input *manifest_next(const struct manifest *manifest, const struct input *directory,
                                  const struct input *child);
/* All nodes; the first is the root. */
const struct input *manifest_nodes(const struct manifest *manifest, size_t *count);
/* When the file was last changed. */
int64_t manifest_mtime(const struct manifest *manifest);
