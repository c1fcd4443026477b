/* Looking into a state that may have no origin any more: verifying it, and copying it out. */
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>

#include "stage/flush/flush.h"
#include "stage/ops/ops.h"
#include "stage/stage.h"
#include "util/cleanup.h"
#include "util/text.h"

static void fault(struct stage *stage, json_t *faults, uint64_t ino, const char *what)
{
    if (json_array_size(faults) >= MOST_LISTED)
        return;
    auto_free char *path = entry_path_any(stage->cache, ino);
    auto_free char *text = text_format("%s (entry %" PRIu64 "): %s", path, ino, what);
    json_array_append_new(faults, text_json(text));
}

static const char *names_fault(struct stage *stage, const struct entry *entry)
{
    uint32_t heres = entry->ino == ROOT, theres = heres;

    for (struct link link = {0}; link_next(stage->cache, entry->ino, &link);) {
        struct slot slot = slot_get(stage->cache, &link.place);
        if (link.here != (slot.here == entry->ino) || link.there != (slot.there == entry->ino))
            return "its directory disagrees about its name";
        auto_free char *here = link.here ? place_path(stage->cache, &link.place, HERE) : NULL;
        auto_free char *there = link.there ? place_path(stage->cache, &link.place, THERE) : NULL;
        if ((link.here && !here) || (link.there && !there))
            return "no path leads to it";
        if (strchr(link.place.name, '/') || !strcmp(link.place.name, ".."))
            return "its name is impossible";
        heres += link.here;
        theres += link.there;
    }
    if (heres != entry->names || (S_ISDIR(entry->mode) && (heres > 1 || theres > 1)))
        return "the number of its names is wrong";
    return NULL;
}

static const char *children_fault(struct stage *stage, const struct entry *dir)
{
    struct entry child;
    struct slot slot;

    for (struct place place = {dir->ino}; slot_next(stage->cache, &place, &slot);)
        if (!S_ISDIR(dir->mode) || (slot.here && !entry_get(stage->cache, slot.here, &child)) ||
            (slot.there && !entry_get(stage->cache, slot.there, &child)))
            return "a name in it leads nowhere";
    return NULL;
}

static const char *content_fault(struct stage *stage, const struct entry *entry)
{
    auto_free void *target = blob_get(stage->cache, BLOB_TARGET, entry->ino, NULL);
    struct stat st;

    if (!flush_intent_sound(stage->cache, entry))
        return "the record of its flush is damaged";
    if (S_ISLNK(entry->mode) && entry->names && !(entry->flags & ENTRY_UNSTATED) && !target)
        return "its target is missing";
    /* A clean body that is wrong is only dropped. */
    if (!(entry->flags & ENTRY_BODY) ||
        !(entry->flags & (entry->names ? ENTRY_DIRTY | ENTRY_INTENT : ENTRY_INTENT)))
        return NULL;
    auto_close int fd = body_open(stage->cache, entry->ino, O_RDONLY | O_NONBLOCK);
    if (fd == -EACCES)
        return "its unflushed body may not be read";
    if (fd < 0 || fstat(fd, &st) < 0 || !S_ISREG(st.st_mode))
        return "its unflushed body is missing";
    if (entry->names && !(entry->flags & ENTRY_WRITING) && (uint64_t)st.st_size != entry->size)
        return "its body has the wrong size";
    return NULL;
}

json_t *stage_verify(struct stage *stage)
{
    json_t *faults = json_array();

    LOCKED(stage->core);
    if (!stage->core->config.origin)
        cache_audit(stage->cache);
    if (cache_totals(stage->cache)->entries && !entry_get(stage->cache, ROOT, &(struct entry){0}))
        json_array_append_new(faults, json_string("its top directory is missing"));
    for (struct entry entry = {0}; entry_next(stage->cache, entry.ino, &entry);) {
        const char *what = names_fault(stage, &entry);
        what = what ? what : children_fault(stage, &entry);
        what = what ? what : content_fault(stage, &entry);
        if (what)
            fault(stage, faults, entry.ino, what);
    }
    return faults;
}

struct name {
    uint64_t ino;
    char *path;
};

static int by_path(const void *a, const void *b)
{
    return strcmp(((const struct name *)a)->path, ((const struct name *)b)->path);
}

struct names {
    struct cache *cache;
    struct name *all;
    size_t count, room;
};

static void add_names(void *context, uint64_t ino)
{
    struct names *names = context;

    for (struct link link = {0}; link_next(names->cache, ino, &link);) {
        char *path = link.here ? place_path(names->cache, &link.place, HERE) : NULL;
        if (!path)
            continue;
        if (names->count == names->room) {
            names->room = 2 * names->room + 64;
            names->all = must(reallocarray(names->all, names->room, sizeof *names->all));
        }
        names->all[names->count++] = (struct name){ino, path};
    }
}

static size_t unflushed_names(struct stage *stage, struct name **all)
{
    struct names names = {stage->cache};

    LOCKED(stage->core);
    passthrough_look_all(stage->inodes);
    flush_each(stage->flusher, add_names, &names);
    if (names.count)
        qsort(names.all, names.count, sizeof *names.all, by_path);
    *all = names.all;
    return names.count;
}

static bool describe(struct stage *stage, uint64_t ino, struct stage_file *file)
{
    struct entry entry;

    LOCKED(stage->core);
    if (!entry_load(stage->inodes, ino, &entry))
        return false;
    entry_stat(stage->inodes, &entry, &file->st);
    file->target = blob_get(stage->cache, BLOB_TARGET, ino, NULL);
    if (entry.flags & ENTRY_BODY)
        file->fd = body_open(stage->cache, ino, O_RDONLY);
    if (file->fd < 0) {
        file->lost =
            file->fd == -ENOENT && entry.flags & (ENTRY_DIRTY | ENTRY_INTENT) && entry.size;
        file->fd = -1;
        file->absent = S_ISREG(entry.mode) ? entry.size : 0;
    }
    for (struct range gap = {0}; file->fd >= 0 && gap_next(stage->cache, ino, gap.end, &gap);)
        file->absent += gap.end - gap.start;
    return true;
}

int stage_export(struct stage *stage, int (*each)(void *context, const struct stage_file *file),
                 void *context)
{
    auto_free struct name *names = NULL;
    size_t count = unflushed_names(stage, &names);
    int rc = 0;

    for (size_t i = 0; i < count; i++) {
        struct stage_file file = {.path = names[i].path, .fd = -1};
        if (!rc && describe(stage, names[i].ino, &file))
            rc = each(context, &file);
        cleanup_close(&file.fd);
        free((char *)file.target);
        free(names[i].path);
    }
    return rc;
}
