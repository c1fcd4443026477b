/* A manifest is refused with a message, or gives a tree that stays inside the mount. */
#include <limits.h>

#include "fuzz/fuzz.h"
#include "origin/inputs/manifest.h"
#include "origin/remote/remote.h"

static void try_with(const char *base, const uint8_t *bytes, size_t size)
{
    struct manifest *manifest;
    struct why why = {""};
    size_t count;

    if (manifest_parse("fuzz", fuzz_text(bytes, size), size, base, &manifest, &why)) {
        REQUIRE(!strncmp(why.text, "fuzz", 4));
        return;
    }
    const struct input *nodes = manifest_nodes(manifest, &count);
    for (const struct input *node = nodes + 1; node < nodes + count; node++) {
        const char *name = node->name;
        REQUIRE(*name && strlen(name) <= NAME_MAX && !strchr(name, '/'));
        REQUIRE(strcmp(name, ".") && strcmp(name, ".."));
        REQUIRE(manifest_child(manifest, &nodes[node->parent], name) == node);
        REQUIRE(!node->source != !manifest_next(manifest, node, NULL));
        REQUIRE(!node->source || *node->source == '/' || remote_scheme(node->source));
        REQUIRE(!node->sum || strspn(node->sum, "0123456789abcdef") == 2 * node->algorithm->size);
    }
    manifest_free(manifest);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    log_set_level(LEVEL_ERROR);
    try_with(NULL, bytes, size);
    try_with("/data", bytes, size);
    try_with("http://127.0.0.1/data", bytes, size);
    return 0;
}
