/* A worker's actions on open files. */
#include <fcntl.h>
#include <sys/param.h>

#include "tests/sim/worker.h"

static void close_file(struct worker *worker, struct descriptor *open)
{
    if (!open->file)
        return;
    bool through = open->file->opening.flush;
    bool writer = open->file->flags & O_ACCMODE;
    int rc = sys_close(CLIENT, TAKE(open->file));
    worker->model->pasts[open->inode]->writers -= writer;
    if (ended(worker, rc, 0, false) && through)
        require_inode(worker->model, open->inode, false, "a close under 'through'");
}

void close_all(struct worker *worker)
{
    for (size_t i = 0; i < COUNT(worker->open); i++)
        close_file(worker, &worker->open[i]);
}

static unsigned make_file(struct worker *worker, const char *path, int flags)
{
    unsigned inode = model_make(worker->model, path, S_IFREG | 0644, &no_content);
    struct past *past = worker->model->pasts[inode];

    past->fixed = flags & O_APPEND || *path_name(path) == 'u';
    past->of_task = CLIENT->task;
    if (kind_of(path) == RULE_MARKER)
        past->vouches_for = gate_new(worker->model, CLIENT->task);
    return inode;
}

static struct descriptor *open_file(struct worker *worker, const char *path, int flags)
{
    struct descriptor *open = &PICK(worker->open);
    struct model *model = worker->model;

    close_file(worker, open);
    open->inode = tree_find(&model->now, path);
    int expected = open->inode ? (flags & O_EXCL ? -EEXIST : 0) : (flags & O_CREAT ? 0 : -ENOENT);
    if (!expected && !open->inode)
        open->inode = make_file(worker, path, flags);
    else if (!expected && flags & O_TRUNC)
        model_write(model, open->inode, &no_content);
    int rc = sys_open(CLIENT, path, flags, &open->file);
    if (!rc && !expected && flags & O_ACCMODE)
        model->pasts[open->inode]->writers++;
    return ended(worker, rc, expected, is_through(worker, path)) ? open : NULL;
}

static const struct content *content_of(const struct worker *worker, const struct descriptor *open)
{
    return worker->model->now.inodes[open->inode].content;
}

/* An offset of AT_END appends. */
static bool write_bytes(struct worker *worker, struct descriptor *open, uint64_t offset,
                        uint64_t size, const char *bytes)
{
    const struct content *old = content_of(worker, open);

    model_write(worker->model, open->inode,
                content_write(old, offset == AT_END ? old->size : offset, size, bytes));
    return ended(worker, sys_write(CLIENT, open->file, bytes, size, offset), 0, false);
}

static void read_some(struct worker *worker, struct descriptor *open)
{
    const struct content *content = content_of(worker, open);
    uint64_t offset = one_in(2) ? 0 : random_below(content->size + 10), size = pick_size();
    uint64_t left = content->size - MIN(offset, content->size);
    auto_free char *buffer = must(malloc(size));
    ssize_t n = sys_read(CLIENT, open->file, buffer, size, offset);

    if (ended(worker, n < 0 ? (int)n : 0, 0, false))
        REQUIRE((uint64_t)n == MIN(size, left) && content_has(content, buffer, offset, n),
                "1 (POSIX)", "a read of inode %d gives the wrong bytes", (int)open->file->ino);
}

static void change_some(struct worker *worker, struct descriptor *open)
{
    const struct content *old = content_of(worker, open);
    uint64_t offset = random_below(old->size + 1), size = pick_size();
    bool through = worker->model->pasts[open->inode]->kinds & KIND(RULE_THROUGH);

    if (old->size > 400 * KIB || one_in(6)) {
        size = one_in(3) && old->size < 400 * KIB ? old->size + size : offset;
        model_write(worker->model, open->inode, content_resize(old, size));
        ended(worker, sys_truncate(CLIENT, open->file, size), 0, through);
    } else if (offset < old->size && one_in(8)) {
        NOTE(hole);
        size = MIN(size, old->size - offset);
        model_write(worker->model, open->inode, content_write(old, offset, size, NULL));
        ended(worker, sys_punch(CLIENT, open->file, offset, size), 0, false);
    } else {
        offset = one_in(2) ? AT_END : one_in(6) ? old->size + pick_size() : offset;
        write_bytes(worker, open, offset, size, content_noise());
    }
}

static void append_line(struct worker *worker, struct descriptor *open)
{
    char *line = text_format("line %u %*s\n", ++worker->serial, (int)random_below(200), "");

    write_bytes(worker, open, AT_END, strlen(line), line);
}

static void fsync_file(struct worker *worker, struct descriptor *open)
{
    int rc = sys_fsync(CLIENT, open->file);

    if (heard_of_conflict(worker, rc) || !ended(worker, rc, 0, false))
        return;
    NOTE(fsync_checked);
    require_inode(worker->model, open->inode, false, "fsync");
}

static void use_file(struct worker *worker, struct descriptor *open)
{
    if (!open->file)
        return;
    int access = open->file->flags & O_ACCMODE;
    if (one_in(6))
        fsync_file(worker, open);
    else if (open->file->flags & O_APPEND)
        append_line(worker, open);
    else if (access == O_RDONLY || (access == O_RDWR && one_in(3)))
        read_some(worker, open);
    else
        change_some(worker, open);
}

void act_use(struct worker *worker)
{
    use_file(worker, &PICK(worker->open));
}

void act_close(struct worker *worker)
{
    close_file(worker, &PICK(worker->open));
}

void act_open(struct worker *worker)
{
    static const int modes[] = {O_RDONLY, O_RDWR, O_RDWR | O_CREAT, O_WRONLY | O_CREAT | O_TRUNC,
                                O_WRONLY | O_CREAT | O_EXCL};
    const struct name *name = one_in(2) ? pick_name(worker, S_IFREG, false) : NULL;
    struct path path = name ? path_in("", name->path) : pick_path(worker, false);
    uint32_t mode = inode_at(worker, path.text)->mode;
    struct descriptor *open =
        !mode || S_ISREG(mode) ? open_file(worker, path.text, PICK(modes)) : NULL;

    if (!open)
        return;
    use_file(worker, open);
    if (!one_in(3))
        close_file(worker, open);
}

/* Changes a large file where it has gaps, often with a crash in that very call. */
void act_edit(struct worker *worker)
{
    struct host *host = worker->model->host;
    const struct name *name = NULL;
    struct stage_amount dropped;

    for (unsigned tries = 0; tries < 8; tries++) {
        const struct name *other = pick_name(worker, S_IFREG, false);
        if (other && (!name || inode_at(worker, other->path)->content->size >
                                   inode_at(worker, name->path)->content->size))
            name = other;
    }
    if (!name)
        return;
    struct path path = path_in("", name->path);
    stage_evict(host->stage, path.text, &dropped);
    struct descriptor *open = open_file(worker, path.text, O_RDWR);
    if (!open)
        return;
    if (host->fuse && one_in(2))
        host->fuse = 1 + random_below(12);
    change_some(worker, open);
    if (setup.can & ORIGIN_MTIMES && one_in(2)) {
        set_mtime(worker, path.text);
        read_some(worker, open);
    }
}

void act_log(struct worker *worker)
{
    struct path path = path_in(worker->model->top, "run.log");
    struct descriptor *open = setup.can & ORIGIN_APPEND
                                  ? open_file(worker, path.text, O_WRONLY | O_CREAT | O_APPEND)
                                  : NULL;

    if (open)
        append_line(worker, open);
}

unsigned write_with(struct worker *worker, const char *path, int flags, uint64_t size)
{
    struct descriptor *open = open_file(worker, path, flags);

    if (!open)
        return 0;
    bool written =
        !size || write_bytes(worker, open, flags & O_APPEND ? AT_END : 0, size, content_noise());
    close_file(worker, open);
    return written ? open->inode : 0;
}

unsigned write_once(struct worker *worker, const char *path, uint64_t size)
{
    return write_with(worker, path, O_WRONLY | O_CREAT, size);
}

void act_pack(struct worker *worker)
{
    struct path dir = path_in(worker->model->top, "pk");

    write_once(worker, unique_path(worker, dir.text, "").text, 1 + random_below(3 * KIB));
}

void act_marker(struct worker *worker)
{
    close_all(worker);
    write_once(worker, unique_path(worker, worker->model->top, ".done").text, random_below(2) * 20);
}

void act_brief(struct worker *worker)
{
    struct model *model = worker->model;
    struct path path = unique_path(worker, model->top, ".brief");
    unsigned barriers = model->host->barriers_begun - model->host->barriers;
    unsigned inode = write_once(worker, path.text, pick_size());

    if (!inode)
        return;
    remove_name(worker, path.text);
    /* A pack takes along what is not due yet. */
    if (setup.packs || !setup.roomy || barriers != model->host->barriers_begun ||
        tree_links(&model->now, inode) || sim_now - worker->began >= setup.flush_delay)
        return;
    NOTE(brief_file);
    REQUIRE(!model->pasts[inode]->delivered, "2 (stays)", "%s has left too early", path.text);
    model->pasts[inode]->brief = true;
}
