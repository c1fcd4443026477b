#include <string.h>

#include "origin/pack/view.h"
#include "util/text.h"

#define STEPS_MOST 512

static uint64_t key_of(const char *path)
{
    return text_hash(0, path, strlen(path)) ?: 1;
}

static struct map *steps_of(const struct walk *walk)
{
    return walk->overlay ? &walk->overlay->steps : &walk->snapshot->steps;
}

static struct step step_copy(struct step step)
{
    step.record = record_copy(step.record);
    step.path = must(strdup(step.path));
    return step;
}

void steps_forget(struct map *steps)
{
    map_each (slot, steps) {
        auto_free struct step *step = slot->pointer;

        free(step->record);
        free(step->path);
    }
    map_clear(steps);
}

bool steps_recall(struct walk *walk, const char *name)
{
    auto_free char *path = path_join(walk->steps[walk->depth - 1].path, name);

    pthread_mutex_lock(&walk->snapshot->store->lock);
    const struct step *step = map_get(steps_of(walk), key_of(path)).pointer;
    bool known = *name && step && !strcmp(step->path, path);
    if (known)
        PUSH(walk->steps, walk->depth) = step_copy(*step);
    pthread_mutex_unlock(&walk->snapshot->store->lock);
    return known;
}

void steps_remember(const struct walk *walk)
{
    const struct step *step = &walk->steps[walk->depth - 1];
    struct map *steps = steps_of(walk);

    /* A batch may empty it, and it is then no longer shown. */
    if (walk->overlay && step->record->kind == RECORD_ANCHOR)
        return;
    pthread_mutex_lock(&walk->snapshot->store->lock);
    if (steps->count == STEPS_MOST)
        steps_forget(steps);
    struct map_slot *slot = map_put(steps, key_of(step->path));
    if (!slot->pointer) {
        slot->pointer = NEW(struct step);
        *(struct step *)slot->pointer = step_copy(*step);
    }
    pthread_mutex_unlock(&walk->snapshot->store->lock);
}
