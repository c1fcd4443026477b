/* Promise 10: what each marker and removal must wait for, checked as it reaches the origin. */
#include "tests/sim/model.h"
#include "tests/sim/origin_burst.h"

struct awaited {
    const struct model *model;
    unsigned inode, version;
    bool reported; /* a barrier may have told of its failure before the gate */
};

struct gate {
    unsigned count;
    struct awaited files[];
};

static bool is_flush_file(const struct model *model, unsigned inode)
{
    return S_ISREG(model->now.inodes[inode].mode) && is_flushed_plainly(model->pasts[inode]);
}

static void add_closed_files(struct gate **gate, const struct model *model, bool of_task)
{
    const struct host *host = model->host;

    for (unsigned i = 1; i <= model->inode_count; i++) {
        const struct past *past = model->pasts[i];
        unsigned version = model->now.inodes[i].version;
        if (!is_flush_file(model, i) || past->writers || past->delivered >= version ||
            (of_task && !past->changed) || !tree_links(&model->now, i))
            continue;
        *gate = must(realloc(*gate, sizeof **gate + ((*gate)->count + 1) * sizeof(struct awaited)));
        (*gate)->files[(*gate)->count++] = (struct awaited){model, i, version};
    }
    for (struct awaited *file = (*gate)->files; file < (*gate)->files + (*gate)->count; file++)
        file->reported = file->model->pasts[file->inode]->made_at <
                         (host->waiting ? host->troubled_at : host->reported_at);
}

struct gate *gate_new(const struct model *model, bool of_task)
{
    struct gate *gate = NEW(struct gate);

    for (const struct model *each = NULL; (each = model_next(each));)
        if (of_task ? each == model : each->host == model->host)
            add_closed_files(&gate, each, of_task);
    return gate;
}

void gate_call_ended(struct gate *gate, const struct host *host)
{
    for (struct awaited *file = gate->files; file < gate->files + gate->count; file++)
        file->reported |= file->model->pasts[file->inode]->made_at <
                          (host->waiting ? host->troubled_at : host->reported_at);
}

static const char *path_of(const struct awaited *file)
{
    const struct name *name = file->model->next.names;

    while (name->inode != file->inode)
        name++;
    return name->path;
}

static bool is_missing(const struct awaited *file)
{
    const struct past *past = file->model->pasts[file->inode];

    return is_flush_file(file->model, file->inode) &&
           (past->delivered < file->version || (past->first && is_unsynced(past->first)));
}

void require_marker_in_order(const struct model *model, const char *path, const struct gate *gate)
{
    for (const struct awaited *file = gate->files; file < gate->files + gate->count; file++) {
        tally->rare[file->model == model ? RARE_marker_checked : RARE_marker_across]++;
        REQUIRE(!is_missing(file) || !tree_links(&file->model->next, file->inode), "10 (marker)",
                "%s is at the origin before %s", path, path_of(file));
    }
}

/* A file that needs the name which a removal frees goes to a hidden one first, if it has bytes. */
static bool waits_for_name(const struct awaited *file)
{
    const struct past *past = file->model->pasts[file->inode];

    for (unsigned version = file->version; version <= past->version_count; version++) {
        if (!past->versions[version]->size && file->model->has_freed_name)
            return true;
        for (const struct stored *at = NULL; (at = shown_next(file->model->top, at));)
            if (is_temporary(at->path) &&
                content_is(past->versions[version], at->object->bytes, at->object->version.size)) {
                NOTE(hidden_for_removal);
                return true;
            }
    }
    return false;
}

void require_removal_in_order(const char *path, const struct gate *gate)
{
    for (const struct awaited *file = gate->files; file < gate->files + gate->count; file++) {
        const struct gate *later = file->model->pasts[file->inode]->removal;
        NOTE(removal_checked);
        if (!is_missing(file) || file->reported || later == gate)
            continue;
        if (tree_links(&file->model->next, file->inode)) {
            REQUIRE(waits_for_name(file), "10 (removal)",
                    "%s has left the origin before %s is there", path, path_of(file));
        } else if (later && !tree_links(&file->model->now, file->inode) &&
                   file->model->pasts[file->inode]->visited != gate) {
            /* What stands in for a removed file may have come later: the next checkpoint. */
            NOTE(removal_postponed);
            file->model->pasts[file->inode]->visited = gate;
            require_removal_in_order(path, later);
        }
    }
}
