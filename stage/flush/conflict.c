/* Conflicts: the origin's file keeps its name, and ours gets one beside it. Each is stored until a
 * barrier has told somebody.
 */
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "stage/flush/order.h"

/* The blob is the path, the text and the uid, with a NUL between each two. */
uid_t conflict_uid(struct cache *cache, uint64_t ino)
{
    size_t size = 0, at = 0;
    auto_free char *blob = blob_get(cache, BLOB_CONFLICT, ino, &size);

    for (int field = 0; field < 2 && at < size; field++)
        at += strlen(blob + at) + 1;
    return at < size ? strtoul(blob + at, NULL, 10) : 0;
}

void conflict_show(struct flusher *flusher, uint64_t ino, const char *path, const char *text)
{
    uid_t uid = conflict_uid(flusher->cache, ino);

    if (json_array_size(flusher->conflicts) == MOST_LISTED)
        json_array_remove(flusher->conflicts, 0);
    json_array_append_new(flusher->conflicts,
                          json_pack("{so so so*}", "path", text_json(path), "error",
                                    text_json(text), "uid", uid ? json_integer(uid) : NULL));
    flusher->conflict_count++;
}

char *conflict_load(struct cache *cache, uint64_t ino, const char **text)
{
    size_t size = 0;
    char *path = blob_get(cache, BLOB_CONFLICT, ino, &size);

    if (!path)
        return NULL;
    size_t first = strlen(path) + 1;
    *text = path + MIN(first, size);
    return path;
}

void flush_conflict(struct flusher *flusher, uint64_t ino, const char *path, const char *text)
{
    const struct dirty_entry *dirty = dirty_find(flusher, ino);
    const struct origin_user *user = dirty ? dirty->user : user_stored(flusher, ino);
    auto_free char *blob = text_format("%s/%s/%u", path, text, user ? user->uid : 0);
    size_t size = strlen(blob);

    blob[strlen(path)] = blob[strlen(path) + 1 + strlen(text)] = 0;
    blob_put(flusher->cache, BLOB_CONFLICT, ino, blob, size);
    log_at(flusher->core->config.quiet ? LEVEL_INFO : LEVEL_WARNING, "conflict at %s: %s", path,
           text);
    conflict_show(flusher, ino, path, text);
    if (dirty_find(flusher, ino))
        waits_conflict(dirty_find(flusher, ino), ino, path, text);
    markers_withhold(flusher, ino, path);
}

/* Takes this host's conflict mark off the name, and returns its number, or 0. */
static unsigned long unmark(const char *mark, char *name)
{
    char *at = strstr(name, mark), *end;
    unsigned long number = at ? strtoul(at + strlen(mark), &end, 10) : 0;

    if (!number || *end)
        return 0;
    *at = 0;
    return number;
}

/* What is below a directory loses its path with it. */
static void tell_below(struct flusher *flusher, uint64_t dir, const char *path, const char *text)
{
    auto_free char *top = entry_path_any(flusher->cache, dir);
    struct map below = dirty_within(flusher, top);

    map_each (slot, &below)
        waits_conflict(slot->pointer, dir, path, text);
    map_clear(&below);
}

void conflict_rename(struct flusher *flusher, uint64_t ino, const struct place *place)
{
    auto_free char *mark = text_format(CONFLICT_MARK "%s-", flusher->host);
    struct place base = *place, beside = {place->dir};
    unsigned long number = unmark(mark, base.name);
    struct slot slot;
    struct entry entry;

    if (!entry_load(flusher->inodes, ino, &entry))
        return;
    do {
        auto_free char *suffix = text_format("%s%lu", mark, ++number);
        auto_free char *name =
            text_format("%.*s%s", (int)(NAME_MAX - strlen(suffix)), base.name, suffix);
        beside = place_of(place->dir, name);
        slot = slot_get(flusher->cache, &beside);
    } while (slot.here || slot.there);
    entry_unname(flusher->cache, &entry, place);
    entry_name(flusher->cache, &entry, &beside);
    entry_accept_any_name(&entry);
    entry_put(flusher->cache, &entry);
    kernel_drop_name(flusher->inodes, place);

    const char *earlier;
    auto_free char *first = conflict_load(flusher->cache, ino, &earlier);
    auto_free char *path = place_path_any(flusher->cache, &base, HERE);
    auto_free char *text =
        text_format("the origin has a version that this node had not seen; ours is beside it as %s",
                    beside.name);
    /* The name that was tried before was taken too: that is the same conflict. */
    if (first && !strcmp(first, path) && strcmp(base.name, place->name)) {
        json_array_remove(flusher->conflicts, json_array_size(flusher->conflicts) - 1);
        flusher->conflict_count--;
    }
    flush_conflict(flusher, ino, path, text);
    if (S_ISDIR(entry.mode))
        tell_below(flusher, ino, path, text);
}
