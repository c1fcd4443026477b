/* Lets tests call an origin without a mount: origin_driver LOCATION [INPUTS [CA_FILE
 * [TOKEN_FILE]]], where "" leaves one out. Each line of input is a call in JSON, answered by a line
 * with its "rc"; the first answer is the open's. tests/harness/driver.py is the other side.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "origin/kinds/kinds.h"
#include "util/cleanup.h"
#include "util/file.h"
#include "util/text.h"

#define VERSION_FIELDS(X) X(id) X(size) X(mtime) X(stamp) X(nlink) X(mode) X(uid) X(gid)

struct call {
    json_t *in, *out;
    int fd; /* of "file": what a put sends, or a read fills */
};

static char *text(const struct call *call, const char *key)
{
    const char *value = json_string_value(json_object_get(call->in, key));

    return value ? text_unescape(value) : NULL;
}

static int64_t number(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

static json_t *show_version(const struct version *version)
{
    json_t *shown = json_object();

#define SHOW(field) json_object_set_new(shown, #field, json_integer((int64_t)version->field));
    VERSION_FIELDS(SHOW)
    return shown;
}

static json_t *show_stat(const struct origin_stat *st)
{
    json_t *shown = show_version(&st->version);

    json_object_set_new(shown, "fixed", json_boolean(st->fixed));
    json_object_set_new(shown, "whole", json_boolean(st->whole));
    return shown;
}

static const struct version *read_version(const struct call *call, struct version *version)
{
    json_t *given = json_object_get(call->in, "version");

#define READ(field) version->field = number(given, #field);
    VERSION_FIELDS(READ)
    return json_is_object(given) ? version : NULL;
}

static struct origin_attrs read_attrs(const struct call *call)
{
    uint32_t mode = number(call->in, "mode");

    return (struct origin_attrs){
        .set = (mode & ~S_IFMT ? ORIGIN_SET_MODE : 0) |
               (json_is_integer(json_object_get(call->in, "mtime")) ? ORIGIN_SET_MTIME : 0),
        .mode = mode,
        .mtime = number(call->in, "mtime")};
}

static int on_name(void *context, const char *name, uint32_t type, const struct origin_stat *st)
{
    return json_array_append_new(context, json_pack("[o,i,o]", text_json(name), (int)type,
                                                    st ? show_stat(st) : json_null()));
}

static int on_bytes(void *context, const void *bytes, size_t size, uint64_t offset)
{
    const struct call *call = context;

    return file_write_at(call->fd, bytes, size, offset - number(call->in, "offset"));
}

static int source_read(void *context, void *buffer, size_t size, uint64_t offset)
{
    const struct call *call = context;

    return file_read_at(call->fd, buffer, size, offset) == (ssize_t)size ? 0 : -ENODATA;
}

static bool source_data(void *context, uint64_t offset, uint64_t *start, uint64_t *end)
{
    *start = offset;
    *end = number(((struct call *)context)->in, "size");
    return *start < *end;
}

static int on_publishing(void *context, const struct version *version)
{
    const struct call *call = context;

    json_array_append_new(json_object_get(call->out, "published"),
                          version ? show_version(version) : json_null());
    return -(int)number(call->in, "veto");
}

static int put(struct origin *origin, struct call *call, const char *path, struct origin_stat *st)
{
    auto_free char *temporary = text(call, "temporary"), *target = text(call, "target");
    struct version version;
    struct origin_put request = {path,
                                 temporary,
                                 read_attrs(call),
                                 {number(call->in, "size"), source_read, source_data, call},
                                 target,
                                 .replaces = read_version(call, &version),
                                 .publishing = on_publishing,
                                 .context = call};

    json_object_set_new(call->out, "published", json_array());
    return origin->ops->put(origin, &request, st);
}

static int perform(struct origin *origin, struct call *call, struct origin_stat *st)
{
    const struct origin_ops *ops = origin->ops;
    auto_free char *op = text(call, "op"), *path = text(call, "path"), *other = text(call, "to");
    struct origin_attrs attrs = read_attrs(call);
    struct version version;

    if (!strcmp(op, "stat"))
        return ops->stat(origin, path, st);
    if (!strcmp(op, "readlink")) {
        int rc = ops->readlink(origin, path, &other);
        return rc ?: json_object_set_new(call->out, "target", text_json(other));
    }
    if (!strcmp(op, "list")) {
        json_object_set_new(call->out, "names", json_array());
        return ops->list(origin, path, on_name, json_object_get(call->out, "names"));
    }
    if (!strcmp(op, "read"))
        return ops->read(origin, path, read_version(call, &version), number(call->in, "offset"),
                         number(call->in, "size"), on_bytes, call);
    if (!strcmp(op, "mkdir"))
        return ops->mkdir(origin, path, &attrs, st);
    if (!strcmp(op, "put"))
        return put(origin, call, path, st);
    if (!strcmp(op, "rename"))
        return ops->rename(origin, path, other, attrs.mode, read_version(call, &version), st);
    if (!strcmp(op, "remove"))
        return ops->remove(origin, path, attrs.mode, read_version(call, &version));
    if (!strcmp(op, "setattr"))
        return ops->setattr(origin, path, &attrs, st);
    return strcmp(op, "abandon") ? -ENOSYS : ops->abandon(origin, path, NULL);
}

static void answer(json_t *out, int rc, const struct why *why)
{
    json_object_set_new(out, "rc", json_integer(rc));
    json_object_set_new(out, "detail", text_json(why->text));
    json_dumpf(out, stdout, JSON_COMPACT);
    json_decref(out);
    putchar('\n');
    fflush(stdout);
}

static void serve(struct origin *origin, const char *line)
{
    json_auto_t *in = must(json_loads(line, 0, NULL));
    struct call call = {in, json_object()};
    auto_free char *file = text(&call, "file");
    auto_close int fd = call.fd = file ? open(file, O_RDWR) : -1;
    struct origin_stat st = {0};

    *origin_detail()->text = 0;
    int rc = perform(origin, &call, &st);
    json_object_set_new(call.out, "st", show_stat(&st));
    json_object_set_new(call.out, "sent", traffic_json(origin->traffic));
    answer(call.out, rc, origin_detail());
}

int main(int count, char **words)
{
    const char *given[4] = {0};
    struct origin *origin = NULL;
    struct why why = {""};
    auto_free char *line = NULL;

    for (int i = 1; i < count && i <= (int)COUNT(given); i++)
        given[i - 1] = *words[i] ? words[i] : NULL;
    if (!given[0])
        return 2;
    log_set_level(LEVEL_DEBUG);
    int rc = origin_open(given[0], &(struct origin_options){given[1], given[2], given[3]}, &origin,
                         &why);
    answer(rc ? json_object()
              : json_pack("{s:i,s:o}", "can", (int)origin->can, "name", text_json(origin->name)),
           rc, &why);
    for (size_t room = 0; !rc && getline(&line, &room, stdin) > 0;)
        serve(origin, line);
    origin_close(origin);
    return 0;
}
