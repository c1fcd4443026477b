/* Where a manifest's inputs come from: files and URLs, checked against their size and checksum.
 * Safe from any thread once open. An input that cannot be had is -EIO, never -ENOENT: the manifest
 * says that it exists.
 */
#pragma once

#include "origin/inputs/inputs.h"
#include "origin/inputs/manifest.h"
#include "origin/origin.h"

struct sources;

/* Checks every URL, without a request. `manifest` and `inner` stay the caller's. */
int sources_open(const struct manifest *manifest, struct origin *inner,
                 const struct origin_options *options, struct sources **sources, struct why *why);
void sources_close(struct sources *sources);

/* The stat of an input whose line says all, so that it takes no request; otherwise false. */
bool source_known(const struct sources *sources, const struct input *input, struct origin_stat *st);

struct input_identity source_identity(const struct sources *sources, const struct input *input);

/* `path` is the input's. The contracts are those of origin.h. */
int source_stat(struct sources *sources, const struct input *input, const char *path,
                struct origin_stat *st);
int source_read(struct sources *sources, const struct input *input, const char *path,
                const struct version *version, uint64_t offset, uint64_t size, origin_sink_fn *sink,
                void *context);
