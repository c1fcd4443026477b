#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "origin/pack/merge.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/text.h"
#include "util/units.h"

#define UNSENT_MOST (16 * MIB)
#define LITTER_AGE (SECOND * 24 * 3600)

struct host {
    char name[HOST_NAME_MAX + 1];
};

static struct host this_host(void)
{
    struct host host = {"host"};

    gethostname(host.name, sizeof host.name - 1);
    host.name[strcspn(host.name, "./")] = 0;
    return host;
}

bool pack_is_unfinished(const char *name)
{
    return !strncmp(name, OUTPUT_PREFIX, strlen(OUTPUT_PREFIX));
}

bool output_is_litter(const char *name, const struct origin_stat *st)
{
    auto_free char *ours = text_format(OUTPUT_PREFIX "%s.", this_host().name);

    if (!pack_is_unfinished(name) || !S_ISREG(st->version.mode))
        return false;
    long pid = strncmp(name, ours, strlen(ours)) ? 0 : strtol(name + strlen(ours), NULL, 10);
    return (pid > 0 && kill(pid, 0) < 0 && errno == ESRCH) ||
           st->version.mtime < clock_wall() - LITTER_AGE;
}

uint64_t output_merge_id(const char *name)
{
    const char *last = strrchr(name, '.');

    if (!pack_is_unfinished(name) || last < name + 2 || strncmp(last - 2, ".0", 2))
        return 0;
    return strtoull(last + 1, NULL, 16);
}

static bool grows_there(const struct output *output)
{
    return output->origin->can & ORIGIN_PATCH;
}

static int read_spool(void *context, void *buffer, size_t size, uint64_t offset)
{
    ssize_t n = file_read_at(((struct output *)context)->fd, buffer, size, offset);

    return n < 0 ? (int)n : (size_t)n < size ? -EIO : 0;
}

static bool find_unsent(void *context, uint64_t offset, uint64_t *start, uint64_t *end)
{
    const struct output *output = context;

    *start = output->sent;
    *end = lseek(output->fd, 0, SEEK_CUR);
    return MAX(offset, *start) < *end;
}

static struct origin_source unsent(struct output *output)
{
    return (struct origin_source){lseek(output->fd, 0, SEEK_CUR), read_spool, find_unsent, output};
}

static int go_ahead(void *context, const struct version *version)
{
    return 0;
}

static int put(struct output *output, const char *path, const struct origin_attrs *attrs)
{
    auto_free char *temporary = text_format("%s.tmp", output->hidden);
    struct origin_put put = {path, temporary, *attrs, unsent(output), .publishing = go_ahead};
    int rc = output->origin->ops->put(output->origin, &put, &output->st);

    output->at = rc ? NULL : path;
    output->may_be_named = path == output->path && !origin_lasting(rc);
    return rc;
}

/* It stays private until its owner and group are known to be the right ones. */
static int begin_there(struct output *output)
{
    struct origin_attrs attrs = output->attrs;

    attrs.mode &= ~ALL_READERS;
    attrs.set |= output->origin->can & ORIGIN_POSIX_ACLS ? ORIGIN_SET_ACLS : 0;
    int rc = put(output, output->hidden, &attrs);
    if (rc < 0 || !(output->origin->can & ORIGIN_OWNERS))
        return rc;
    if (output->st.version.uid != attrs.uid)
        return why_set(origin_detail(), -EPERM,
                       "new files there belong to uid %u; run it as that user",
                       output->st.version.uid);
    if (output->st.version.gid != attrs.gid && !(output->attrs.mode & S_IROTH))
        output->attrs.mode &= ~ALL_READERS;
    output->attrs.set = ORIGIN_SET_MODE;
    return 0;
}

/* The spool keeps its position, so offsets in it stay those of the archive. */
static int patch(struct output *output, const struct origin_attrs *attrs)
{
    const struct origin_source source = unsent(output);
    int rc = output->origin->ops->patch(output->origin, output->hidden, output->sent, &source,
                                        attrs, &output->st);

    output->sent = source.size;
    return rc ?: ftruncate(output->fd, 0) < 0 ? -errno : 0;
}

/* Sends what has been written, if that is much. */
static int drain(void *context)
{
    struct output *output = context;

    if (unsent(output).size - output->sent < UNSENT_MOST)
        return 0;
    return patch(output, &(struct origin_attrs){.mode = S_IFREG});
}

int output_open(struct output *output, const struct snapshot *snapshot, struct audience audience,
                const struct footer *footer)
{
    struct origin *origin = snapshot->store->origin;
    auto_free char *name = pack_name(this_host().name, clock_wall() + footer->id % MICROSECOND +
                                                           footer->part * MICROSECOND);
    auto_free char *hidden = text_format(OUTPUT_PREFIX "%s.%d.%" PRIu64 ".%" PRIx64,
                                         this_host().name, getpid(), footer->part, footer->id);

    *output = (struct output){origin, .fd = -1};
    output->path = path_join(snapshot->top, name);
    output->hidden = path_join(snapshot->top, hidden);
    output->attrs = (struct origin_attrs){ORIGIN_SET_MODE | ORIGIN_SET_OWNER,
                                          S_IFREG | S_IRUSR | S_IWUSR | audience.readers,
                                          own_author(origin), audience.gid};
    if (grows_there(output)) {
        output->writer = (struct writer){.drain = drain, .context = output};
        output->fd = memfd_create("pack", MFD_CLOEXEC);
        return output->fd < 0 ? -errno
                              : begin_there(output) ?: writer_open(&output->writer, output->fd, true);
    }
    output->fd = scratch_open();
    return output->fd < 0 ? output->fd : writer_open(&output->writer, output->fd, true);
}

int output_send(struct output *output)
{
    return grows_there(output) ? patch(output, &output->attrs)
                               : put(output, output->path, &output->attrs);
}

int output_publish(struct output *output)
{
    if (output->at == output->path)
        return 0;
    int rc = output->origin->ops->rename(output->origin, output->hidden, output->path, S_IFREG,
                                         NULL, &output->st);
    output->at = rc ? output->hidden : output->path;
    output->may_be_named = rc != -EEXIST;
    return rc;
}

void output_close(struct output *output, bool keep)
{
    const struct why detail = *origin_detail();

    if (!output->origin)
        return;
    writer_clear(&output->writer);
    if (output->at && !keep)
        output->origin->ops->remove(output->origin, output->at, S_IFREG, NULL);
    if (output->may_be_named && output->at != output->path && !keep)
        output->origin->ops->remove(output->origin, output->path, S_IFREG, NULL);
    *origin_detail() = detail;
    cleanup_close(&output->fd);
    free(output->path);
    free(output->hidden);
    *output = (struct output){0};
}
